"""The options of generation. It imports no array library, so that `--help` can show defaults."""

from dataclasses import dataclass
from numbers import Real

from bayes_uq.checks import check_count, check_share
from bayes_uq.errors import InputError

DEFAULT_SAMPLES = 10
MAX_SAMPLES = 1000
MAX_MEMBERS = 256


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are drawn: temperature, then top-k, then top-p, the order `transformers` uses."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 1e-6 <= self.temperature <= 1e6):
            raise InputError(
                f"temperature must be from 1e-6 to 1e6, not {self.temperature!r}. It applies to "
                "the samples; the answer is always greedy."
            )
        if self.top_k is not None:
            check_count("top_k", self.top_k, 1, 2**24)
        check_share("top_p", self.top_p, whole=True)


@dataclass(frozen=True, kw_only=True)
class Options(Sampling):
    """What to generate for each row.

    Attributes:
        samples: How many to draw beside the greedy answer.
        members: How many to draw from a posterior: by default all of an ensemble's, or 8.
        max_new_tokens: An answer that reaches this limit is marked `truncated`.
        stop: Strings that end an answer, besides the model's end token.
        system: The system message. It replaces the instruction and the worked examples that ask
            for a short answer to a `question`.
        seed: With the row's `id`, or else its prompt, this decides every random number.
    """

    samples: int | None = None
    members: int | None = None
    max_new_tokens: int = 32
    stop: tuple[str, ...] = ()
    system: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.samples is not None:
            check_count("samples", self.samples, 0, MAX_SAMPLES)
        if self.members is not None:
            check_count("members", self.members, 1, MAX_MEMBERS)
        check_count("max_new_tokens", self.max_new_tokens, 1)
        check_count("seed", self.seed, 0, 2**32 - 1)
        given = () if self.stop is None else self.stop
        stop = tuple(given) if isinstance(given, list | tuple) else (given,)
        if not all(isinstance(text, str) and text for text in stop):
            raise InputError(f"Each stop string must be text that is not empty, not {stop!r}.")
        object.__setattr__(self, "stop", stop)
        if not isinstance(self.system, str | None):
            raise InputError(f"system must be text, not {self.system!r}.")

    @property
    def sampling(self) -> Sampling:
        """The part that compiled programs depend on."""
        return Sampling(temperature=self.temperature, top_k=self.top_k, top_p=self.top_p)
