"""A decoder together with what turns text into its tokens and back."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from flax import nnx

from bayes_uq.devices.mesh import MeshLike
from bayes_uq.devices.precision import choose_dtype
from bayes_uq.errors import InputError
from bayes_uq.models.checkpoint import Checkpoint, open_checkpoint
from bayes_uq.models.decoder import Decoder, DecoderConfig
from bayes_uq.models.decoder_families import load_decoder
from bayes_uq.models.tokenizer import load_tokenizer


class LanguageModel(Decoder):
    """A pretrained decoder. It is an NNX module, so `wrap` takes it like any other.

    Attributes:
        name: The hub id or folder that it came from.
        fingerprint: Identifies the checkpoint's weights and config.
        tokenizer: With the model's chat template, if it has one.
        end_ids: The tokens that end a reply; the first is the one that ends a given text.
    """

    def __init__(self, config: DecoderConfig, *, checkpoint: Checkpoint, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs=rngs)
        self.name, self.fingerprint = checkpoint.name, checkpoint.fingerprint
        self.tokenizer = load_tokenizer(checkpoint)
        ends = [self.tokenizer.eos_id]
        for settings in (checkpoint.generation_config, checkpoint.config):
            listed = settings.get("eos_token_id")
            ends += listed if isinstance(listed, list) else [listed]
        self.end_ids = tuple(dict.fromkeys(end for end in ends if end is not None))
        if len(self.end_ids) > 1:
            with suppress(InputError):  # Gemma ends a turn with another token than a document
                turn = self.tokenizer.encode_chat([{"role": "user", "content": "a"}])
                self.end_ids = tuple(sorted(self.end_ids, key=lambda end: end not in turn))

    @property
    def start_ids(self) -> tuple[int, ...]:
        """The token that comes before a document, if there is one. GPT-2's is its end token."""
        return self.end_ids[:1] if self.tokenizer.bos_id is None else (self.tokenizer.bos_id,)

    def __repr__(self) -> str:
        return f"LanguageModel({self.name!r}, {self.embed.tokens.dtype})"


def load_language_model(
    name: str | Path, *, dtype: str | None = None, mesh: MeshLike = None
) -> LanguageModel:
    """The language model at a hub id or in a folder."""
    checkpoint = open_checkpoint(name)
    build = partial(LanguageModel, checkpoint=checkpoint)
    return load_decoder(checkpoint, choose_dtype(dtype), build=build, mesh=mesh)
