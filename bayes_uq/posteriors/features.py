"""What a model's last layer reads, for methods that need the rest of the model only once."""

from __future__ import annotations  # JAX would evaluate those that name unimported types

from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PyTree

from bayes_uq.errors import InputError
from bayes_uq.layers.graph import modules
from bayes_uq.layers.select import intercept

if TYPE_CHECKING:
    from bayes_uq.posteriors.training import Problem


def head_features(problem: Problem, path: str, inputs: PyTree) -> Float[Array, "*batch features"]:
    """The input of the layer at `path`, which must give the model's output."""
    features, is_last = _head_inputs(problem, path, inputs)
    if not is_last:
        raise InputError(
            f"The model's output is not that of {path!r}, so its features cannot be computed once. "
            f"Use on='weights', where={path!r}."
        )
    return features


def layer_at(model: nnx.Module, path: str) -> Any:
    """The layer with this dotted path."""
    return modules(model)[path]


@partial(jax.jit, static_argnums=1)
def _head_inputs(problem: Problem, path: str, inputs: PyTree) -> tuple[Array | None, Array | bool]:
    """What the head reads, and whether what it writes reaches the output unchanged."""
    seen = []

    def note(head: Any, x: Array) -> Array:
        y = head(x)  # a ramp shows what follows the head, even if its weights are zero
        seen.append((x, y + jnp.linspace(-3, 3, y.size, dtype=y.dtype).reshape(y.shape)))
        return seen[-1][1]

    outputs = problem.loss.outputs(intercept(problem.posterior.module(), path, note), inputs)
    if (
        len(seen) != 1
        or seen[0][1].size != outputs.size
        or seen[0][1].shape[-1] != outputs.shape[-1]
    ):
        return None, False
    x, y = seen[0]
    return x.reshape(*outputs.shape[:-1], -1), jnp.allclose(y.reshape(outputs.shape), outputs)
