"""Fit a posterior over a pretrained model on rows of text, and load one that was saved."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import jax

from bayes_uq.api.loading import keep_compiled_programs, load
from bayes_uq.api.recipes import Training
from bayes_uq.api.tasks import Task, read_task
from bayes_uq.api.text_training import pack, train
from bayes_uq.checks import parse_options
from bayes_uq.devices.hosts import on_first
from bayes_uq.devices.mesh import MeshLike, local_part, mesh_for
from bayes_uq.devices.precision import choose_dtype
from bayes_uq.errors import InputError
from bayes_uq.models.checkpoint import open_checkpoint
from bayes_uq.models.encoder_families import FAMILIES, load_encoder
from bayes_uq.models.language_model import LanguageModel
from bayes_uq.models.tokenizer import load_tokenizer
from bayes_uq.posteriors import saving
from bayes_uq.posteriors.encoding import decode, encode
from bayes_uq.posteriors.posterior import Posterior
from bayes_uq.records.atomic import reserved
from bayes_uq.records.examples import Examples, read_examples
from bayes_uq.records.rows import Rows

MAX_CLASSES = 10_000
_MEMORY = ("accumulate", "remat")  # a run may resume with others, as on other devices


def fine_tune(
    model: str | Path | LanguageModel,
    rows: Rows,
    *,
    out: str | Path | None = None,
    validation: Rows | None = None,
    dtype: str | None = None,
    mesh: MeshLike = None,
    report: Callable[[dict[str, float]], Any] | None = None,
    **options: Any,
) -> Posterior:
    """Fit a posterior over adapters on a pretrained model. `score` takes the result.

    Args:
        model: A hub id or folder, or a decoder from `load`.
        rows: A file or a list of mappings. Rows with `answers`, or with `choices` and a `label`,
            train a decoder; rows of `text` and `label` train an encoder with a new head.
        out: A folder to save to. The same call then resumes a run that was killed, or loads one
            that finished.
        validation: Rows on which the centre's mean NLL is measured ten times.
        dtype: Of the frozen weights, for a model given by name; see `load`.
        mesh: The devices, such as "data=2,model=2"; see `load`.
        report: Called ten times, with `step`, `loss` and any `validation_nll`.
        **options: The fields of `Training`: `method`, `steps`, `batch_size`, `accumulate`,
            `remat`, `learning_rate`, `members`, `rank`, `layers`, `system`, `stop` and `seed`.

    Examples:
        >>> import bayes_uq as bq
        >>> rows = [{"question": "Who wrote Hamlet?", "answers": ["Shakespeare"]}]
        >>> posterior = bq.fine_tune("tests/data/checkpoints/smollm2", rows, members=2, steps=2)
        >>> bq.score(posterior, rows, scores=["epistemic"])[0]["scores"]["epistemic"] > 0
        True
    """
    training, examples = parse_options(Training, options), read_examples(rows)
    held_out = None if validation is None else read_examples(validation, examples.kind)
    task = _task(examples, training)

    def fitted(base: Any, checkpoint: Path | None) -> Posterior:
        data = pack(base, task, examples, training.batch_size)
        checks = None if held_out is None else pack(base, task, held_out, training.batch_size)
        return train(base, training, data, checks, report=report, checkpoint=checkpoint, mesh=mesh)

    if out is None:
        return fitted(_base(model, task, dtype, mesh), None)
    folder = Path(out).resolve()
    finished = (folder / saving.MANIFEST).exists
    with ExitStack() as stack:
        on_first(partial(saving.check_destination, folder))
        if not on_first(finished):  # which is only read
            on_first(lambda: stack.enter_context(reserved(folder)))
        base = _base(model, task, dtype, mesh)
        run = {name: encode(value) for name, value in vars(training).items() if name not in _MEMORY}
        run |= {"rows": examples.digest, "model": base.fingerprint}
        if on_first(finished):
            return _finished(folder, run, base)
        checkpoint = folder.with_name(f"{folder.name}.checkpoint")
        posterior = fitted(base, checkpoint)
        saving.save_posterior(posterior, folder, metadata={"fine_tuning": run})
        checkpoint.unlink(missing_ok=True)
        return posterior


def load_fine_tuned(
    folder: str | Path,
    *,
    model: str | Path | None = None,
    dtype: str | None = None,
    mesh: MeshLike = None,
) -> Posterior:
    """A saved posterior on its base model, which by default is the one that it names."""
    name, task = describe_saved(folder, model)
    posterior = saving.load_posterior(folder, _base(name, task, dtype, mesh))
    if task.kind != "labels":  # a decoder is loaded straight onto its mesh
        return posterior
    return posterior.on(local_part(mesh_for(posterior.shared, mesh)))


def describe_saved(folder: str | Path, model: str | Path | None) -> tuple[str, Task]:
    """A saved posterior's base model, unless `model` names it, and its task."""
    info = saving.posterior_info(folder)
    try:
        name, task = model or info["base"]["name"], read_task(decode(info["likelihood"]))
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder} is damaged or from a newer bayes-uq ({error!r}).") from None
    if name is None:
        raise InputError(f"{folder} names no pretrained model. Load it with bq.load_posterior.")
    return str(name), task


def _task(examples: Examples, training: Training) -> Task:
    if examples.kind != "labels":
        return Task(examples.kind, training.system, training.stop)
    if training.system or training.stop:
        raise InputError("A classifier has no prompt, so it takes neither system nor stop.")
    labels = {str(row["label"]): row["label"] for row in examples.rows}  # 1 is "1" in a CSV file
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise InputError(
            f"A classifier needs from 2 to {MAX_CLASSES:,} classes, and 'label' has {len(labels)}."
        )
    return Task("labels", labels=tuple(labels[name] for name in sorted(labels)))


def _base(model: str | Path | LanguageModel, task: Task, dtype: str | None, mesh: MeshLike) -> Any:
    if isinstance(model, LanguageModel) and task.kind != "labels":
        return model
    if not isinstance(model, str | Path):
        wanted = "an encoder" if task.kind == "labels" else "what bq.load returns, or a decoder"
        raise InputError(f"For these rows the model must be {wanted}'s hub id or folder.")
    checkpoint = open_checkpoint(model)
    if Path(model).expanduser().is_dir():  # the saved name must hold in any working folder
        checkpoint.name = str(checkpoint.folder.absolute())
    if (checkpoint.config.get("model_type") in FAMILIES) != (task.kind == "labels"):
        raise InputError(
            f"{model} does not suit these rows. Rows of 'text' and 'label' need an encoder, such "
            "as google-bert/bert-base-uncased; rows with 'answers' or 'choices' need a decoder."
        )
    if task.kind != "labels":
        return load(checkpoint.name, dtype=dtype, mesh=mesh)
    keep_compiled_programs()
    # The key is fixed because a new pooler stays frozen, and so is not saved.
    new = {"head": "sequence", "num_labels": len(task.labels), "key": jax.random.key(0)}
    classifier: Any = load_encoder(checkpoint, dtype=choose_dtype(dtype), **new)  # type: ignore[arg-type]
    classifier.name, classifier.fingerprint = checkpoint.name, checkpoint.fingerprint
    classifier.tokenizer = load_tokenizer(checkpoint)
    return classifier


def _finished(out: Path, run: dict[str, Any], base: Any) -> Posterior:
    saved = saving.posterior_info(out).get("metadata", {}).get("fine_tuning", {})
    if changed := [name for name in run if saved.get(name) != run[name]]:
        raise InputError(
            f"{out} holds another posterior, which differs in {', '.join(changed)}. "
            "Choose another folder, or delete this one."
        )
    return saving.load_posterior(out, base)
