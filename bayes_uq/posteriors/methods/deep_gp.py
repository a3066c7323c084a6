"""Sparse variational GPs (Hensman et al. 2013) and deep GPs (Salimbeni and Deisenroth 2017)."""

from __future__ import annotations  # JAX would evaluate those that name unimported types

from dataclasses import dataclass
from typing import TYPE_CHECKING, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from bayes_uq.checks import check_positive
from bayes_uq.errors import InputError
from bayes_uq.layers.gp_heads import DeepGPHead
from bayes_uq.layers.graph import Weights, join_path
from bayes_uq.posteriors.features import layer_at
from bayes_uq.posteriors.gp_head import SAMPLE, WithGPHead, current, find_head, gp_path
from bayes_uq.posteriors.subspace import Placement

if TYPE_CHECKING:
    from bayes_uq.posteriors.training import Problem, State

WIDTH = 32
MOST_ENTRIES = 10**8  # in one layer's covariance factors


@dataclass(frozen=True, kw_only=True)
class DeepGP(WithGPHead):
    """See `deep_gp`. The layers hold the distribution, so `params` only says where they are."""

    layers: int = 2
    inducing: int = 100
    width: int | None = None

    def new_head(self, inputs: int, outputs: int, key: PRNGKeyArray) -> DeepGPHead:
        if outputs * self.inducing**2 > MOST_ENTRIES:
            raise InputError(
                f"A deep GP keeps a {self.inducing} by {self.inducing} matrix for each of the "
                f"head's {outputs} outputs, which is too much. Lower inducing=, or use bq.sngp()."
            )
        width = self.width or min(max(WIDTH, outputs), SAMPLE)
        return DeepGPHead(inputs, outputs, layers=self.layers, inducing=self.inducing, width=width)

    def attach(self, model: nnx.Module, key: PRNGKeyArray) -> tuple[nnx.Module, Weights]:
        model = self.place(model, key)
        return model, {find_head(model): jnp.ones((), jnp.float32)}

    def draw(self, params: Weights, key: PRNGKeyArray, index: Int[Array, ""]) -> Weights:
        ((path, sign),) = params.items()
        bits = jax.random.bits(jax.random.fold_in(key, index), (2,), jnp.uint32)
        return {join_path(path, "key"): bits, join_path(path, "sign"): sign}

    def objective(
        self, problem: Problem, trainable: Weights, state: State, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Weights]:
        """`-ELBO / N`. Opposite draws of the last layer cancel most of the gradient's noise."""
        posterior, path = problem.posterior, gp_path(problem.posterior.graph)
        weights = current(state, trainable) | {join_path(path, "key"): jax.random.key_data(key)}
        # Only the last layer's sum depends on the sign, so all before it runs once.
        nll, buffers = jax.vmap(
            lambda sign: problem.nll(weights | {join_path(path, "sign"): sign}, batch)
        )(jnp.array([1, -1], jnp.float32))
        kl = layer_at(posterior.module(weights), path).kl()
        loss = nll.mean() + kl / problem.size + self.penalty(problem, trainable)
        return loss, {name: both[0] for name, both in buffers.items()}


def deep_gp(
    layers: int = 2,
    *,
    inducing: int = 100,
    width: int | None = None,
    **placement: Unpack[Placement],
) -> DeepGP:
    """A deep GP in place of the model's head. One layer is the sparse variational GP.

    For a GP alone, wrap `nnx.Linear(inputs, outputs)`, of which only the sizes count. A member is
    one function drawn from the posterior, the same on any batch. Kernels and inducing inputs are
    learned with the evidence lower bound.

    Args:
        inducing: How many inducing inputs each layer has. A step's cost grows with the square.
        width: Of the hidden layers. Wider inputs are projected on this many principal components.
            By default 32, or the number of outputs if that is more.
        placement: What trains with the GP: by default every weight, with `rank=` adapters, and
            with `on="head"` nothing. `head=` names the layer to replace. See `Subspace`.

    Examples:
        >>> import bayes_uq as bq
        >>> posterior = bq.wrap(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), bq.deep_gp(1, inducing=4))
        >>> bq.predict(posterior, jnp.ones((5, 2)), key=jax.random.key(0), members=4).shape
        (4, 5, 3)
    """
    check_positive(layers=layers, inducing=inducing, width=width)
    if max(inducing, width or 0) > SAMPLE:
        raise InputError(f"inducing and width can be at most {SAMPLE}.")
    return DeepGP(layers=layers, inducing=inducing, width=width, **placement)
