"""What the deep GP and SNGP share: a GP in place of the head, adapted to the first batches."""

from __future__ import annotations  # JAX would evaluate those that name unimported types

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from bayes_uq.errors import InputError
from bayes_uq.layers.gp_heads import GPHead
from bayes_uq.layers.graph import Graph, Weights, join_path, modules, split, variables
from bayes_uq.layers.projection import feature_shapes
from bayes_uq.layers.select import intercept, replace_layers
from bayes_uq.posteriors.features import layer_at
from bayes_uq.posteriors.likelihoods import LOG_STD, PREFIX
from bayes_uq.posteriors.posterior import Posterior
from bayes_uq.posteriors.subspace import Subspace

if TYPE_CHECKING:
    import optax

    from bayes_uq.posteriors.training import Problem, State

SAMPLE = 1024  # rows that the head adapts to
HEAD_RATE = 1e-2
NOISE_STD = 0.1  # from a learned noise of 1, a GP may explain standardised targets as noise alone


@dataclass(frozen=True, kw_only=True)
class WithGPHead(Subspace):
    """A method whose randomness is all in the head. `Subspace` says what else trains, to a point.

    The first steps, a tenth at most, train nothing: they gather a sample of the head's inputs in
    `state.extra`, from which the head takes its scale. So a loop of the user's own works too.
    """

    @abstractmethod
    def new_head(self, inputs: int, outputs: int, key: PRNGKeyArray) -> GPHead:
        """The GP that replaces a linear layer of this size."""

    def place(self, model: nnx.Module, key: PRNGKeyArray, **lora: Any) -> nnx.Module:
        """The model with the GP and any adapters. The old head's weights are dropped."""
        path = self.last_layer(model)
        inputs, outputs = feature_shapes(layer_at(model, path))
        if len(inputs) != 1 or len(outputs) != 1:
            raise InputError(f"A GP head reads and writes one axis, and {path!r} has more.")
        head_key, key = jax.random.split(key)
        head = self.new_head(inputs[0], outputs[0], head_key)
        model = replace_layers(model, [path], lambda *_: head)
        return model if self.on == "head" else super().place(model, key, **lora)

    def pick(self, placed: nnx.Module) -> dict[str, nnx.Variable]:
        path = find_head(placed)
        own = variables(layer_at(placed, path))
        head = {join_path(path, name): v for name, v in own.items() if isinstance(v, nnx.Param)}
        return dict(head) if self.on == "head" else super().pick(placed) | head

    def prior_mean(self, posterior: Posterior) -> dict[str, Array | float]:
        head = _head_names(posterior.graph)  # which has a prior of its own
        return {n: mean for n, mean in super().prior_mean(posterior).items() if n not in head}

    def optimizer(self, posterior: Posterior, steps: int) -> optax.GradientTransformation:
        import optax

        head, body = _head_names(posterior.graph), self.learning_rate(posterior)

        def speed_up(updates: Weights, _: Any) -> Weights:
            fast = {n: u for n, u in updates.items() if n in head or n.startswith(PREFIX)}
            return updates | {name: update * (HEAD_RATE / body) for name, update in fast.items()}

        return optax.chain(super().optimizer(posterior, steps), optax.stateless(speed_up))

    def start(
        self, problem: Problem, key: PRNGKeyArray, replica: Int[Array, ""]
    ) -> tuple[Weights, PyTree]:
        posterior, weights = problem.posterior, self.weights(problem.posterior)
        fixed = {n: posterior.shared[n] for n in _head_names(posterior.graph) if n not in weights}
        inputs = fixed[join_path(gp_path(posterior.graph), "centre")]
        sample = jnp.zeros((SAMPLE, len(inputs)), jnp.float32)
        return weights, {"fixed": fixed, "sample": sample, "seen": jnp.int32(0)}

    def update(
        self, problem: Problem, state: State, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[State, Float[Array, ""]]:
        adapted = state.extra["fixed"][join_path(gp_path(problem.posterior.graph), "adapted")]
        return jax.lax.cond(
            adapted,
            lambda: self.train(problem, state, batch, key),
            lambda: _gather(problem, state, batch),
        )

    def train(
        self, problem: Problem, state: State, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[State, Float[Array, ""]]:
        """One step, once the head is adapted."""
        return problem.descend(state, batch, key)[:2]

    def collect(self, problem: Problem, state: State) -> Posterior:
        return problem.posterior.updated(shared=current(state, state.trainable))


def current(state: State, trainable: Weights) -> Weights:
    """Every weight that fitting has changed."""
    return state.buffers | state.extra["fixed"] | trainable


def find_head(placed: nnx.Module) -> str:
    """The path of the GP."""
    return next(iter(modules(placed, GPHead)))


@lru_cache(maxsize=64)
def gp_path(graph: Graph) -> str:
    """The path of the GP."""
    return find_head(graph.outline())


def head_inputs(
    problem: Problem, weights: Weights, batch: PyTree
) -> tuple[Float[Array, "rows inputs"], Float[Array, ""]]:
    """What the head reads on a batch, and the loss with the head at its prior mean, zero."""
    seen = []

    def note(head: GPHead, x: Array) -> Array:
        seen.append(x.reshape(-1, head.in_features).astype(jnp.float32))
        return jnp.zeros((*x.shape[:-1], head.out_features), jnp.float32)

    path = gp_path(problem.posterior.graph)
    loss = problem.score(intercept(problem.posterior.module(weights), path, note), batch, weights)
    if not seen:
        raise InputError(f"The model never calls {path!r}. Name its last layer with head=.")
    return jnp.concatenate(seen), loss


def _gather(problem: Problem, state: State, batch: PyTree) -> tuple[State, Float[Array, ""]]:
    """Add a batch to the sample, and adapt the head if that is enough."""
    weights, path = current(state, state.trainable), gp_path(problem.posterior.graph)
    x, loss = head_inputs(problem, weights, batch)
    x, seen = x[:: math.ceil(len(x) / SAMPLE)], state.extra["seen"]
    sample = state.extra["sample"].at[seen + jnp.arange(len(x))].set(x, mode="drop")
    seen += len(x)
    state = state._replace(extra=state.extra | {"sample": sample, "seen": seen})

    def adapt() -> State:
        head = layer_at(problem.posterior.module(weights), path)
        head.adapt(sample[jnp.arange(SAMPLE) % seen], by_column=not path)
        new = {join_path(path, name): value for name, value in split(head)[1].items()}
        new[LOG_STD] = jnp.log(jnp.float32(NOISE_STD))
        trainable, fixed = (
            {name: new.get(name, old) for name, old in part.items()}
            for part in (state.trainable, state.extra["fixed"])
        )
        return state._replace(trainable=trainable, extra=state.extra | {"fixed": fixed})

    enough = (seen >= jnp.minimum(SAMPLE, problem.size)) | (state.step + 1 >= problem.steps // 10)
    return jax.lax.cond(enough, adapt, lambda: state), loss


@lru_cache(maxsize=64)
def _head_names(graph: Graph) -> tuple[str, ...]:
    path = gp_path(graph)
    return tuple(join_path(path, name) for name in variables(layer_at(graph.outline(), path)))
