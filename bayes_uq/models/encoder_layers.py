"""The encoder's configuration and parts: embeddings, attention and the post-norm block.

Matrix products take their inputs in the backbone's dtype and accumulate in float32. Everything
between them is float32: the residual stream, norms, softmax and activations.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from bayes_uq.models.activations import ACTIVATIONS

Head = Literal["pooled", "sequence", "token"]


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    """Everything that tells one encoder's computation from another's."""

    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_layers: int
    num_heads: int
    max_length: int
    norm_eps: float
    activation: str
    pooler_activation: str = "tanh"
    num_token_types: int = 0
    first_position: int = 0  # RoBERTa's table starts with rows that no token uses
    position_buckets: int = 0  # above 0: DeBERTa's relative positions, and no absolute ones
    max_distance: int = 0  # the distance that the last bucket starts at
    head: Head = "pooled"
    mean_pooling: bool = True  # for the pooled head; otherwise the first token
    labels: tuple[str, ...] = ()
    dtype: DTypeLike = jnp.float32


class RelativePositions(NamedTuple):
    """One layer's keys and queries for each distance within a row, ordered for `_skew`."""

    keys: Float[Array, "heads distances head_dim"]
    queries: Float[Array, "heads distances head_dim"]


class Embeddings(nnx.Module):
    """The normalised sum of word, position and token-type vectors."""

    def __init__(self, config: EncoderConfig, *, rngs: nnx.Rngs) -> None:
        def table(rows: int, dtype: DTypeLike = jnp.float32) -> nnx.Embed:
            return nnx.Embed(rows, config.hidden_size, param_dtype=dtype, rngs=rngs)

        self.first_position = config.first_position
        self.words = table(config.vocab_size, config.dtype)
        num_positions = config.first_position + config.max_length
        self.positions = None if config.position_buckets else table(num_positions)
        self.types = table(config.num_token_types) if config.num_token_types else None
        self.norm = _norm(config, rngs)

    def __call__(
        self,
        ids: Int[Array, "*rows length"],
        positions: Int[Array, "*rows length"],
        type_ids: Int[Array, "*rows length"],
    ) -> Float[Array, "*rows length hidden"]:
        x = self.words(ids).astype(jnp.float32)
        if self.positions is not None:
            x += self.positions(positions + self.first_position)
        if self.types is not None:
            x += self.types(type_ids)
        return self.norm(x)


class DistanceEmbeddings(nnx.Module):
    """DeBERTa's vectors for the distance between two tokens, shared by all layers.

    Distances up to half the number of buckets have a vector each; beyond, buckets widen
    logarithmically (He et al., 2021, "DeBERTa: Decoding-enhanced BERT with Disentangled
    Attention").
    """

    def __init__(self, config: EncoderConfig, *, rngs: nnx.Rngs) -> None:
        self.buckets, self.max_distance = config.position_buckets, config.max_distance
        self.table = nnx.Embed(2 * self.buckets, config.hidden_size, rngs=rngs)
        self.norm = _norm(config, rngs)

    def __call__(self, length: int) -> Float[Array, "distances hidden"]:
        """The vectors for query position minus key position, from -length to length."""
        distance, exact = np.arange(-length, length + 1), self.buckets // 2
        growth = np.log(np.maximum(abs(distance), exact) / exact)
        far = exact + np.ceil(growth / np.log((self.max_distance - 1) / exact) * (exact - 1))
        bucket = np.where(abs(distance) <= exact, distance, np.sign(distance) * far.astype(int))
        rows = np.clip(bucket + self.buckets, 0, 2 * self.buckets - 1)
        return self.norm(self.table(jnp.asarray(rows)))


class Attention(nnx.Module):
    r"""Bidirectional attention within each segment of a row.

    With relative positions the score of query $i$ for key $j$ is DeBERTa's

    $$ (q_i \cdot k_j + q_i \cdot k^r_{i-j} + q^r_{i-j} \cdot k_j) / \sqrt{3d}. $$
    """

    def __init__(self, config: EncoderConfig, *, rngs: nnx.Rngs) -> None:
        self.num_heads, self.dtype = config.num_heads, config.dtype
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            _linear(config.hidden_size, config.hidden_size, config, rngs) for _ in range(4)
        )

    def project_distances(self, vectors: Float[Array, "distances hidden"]) -> RelativePositions:
        """This layer's view of the distance vectors. It does not depend on the text."""
        return RelativePositions(
            keys=self._split_heads(self.k_proj(vectors[:0:-1])),
            queries=self._split_heads(self.q_proj(vectors[:-1])),
        )

    def __call__(
        self,
        x: Float[Array, "*rows length hidden"],
        segments: Int[Array, "*rows length"],
        relative: RelativePositions | None,
        at: Int[Array, "*rows queries"] | None,
    ) -> Float[Array, "*rows queries hidden"]:
        q = self._split_heads(self.q_proj(select(x, at)))
        k, v = self._split_heads(self.k_proj(x)), self._split_heads(self.v_proj(x))
        scores = _einsum("...qd,...kd->...qk", q, k)
        if relative is not None:
            scores += _skew(_einsum("h...qd,hmd->h...qm", q, relative.keys), at)
            from_keys = _skew(_einsum("h...kd,hmd->h...km", k, relative.queries), None)
            scores += select(from_keys.mT, None if at is None else at[None])
        scores *= (q.shape[-1] * (1 if relative is None else 3)) ** -0.5
        visible = select(segments[..., None], at) == segments[..., None, :]
        weights = jax.nn.softmax(jnp.where(visible[None], scores, -jnp.inf))
        mixed = jnp.moveaxis(_einsum("...qk,...kd->...qd", weights.astype(v.dtype), v), 0, -2)
        return self.o_proj(mixed.reshape(*mixed.shape[:-2], -1))

    def _split_heads(self, x: Float[Array, "*tokens hidden"]) -> Float[Array, "heads *tokens dim"]:
        # Heads lead, so that the products with per-head distances need no further transpose.
        return jnp.moveaxis(x.astype(self.dtype).reshape(*x.shape[:-1], self.num_heads, -1), -2, 0)


class MLP(nnx.Module):
    """Two projections around an activation."""

    def __init__(self, config: EncoderConfig, *, rngs: nnx.Rngs) -> None:
        self.activation = config.activation
        self.up_proj = _linear(config.hidden_size, config.mlp_size, config, rngs)
        self.down_proj = _linear(config.mlp_size, config.hidden_size, config, rngs)

    def __call__(self, x: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens hidden"]:
        return self.down_proj(ACTIVATIONS[self.activation](self.up_proj(x)))


class Block(nnx.Module):
    """Attention, then an MLP, each followed by a residual sum and a norm."""

    def __init__(self, config: EncoderConfig, *, rngs: nnx.Rngs) -> None:
        self.self_attn, self.attn_norm = Attention(config, rngs=rngs), _norm(config, rngs)
        self.mlp, self.mlp_norm = MLP(config, rngs=rngs), _norm(config, rngs)

    def __call__(
        self,
        x: Float[Array, "*rows length hidden"],
        segments: Int[Array, "*rows length"],
        relative: RelativePositions | None,
        at: Int[Array, "*rows queries"] | None,
    ) -> Float[Array, "*rows queries hidden"]:
        """The new states of the tokens `at`, or of all tokens if that is `None`."""
        x = self.attn_norm(select(x, at) + self.self_attn(x, segments, relative, at))
        return self.mlp_norm(x + self.mlp(x))


def select(x: Array, at: Int[Array, "*rows queries"] | None) -> Array:
    """The entries `at` of the last axis but one, which is the tokens' axis; `None` takes all."""
    return x if at is None else jnp.take_along_axis(x, at[..., None], axis=-2, mode="clip")


def _skew(
    by_distance: Float[Array, "heads *rows queries distances"],
    at: Int[Array, "*rows queries"] | None,
) -> Float[Array, "heads *rows queries length"]:
    """Entry (i, j) of the result is entry (i, length + j - i) of the input.

    For all rows at once this is a reshape to rows one shorter, which spares a slow gather (Huang
    et al., 2019, "Music Transformer").
    """
    *leading, _, width = by_distance.shape
    length = width // 2
    if at is not None:
        columns = length + jnp.arange(length)[(None,) * at.ndim] - at[..., None]
        return jnp.take_along_axis(by_distance, columns[None], axis=-1, mode="clip")
    flat = by_distance.reshape(*leading, length * width)[..., length:]
    return flat.reshape(*leading, length, width - 1)[..., :length]


def _einsum(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def _linear(inputs: int, outputs: int, config: EncoderConfig, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(
        inputs,
        outputs,
        dtype=config.dtype,
        param_dtype=config.dtype,
        preferred_element_type=jnp.float32,
        kernel_init=_NORMAL,
        rngs=rngs,
    )


def _norm(config: EncoderConfig, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # The one-pass variance loses digits on the few very large features that these models have.
    return nnx.LayerNorm(
        config.hidden_size, epsilon=config.norm_eps, use_fast_variance=False, rngs=rngs
    )


_NORMAL = nnx.initializers.normal(0.02)
