"""One decoder-only transformer for every family; `DecoderConfig` holds what differs."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from bayes_uq.errors import InputError
from bayes_uq.layers.projection import Projection
from bayes_uq.models.checkpoint import ACTIVATIONS

# Queries, keys and values [..., tokens, heads, head_dim] to the mixed values. Passing this in lets
# the same block run on a padded batch and on the engine's cache.
Attend = Callable[[Array, Array, Array], Array]
Rotation = tuple[Float[Array, "*tokens 1 half"], Float[Array, "*tokens 1 half"]] | None


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """A decoder's architecture. Without `rope_frequencies`, positions are learned embeddings."""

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
    attention_bias: bool = False
    mlp_bias: bool = False
    tied_head: bool = False


def _norm(config: DecoderConfig, rngs: nnx.Rngs) -> nnx.RMSNorm | nnx.LayerNorm:
    if config.rms_norm:
        return nnx.RMSNorm(config.width, epsilon=config.norm_epsilon, rngs=rngs)
    # The fast variance, E[x²] - E[x]², cancels on GPT-2's large activations.
    return nnx.LayerNorm(
        config.width, epsilon=config.norm_epsilon, use_fast_variance=False, rngs=rngs
    )


def _rotate(x: Float[Array, "*tokens heads dim"], rotation: Rotation) -> Array:
    if rotation is None:
        return x
    (cos, sin), (first, second) = rotation, jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Embedding(nnx.Module):
    """Tokens and positions to the residual stream, which is float32 whatever the weights are."""

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        initialise = nnx.initializers.normal(0.02)
        self.frequencies = config.rope_frequencies
        self.tokens = nnx.Param(initialise(rngs.params(), (config.vocab_size, config.width)))
        if self.frequencies is None:
            self.positions = nnx.Param(initialise(rngs.params(), (config.max_length, config.width)))

    def __call__(
        self, ids: Int[Array, "*tokens"], positions: Int[Array, "*#tokens"]
    ) -> tuple[Float[Array, "*tokens width"], Rotation]:
        x = self.tokens[ids].astype(jnp.float32)
        if self.frequencies is None:
            return x + self.positions[positions], None
        angles = positions[..., None, None] * jnp.asarray(self.frequencies, jnp.float32)
        return x, (jnp.cos(angles), jnp.sin(angles))


class Attention(nnx.Module):
    """Grouped-query self-attention."""

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.head_dim = config.head_dim
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        bias = config.attention_bias
        self.q_proj = Projection(config.width, queries, use_bias=bias, rngs=rngs)
        self.k_proj = Projection(config.width, keys, use_bias=bias, rngs=rngs)
        self.v_proj = Projection(config.width, keys, use_bias=bias, rngs=rngs)
        self.o_proj = Projection(queries, config.width, use_bias=bias, rngs=rngs)

    def __call__(
        self, x: Float[Array, "*tokens width"], rotation: Rotation, attend: Attend
    ) -> Float[Array, "*tokens width"]:
        q, k, v = (
            project(x).reshape(*x.shape[:-1], -1, self.head_dim)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = attend(_rotate(q, rotation), _rotate(k, rotation), v)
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

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.input_layernorm = _norm(config, rngs)
        self.self_attn = Attention(config, rngs=rngs)
        self.post_attention_layernorm = _norm(config, rngs)
        self.mlp = MLP(config, rngs=rngs)

    def __call__(
        self, x: Float[Array, "*tokens width"], rotation: Rotation, attend: Attend
    ) -> Float[Array, "*tokens width"]:
        x = x + self.self_attn(self.input_layernorm(x), rotation, attend)
        return x + self.mlp(self.post_attention_layernorm(x))


class Output(nnx.Module):
    """The residual stream to logits."""

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.norm = _norm(config, rngs)
        self.lm_head = Projection(config.width, config.vocab_size, use_bias=False, rngs=rngs)

    def __call__(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens vocab"]:
        return self.lm_head(self.norm(x))


class Decoder(nnx.Module):
    """A causal language model. Pad a batch on the right: no token sees a later one."""

    def __init__(self, config: DecoderConfig, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = Embedding(config, rngs=rngs)
        self.layers = nnx.List([Block(config, rngs=rngs) for _ in range(config.num_layers)])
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
            x = block(x, rotation, _causal_attention)
        return x

    def dropout_defaults(self) -> tuple[list[str], float]:
        """Where and how strongly `mc_dropout` acts unless told; see docs/dropout.md."""
        depth = self.config.num_layers
        top_eighth = range(depth * 7 // 8, depth)
        return [f"layers.{layer}.mlp.down_proj" for layer in top_eighth], 0.1


def _causal_attention(q: Array, k: Array, v: Array) -> Array:
    flat = (x.reshape(-1, *x.shape[-3:]) for x in (q, k, v))
    return jax.nn.dot_product_attention(*flat, is_causal=True).reshape(q.shape)
