"""The options of scoring. It imports no array library, so that `--help` can show defaults."""

from dataclasses import dataclass

from bayes_uq.errors import InputError
from bayes_uq.generation.options import Options

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
NLI_INPUTS = ("question", "answers")


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """What to generate for each row, and what to compute from it.

    Attributes:
        scores: Their names. By default, all that the run can give.
        nli: The hub id or folder of the model that tells whether two answers mean the same.
        nli_input: "question" puts the question before each answer; "answers" leaves it out.
    """

    scores: tuple[str, ...] | None = None
    nli: str = "cross-encoder/nli-deberta-v3-small"
    nli_input: str = "question"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nli_input not in NLI_INPUTS:
            raise InputError(f"nli_input must be one of {NLI_INPUTS}, not {self.nli_input!r}.")
        object.__setattr__(self, "nli", str(self.nli))
        if self.scores is not None:
            names = self.scores.split(",") if isinstance(self.scores, str) else self.scores
            object.__setattr__(self, "scores", tuple(filter(None, map(str.strip, names))))
            if not self.scores:
                raise InputError("Name at least one score, or leave the option out to get all.")
