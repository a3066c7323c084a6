"""What is asked of a generator, and what comes back."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class Continuation(NamedTuple):
    """One way to continue a prompt: with `given` ids, by sampling from `seed`, or else greedily.

    Attributes:
        member: Whose distribution chooses the tokens. Every member scores them.
        decompose: Whether to split each token's entropy over the members.
    """

    given: tuple[int, ...] | None = None
    seed: tuple[int, ...] | None = None
    member: int = 0
    decompose: bool = False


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
