"""How much noise a trained model bears before its members' mean prediction suffers."""

from __future__ import annotations  # JAX would evaluate those that name unimported types

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from bayes_uq.layers.graph import Weights
from bayes_uq.posteriors.likelihoods import arguments

if TYPE_CHECKING:
    from bayes_uq.posteriors.training import Problem


def most_noise(
    rise: Callable[[float], float], low: float, high: float, *, tolerance: float, rounds: int
) -> tuple[float, float] | None:
    """The largest deviation that passes in a bisection on a log scale, and the loss's rise at it.

    Examples:
        >>> most_noise(lambda std: std**2, 1, 16, tolerance=5, rounds=2)
        (2.0, 4.0)
    """
    passed = None
    for _ in range(rounds):
        middle = math.sqrt(low * high)
        if (found := rise(middle)) <= tolerance:
            low, passed = middle, (middle, found)
        else:
            high = middle
    return passed


@jax.jit
def mixture_nll(problem: Problem, members: Weights, batch: PyTree) -> Float[Array, ""]:
    """The summed NLL of the members' averaged prediction of each target."""
    posterior, (inputs, targets) = problem.posterior, batch

    def one(member: Weights) -> Array:
        outputs = posterior.apply(member, *arguments(inputs))
        return problem.loss.nll(outputs, targets, posterior.shared)

    nll = jax.vmap(one)(members)  # so that layers below the first random one run once
    return jnp.sum(math.log(len(nll)) - jax.nn.logsumexp(-nll, 0))
