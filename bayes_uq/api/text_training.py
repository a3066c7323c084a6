"""From checked examples to a fitted posterior: tokenise and pack them, then train."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from bayes_uq.api.packing import Example, Texts, Trees, pack_replies, pack_texts
from bayes_uq.api.recipes import Training
from bayes_uq.api.tasks import Task, encode_choices, encode_text
from bayes_uq.devices.mesh import MeshLike
from bayes_uq.errors import InputError
from bayes_uq.generation.options import Options
from bayes_uq.generation.prompts import make_prompt
from bayes_uq.models.encoder import Encoder
from bayes_uq.models.language_model import LanguageModel
from bayes_uq.posteriors.posterior import Posterior, wrap
from bayes_uq.records.examples import Examples
from bayes_uq.records.rows import Row

EXAMPLES_PER_ROW = 4
FROZEN_BYTES = 2**30  # the most that is kept of the frozen layers' outputs


class Packed(NamedTuple):
    """A task's examples, and how many they are, in rows of one shape."""

    task: Task
    examples: int
    inputs: Trees | Texts
    targets: Int[np.ndarray, "rows targets"]

    def after(self, base: Any, frozen: int) -> Packed:
        """The same with a decoder's lowest layers already run, if their outputs fit in memory."""
        trees = self.inputs
        if isinstance(trees, Texts) or frozen <= trees.frozen:
            return self
        fits = 4 * trees.ids.size * base.config.width <= FROZEN_BYTES
        return self._replace(inputs=trees.after(base, frozen)) if fits else self


def pack(base: Any, task: Task, examples: Examples, batch_size: int) -> Packed:
    """The examples as `base` reads them. One that it cannot take is named in an `InputError`."""
    encoded, per_row = [], min(batch_size, EXAMPLES_PER_ROW)
    for row, where in zip(examples.rows, examples.places, strict=True):
        try:
            encoded.append(_encode(base, task, row))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    if task.kind != "labels":
        return Packed(task, len(encoded), *pack_replies(encoded, per_row))
    places = {str(label): place for place, label in enumerate(task.labels)}
    labels = [places[str(row["label"])] for row in examples.rows]
    return Packed(task, len(encoded), *pack_texts(encoded, labels, per_row))


def train(
    base: Any,
    training: Training,
    data: Packed,
    validation: Packed | None = None,
    *,
    report: Callable[[dict[str, float]], Any] | None = None,
    checkpoint: Path | None = None,
    mesh: MeshLike = None,
) -> Posterior:
    """Wrap `base` as `training` says, and fit it."""
    import optax  # here, since scoring imports this file and never trains

    from bayes_uq.posteriors.fitting import fit

    kind, steps, rows = data.task.kind, training.steps_for(data.examples), len(data.targets)
    method: Any = training.build(depth=len(base.layers), steps=steps, kind=kind)
    wrap_key, key = jax.random.split(jax.random.key(training.seed))
    posterior = wrap(base, method, key=wrap_key)
    batch_size = math.ceil(training.batch_size * rows / data.examples - 0.5) or 1
    frozen = _frozen_layers(posterior)
    if steps * batch_size * (method.replicas or 1) > rows:
        data = data.after(base, frozen)
    validation = validation and validation.after(base, frozen)

    optimizer = method.optimizer(posterior, steps)
    if isinstance(training.method, str):
        # Unclipped, the first steps' large gradients stay in Adam's memory and slow all the rest.
        optimizer = optax.chain(optax.clip_by_global_norm(1.0), optimizer)
    if rate := training.rate_for(kind):
        optimizer = optax.chain(optimizer, optax.scale(rate / method.learning_rate(posterior)))
    return fit(
        posterior,
        (data.inputs, data.targets),
        likelihood=data.task.likelihood,
        key=key,
        optimizer=optimizer,
        steps=steps,
        batch_size=batch_size,
        validation=validation and (validation.inputs, validation.targets),
        report=report,
        checkpoint=checkpoint,
        mesh=mesh,
        accumulate=training.accumulate,
        remat=training.remat,
    )


def _frozen_layers(posterior: Posterior) -> int:
    """How many of the lowest layers neither train nor carry noise."""
    method: Any = posterior.method
    if getattr(method, "adversarial", None):  # which perturbs the embeddings
        return 0
    depth = len(posterior.graph.outline().layers)
    paths = [name.split(".") for name in {*posterior.own, *method.weights(posterior)}]
    return min(int(p[1]) if p[0] == "layers" else depth if p[0] == "output" else 0 for p in paths)


def _encode(base: LanguageModel | Encoder, task: Task, row: Row) -> Any:
    if isinstance(base, Encoder):
        if str(row["label"]) not in map(str, task.labels):
            raise InputError(f"No training row has the label {row['label']!r:.60}.")
        return encode_text(base, row)
    prompt = make_prompt(base, row, task.pose(Options()))
    if task.kind == "choices":
        replies = encode_choices(prompt, row["choices"])
        return Example(prompt.ids, tuple(reply.given or () for reply in replies), row["label"])
    answer = row["answers"][0]
    if stops := [stop for stop in prompt.stop if stop in answer]:
        raise InputError(
            f"The answer holds {stops[0]!r}, at which generation would stop. Remove it, or give "
            "another stop string."
        )
    return Example(prompt.ids, (prompt.given(answer).given or (),))
