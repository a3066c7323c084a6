"""Random numbers in bulk, from the Philox generator (Salmon et al. 2011).

On a CPU it is several times faster than JAX's default, both to run and to compile.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, UInt32

Key = PRNGKeyArray | UInt32[Array, "2"]


def philox(key: Key) -> PRNGKeyArray:
    """A key's first 64 bits, as a key of the Philox generator."""
    bits = jax.random.key_data(key) if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else key
    return jax.random.wrap_key_data(jnp.resize(bits, (2,)), impl="philox4x32")


def normals(key: Key, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
    """Standard normal numbers, in float32."""
    return _stored(jax.random.normal, key, shape)


def signs(key: Key, shape: tuple[int, ...]) -> Float[Array, "*shape"]:
    """Plus or minus one, in float32."""
    return _stored(jax.random.rademacher, key, shape)


def normal_like(key: Key, like: PyTree) -> PyTree:
    """Standard normal arrays of these shapes. They are cut from one, which compiles far faster."""
    leaves, layout = jax.tree.flatten(like)
    ends = np.cumsum([math.prod(leaf.shape) for leaf in leaves])
    parts = jnp.split(normals(key, (ends[-1],)), ends[:-1])
    shaped = [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True)]
    return jax.tree.unflatten(layout, shaped)


def _stored(sampler: Callable[..., Array], key: Key, shape: tuple[int, ...]) -> Array:
    """A loop over two halves makes XLA store the numbers, and not draw them again at each use."""
    size = math.prod(shape)
    keys = jax.random.split(philox(key))
    halves = jax.lax.map(lambda key: sampler(key, ((size + 1) // 2,), jnp.float32), keys)
    return halves.ravel()[:size].reshape(shape)
