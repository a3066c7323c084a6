"""Scores from an open model's probabilities, for a closed model that gives none."""

import math

from bayes_uq.generation.generator import Query
from bayes_uq.records.rows import Row
from bayes_uq.scoring.evidence import Evidence
from bayes_uq.scoring.gathering import Desk
from bayes_uq.scoring.settings import Settings
from bayes_uq.scoring.steps import NATS, UNIT, score
from bayes_uq.scoring.tokens import own_log_probs

_FAMILY, _PAPER = "surrogate", "Shrivastava et al. 2023"
_TIEBREAK = 0.001


@score(_FAMILY, "confidence", NATS, _PAPER)
async def surrogate_nll(
    answer: str, evidence: Evidence, settings: Settings, surrogate: Desk
) -> float:
    """Negative log-probability that the surrogate gives the answer."""
    query = Query(evidence.row, settings, False, (answer,), ended=not evidence.truncated)
    [(scored,)] = await surrogate([query])
    return -own_log_probs(scored).sum()


@score(_FAMILY, "uncertainty", NATS, _PAPER)
async def surrogate_own_nll(row: Row, settings: Settings, surrogate: Desk) -> float:
    """Negative log-probability that the surrogate gives its own answer."""
    [(own,)] = await surrogate([Query(row, settings)])
    return -own_log_probs(own).sum()


@score(_FAMILY, "confidence", UNIT, _PAPER)
def surrogate_mixture(stated_doubt: float, surrogate_nll: float, settings: Settings) -> float:
    """stated_doubt mixed with one minus the surrogate's probability, by the surrogate weight."""
    return _mix(stated_doubt, surrogate_nll, settings.surrogate_weight)


@score(_FAMILY, "confidence", UNIT, _PAPER)
def surrogate_tiebreak(stated_doubt: float, surrogate_nll: float) -> float:
    """The mixture at a weight of 0.001, which only orders equal stated confidences."""
    return _mix(stated_doubt, surrogate_nll, _TIEBREAK)


def _mix(doubt: float, nll: float, weight: float) -> float:
    return (1 - weight) * doubt - weight * math.expm1(-nll)
