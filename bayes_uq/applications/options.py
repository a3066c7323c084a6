"""The applications' options. It imports no array library, so that `--help` can show defaults."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bayes_uq.checks import check_choice, check_count, check_share
from bayes_uq.errors import InputError
from bayes_uq.generation.options import Options
from bayes_uq.scoring.settings import Settings
from bayes_uq.scoring.templates import check_templates

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDINGS = ("prompt", "answer")
HEADS = ("dropout", "laplace", "sngp", "deep_gp")
DISTANCES = ("mahalanobis", "relative_mahalanobis")
DETECTORS = (*DISTANCES, "combined", *HEADS)
STOCHASTIC = ("power", "softmax", "rank")
STRATEGIES = ("margin", "entropy", "bald", "batch_bald", *STOCHASTIC, "random")


@dataclass(frozen=True, kw_only=True)
class OnFeatures:
    """What the tasks on frozen features share. The first three are as in `Embedder`."""

    model: str | Path = DEFAULT_ENCODER
    embedding: str = "prompt"
    dtype: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("embedding", self.embedding, EMBEDDINGS)
        check_count("seed", self.seed, 0, 2**32 - 1)


@dataclass(frozen=True, kw_only=True)
class Detection(OnFeatures):
    """See `fit_detector`."""

    method: str | None = None
    false_alarms: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        check_share("false_alarms", self.false_alarms)
        if self.method is not None:
            check_choice("method", self.method, DETECTORS)


@dataclass(frozen=True, kw_only=True)
class Auditing(OnFeatures):
    """See `audit`."""

    folds: int = 5
    head: str = HEADS[0]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("folds", self.folds, 2, 100)
        check_choice("head", self.head, HEADS)


@dataclass(frozen=True, kw_only=True)
class Selection(OnFeatures):
    """See `acquire`."""

    count: int = 20
    strategy: str = STRATEGIES[0]
    head: str = HEADS[0]

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("count", self.count, 1)
        check_choice("strategy", self.strategy, STRATEGIES)
        check_choice("head", self.head, HEADS)


@dataclass(frozen=True, kw_only=True)
class Clarifying(Options):
    """How the answers are sampled, and these.

    Attributes:
        readings: The most that the clarifier writes for a row that brings none.
        interpretations: How many to sample for disambiguate-then-answer; 0 leaves it out.
        threshold: The nats of ambiguity or ignorance from which a row is not "clear".
    """

    samples: int = 10
    temperature: float = 0.5
    readings: int = 3
    interpretations: int = 0
    threshold: float = 0.3
    nli: str = Settings.nli
    templates: Any = field(default_factory=dict)
    max_reply_tokens: int = 96

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("samples", self.samples, 2, 100)
        check_count("readings", self.readings, 2, 10)
        check_count("max_reply_tokens", self.max_reply_tokens, 1)
        if self.interpretations != 0:
            check_count("interpretations, unless 0,", self.interpretations, 2, 100)
        if self.members is not None:
            raise InputError("Clarification samples from one model, so it takes no members.")
        if not (isinstance(self.threshold, int | float) and self.threshold > 0):
            raise InputError(f"threshold must be above 0 nats, not {self.threshold!r}.")
        object.__setattr__(self, "nli", str(self.nli))
        object.__setattr__(self, "templates", check_templates(self.templates or {}))
