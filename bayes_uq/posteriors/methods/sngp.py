"""The spectral-normalised neural Gaussian process (Liu et al. 2020)."""

from __future__ import annotations  # JAX would evaluate those that name unimported types

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from bayes_uq.checks import check_positive
from bayes_uq.devices.mesh import to_host
from bayes_uq.errors import InputError
from bayes_uq.layers.gp_heads import RandomFeatureHead
from bayes_uq.layers.graph import Graph, Weights, join_path, modules
from bayes_uq.layers.projection import LINEAR_LAYERS, feature_shapes
from bayes_uq.layers.sampling import normals
from bayes_uq.layers.select import select
from bayes_uq.layers.sparse_gp import dot
from bayes_uq.layers.spectral import bound_norm, power_iteration
from bayes_uq.posteriors.features import layer_at
from bayes_uq.posteriors.gp_head import WithGPHead, current, find_head, gp_path, head_inputs
from bayes_uq.posteriors.likelihoods import Categorical, Gaussian
from bayes_uq.posteriors.posterior import Posterior
from bayes_uq.posteriors.subspace import Placement

if TYPE_CHECKING:
    from bayes_uq.posteriors.training import Problem, State

FIRST_ITERATIONS = 50


@dataclass(frozen=True, kw_only=True)
class SNGP(WithGPHead):
    """See `sngp`. Its `params` are the head's `mean` kernel and a `root` of its covariance."""

    features: int = 1024
    length_scale: float = 1.0
    ridge: float = 0.1
    bound: float | None = None
    bounded: str | tuple[str, ...] | None = None

    def new_head(self, inputs: int, outputs: int, key: PRNGKeyArray) -> RandomFeatureHead:
        length = self.length_scale * math.sqrt(inputs)
        return RandomFeatureHead(inputs, outputs, features=self.features, length=length, key=key)

    def attach(self, model: nnx.Module, key: PRNGKeyArray) -> tuple[nnx.Module, PyTree]:
        model = self.place(model, key)
        if not self.kernels(model) and (self.bound is not None or self.bounded is not None):
            raise InputError(
                "The bound acts on kernels that train, and none of those chosen does. Drop bound= "
                "and bounded=, or train them in full: without rank= and on=."
            )
        path = find_head(model)
        mean = {join_path(path, "kernel"): layer_at(model, path).kernel[...]}
        return model, {"mean": mean, "root": jnp.eye(self.features) * self.ridge**-0.5}

    def kernels(self, placed: nnx.Module) -> dict[str, tuple[int, int]]:
        """The kernels to bound, each with its shape as a matrix."""
        layers = modules(placed, LINEAR_LAYERS)
        trained, shapes = self.pick(placed), {}
        for path, layer in (select(placed, self.bounded) if self.bounded else layers).items():
            if (name := join_path(path, "kernel")) in trained:
                inputs, outputs = feature_shapes(layer)
                shapes[name] = math.prod(inputs), math.prod(outputs)
        return shapes

    def draw(self, params: PyTree, key: PRNGKeyArray, index: Int[Array, ""]) -> Weights:
        ((name, mean),) = params["mean"].items()
        noise = normals(jax.random.fold_in(key, index), mean.shape)
        return {name: mean + dot(params["root"], noise)}

    def centre(self, params: PyTree) -> Weights:
        return params["mean"]

    def start(
        self, problem: Problem, key: PRNGKeyArray, replica: Int[Array, ""]
    ) -> tuple[Weights, PyTree]:
        weights, extra = super().start(problem, key, replica)
        matrices = self._matrices(problem, weights)

        def iterate(_: int, guesses: PyTree) -> PyTree:
            return {name: power_iteration(m, guesses[name][0]) for name, m in matrices.items()}

        noise = normals(key, (max((m.shape[1] for m in matrices.values()), default=0),))
        guesses = {name: (noise[: m.shape[1]], jnp.float32(0)) for name, m in matrices.items()}
        guesses = jax.lax.fori_loop(0, FIRST_ITERATIONS, iterate, guesses)
        # A kernel that starts at zero has no norm to be held to.
        spectra = {
            name: (vector, jnp.float32(self.bound or jnp.where(norm > 0, norm, jnp.inf)))
            for name, (vector, norm) in guesses.items()
        }
        return self._bound(problem, weights, extra | {"spectra": spectra})

    def objective(
        self, problem: Problem, trainable: Weights, state: State, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Weights]:
        nll, buffers = problem.nll(current(state, trainable), batch)
        (name,) = problem.posterior.centre
        prior = self.ridge * jnp.sum(trainable[name] ** 2) / (2 * problem.size)
        return nll + prior + self.penalty(problem, trainable), buffers

    def train(
        self, problem: Problem, state: State, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[State, Float[Array, ""]]:
        state, loss = super().train(problem, state, batch, key)
        trainable, extra = self._bound(problem, state.trainable, state.extra)
        return state._replace(trainable=trainable, extra=extra), loss

    def collect(self, problem: Problem, state: State) -> Posterior:
        posterior = super().collect(problem, state)
        mean = {name: state.trainable[name] for name in posterior.centre}
        return posterior.updated(params=posterior.params | {"mean": mean})

    def finish(
        self, problem: Problem, posterior: Posterior, batches: Iterable[PyTree], key: PRNGKeyArray
    ) -> Posterior:
        """One pass for the precision, on the final features. In float32 it would lose the ridge."""
        precision, rows = self.ridge * np.eye(self.features), 0
        for batch in batches:
            features = np.asarray(to_host(_weighted_features(problem, posterior, batch)), float)
            precision += features.T @ features
            rows += len(features)
        if not rows:
            raise InputError("SNGP ends with a pass over the data, so give finish the batches.")
        root = np.linalg.inv(np.linalg.cholesky(precision)).T
        return posterior.updated(params=posterior.params | {"root": jnp.asarray(root, jnp.float32)})

    def _matrices(self, problem: Problem, weights: Weights) -> Weights:
        # A kernel with two axes is left alone, since it may be stored as [out, in].
        return {
            name: weights[name] if weights[name].ndim == 2 else weights[name].reshape(shape)
            for name, shape in _kernels(self, problem.posterior.graph).items()
        }

    def _bound(self, problem: Problem, weights: Weights, extra: PyTree) -> tuple[Weights, PyTree]:
        weights, spectra = dict(weights), {}
        for name, matrix in self._matrices(problem, weights).items():
            vector, bound = extra["spectra"][name]
            matrix, vector = bound_norm(matrix, vector, bound)
            weights[name], spectra[name] = matrix.reshape(weights[name].shape), (vector, bound)
        return weights, extra | {"spectra": spectra}


def sngp(
    *,
    features: int = 1024,
    length_scale: float = 1.0,
    ridge: float = 0.1,
    bound: float | None = None,
    bounded: str | Iterable[str] | None = None,
    **placement: Unpack[Placement],
) -> SNGP:
    """A random-feature GP in place of the head, on a network whose kernels are kept bounded.

    A member's head is drawn from `N(β, P⁻¹)`, with `P = ridge I + Σ c φ φᵀ` over the training
    rows. In regression `c = 1 / σ²`; otherwise `c = 1`, as in the authors' code.

    Args:
        features: How many random features.
        length_scale: Of the RBF kernel, in units of the inputs' root mean squared distance from
            their mean.
        ridge: The prior's precision. Far from the data an output has variance `1 / ridge`.
        bound: The largest singular value allowed, enforced after each step. By default each
            kernel's own at the start, which leaves a pretrained model intact.
        bounded: Patterns for the linear layers to bound. By default all whose kernels train.
        placement: What trains with the GP: by default every weight, with `rank=` adapters, which
            are not bounded, and with `on="head"` nothing. See `Subspace`.

    Examples:
        >>> import bayes_uq as bq
        >>> posterior = bq.wrap(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), bq.sngp(features=16))
        >>> bq.predict(posterior, jnp.ones((5, 2)), key=jax.random.key(0), members=4).shape
        (4, 5, 3)
    """
    check_positive(features=features, length_scale=length_scale, ridge=ridge, bound=bound)
    if callable(bounded):
        raise InputError("bounded= takes a pattern or a list of patterns, not a function.")
    return SNGP(
        features=features,
        length_scale=length_scale,
        ridge=ridge,
        bound=bound,
        bounded=bounded if bounded is None or isinstance(bounded, str) else tuple(bounded),
        **placement,
    )


@lru_cache(maxsize=64)
def _kernels(method: SNGP, graph: Graph) -> dict[str, tuple[int, int]]:
    return method.kernels(graph.outline())


@jax.jit
def _weighted_features(
    problem: Problem, posterior: Posterior, batch: PyTree
) -> Float[Array, "rows features"]:
    """`sqrt(c) φ` for each row that the head reads; `c` is 0 on a token that is skipped."""
    weights, loss = posterior.shared | posterior.centre, problem.loss
    x, _ = head_inputs(problem, weights, batch)
    head = layer_at(posterior.module(), gp_path(posterior.graph))
    features, outputs = head.features(x), head(x)
    if isinstance(loss, Gaussian):
        return features * jnp.sqrt(jnp.mean(1 / loss.moments(outputs, weights)[1], 1))[:, None]
    if isinstance(loss, Categorical) and loss.per_token:
        targets = batch[1]
        if targets.size != len(x):
            raise InputError("SNGP needs a head that reads one row for each target token.")
        counted = loss.nll(jnp.zeros((*targets.shape, outputs.shape[1])), targets, weights) > 0
        return features * counted.reshape(-1, 1)
    return features
