"""One decoder-only transformer for every family; `DecoderConfig` holds what differs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from bayes_uq.errors import InputError
from bayes_uq.layers.projection import Projection
from bayes_uq.models.activations import ACTIVATIONS
from bayes_uq.models.attention import Attend, Scope, causal_attention, soft_cap

# Cosines and sines, for full layers first and for windowed ones last. Empty for learned positions.
Rotation = tuple[tuple[Float[Array, "*tokens 1 half"], Float[Array, "*tokens 1 half"]], ...]


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """A decoder's architecture. Without `rope_frequencies`, positions are learned embeddings.

    Attributes:
        windows: Each layer's sliding window, or `None` for full attention. Empty if none has one.
        window_frequencies: Stand for `rope_frequencies` in the layers with a window.
        query_scale: Multiplies the scores, besides the usual `head_dim ** -0.5`.
        head_norm: Queries and keys are normalised head by head.
        branch_norm: Each branch's output is normalised before it is added.
        offset_norm: A norm's weights are stored less 1.
    """

    vocab_size: int
    width: int
    mlp_width: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_length: int
    rope_frequencies: tuple[float, ...] | None
    activation: str = "silu"
    gated_mlp: bool = True
    rms_norm: bool = True
    norm_epsilon: float = 1e-5
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    tied_head: bool = False
    windows: tuple[int | None, ...] = ()
    window_frequencies: tuple[float, ...] | None = None
    embedding_scale: float = 1.0
    query_scale: float = 1.0
    score_cap: float | None = None
    logit_cap: float | None = None
    head_norm: bool = False
    branch_norm: bool = False
    offset_norm: bool = False


class OffsetNorm(nnx.Module):
    """Gemma's RMS norm. Adding the 1 when loading would round its bfloat16 weights."""

    def __init__(self, width: int, epsilon: float) -> None:
        self.epsilon, self.scale = epsilon, nnx.Param(jnp.zeros(width))

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        size = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.epsilon)
        return x * size * (1 + self.scale[...].astype(jnp.float32))


def _norm(config: DecoderConfig, rngs: nnx.Rngs, width: int | None = None) -> Any:
    if config.offset_norm:
        return OffsetNorm(width or config.width, config.norm_epsilon)
    if config.rms_norm:
        return nnx.RMSNorm(width or config.width, epsilon=config.norm_epsilon, rngs=rngs)
    # The fast variance, E[x²] - E[x]², cancels on GPT-2's large activations.
    return nnx.LayerNorm(
        config.width, epsilon=config.norm_epsilon, use_fast_variance=False, rngs=rngs
    )


def _rotate(x: Float[Array, "*tokens heads dim"], cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Embedding(nnx.Module):
    """Tokens and positions to the residual stream, which is float32 whatever the weights are."""

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        initialise = nnx.initializers.normal(0.02)
        self.frequencies = tuple(filter(None, (config.rope_frequencies, config.window_frequencies)))
        self.gain = config.embedding_scale
        self.tokens = nnx.Param(initialise(rngs.params(), (config.vocab_size, config.width)))
        if not self.frequencies:
            self.positions = nnx.Param(initialise(rngs.params(), (config.max_length, config.width)))

    def __call__(
        self, ids: Int[Array, "*tokens"], positions: Int[Array, "*#tokens"]
    ) -> tuple[Float[Array, "*tokens width"], Rotation]:
        x = self.tokens[ids].astype(jnp.float32) * self.gain
        if not self.frequencies:
            return x + self.positions[positions], ()
        angles = (positions[..., None, None] * jnp.float32(each) for each in self.frequencies)
        return x, tuple((jnp.cos(each), jnp.sin(each)) for each in angles)


class Attention(nnx.Module):
    """Grouped-query self-attention."""

    def __init__(self, config: DecoderConfig, window: int | None, *, rngs: nnx.Rngs) -> None:
        self.head_dim, self.query_scale = config.head_dim, config.query_scale
        self.scope, self.normed = Scope(window, config.score_cap), config.head_norm
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        bias = config.qkv_bias
        self.q_proj = Projection(config.width, queries, use_bias=bias, rngs=rngs)
        self.k_proj = Projection(config.width, keys, use_bias=bias, rngs=rngs)
        self.v_proj = Projection(config.width, keys, use_bias=bias, rngs=rngs)
        self.o_proj = Projection(queries, config.width, use_bias=config.output_bias, rngs=rngs)
        if self.normed:
            self.q_norm, self.k_norm = (_norm(config, rngs, config.head_dim) for _ in "qk")

    def __call__(
        self, x: Float[Array, "*tokens width"], rotation: Rotation, attend: Attend
    ) -> Float[Array, "*tokens width"]:
        q, k, v = (
            project(x).reshape(*x.shape[:-1], -1, self.head_dim)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.normed:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotation:
            q, k = (_rotate(each, *rotation[-1 if self.scope.window else 0]) for each in (q, k))
        mixed = attend(q * self.query_scale, k, v, self.scope)
        return self.o_proj(mixed.reshape(*x.shape[:-1], -1))


class MLP(nnx.Module):
    """The feed-forward branch, gated as in Llama or plain as in GPT-2."""

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.activation, self.gated = config.activation, config.gated_mlp
        width, inner, bias = config.width, config.mlp_width, config.mlp_bias
        if self.gated:
            self.gate_proj = Projection(width, inner, use_bias=bias, rngs=rngs)
        self.up_proj = Projection(width, inner, use_bias=bias, rngs=rngs)
        self.down_proj = Projection(inner, width, use_bias=bias, rngs=rngs)

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        activate, up = ACTIVATIONS[self.activation], self.up_proj(x)
        return self.down_proj(activate(self.gate_proj(x)) * up if self.gated else activate(up))


class Block(nnx.Module):
    """One pre-norm layer. Its parts carry the names that Llama checkpoints and PEFT use."""

    def __init__(self, config: DecoderConfig, window: int | None, *, rngs: nnx.Rngs) -> None:
        self.input_layernorm = _norm(config, rngs)
        self.self_attn = Attention(config, window, rngs=rngs)
        self.post_attention_layernorm = _norm(config, rngs)
        self.mlp = MLP(config, rngs=rngs)
        self.normed = config.branch_norm
        if self.normed:
            self.attention_output_norm = _norm(config, rngs)
            self.mlp_output_norm = _norm(config, rngs)

    def __call__(
        self, x: Float[Array, "*tokens width"], rotation: Rotation, attend: Attend
    ) -> Float[Array, "*tokens width"]:
        return self.feed(self.mix(x, rotation, attend))

    def mix(
        self, x: Float[Array, "*tokens width"], rotation: Rotation, attend: Attend
    ) -> Float[Array, "*tokens width"]:
        """The first half: add the attention branch."""
        branch = self.self_attn(self.input_layernorm(x), rotation, attend)
        return x + (self.attention_output_norm(branch) if self.normed else branch)

    def feed(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
        """The second half: add the feed-forward branch."""
        branch = self.mlp(self.post_attention_layernorm(x))
        return x + (self.mlp_output_norm(branch) if self.normed else branch)


class Output(nnx.Module):
    """The residual stream to logits."""

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.norm, self.cap = _norm(config, rngs), config.logit_cap
        self.lm_head = Projection(config.width, config.vocab_size, use_bias=False, rngs=rngs)

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens vocab"]:
        return soft_cap(self.lm_head(self.norm(x)), self.cap)


class Decoder(nnx.Module):
    """A causal language model. Pad a batch on the right: no token sees a later one."""

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.config, self.remat = config, False
        self.embed = Embedding(config, rngs=rngs)
        windows = config.windows or (None,) * config.num_layers
        self.layers = nnx.List([Block(config, window, rngs=rngs) for window in windows])
        self.output = Output(config, rngs=rngs)
        if config.tied_head:
            self.output.lm_head.kernel = self.embed.tokens

    def __call__(self, ids: Int[Array, "*batch length"]) -> Float[Array, "*batch length vocab"]:
        return self.output(self.features(ids))

    def features(self, ids: Int[Array, "*batch length"]) -> Float[Array, "*batch length width"]:
        """The last block's output, which `output` turns into logits."""
        ids = jnp.asarray(ids)
        if ids.shape[-1] > self.config.max_length:
            raise InputError(
                f"{ids.shape[-1]} tokens exceed the model's context of {self.config.max_length}."
            )
        x, rotation = self.embed(ids, jnp.arange(ids.shape[-1]))
        for block in self.layers:
            x = self.stage(_run)(block, x, rotation)
        return x

    def stage(self, function: Callable[..., Array]) -> Callable[..., Array]:
        """A part of the model, which with `remat` is computed again for the gradient."""
        return jax.checkpoint(function) if self.remat else function

    def dropout_defaults(self) -> tuple[list[str], float]:
        """Where and how strongly `mc_dropout` acts unless told; see docs/dropout.md."""
        depth = self.config.num_layers
        top_eighth = range(depth * 7 // 8, depth)
        return [f"layers.{layer}.mlp.down_proj" for layer in top_eighth], 0.1


def _run(block: Block, x: Array, rotation: Rotation) -> Array:
    return block(x, rotation, causal_attention)
