"""What is asked of a generator, and what comes back."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class Continuation(NamedTuple):
    """One way to continue a prompt: with `given` ids, by sampling from `seed`, or else greedily.

    Attributes:
        member: Whose distribution chooses the tokens. Every member scores them.
        decompose: Whether to split each token's entropy over the members.
        alternatives: How many of the likeliest tokens to report at each position.
        state: Whether to report a hidden state. An engine with members has none.
    """

    given: tuple[int, ...] | None = None
    seed: tuple[int, ...] | None = None
    member: int = 0
    decompose: bool = False
    alternatives: int = 0
    state: bool = False


class Request(NamedTuple):
    """A prompt's ids and its continuations, which all attend to one copy of its cache."""

    prompt: tuple[int, ...] = ()
    continuations: tuple[Continuation, ...] = ()
    max_new_tokens: int = 0
    stop: tuple[str, ...] = ()


class Completion(NamedTuple):
    """A continuation, and what its generator can tell of it. The rest is `None`.

    A local model's probabilities are its own, before any temperature.

    Attributes:
        text: Without the stop string and surrounding white space.
        ids: With the token that ended it. Empty unless the model is local.
        log_probs: Each member's, for each token.
        entropies: Of the choosing member's distribution at each token, in nats.
        truncated: Whether the token limit cut it off.
        uncertainty: Total, aleatoric and epistemic at each token, if asked for.
        pieces: Each token's text. That of an end token is empty.
        alternatives: At each token, the likeliest pieces and their log-probabilities, if asked for.
        state: The middle layer's output at the last token before the end, if asked for.
    """

    text: str
    ids: tuple[int, ...] = ()
    log_probs: Float[np.ndarray, "members tokens"] | None = None
    entropies: Float[np.ndarray, " tokens"] | None = None
    truncated: bool = False
    uncertainty: Float[np.ndarray, "3 tokens"] | None = None
    pieces: tuple[str, ...] | None = None
    alternatives: tuple[tuple[tuple[str, float], ...], ...] | None = None
    state: Float[np.ndarray, " width"] | None = None


def member_likelihoods(completions: Iterable[Completion]) -> Float[np.ndarray, "members texts"]:
    """Each member's log-probability of each of a local model's completions."""
    return np.stack([np.asarray(each.log_probs).sum(-1) for each in completions], -1)
