"""What it takes to compute a score, once the answer is there."""

# The evidence that is costly, and what a table calls it.
_WORK = {
    "samples": "samples",
    "draws": "samples",
    "member_samples": "samples",
    "nli": "NLI",
    "similarity": "similarity",
    "model": "prompts",
    "unprompted": "prompts",
    "verifier": "2nd model",
    "surrogate": "2nd model",
    "member_answer": "members",
}


def work_for(name: str) -> list[str] | None:
    """The kinds of work that a score takes, or `None` if it is not one of this library's."""
    from bayes_uq.scoring.planning import closure  # it brings JAX
    from bayes_uq.scoring.table import SCORES

    if name not in SCORES:
        return None
    needs = closure([name])
    kinds = [kind for need, kind in _WORK.items() if need in needs]
    return list(dict.fromkeys(kinds + ["members"] * ("member_samples" in needs)))


def in_words(work: list[str] | None) -> str:
    """For a table's cell."""
    return "" if work is None else " + ".join(work) or "free"
