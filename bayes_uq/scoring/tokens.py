"""Evidence about the tokens of the answer and the samples."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from bayes_uq.errors import InputError
from bayes_uq.generation.requests import Completion
from bayes_uq.scoring.gathering import Desk
from bayes_uq.scoring.steps import source

Tokens = Float[np.ndarray, " tokens"]


def own_log_probs(completion: Completion) -> Tokens:
    """A plain model's log-probability of each token."""
    if completion.log_probs is None or not completion.log_probs.size:
        raise InputError("A reply came without token log-probabilities.")
    return completion.log_probs[0]


def over_tokens(measure: Callable[..., Any], *arguments: Sequence[Tokens]) -> np.ndarray:
    """A measure of each sequence, padded so that few lengths are ever compiled."""
    lengths = np.array([len(value) for value in arguments[0]])
    mask = np.arange(max(64, 1 << int(lengths.max() - 1).bit_length())) < lengths[:, None]
    padded = np.zeros((len(arguments), *mask.shape), np.float32)
    padded[:, mask] = [np.concatenate(values) for values in arguments]
    return np.asarray(measure(*padded, mask=mask))


@source
def log_probs(completion: Completion) -> Tokens:
    """The log-probability of each token of the answer."""
    return own_log_probs(completion)


@source
def sample_log_probs(draws: list[Completion]) -> list[Tokens]:
    """The same for each sample."""
    if not draws:
        raise InputError("The row has no samples.")
    return [own_log_probs(draw) for draw in draws]


@source
def entropies(completion: Completion) -> Tokens | None:
    """The entropy over the vocabulary at each token of the answer."""
    return completion.entropies


@source
def alternatives(completion: Completion) -> Sequence[Sequence[tuple[str, float]]]:
    """At each token of the answer, the ten likeliest tokens' texts and log-probabilities."""
    if not completion.alternatives:
        raise InputError("The reply came without the likeliest tokens at each position.")
    return completion.alternatives


@source
def states(draws: list[Completion]) -> Float[np.ndarray, "samples width"]:
    """Each sample's hidden state in the middle layer, at its last token."""
    return np.array([draw.state for draw in draws])


@source
def hidden_state(completion: Completion) -> Float[np.ndarray, " width"]:
    """The same for the answer. It can be asked for like a score, for a calibration to probe."""
    if completion.state is None or not np.isfinite(completion.state).all():
        raise InputError("The answer has no finite hidden state. Try float32.")
    return completion.state


@source
async def unprompted_log_probs(completion: Completion, unprompted: Desk) -> Tokens:
    """The log-probability of each token of the answer, without the prompt."""
    [(scored,)] = await unprompted([completion.ids])
    return own_log_probs(scored)


@source
async def relevance(question: str, completion: Completion, similarity: Desk) -> Tokens:
    """How much the answer's meaning changes without each token, from 0 to 1."""
    [found] = await _relevance(question, [completion], similarity)
    return found


@source
async def sample_relevance(
    question: str, draws: list[Completion], similarity: Desk
) -> list[Tokens]:
    """The same for each sample."""
    return await _relevance(question, draws, similarity)


async def _relevance(question: str, answers: list[Completion], similarity: Desk) -> list[Tokens]:
    def text(pieces: Sequence[str]) -> str:
        return f"{question} {''.join(pieces).strip()}".strip()

    spelled = [answer.pieces or () for answer in answers]
    pairs = [(text(p), text([*p[:t], *p[t + 1 :]])) for p in spelled for t in range(len(p))]
    changes = 1 - np.array(await similarity(pairs))
    found = np.split(changes, np.cumsum([len(pieces) for pieces in spelled]))[:-1]
    for pieces, values in zip(spelled, found, strict=True):
        for t in reversed(range(len(pieces) - 1)):
            if not pieces[t]:  # the first bytes of the next token's character
                values[t] = values[t + 1]
    return found
