"""One encoder for BERT, RoBERTa, DistilBERT and DeBERTa-v3, driven by its config."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from bayes_uq.errors import InputError
from bayes_uq.models.activations import ACTIVATIONS
from bayes_uq.models.encoder_layers import (
    Block,
    DistanceEmbeddings,
    Embeddings,
    EncoderConfig,
    RelativePositions,
)


class Rows(NamedTuple):
    """Rows of tokens, each holding one input or several end to end.

    Attributes:
        positions: Of each token within its own input.
        segments: Tokens see each other where this is equal. Padding has a value of its own.
        starts: Where in its row each input begins.
    """

    ids: Int[ArrayLike, "*rows length"]
    type_ids: Int[ArrayLike, "*rows length"]
    positions: Int[ArrayLike, "*rows length"]
    segments: Int[ArrayLike, "*rows length"]
    starts: Int[ArrayLike, "*rows inputs"]


class Encoder(nnx.Module):
    """A bidirectional transformer with one of three heads. `load_encoder` makes one.

    | `config.head` | output, in float32                                               |
    |---------------|------------------------------------------------------------------|
    | "sequence"    | logits `[batch, labels]`, from the first token                   |
    | "token"       | logits `[batch, length, labels]`                                 |
    | "pooled"      | `[batch, hidden]`: the tokens' mean state, or the first token's  |

    Attributes:
        head: The final classifier, an `nnx.Linear`; `None` if pooled.
        labels: The name of each logit.
        max_length: The most tokens that one input may have, special ones included.
        remat: Whether each layer is computed again for the gradient.
    """

    def __init__(self, config: EncoderConfig, *, rngs: nnx.Rngs) -> None:
        self.config, self.labels, self.max_length = config, config.labels, config.max_length
        self.remat, hidden = False, config.hidden_size
        self.embeddings = Embeddings(config, rngs=rngs)
        self.distances = DistanceEmbeddings(config, rngs=rngs) if config.position_buckets else None
        self.layers = nnx.List([Block(config, rngs=rngs) for _ in range(config.num_layers)])
        self.pooler = nnx.Linear(hidden, hidden, rngs=rngs) if config.head == "sequence" else None
        self.head = nnx.Linear(hidden, len(config.labels), rngs=rngs) if config.labels else None

    def __call__(
        self,
        ids: Int[ArrayLike, "*batch length"],
        mask: Shaped[ArrayLike, "*batch length"] | None = None,
        type_ids: Int[ArrayLike, "*batch length"] | None = None,
    ) -> Float[Array, "*outputs"]:
        """Run padded inputs. `mask` is nonzero on real tokens; padding may be on either side."""
        ids = jnp.asarray(ids)
        self.check_length(ids.shape[-1])
        real = jnp.ones(ids.shape, bool) if mask is None else jnp.asarray(mask) != 0
        rows = Rows(
            ids=ids,
            type_ids=jnp.zeros_like(ids) if type_ids is None else jnp.asarray(type_ids),
            positions=jnp.maximum(jnp.cumsum(real, axis=-1) - 1, 0),
            segments=real.astype(jnp.int32),
            starts=jnp.argmax(real, axis=-1, keepdims=True),
        )
        output = self.run(rows, self.relative_positions(ids.shape[-1]))
        return output if self.config.head == "token" else output[..., 0, :]

    def check_length(self, length: int) -> None:
        """Refuse an input that is longer than any the model was trained on."""
        if length > self.max_length:
            raise InputError(
                f"An input has {length} tokens, but this encoder takes at most {self.max_length}. "
                "Shorten or split the text."
            )

    def relative_positions(
        self, length: int, *, stage: Callable[..., Any] = lambda f, **_: f
    ) -> list[RelativePositions | None]:
        """What each layer needs to know about distances in rows of this length."""
        if self.distances is None:
            return [None] * len(self.layers)
        vectors = stage(_call, static_argnums=1)(self.distances, length)
        return [stage(_project_distances)(layer, vectors) for layer in self.layers]

    def run(
        self,
        rows: Rows,
        relative: Sequence[RelativePositions | None],
        *,
        stage: Callable[..., Any] = lambda f: f,
    ) -> Float[Array, "*rows outputs features"]:
        """The output for each of `rows.starts`, or with a token head for each token.

        With `stage=jax.jit` the parts are compiled one by one, and all layers share a program.
        """
        config = self.config
        first_only = config.head == "sequence" or (
            config.head == "pooled" and not config.mean_pooling
        )
        x = stage(_call)(self.embeddings, rows.ids, rows.positions, rows.type_ids)
        for index, (layer, distances) in enumerate(zip(self.layers, relative, strict=True)):
            at = rows.starts if first_only and index == len(self.layers) - 1 else None
            x = stage(jax.checkpoint(_call) if self.remat else _call)(
                layer, x, rows.segments, distances, at
            )
        if config.head != "pooled":
            return stage(Encoder._classify)(self, x)
        return x if first_only else stage(_mean_by_segment)(x, rows.segments, rows.starts)

    def _classify(self, x: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens labels"]:
        assert self.head is not None
        if self.pooler is not None:
            x = ACTIVATIONS[self.config.pooler_activation](self.pooler(x))
        return self.head(x)


def _call(module: Callable[..., Array], *arguments: Any) -> Array:
    return module(*arguments)


def _project_distances(layer: Block, vectors: Array) -> RelativePositions:
    return layer.self_attn.project_distances(vectors)


def _mean_by_segment(
    x: Float[Array, "*rows length hidden"],
    segments: Int[Array, "*rows length"],
    starts: Int[Array, "*rows inputs"],
) -> Float[Array, "*rows inputs hidden"]:
    members = jnp.take_along_axis(segments, starts, axis=-1)[..., None] == segments[..., None, :]
    return members.astype(x.dtype) @ x / members.sum(axis=-1, keepdims=True, dtype=x.dtype)
