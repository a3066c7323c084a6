"""Natural language inference between answers. Each distinct pair is asked once."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Float

from bayes_uq.errors import InputError
from bayes_uq.models.checkpoint import open_checkpoint
from bayes_uq.models.encoder_batches import compile_encoder
from bayes_uq.models.encoder_families import load_encoder
from bayes_uq.models.tokenizer import load_tokenizer

Pair = tuple[str, str]  # premise, hypothesis
LABELS = ("entail", "neutral", "contradict")
MAX_PAIRS = 4096
_SAME = np.array([1, 0, 0], np.float32)


class NLI:
    """A cross-encoder that gives the probabilities of `LABELS`, whatever its own order is."""

    def __init__(self, name: str | Path, dtype: DTypeLike) -> None:
        checkpoint = open_checkpoint(name)
        encoder = load_encoder(checkpoint, dtype=dtype)
        labels = [label.lower() for label in encoder.labels]
        self._order = [i for stem in LABELS for i, x in enumerate(labels) if x.startswith(stem)]
        if encoder.config.head != "sequence" or not len(labels) == len(self._order) == 3:
            raise InputError(
                f"{name} has the labels {list(encoder.labels)!r:.200}. An NLI model needs "
                "entailment, neutral and contradiction under id2label in its config.json."
            )
        self._tokenizer, self._run = load_tokenizer(checkpoint), compile_encoder(encoder)
        self.max_length = encoder.max_length

    def __call__(self, pairs: list[Pair]) -> dict[Pair, Float[np.ndarray, "3"]]:
        """The probabilities of each pair that fits the model's window."""
        encodings = zip(pairs, self._tokenizer.encode_pairs(pairs), strict=True)
        fitting = {pair: e for pair, e in encodings if 0 < len(e.ids) <= self.max_length}
        logits = self._run(list(fitting.values()))[:, self._order]
        probabilities = np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))
        return dict(zip(fitting, probabilities, strict=True))


class Verdicts:
    """What an NLI model has said so far about the answers in one batch of rows."""

    def __init__(self, nli: NLI) -> None:
        self._nli = nli
        self._known: dict[Pair, Float[np.ndarray, "3"] | None] = {}

    def ask(self, pairs: Iterable[Pair]) -> None:
        """Run the pairs that are new, in few calls."""
        new = [p for p in dict.fromkeys(pairs) if p[0] != p[1] and p not in self._known]
        for start in range(0, len(new), MAX_PAIRS):
            chunk = new[start : start + MAX_PAIRS]
            self._known |= dict.fromkeys(chunk) | self._nli(chunk)

    def __getitem__(self, pair: Pair) -> Float[np.ndarray, "3"]:
        probabilities = _SAME if pair[0] == pair[1] else self._known[pair]
        if probabilities is None:
            raise InputError(
                f"Two answers do not fit the NLI model's {self._nli.max_length} tokens. Ask for "
                "shorter answers, leave the question out (--nli-input answers) or change --nli."
            )
        return probabilities

    def entails(self, premise: str, hypothesis: str) -> bool:
        """Whether entailment is the most probable label."""
        return bool(self[premise, hypothesis].argmax() == 0)
