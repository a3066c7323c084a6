"""BatchEnsemble (Wen et al. 2020), and its form for language models (Arteaga et al. 2024)."""

from __future__ import annotations  # JAX would evaluate those that name unimported types

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from bayes_uq.checks import check_positive
from bayes_uq.errors import InputError
from bayes_uq.layers.graph import Weights, parameters, variables
from bayes_uq.layers.rank_one import FastWeight
from bayes_uq.posteriors.ensemble import Ensemble
from bayes_uq.posteriors.posterior import Posterior
from bayes_uq.posteriors.subspace import On, Placement, Subspace

if TYPE_CHECKING:
    from bayes_uq.posteriors.training import Problem, State


@dataclass(frozen=True, kw_only=True)
class BatchEnsemble(Ensemble):
    """See `batch_ensemble`. Its `params` are the fast weights, stacked."""

    on: On = "rank_one"
    members: int = 4

    def attach(self, model: nnx.Module, key: PRNGKeyArray) -> tuple[nnx.Module, Weights]:
        model = self.place(model, key)
        shapes = {n: v.shape for n, v in variables(model).items() if isinstance(v, FastWeight)}
        fast = {}
        for number, (name, shape) in enumerate(shapes.items()):
            own_key, stacked = jax.random.fold_in(key, len(shapes) + number), (self.members, *shape)
            if name.endswith("shift"):
                fast[name] = jnp.zeros(stacked)
            elif self.pretrained:  # at exactly one, members would never separate
                fan_in = math.prod(shapes[name[:-1] + "r"])
                fast[name] = jax.random.normal(own_key, stacked) * min((2 / fan_in) ** 0.5, 0.25)
            else:
                fast[name] = jax.random.rademacher(own_key, stacked, jnp.float32) - 1
        return model, fast

    def pick(self, placed: nnx.Module) -> dict[str, nnx.Variable]:
        return parameters(placed) if self.rank is None else super().pick(placed)

    @property
    def updates_state(self) -> bool:
        return self.rank is None

    def start(
        self, problem: Problem, key: PRNGKeyArray, replica: Int[Array, ""]
    ) -> tuple[Weights, None]:
        return self.weights(problem.posterior) | problem.posterior.params, None

    def objective(
        self, problem: Problem, trainable: Weights, state: State, batch: PyTree, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], Weights]:
        def one(fast: Weights) -> tuple[Array, Weights]:
            return Subspace.objective(self, problem, trainable | fast, state, batch, key)

        # The mean of the members' losses: the loss of their mean would let them compensate.
        losses, buffers = jax.vmap(one)(
            {name: trainable[name] for name in problem.posterior.params}
        )
        return losses.mean(), jax.tree.map(lambda b: b.mean(0).astype(b.dtype), buffers)

    def collect(self, problem: Problem, state: State) -> Posterior:
        slow = state.trainable | state.buffers
        fast = {name: slow.pop(name) for name in problem.posterior.params}
        return problem.posterior.updated(shared=slow, params=fast)


def batch_ensemble(members: int = 4, **placement: Unpack[Placement]) -> BatchEnsemble:
    """Member `m` has the kernels `W * r_m s_mᵀ` and biases of its own; the first is the centre.

    `W` trains with the fast weights, as in Wen et al.; with `rank=` it is frozen and one LoRA
    adapter, common to all members, trains in its place, as in Arteaga et al. `r` and `s` start
    from `N(1, min(2 / fan_in, 1 / 16))`, or with `pretrained=False` as random signs. Every member
    sees every batch. For `placement`, see `Subspace`.
    """
    check_positive(members=members)
    if placement.get("on", "rank_one") != "rank_one":
        raise InputError("batch_ensemble is always on='rank_one'. For LoRA beside it, give rank=.")
    return BatchEnsemble(members=members, **placement)
