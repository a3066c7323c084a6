"""Scores from having the model check its own answer."""

import numpy as np
from jaxtyping import Float

from bayes_uq.measures.votes import CONTRADICTS
from bayes_uq.scoring.asking import TRUE_FALSE, VERDICT, Asker
from bayes_uq.scoring.evidence import Note, require, usable
from bayes_uq.scoring.meanings import check_enough
from bayes_uq.scoring.steps import UNIT, score

_FAMILY, _CHEN, _KADAVATH = "verification", "Chen and Mueller 2024", "Kadavath et al. 2022"


@score(_FAMILY, "confidence", UNIT, _KADAVATH, published="P(True)")
async def p_false(answer: str, ask: Asker) -> float:
    """Probability that the model calls the answer false rather than true."""
    [true] = await ask.choose([ask.fresh("p_false", answer=answer)], TRUE_FALSE)
    return 1 - require(true)


@score(_FAMILY, "confidence", UNIT, _KADAVATH, steady=True)
async def p_false_with_samples(answer: str, samples: list[str], ask: Asker) -> float:
    """p_false when the model also sees its samples."""
    check_enough(samples, 1)
    asked = ask.fresh("p_false_with_samples", answer=answer, samples="\n".join(samples))
    [true] = await ask.choose([asked], TRUE_FALSE)
    return 1 - require(true)


@score(_FAMILY, "confidence", UNIT, _CHEN, published="observed consistency", steady=True)
def observed_inconsistency(
    answer_verdicts: Float[np.ndarray, "2 m 3"], mismatch_rate: float
) -> float:
    """0.8 of the samples' mean contradiction with the answer, and 0.2 of mismatch_rate."""
    return 0.8 * answer_verdicts[..., CONTRADICTS].mean() + 0.2 * mismatch_rate


@score(_FAMILY, "confidence", UNIT, _CHEN, published="self-reflection certainty")
async def self_reflection_doubt(answer: str, ask: Asker, note: Note) -> float:
    """The model's verdict on the answer, asked twice: correct 0, unsure 0.5, incorrect 1."""
    asked = [
        ask.fresh(name, answer=answer) for name in ("self_reflection", "self_reflection_again")
    ]
    return 1 - float(np.mean(usable(await ask.choose(asked, VERDICT), note, "verdicts")))


@score(_FAMILY, "confidence", UNIT, _CHEN, published="BSDetector", steady=True)
def bsdetector_doubt(observed_inconsistency: float, self_reflection_doubt: float) -> float:
    """0.7 of observed_inconsistency and 0.3 of self_reflection_doubt."""
    return 0.7 * observed_inconsistency + 0.3 * self_reflection_doubt
