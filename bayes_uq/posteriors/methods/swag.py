"""SWAG (Maddox et al. 2019): a Gaussian fitted to the optimiser's path."""

from __future__ import annotations  # JAX would evaluate those that name unimported types

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from bayes_uq.checks import check_positive
from bayes_uq.errors import InputError
from bayes_uq.layers.graph import Weights
from bayes_uq.layers.sampling import normal_like
from bayes_uq.posteriors.posterior import Posterior
from bayes_uq.posteriors.subspace import Placement, Subspace

if TYPE_CHECKING:
    import optax

    from bayes_uq.posteriors.training import Problem, State


@dataclass(frozen=True, kw_only=True)
class SWAG(Subspace):
    """See `swag`. Its `params` are the iterates' `count`, `mean`, `variance` and `deviations`."""

    iterates: int = 40
    columns: int = 20

    def attach(self, model: nnx.Module, key: PRNGKeyArray) -> tuple[nnx.Module, PyTree]:
        model = self.place(model, key)
        return model, no_moments(self.initial(model), columns=0)

    def draw(self, params: PyTree, key: PRNGKeyArray, index: Int[Array, ""]) -> Weights:
        columns = len(next(iter(params["deviations"].values())))
        filled = jnp.minimum(params["count"], columns)
        like = params["mean"], jnp.zeros(columns)
        # One `mix` for all layers, which is what correlates them.
        noise, mix = normal_like(jax.random.fold_in(key, index), like)
        mix /= jnp.sqrt(2 * jnp.maximum(filled - 1, 1))
        return {
            name: mean
            + jnp.sqrt(params["variance"][name] / 2) * noise[name]
            + jnp.tensordot(mix, params["deviations"][name], 1, precision="highest")
            for name, mean in params["mean"].items()
        }

    def centre(self, params: PyTree) -> Weights:
        return params["mean"]

    def optimizer(self, posterior: Posterior, steps: int) -> optax.GradientTransformation:
        import optax

        rate = self.learning_rate(posterior)  # it must not decay to zero, or there is no spread
        return optax.adam(optax.cosine_decay_schedule(rate, max(steps // 2, 1), alpha=0.5))

    def start(
        self, problem: Problem, key: PRNGKeyArray, replica: Int[Array, ""]
    ) -> tuple[Weights, PyTree]:
        if problem.steps < 4:
            raise InputError("SWAG records the second half of a run, so it needs at least 4 steps.")
        weights = self.weights(problem.posterior)
        return weights, no_moments(weights, min(self.columns, self.iterates, problem.steps // 2))

    def update(
        self, problem: Problem, state: State, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[State, Float[Array, ""]]:
        state, loss, _ = problem.descend(state, batch, key)
        iterates = min(self.iterates, problem.steps // 2)
        gap, left = problem.steps // 2 // iterates, problem.steps - 1 - state.step
        due = (left % gap == 0) & (left >= 0) & (left < gap * iterates)
        moments = jax.lax.cond(due, record, lambda kept, _: kept, state.extra, state.trainable)
        return state._replace(extra=moments), loss

    def collect(self, problem: Problem, state: State) -> Posterior:
        moments = state.extra if state.extra["count"] else state.extra | {"mean": state.trainable}
        return problem.posterior.updated(shared=state.buffers, params=moments)

    def finish(
        self, problem: Problem, posterior: Posterior, batches: Iterable[PyTree], key: PRNGKeyArray
    ) -> Posterior:
        if not any(variance.any() for variance in posterior.params["variance"].values()):
            warnings.warn("SWAG's iterates are all alike. Keep the rate above zero.", stacklevel=4)
        return posterior


def no_moments(weights: Weights, columns: int) -> PyTree:
    """The moments before any iterate, centred on `weights`."""
    return {
        "count": jnp.int32(0),
        "mean": weights,
        "variance": jax.tree.map(jnp.zeros_like, weights),
        "deviations": jax.tree.map(lambda w: jnp.zeros((columns, *w.shape), w.dtype), weights),
    }


def record(moments: PyTree, weights: Weights) -> PyTree:
    """Add an iterate by Welford's update, since `E[w²] - E[w]²` cancels in float32."""
    count, mean, variance, deviations = moments["count"] + 1, {}, {}, {}
    for name, weight in weights.items():
        before = jnp.where(count == 1, weight, moments["mean"][name])
        mean[name] = before + (weight - before) / count
        old, columns = moments["variance"][name], moments["deviations"][name]
        variance[name] = old + ((weight - before) * (weight - mean[name]) - old) / count
        deviations[name] = columns.at[(count - 1) % len(columns)].set(weight - mean[name])
    return {"count": count, "mean": mean, "variance": variance, "deviations": deviations}


def swag(*, iterates: int = 40, columns: int = 20, **placement: Unpack[Placement]) -> SWAG:
    """A member is `mean + sqrt(variance / 2) ε + D ε' / sqrt(2 (K - 1))`.

    The spread follows the learning rate and the batch size, so keep the rate constant over the
    second half of the run, as the default optimiser does.

    Args:
        iterates: How many to record, evenly over the second half of the steps.
        columns: `K`, how many of the last deviations from the running mean form `D`.
        placement: Which weights; see `Subspace`.
    """
    check_positive(iterates=iterates, columns=columns)
    return SWAG(iterates=iterates, columns=columns, **placement)
