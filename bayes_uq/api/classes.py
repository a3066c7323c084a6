"""Score rows whose answer is one of a few: a classifier's labels, or the row's own choices."""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from itertools import islice, tee

import jax
import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from bayes_uq.api.loading import engines_for
from bayes_uq.api.tasks import Task, encode_choices, encode_text, task_of
from bayes_uq.devices.mesh import to_host
from bayes_uq.errors import InputError
from bayes_uq.generation.local import run_each
from bayes_uq.generation.options import Sampling
from bayes_uq.generation.prompts import make_prompt
from bayes_uq.generation.requests import Request
from bayes_uq.measures.decomposition import Decomposition, decompose
from bayes_uq.models.padding import padded_batches
from bayes_uq.models.tokenizer import Encoding
from bayes_uq.posteriors.posterior import Posterior, predict
from bayes_uq.records.examples import right_choice
from bayes_uq.records.rows import Row
from bayes_uq.scoring.settings import Settings

# Each member's logits for a row's classes, or the reason that there are none.
Outcome = Float[np.ndarray, "members classes"] | str

_CHUNK = 1024  # texts that are sorted by length together


def check_settings(task: Task, settings: Settings) -> None:
    """Refuse the options that only generation has."""
    used = ["scores", "members", "seed", *(["system", "stop"] if task.kind == "choices" else [])]
    for field in fields(settings):
        value = getattr(settings, field.name)
        if field.name not in used and value and value != field.default:
            raise InputError(f"This posterior picks among {task.kind}, so {field.name} has no use.")
    if unknown := set(map(str, settings.scores or ())).difference(Decomposition._fields):
        raise InputError(
            f"This posterior picks among {task.kind}, so it gives total, aleatoric and epistemic, "
            f"but not {min(unknown)!r}."
        )


def score_classes(posterior: Posterior, rows: Iterable[Row], settings: Settings) -> Iterator[Row]:
    """Each row with the members' mean `probabilities`, the likeliest `answer`, and `scores`."""
    task = task_of(posterior)
    check_settings(task, settings)
    several = (settings.members or posterior.method.size(posterior.params)) != 1
    possible = Decomposition._fields if several else ("total",)
    if lacking := set(map(str, settings.scores or ())).difference(possible):
        raise InputError(f"{min(lacking)} needs a posterior with at least 2 members.")
    ahead, behind = tee(rows)
    outcomes = (_choices if task.kind == "choices" else _labels)(posterior, ahead, settings)
    for row, outcome in zip(behind, outcomes, strict=True):
        yield _record(task, row, outcome, [*map(str, settings.scores or possible)])


def _choices(posterior: Posterior, rows: Iterable[Row], settings: Settings) -> Iterator[Outcome]:
    engine = engines_for(posterior).members(settings.seed, settings.members)

    def ask(row: Row) -> Request | InputError:
        try:
            prompt = make_prompt(engine.model, row, settings)
            return prompt.request(*encode_choices(prompt, row["choices"]))
        except InputError as error:
            return error

    for reply in run_each(engine, map(ask, rows), Sampling()):
        if isinstance(reply, InputError):
            yield str(reply)
        else:
            yield np.stack([np.asarray(choice.log_probs).mean(-1) for choice in reply], -1)


def _labels(posterior: Posterior, rows: Iterator[Row], settings: Settings) -> Iterator[Outcome]:
    classifier, key = posterior.module(), jax.random.key(settings.seed)
    while chunk := list(islice(rows, _CHUNK)):
        outcomes: dict[int, Outcome] = {}
        texts: dict[int, Encoding] = {}
        for number, row in enumerate(chunk):
            try:
                texts[number] = encode_text(classifier, row)
            except InputError as error:
                outcomes[number] = str(error)
        lengths = {number: len(text.ids) for number, text in texts.items()}
        for shape, batch in padded_batches(lengths, classifier.max_length):
            ids, types, mask = np.zeros((3, *shape), np.int32)
            for place, number in enumerate(batch):
                span = place, slice(lengths[number])
                ids[span], types[span], mask[span] = *texts[number], 1
            logits = predict(posterior, ids, mask, types, key=key, members=settings.members)
            outcomes.update(zip(batch, to_host(logits).swapaxes(0, 1), strict=False))
        yield from (outcomes[number] for number in range(len(chunk)))


def _record(task: Task, row: Row, outcome: Outcome, scores: Iterable[str]) -> Row:
    if "answer" in row and "probabilities" not in row:  # else it is from an earlier run
        raise InputError("A row has an 'answer', which the prediction would replace. Rename it.")
    record = {name: value for name, value in row.items() if name != "errors"}
    if isinstance(outcome, str) or not np.isfinite(outcome).all():
        reason = outcome if isinstance(outcome, str) else "The model's output is not finite."
        failed = {"answer": None, "probabilities": None, "scores": dict.fromkeys(scores)}
        return record | failed | {"errors": {"answer": reason}}
    probabilities = softmax(outcome.astype(float), 1).mean(0)
    best = int(probabilities.argmax())
    if task.kind == "choices":
        names, right = row["choices"], right_choice(row)
        record |= {"answer": names[best], "probabilities": probabilities.tolist()}
        label = None if right is None else names[right]
    else:
        by_label = dict(zip(map(str, task.labels), probabilities.tolist(), strict=True))
        record |= {"answer": task.labels[best], "probabilities": by_label}
        label = row.get("label")
    if label is not None:
        record["correct"] = str(label) == str(record["answer"])
    parts = decompose(outcome)._asdict()
    return record | {"scores": {name: float(parts[name]) for name in scores}}
