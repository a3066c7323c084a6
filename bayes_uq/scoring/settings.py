"""The options of scoring. It imports no array library, so that `--help` can show defaults."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from bayes_uq.checks import check_choice, check_count
from bayes_uq.errors import InputError
from bayes_uq.generation.options import Options
from bayes_uq.scoring.templates import check_templates

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
STATE = "hidden_state"  # named among the scores, but a vector that goes under `score_details`
CHOICES = {"nli_input": ("question", "answers"), "claims": ("sentences", "atomic")}


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """What to generate for each row, and what to compute from it.

    Attributes:
        scores: Names, "all", or functions of your own. By default, the main ones that apply.
        adaptive: Whether to stop sampling a row once its entropy over meanings is settled.
        nli: The hub id or folder of the model that tells whether two answers mean the same.
        nli_input: "question" puts the question before each answer; "answers" leaves it out.
        similarity: The hub id or folder of the cross-encoder for SAR and CoCoA.
        claims: Whether long answers are judged by "sentences", or by "atomic" claims.
        templates: Prompts that replace the built-in ones: a mapping, or a TOML file.
        max_reply_tokens: The limit for replies to those prompts.
        verifier: SAC3's second model: a hub id, a folder, or anything that `score` takes.
        surrogate: The local model that lends its probabilities to a closed one.
        surrogate_weight: Its share in `surrogate_mixture`.
    """

    scores: tuple[str | Callable[..., Any], ...] | None = None
    adaptive: bool = False
    nli: str = "cross-encoder/nli-deberta-v3-small"
    nli_input: str = "question"
    similarity: str = "cross-encoder/stsb-distilroberta-base"
    claims: str = "sentences"
    templates: Any = field(default_factory=dict)
    max_reply_tokens: int = 256
    verifier: Any = None
    surrogate: Any = None
    surrogate_weight: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, choices in CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        check_count("max_reply_tokens", self.max_reply_tokens, 1)
        if not (isinstance(self.surrogate_weight, Real) and 0 <= self.surrogate_weight <= 1):
            raise InputError(f"surrogate_weight must be 0 to 1, not {self.surrogate_weight!r}.")
        object.__setattr__(self, "nli", str(self.nli))
        object.__setattr__(self, "similarity", str(self.similarity))
        object.__setattr__(self, "templates", check_templates(self.templates or {}))
        if self.scores is not None:
            object.__setattr__(self, "scores", _listed(self.scores))


def _listed(scores: Any) -> tuple[str | Callable[..., Any], ...]:
    given = scores.split(",") if isinstance(scores, str) else scores
    given = given if isinstance(given, Iterable) else [given]
    listed = tuple(s if callable(s) else str(s).strip() for s in given if str(s).strip())
    if not listed:
        raise InputError("Name at least one score, or leave the option out to get the main ones.")
    return listed
