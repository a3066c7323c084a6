"""The table of all scores, and of the evidence that they are made from."""

from collections.abc import Iterator
from importlib import import_module

from bayes_uq.scoring.steps import Step

# The files whose steps are collected, in the order that they run and are listed.
_SOURCES = ("meanings", "tokens", "asking")
_FAMILIES = (
    "information",
    "similarity",
    "consistency",
    "adversarial",
    "verification",
    "claims",
    "stated",
    "surrogate",
    "posterior",
)


def _steps(module: str) -> Iterator[Step]:
    for value in vars(import_module(f"bayes_uq.scoring.{module}")).values():
        listed = value if isinstance(value, list) else [value]
        yield from (step for step in listed if isinstance(step, Step))


_MODULES = (*_SOURCES, *(f"families.{name}" for name in _FAMILIES))
STEPS = {step.name: step for module in _MODULES for step in _steps(module)}
SCORES = {name: step for name, step in STEPS.items() if step.family}
DEFAULTS = (
    *("sequence_nll", "perplexity", "mean_token_entropy", "predictive_entropy"),
    *("semantic_entropy", "discrete_semantic_entropy", "eigv", "degree", "eccentricity"),
    *("total", "aleatoric", "epistemic"),
    *("semantic_total", "semantic_aleatoric", "semantic_epistemic"),
)

# The evidence that no step makes: it comes with the row, from its generation, or from the run.
GIVEN = (
    *("row", "evidence", "note", "settings"),
    *("answer", "samples", "completion", "draws", "member_answer", "member_samples"),
    *("model", "unprompted", "verifier", "surrogate", "nli", "similarity"),
)
# What a run may lack, and the evidence that it then cannot have.
REQUIREMENTS = {
    "text": ("model",),
    "log_probs": ("completion", "draws"),
    "alternatives": ("alternatives",),
    "weights": ("entropies", "states", "hidden_state", "unprompted"),
    "posterior": ("member_answer", "member_samples"),
    "verifier": ("verifier",),
    "surrogate": ("surrogate",),
}
