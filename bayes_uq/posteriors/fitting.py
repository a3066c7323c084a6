"""`fit`: the training loop, with progress, validation and checkpoints."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from bayes_uq.checks import check_positive
from bayes_uq.devices.hosts import is_first, on_first
from bayes_uq.devices.memory import check_program
from bayes_uq.devices.mesh import MeshLike, put, to_host
from bayes_uq.errors import InputError
from bayes_uq.posteriors.batches import Arrays, AtTargets, Stream, as_batches, count, select_rows
from bayes_uq.posteriors.checkpoints import Checkpoint
from bayes_uq.posteriors.likelihoods import next_token, token_tags
from bayes_uq.posteriors.posterior import Posterior
from bayes_uq.posteriors.subspace import LARGE_MODEL
from bayes_uq.posteriors.training import Loss, Problem, State, advance, finish, init, resolve_loss

CHUNK = 250  # steps that a small model takes on the device between visits to the host
_REMEDY = (
    "Raise accumulate, turn on remat, use fewer members, or split the model over more devices "
    "with a mesh such as model=4."
)


def fit(
    posterior: Posterior,
    data: Any,
    *,
    likelihood: Loss,
    key: PRNGKeyArray,
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int = 32,
    size: int | None = None,
    validation: Any = None,
    report: Callable[[dict[str, float]], Any] | None = None,
    report_every: int | None = None,
    checkpoint: str | Path | None = None,
    checkpoint_seconds: float = 60,
    progress: bool = True,
    mesh: MeshLike = None,
    accumulate: int = 1,
    remat: bool = False,
) -> Posterior:
    """Fit a posterior by minimising `mean NLL + (KL or -log prior) / N`. The one given is kept.

    Args:
        data: A tuple `(inputs, targets)` of arrays, where `inputs` may be a pytree and a tuple is
            the model's arguments; or a list or other iterable of such batches.
        likelihood: Such as `bq.categorical()` or `"categorical"`, or any `loss(model, batch)` that
            gives a batch's mean negative log-likelihood.
        optimizer: Any optax optimiser. By default Adam, at a rate chosen by the method.
        steps: How long to train, unless `epochs` says so. By default 2,000.
        batch_size: For data given as arrays.
        size: `N`. By default the examples, or target tokens, are counted.
        validation: Data in either form, on which the centre's mean NLL is measured at each report.
        report: Called with `step`, the mean `loss` since the last call, and `validation_nll`.
        report_every: Steps between reports. By default a tenth of the run.
        checkpoint: A file, written every `checkpoint_seconds` and at the end. If it exists, the
            run resumes from it, to the result that it would have had.
        progress: Show a bar on standard error, if that is a terminal.
        mesh: Such as "data=2,model=2": `data` spreads members, chains or rows, and `model` the
            weights. By default the devices that the model was placed on, or else all.
        accumulate: Take each batch in at least this many parts, one after another, to save memory.
        remat: Compute each block's activations again for the gradient, instead of keeping them.

    Examples:
        >>> import bayes_uq as bq
        >>> from flax import nnx
        >>> posterior = bq.wrap(nnx.Linear(1, 2, rngs=nnx.Rngs(0)), bq.deep_ensemble(3))
        >>> x, y = jnp.array([[-1.0], [1.0]]), jnp.array([1, 0])
        >>> posterior = bq.fit(posterior, (x, y), likelihood="categorical", key=jax.random.key(0))
        >>> posterior(x).argmax(-1).tolist()
        [1, 0]
    """
    if not isinstance(posterior, Posterior):
        raise InputError("fit takes a posterior. Make one with bq.wrap(model, method).")
    if steps is not None and epochs is not None:
        raise InputError("Give steps or epochs, not both.")
    check_positive(batch_size=batch_size, epochs=epochs, report_every=report_every)
    loss, method = resolve_loss(likelihood), posterior.method
    narrow = loss == next_token() and AtTargets.can_run(posterior.graph.outline())
    loss = token_tags() if narrow else loss
    batched = partial(as_batches, batch_size=batch_size, loss=loss, narrow=narrow)
    batches, held_out = batched(data), None if validation is None else batched(validation)
    steps = method.steps(steps if epochs is None else batches.steps_in(epochs))
    size = batches.size if size is None else size
    options: Any = {"optimizer": optimizer, "mesh": mesh, "accumulate": accumulate, "remat": remat}
    problem, state = init(posterior, loss, size=size, steps=steps, key=key, **options)
    saved = None if checkpoint is None else Checkpoint(checkpoint, problem, state, batches)
    # Steps overwrite the state in place, so it must share no array with the user's model.
    if saved is not None:
        state = problem.spread(saved.resume(state), put)
    elif problem.mesh is None:  # spreading has copied it
        state = jax.device_put(state, may_alias=False)
    done, every = int(state.step), report_every or max(steps // 10, 1)
    run = _runner(problem, state, batches)
    total, since, saved_at, shown = 0.0, done, time.monotonic(), ""
    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[s]}")
    hidden = not (progress and console.is_terminal and is_first())
    with Progress(*columns, console=console, disable=hidden, redirect_stdout=False) as bar:
        task = bar.add_task("Fitting", total=steps, completed=done, s="")
        while done < steps:
            stop = min(steps, (done // every + 1) * every)
            state, losses = run(state, done, stop - done)
            before, done, total = done, int(state.step), total + float(losses)
            if not np.isfinite(total):
                raise _not_finite(done)
            if done == stop:
                figures = {"loss": total / (done - since)}
                if held_out is not None:
                    figures["validation_nll"] = _validate(problem, state, held_out)
                shown = "".join(f"  {k} {v:.4g}" for k, v in figures.items() if k != "loss")
                if report is not None:
                    report({"step": done} | figures)
                total, since = 0.0, done
            bar.update(task, completed=done, s=f"loss {losses / (done - before):.4g}{shown}")
            due = done == steps or time.monotonic() - saved_at >= checkpoint_seconds
            if saved and on_first(partial(bool, due)):  # clocks differ, and all must take part
                saved.write(state)
                saved_at = time.monotonic()
    if not all(_finite(leaf) for leaf in jax.tree.leaves(state.trainable)):
        raise _not_finite(done)
    fitted = finish(problem, state, batches)
    return replace(fitted, likelihood=next_token()) if narrow else fitted


def _runner(
    problem: Problem, state: State, batches: Arrays | Stream
) -> Callable[[State, int, int], tuple[State, float]]:
    """`run(state, done, limit)` takes from 1 to `limit` steps, and sums their losses."""
    method, unchecked = problem.posterior.method, True

    def one_step(state: State, batch: PyTree, axis: int | None) -> tuple[State, float]:
        nonlocal unchecked
        arguments = problem, state, problem.deal(batch, axis, put), axis
        if unchecked:
            check_program(partial(_one_step.lower, *arguments), "A training step", _REMEDY)
        unchecked = False
        return _one_step(*arguments)

    if isinstance(batches, Stream):
        if method.bagging:
            raise InputError("Bagging resamples rows, so give the data as (inputs, targets).")
        stream = islice(batches.forever(), int(state.step), None)
        return lambda state, *_: one_step(state, next(stream), None)

    seeds = to_host(jax.random.key_data(state.key.reshape(-1))).tolist()

    def indices(done: int, steps: int) -> Int[np.ndarray, "steps *replicas batch"]:
        rows = [batches.indices(seed, done, steps, bagging=method.bagging) for seed in seeds]
        return rows[0] if method.replicas is None else np.stack(rows, axis=1)

    # Out of a loop, XLA would hoist float32 copies of a large model's frozen weights.
    if sum(weight.size for weight in problem.posterior.shared.values()) >= LARGE_MODEL:
        return lambda state, done, _: one_step(
            state, select_rows(batches.data, indices(done, 1)[0]), 0
        )
    data = put(batches.data, problem.mesh)

    def run(state: State, done: int, limit: int) -> tuple[State, float]:
        return _many_steps(problem, state, data, indices(done, CHUNK), min(limit, CHUNK))

    return run


@partial(jax.jit, donate_argnums=1, static_argnums=3)
def _one_step(
    problem: Problem, state: State, batch: PyTree, batch_axis: int | None
) -> tuple[State, Float[Array, ""]]:
    return advance(problem, state, batch, batch_axis=batch_axis)


@partial(jax.jit, donate_argnums=1)
def _many_steps(
    problem: Problem, state: State, data: PyTree, rows: Int[Array, "chunk ..."], steps: int
) -> tuple[State, Float[Array, ""]]:
    first = state.step

    def body(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, total = carry
        batch = select_rows(data, rows[state.step - first])
        state, loss = advance(problem, state, batch, batch_axis=0)
        return state, total + loss

    def unfinished(carry: tuple[State, Array]) -> Array:
        return (carry[0].step < first + steps) & jnp.isfinite(carry[1])

    state, total = jax.lax.while_loop(unfinished, body, (state, jnp.float32(0)))
    return problem.spread(state), total  # as it came, or the next call would compile again


def _validate(problem: Problem, state: State, batches: Arrays | Stream) -> float:
    posterior = problem.posterior.method.collect(problem, state)
    parts = [(_centre_nll(problem, posterior, b), count(problem.loss, b)) for b in batches]
    if not sum(terms for _, terms in parts):
        raise InputError("The validation data has no targets.")
    return float(np.average([nll for nll, _ in parts], weights=[terms for _, terms in parts]))


@jax.jit
def _centre_nll(problem: Problem, posterior: Posterior, batch: PyTree) -> Float[Array, ""]:
    return problem.score(posterior.module(), batch, posterior.shared | posterior.centre)


def _finite(array: Array) -> bool:
    return bool((np if array.is_fully_addressable else jnp).isfinite(array).all())  # jnp compiles


def _not_finite(step: int) -> InputError:
    return InputError(
        f"The loss or the weights stopped being finite at step {step}. Check that the inputs are "
        "finite and that every label is in range (from 0 to classes - 1), then try a lower "
        "learning rate or step size."
    )
