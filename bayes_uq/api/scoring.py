"""Answer rows, and score the answers."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

from bayes_uq.api.classes import score_classes
from bayes_uq.api.loading import engines_for, load_nli
from bayes_uq.api.tasks import OptionsT, task_of
from bayes_uq.errors import InputError
from bayes_uq.generation.options import DEFAULT_SAMPLES, Options, Sampling
from bayes_uq.generation.requests import Completion
from bayes_uq.models.language_model import LanguageModel
from bayes_uq.posteriors.posterior import Posterior
from bayes_uq.records.rows import Row, Rows, check_rows
from bayes_uq.scoring.completions import add_centre, add_members
from bayes_uq.scoring.evidence import FROM_MEMBERS, FROM_NLI, FROM_SAMPLES, Evidence, Need
from bayes_uq.scoring.meanings import add_meanings
from bayes_uq.scoring.records import make_record
from bayes_uq.scoring.settings import Settings
from bayes_uq.scoring.table import choose_scores


class Generation(NamedTuple):
    """A row's greedy answer and its samples."""

    answer: Completion
    samples: tuple[Completion, ...]


def score(
    model: LanguageModel | Posterior, rows: Rows, *, posterior: str | None = None, **options: Any
) -> list[Row]:
    """Answer each row and say how uncertain the answer is.

    Args:
        model: From `load`, or a posterior over such a model, or from `fine_tune`.
        rows: Questions, mappings such as `{"question": ..., "context": ...}`, or a file's `Path`.
        posterior: "dropout" for untrained MC dropout around a plain model.
        **options: The fields of `Settings`: `scores`, `samples`, `members`, `max_new_tokens`,
            `stop`, `system`, `temperature`, `top_k`, `top_p`, `seed`, `nli` and `nli_input`.

    Returns:
        Each row with `answer`, `samples` and `scores`. What could not be computed is `None`, with
        the reason under `errors`.

    Example:
        >>> import bayes_uq as bq
        >>> lm = bq.load("tests/data/checkpoints/smollm2", dtype="float32")
        >>> sorted(bq.score(lm, ["Who wrote Hamlet?"], samples=0)[0]["scores"])
        ['mean_token_entropy', 'perplexity', 'sequence_nll']
    """
    settings = _parse(Settings, options)
    if posterior not in (None, "dropout") or (posterior and isinstance(model, Posterior)):
        raise InputError(
            'posterior can be "dropout", around a plain model. Any other posterior goes in the '
            "model's place: bq.score(posterior, rows)."
        )
    checked = check_rows(rows, task_of(model).kind)
    return list(score_stream(model, checked, settings, dropout=bool(posterior)))


def score_stream(
    model: LanguageModel | Posterior, rows: Iterable[Row], settings: Settings, *, dropout: bool
) -> Iterator[Row]:
    """`score` for checked rows, which are read and given back a few at a time."""
    settings = task_of(model).pose(settings)
    if isinstance(model, Posterior) and task_of(model).kind != "answers":
        return score_classes(model, rows, settings)
    engines, members = engines_for(model), None
    if dropout or isinstance(model, Posterior):
        members = engines.members(settings.seed, settings.members)
    elif settings.members is not None:
        raise InputError('members needs a posterior, such as posterior="dropout".')
    several = members is not None and members.members > 1
    scores = choose_scores(settings.scores, members=several, samples=settings.samples != 0)
    needs = {need for score in scores for need in score.needs}

    with_samples = bool(needs & FROM_SAMPLES or settings.samples)
    stream = add_centre(map(Evidence, rows), engines.centre, settings, with_samples=with_samples)
    if members is not None and needs & FROM_MEMBERS:
        # The importance weights need equal shares, drawn from each member's own distribution.
        each = max(1, round((settings.samples or DEFAULT_SAMPLES) / members.members))
        draws = each * members.members if "member_samples" in needs and settings.samples != 0 else 0
        stream = add_members(stream, members, needs, draws=draws, sampling=Sampling())
    if needs & FROM_NLI:
        nli = partial(load_nli, settings.nli, engines.centre.model.embed.tokens.dtype)
        stream = add_meanings(stream, nli, needs, with_question=settings.nli_input == "question")
    return (make_record(evidence, scores) for evidence in stream)


def generate(model: LanguageModel | Posterior, rows: Rows, **options: Any) -> list[Generation]:
    """Each row's greedy answer and `samples` samples (none by default), with their probabilities.

    Rows and options are as in `score`. A row's own `answer` and `samples` are scored instead of
    generated. With a posterior the centre gives the answer, the members take turns at drawing
    the samples, and `log_probs` has a row for each member.

    Example:
        >>> import bayes_uq as bq
        >>> lm = bq.load("tests/data/checkpoints/smollm2", dtype="float32")
        >>> [(answer, samples)] = bq.generate(lm, ["Who?"], samples=3, max_new_tokens=2)
        >>> answer.log_probs.shape, len(samples)
        ((1, 2), 3)
    """
    settings, engines = _parse(Options, {"samples": 0} | options), engines_for(model)
    settings, evidences = task_of(model).pose(settings), map(Evidence, check_rows(rows))
    if not isinstance(model, Posterior):
        if settings.members is not None:
            raise InputError("members needs a posterior: see bq.wrap.")
        stream = add_centre(evidences, engines.centre, settings, with_samples=True)
        return [_generation(n, e, "answer", "samples") for n, e in enumerate(stream, 1)]
    stream = add_members(
        add_centre(evidences, engines.centre, settings, with_samples=False),
        engines.members(settings.seed, settings.members),
        {"member_answer"},
        draws=settings.samples or 0,
        sampling=settings.sampling,
        keep_given=True,
    )
    return [_generation(n, e, "member_answer", "member_samples") for n, e in enumerate(stream, 1)]


def _generation(number: int, evidence: Evidence, answer: Need, samples: Need) -> Generation:
    try:
        return Generation(evidence[answer], tuple(evidence[samples]))
    except InputError as error:
        raise InputError(f"Row {number}: {error}") from None


def _parse(kind: type[OptionsT], options: Mapping[str, Any]) -> OptionsT:
    known = [field.name for field in fields(kind)]
    if unknown := options.keys() - known:
        raise InputError(f"There is no option {min(unknown)!r}. Options: {', '.join(known)}.")
    return kind(**options)
