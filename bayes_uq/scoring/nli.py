"""The cross-encoders that compare two texts: natural language inference, and similarity."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float
from scipy.special import expit, softmax

from bayes_uq.errors import InputError
from bayes_uq.models.checkpoint import Checkpoint, open_checkpoint
from bayes_uq.models.encoder_batches import compile_encoder
from bayes_uq.models.encoder_families import load_encoder
from bayes_uq.models.tokenizer import load_tokenizer

Pair = tuple[str, str]  # premise, hypothesis
LABELS = ("entail", "neutral", "contradict")
_MAX_PAIRS = 4096  # in one call


class CrossEncoder:
    """A sequence classifier over pairs of texts."""

    role: str  # how messages and options name it
    identical: Any  # its result for two equal texts, which it is never asked

    def __init__(self, name: str | Path, dtype: DTypeLike) -> None:
        checkpoint = open_checkpoint(name)
        self._columns = self.columns(checkpoint)
        encoder = load_encoder(checkpoint, dtype=dtype, head="sequence")
        self._tokenizer, self._run = load_tokenizer(checkpoint), compile_encoder(encoder)
        self.max_length = encoder.max_length

    def __call__(self, pairs: list[Pair]) -> dict[Pair, Any]:
        """The result for each pair that fits the model's window."""
        encodings = zip(pairs, self._tokenizer.encode_pairs(pairs), strict=True)
        fitting = {pair: e for pair, e in encodings if 0 < len(e.ids) <= self.max_length}
        logits = self._run(list(fitting.values()))[:, self._columns]
        return dict(zip(fitting, self._from_logits(logits), strict=True))

    @staticmethod
    def columns(checkpoint: Checkpoint) -> list[int]:
        """Which of its outputs to read. A checkpoint of another kind raises `InputError`."""
        raise NotImplementedError

    def _from_logits(self, logits: Float[np.ndarray, "pairs columns"]) -> np.ndarray:
        raise NotImplementedError


class NLI(CrossEncoder):
    """Gives the probabilities of `LABELS`, whatever the checkpoint's own order is."""

    role, identical = "NLI", np.array([1, 0, 0], np.float32)

    @staticmethod
    def columns(checkpoint: Checkpoint) -> list[int]:
        labels = checkpoint.labels
        order = [i for stem in LABELS for i, x in enumerate(labels) if x.lower().startswith(stem)]
        if not len(labels) == len(order) == 3:
            raise InputError(
                f"{checkpoint.name} has the labels {labels!r:.200}. An NLI model needs "
                "entailment, neutral and contradiction under id2label in its config.json."
            )
        return order

    def _from_logits(self, logits: Float[np.ndarray, "pairs 3"]) -> Float[np.ndarray, "pairs 3"]:
        return softmax(logits, -1)


class Similarity(CrossEncoder):
    """Gives the sigmoid of its one output, from 0 to 1, as the STS cross-encoders are trained."""

    role, identical = "similarity", 1.0

    @staticmethod
    def columns(checkpoint: Checkpoint) -> list[int]:
        if len(checkpoint.labels) != 1:
            raise InputError(
                f"{checkpoint.name} is no similarity model. That is a cross-encoder with one "
                "output, such as cross-encoder/stsb-roberta-large."
            )
        return [0]

    def _from_logits(self, logits: Float[np.ndarray, "pairs 1"]) -> Float[np.ndarray, " pairs"]:
        return expit(logits[:, 0])


def compare(load: Callable[[], CrossEncoder], pairs: Sequence[Pair]) -> Iterator[Any]:
    """Each pair's result, or the `InputError` that says why it has none."""
    model = load()
    too_long = InputError(
        f"Two answers do not fit the {model.role} model's {model.max_length} tokens. Ask for "
        f"shorter answers, leave the question out (--nli-input answers) or change "
        f"--{model.role.lower()}."
    )
    for start in range(0, len(pairs), _MAX_PAIRS):
        chunk = pairs[start : start + _MAX_PAIRS]
        found = model([pair for pair in chunk if pair[0] != pair[1]])
        yield from (model.identical if a == b else found.get((a, b), too_long) for a, b in chunk)
