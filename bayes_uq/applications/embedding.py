"""Texts as vectors, from a frozen encoder or from a decoder's last layer."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bayes_uq.api.loading import generator_for, keep_compiled_programs, load
from bayes_uq.applications.options import DEFAULT_ENCODER, EMBEDDINGS
from bayes_uq.checks import check_choice
from bayes_uq.devices.precision import choose_dtype
from bayes_uq.errors import InputError
from bayes_uq.generation.generator import Query
from bayes_uq.generation.options import Options
from bayes_uq.generation.prompts import make_prompt
from bayes_uq.models.checkpoint import Checkpoint, open_checkpoint
from bayes_uq.models.encoder_batches import compile_encoder
from bayes_uq.models.encoder_families import FAMILIES, load_encoder
from bayes_uq.models.language_model import LanguageModel
from bayes_uq.models.padding import padded_batches
from bayes_uq.models.tokenizer import load_tokenizer

Features = Float[np.ndarray, "rows features"]
Vector = Float[np.ndarray, " features"] | InputError  # or the reason that a text has none

_CHUNK = 4096  # texts whose tokens are held at once
_ANSWERING = Options(system="Answer in a few words.", max_new_tokens=16)


class Embedder:
    """Gives each text a vector of length 1.

    Args:
        model: The hub id or folder of an encoder or a decoder.
        embedding: Of a decoder: its last layer's mean over the "prompt", which is the text, or over
            its greedy "answer" to the text (Ren et al. 2022).
    """

    def __init__(
        self,
        model: str | Path = DEFAULT_ENCODER,
        *,
        embedding: str = "prompt",
        dtype: str | None = None,
    ) -> None:
        check_choice("embedding", embedding, EMBEDDINGS)
        keep_compiled_programs()
        checkpoint = open_checkpoint(model)
        if checkpoint.config.get("model_type") not in FAMILIES:
            vectors = _of_answers if embedding == "answer" else _of_prompts
            self._vectors: Callable[..., list[Vector]] = partial(vectors, load(model, dtype=dtype))
        elif embedding == "answer":
            raise InputError(f"{model} is an encoder, so it writes no answer. Name a decoder.")
        else:
            self._vectors = _of_encoder(checkpoint, dtype)

    def __call__(self, texts: Sequence[str]) -> tuple[Features, dict[int, str]]:
        """The vectors of the texts that have one, in order; and by place, why the rest do not."""
        distinct = [text for text in dict.fromkeys(texts) if text.strip()]
        found: dict[str, Vector] = {}
        for start in range(0, len(distinct), _CHUNK):
            chunk = distinct[start : start + _CHUNK]
            found.update(zip(chunk, map(_unit, self._vectors(chunk)), strict=True))
        each = [
            found[text] if text in found else InputError("The text is empty.") for text in texts
        ]
        faults = {n: str(vector) for n, vector in enumerate(each) if isinstance(vector, InputError)}
        return np.array([v for n, v in enumerate(each) if n not in faults], np.float32), faults

    def every(self, texts: Sequence[str], places: Sequence[str] | None = None) -> Features:
        """Every text's vector. `places` names the texts in the error for one that has none."""
        parts = []
        for start in range(0, len(texts), _CHUNK):  # so that a fault does not wait for the rest
            features, faults = self(texts[start : start + _CHUNK])
            if faults:
                n = start + min(faults)
                raise InputError(f"{places[n] if places else f'Text {n + 1}'}: {faults[n - start]}")
            parts.append(features)
        return np.concatenate(parts)


def embed(
    texts: Sequence[str],
    model: str | Path = DEFAULT_ENCODER,
    *,
    embedding: str = "prompt",
    dtype: str | None = None,
) -> Features:
    """Each text's vector from a frozen model, with length 1. The options are those of `Embedder`.

    Examples:
        >>> embed(["Hello", "Goodbye"], "tests/data/checkpoints/bert", dtype="float32").ndim
        2
    """
    if hasattr(texts, "columns"):  # iterating a data frame would give its column names
        raise InputError('embed takes texts, such as a data frame\'s column: frame["text"].')
    texts = [texts] if isinstance(texts, str) else list(texts)
    if not texts or not all(isinstance(text, str) for text in texts):
        raise InputError("embed takes a list of one or more strings.")
    return Embedder(model, embedding=embedding, dtype=dtype).every(texts)


def _unit(vector: Vector) -> Vector:
    if isinstance(vector, InputError):
        return vector
    if not 0 < (length := float(vector @ vector) ** 0.5) < np.inf:
        return InputError("The model's output is zero or not finite. Try float32.")
    return vector / length


def _of_encoder(checkpoint: Checkpoint, dtype: str | None) -> Callable[..., list[Vector]]:
    encoder = load_encoder(checkpoint, head="pooled", dtype=choose_dtype(dtype))
    tokenizer, run = load_tokenizer(checkpoint), compile_encoder(encoder)

    def vectors(texts: list[str]) -> list[Vector]:
        encodings, faults = tokenizer.encode_texts(texts), dict[int, InputError]()
        for n, encoding in enumerate(encodings):
            try:
                encoder.check_length(len(encoding.ids))
            except InputError as error:
                faults[n] = error
        outputs = iter(run([each for n, each in enumerate(encodings) if n not in faults]))
        return [faults[n] if n in faults else next(outputs) for n in range(len(texts))]

    return vectors


def _of_prompts(lm: LanguageModel, texts: list[str]) -> list[Vector]:
    # The first position soaks up attention whatever it holds, so a start token takes it.
    return _mean_states(lm, [(lm.start_ids, lm.tokenizer.encode_plain(text)) for text in texts])


def _of_answers(lm: LanguageModel, texts: list[str]) -> list[Vector]:
    queries = [Query({"question": text}, _ANSWERING) for text in texts]
    spans = [
        reply
        if isinstance(reply, InputError)
        else (make_prompt(lm, query.row, query.options).ids, reply[0].ids)
        for query, reply in zip(queries, generator_for(lm).complete(queries), strict=True)
    ]
    return _mean_states(lm, spans)


def _mean_states(
    lm: LanguageModel, spans: Sequence[tuple[Sequence[int], Sequence[int]] | InputError]
) -> list[Vector]:
    """For each pair of id lists, the mean state of the second when it follows the first."""
    found: dict[int, Vector] = {}
    usable, most = {}, lm.config.max_length
    for n, span in enumerate(spans):
        if isinstance(span, InputError):
            found[n] = span
        elif (length := len(span[0]) + len(span[1])) > most:
            found[n] = InputError(
                f"The text takes {length} tokens of the {most} that fit. Split it."
            )
        else:
            usable[n] = [*span[0], *span[1]], len(span[0])
    for shape, batch in padded_batches({n: len(ids) for n, (ids, _) in usable.items()}, most):
        ids, counted = np.zeros(shape, np.int32), np.zeros(shape, bool)
        for row, (own, start) in enumerate(map(usable.__getitem__, batch)):
            ids[row, : len(own)], counted[row, start : len(own)] = own, True
        sums = np.asarray(_summed_states(lm, ids, counted))  # the length is dropped later
        found.update(zip(batch, sums, strict=False))
    return [found[n] for n in range(len(spans))]


@jax.jit
def _summed_states(
    lm: LanguageModel, ids: Int[Array, "rows length"], counted: Bool[Array, "rows length"]
) -> Float[Array, "rows width"]:
    return jnp.sum(lm.output.norm(lm.features(ids)), 1, jnp.float32, where=counted[..., None])
