"""Scores for long answers, from how far the samples support each sentence or claim."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from bayes_uq.errors import InputError
from bayes_uq.measures.votes import CONTRADICTS, ENTAILS
from bayes_uq.scoring.asking import YES_NO, Asker
from bayes_uq.scoring.evidence import Note, usable
from bayes_uq.scoring.gathering import Desk
from bayes_uq.scoring.meanings import check_enough
from bayes_uq.scoring.replies import read_items
from bayes_uq.scoring.steps import UNIT, score, source
from bayes_uq.scoring.text import sentences

_FAMILY, _MANAKUL = "claims", "Manakul et al. 2023"
Doubts = list[float | InputError]


class Claim(NamedTuple):
    """A sentence, or one fact that it states, and the sentence's span in the answer."""

    start: int
    end: int
    text: str


def _sentences(text: str) -> list[Claim]:
    return [Claim(a, b, text[a:b]) for a, b in sentences(text)] or [Claim(0, 0, "")]


@source
def claims(answer: str) -> list[Claim]:
    """The answer's sentences or, with `claims="atomic"`, the facts that the model finds in them."""
    return _sentences(answer)


@source
async def atomic_claims(answer: str, ask: Asker, note: Note) -> list[Claim]:
    """Takes the place of `claims`. A sentence that the model fails to split stays whole."""
    whole = _sentences(answer)
    asked = [ask.fresh("atomic_claims", answer=answer, sentence=each.text) for each in whole]
    lists = [
        read_items(reply) if isinstance(reply, str) else [] for reply in await ask.write(asked)
    ]
    if unsplit := lists.count([]):
        note(f"{unsplit} of {len(whole)} sentences could not be split, and stay whole.")
    return [
        sentence._replace(text=fact)
        for sentence, facts in zip(whole, lists, strict=True)
        for fact in dict.fromkeys(facts or [sentence.text])
    ]


async def _doubts(nli: Desk, lead: str, pairs: Sequence[tuple[str, str]]) -> Doubts:
    """c / (e + c) for each (sample, claim). A sample too long for NLI gives its best sentence."""

    def doubt(p: Float[np.ndarray, "3"] | InputError) -> float | InputError:
        if isinstance(p, InputError):
            return p
        decided = float(p[ENTAILS] + p[CONTRADICTS])
        return float(p[CONTRADICTS]) / decided if decided else 0.5

    found = list(
        map(doubt, await nli.each((lead + sample, lead + claim) for sample, claim in pairs))
    )
    parts = [
        (place, (lead + part.text, lead + claim))
        for place, (sample, claim) in enumerate(pairs)
        if isinstance(found[place], InputError)
        for part in _sentences(sample)
    ]
    for (place, _), p in zip(parts, await nli.each(pair for _, pair in parts), strict=True):
        if isinstance(value := doubt(p), float):
            found[place] = min(value, best) if isinstance(best := found[place], float) else value
    return found


def _by_claim(doubts: Doubts, samples: int) -> Doubts:
    """Each claim's mean over the samples that could be compared with it."""
    rows = [doubts[start : start + samples] for start in range(0, len(doubts), samples)]
    kept = [[doubt for doubt in row if isinstance(doubt, float)] for row in rows]
    return [float(np.mean(k)) if k else row[0] for k, row in zip(kept, rows, strict=True)]


@source
async def claim_doubts(
    lead: str, claims: list[Claim], samples: list[str], nli: Desk, note: Note
) -> Doubts:
    """For each claim, the samples' mean contradiction of it, as a share of that and entailment."""
    check_enough(samples, 1)
    doubts = await _doubts(nli, lead, [(s, claim.text) for claim, s in product(claims, samples)])
    usable(doubts, note, "comparisons")
    return _by_claim(doubts, len(samples))


@source
async def judged_claim_doubts(
    claims: list[Claim], samples: list[str], ask: Asker, note: Note
) -> Doubts:
    """For each claim, the share of the samples that do not support it, as the model judges."""
    check_enough(samples, 1)
    asked = [ask.fresh("supported", sample=s, claim=c.text) for c, s in product(claims, samples)]
    support = await ask.choose(asked, YES_NO)
    usable(support, lambda text: note(f"{text} Each counts as 0.5."), "verdicts")
    return _by_claim([0.5 if isinstance(p, InputError) else 1.0 - p for p in support], len(samples))


@score(_FAMILY, "confidence", UNIT, _MANAKUL, published="SelfCheckGPT", steady=True)
def selfcheck_nli(claim_doubts: Doubts, note: Note) -> float:
    """Mean over the answer's claims of how far the samples contradict rather than entail them."""
    return float(np.mean(usable(claim_doubts, note, "claims")))


@score(_FAMILY, "confidence", UNIT, "Zhang et al. 2024", steady=True)
def worst_claim(claim_doubts: Doubts, note: Note) -> float:
    """The same for the most doubtful claim."""
    return max(usable(claim_doubts, note, "claims"))


@score(_FAMILY, "confidence", UNIT, _MANAKUL, steady=True)
def selfcheck_prompt(judged_claim_doubts: list[float]) -> float:
    """selfcheck_nli with the model as the judge of support."""
    return float(np.mean(judged_claim_doubts))


@score(_FAMILY, "uncertainty", UNIT, "Zhang et al. 2024", steady=True)
async def luq(lead: str, samples: list[str], nli: Desk, note: Note) -> float:
    """Mean over the samples of how far the other samples contradict their sentences."""
    check_enough(samples, 2)
    owners, pairs = [], []
    for place, sample in enumerate(samples):
        for claim, other in product(_sentences(sample), samples[:place] + samples[place + 1 :]):
            owners.append(place)
            pairs.append((other, claim.text))
    doubts = await _doubts(nli, lead, pairs)
    values = usable(doubts, note, "comparisons")
    kept = [owner for owner, x in zip(owners, doubts, strict=True) if isinstance(x, float)]
    return float(np.average(values, weights=1 / np.bincount(kept)[kept]))
