"""Softmax attention on dense arrays, through cuDNN where that can run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from bayes_uq.layers.product import precision_of

MASKED = -1e30
_QUERY_BLOCK = 512  # longer sequences attend in blocks, so that no square of scores is held


@dataclass(frozen=True)
class Scope:
    """How a layer attends.

    Attributes:
        window: How many of the latest tokens a token sees, itself included.
        cap: Scores are squeezed to within this bound.
    """

    window: int | None = None
    cap: float | None = None


# Queries, keys and values [..., tokens, heads, head_dim] to the mixed values. Passing this in lets
# the same block run on a padded batch and on the engine's cache.
Attend = Callable[[Array, Array, Array, Scope], Array]


def soft_cap(x: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    """Gemma 2's smooth bound on scores and logits."""
    return x if cap is None else cap * jnp.tanh(x / cap)


def masked_attention(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads dim"],
    visible: Bool[Array, "#batch queries keys"],
    cap: float | None,
) -> Float[Array, "batch queries heads dim"]:
    """Attention in the dtype of the keys. Each query must see a key."""
    q, mask = q.astype(k.dtype), visible[:, None]
    if cap is None and _has_cudnn(k):
        return _cudnn(q, k, v, mask)
    with jax.default_matmul_precision(precision_of(k)):
        if cap is None:
            return jax.nn.dot_product_attention(q, k, v, mask=mask)
        grouped = q.reshape(*k.shape[:1], q.shape[1], k.shape[2], -1, q.shape[-1])
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k, preferred_element_type="float32")
        scores = jnp.where(mask[:, None], soft_cap(scores * q.shape[-1] ** -0.5, cap), MASKED)
        weights = jax.nn.softmax(scores).astype(v.dtype)
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights, v).reshape(q.shape)


def causal_attention(
    q: Float[Array, "*batch length heads dim"],
    k: Float[Array, "*batch length kv_heads dim"],
    v: Float[Array, "*batch length kv_heads dim"],
    scope: Scope,
    *,
    positions: Int[Array, "rows length"] | None = None,
    ends: Int[Array, "rows length"] | None = None,
) -> Float[Array, "*batch length heads dim"]:
    """Each token attends to itself and to earlier ones, in memory that is linear in the length.

    Args:
        positions: For the window. By default the tokens' places.
        ends: The place from which each token is no longer seen, for rows that hold a tree.
    """
    shape, place = q.shape, jnp.arange(q.shape[-3])[None]
    q, k, v = (x.reshape(-1, *x.shape[-3:]) for x in (q, k, v))
    position = place if positions is None else positions

    def attend(q: Array, own_place: Array, own_position: Array) -> Array:
        visible = place[:, None] <= own_place[..., None]
        if ends is not None:
            visible &= own_place[..., None] < ends[:, None]
        if scope.window is not None:
            visible &= own_position[..., None] - position[:, None] < scope.window
        return masked_attention(q, k, v, visible, scope.cap)

    if (length := place.size) <= _QUERY_BLOCK:
        return attend(q, place, position).reshape(shape)
    blocks = jnp.arange(length + -length % _QUERY_BLOCK).reshape(-1, _QUERY_BLOCK) % length
    one = jax.checkpoint(lambda at: attend(q[:, at], at[None], position[:, at]))
    mixed = jnp.moveaxis(jax.lax.map(one, blocks), 0, 1)
    return mixed.reshape(len(q), -1, *shape[-2:])[:, :length].reshape(shape)


def _has_cudnn(k: Array) -> bool:
    """The conditions that `jax.nn.dot_product_attention` checks, on Ampere and later GPUs."""
    device = jax.local_devices()[0]
    if "cuda" not in device.client.platform_version.lower() or k.dtype != jnp.bfloat16:
        return False
    generation, dim = float(device.compute_capability), k.shape[-1]
    return generation >= 8 and dim % 8 == 0 and dim <= (256 if 9 <= generation < 10 else 128)


@jax.custom_batching.custom_vmap
def _cudnn(q: Array, k: Array, v: Array, mask: Array) -> Array:
    return jax.nn.dot_product_attention(q, k, v, mask=mask, implementation="cudnn")


@_cudnn.def_vmap
def _join_batches(size: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
    """JAX's own rule fails unless every argument is mapped, and members share their mask."""
    spread = partial(jax.lax.broadcast, sizes=(size,))
    stacked = [x if mapped else spread(x) for x, mapped in zip(arrays, batched, strict=True)]
    return _cudnn(*(jax.lax.collapse(x, 0, 2) for x in stacked)).reshape(stacked[0].shape), True
