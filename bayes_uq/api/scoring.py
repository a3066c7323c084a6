"""Answer rows, and score the answers."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bayes_uq.api.classes import score_classes
from bayes_uq.api.loading import engines_for, generator_for, keep_compiled_programs
from bayes_uq.api.tasks import task_of
from bayes_uq.api.tools import describe, make_tools
from bayes_uq.checks import parse_options
from bayes_uq.devices.hosts import share_out
from bayes_uq.devices.mesh import mesh_of
from bayes_uq.devices.precision import choose_dtype
from bayes_uq.errors import InputError
from bayes_uq.evaluation.calibration import NAME, Calibration, load_calibration
from bayes_uq.generation.local import Local
from bayes_uq.generation.options import DEFAULT_SAMPLES, Options, Sampling
from bayes_uq.generation.requests import Completion
from bayes_uq.posteriors.posterior import Posterior
from bayes_uq.records.frames import Records
from bayes_uq.records.rows import Row, Rows, check_rows
from bayes_uq.scoring.adaptive import FIRST_DRAWS
from bayes_uq.scoring.completions import add_answers, add_members
from bayes_uq.scoring.evidence import Evidence
from bayes_uq.scoring.gathering import gather
from bayes_uq.scoring.planning import Plan, make_plan
from bayes_uq.scoring.records import make_record
from bayes_uq.scoring.settings import Settings

_REMOTE_BATCH = 64  # rows whose further requests go out together


class Generation(NamedTuple):
    """A row's greedy answer and its samples."""

    answer: Completion
    samples: tuple[Completion, ...]


def score(
    model: Any,
    rows: Rows,
    *,
    posterior: str | None = None,
    calibration: Calibration | str | Path | None = None,
    **options: Any,
) -> Records:
    """Answer each row and say how uncertain the answer is.

    Args:
        model: From `load` or `fine_tune`, a posterior over such a model, an `Endpoint`, or a
            function from a prompt to text. `None` if the rows bring `answer` and `samples`.
        rows: Questions, mappings such as `{"question": ..., "context": ...}`, or a file's `Path`.
        posterior: "dropout" for untrained MC dropout around a plain model.
        calibration: From `calibrate`, or its file. It adds `error_probability`.
        **options: The fields of `Settings`, such as `scores`, `samples`, `max_new_tokens`,
            `system` and `seed`. See docs/scoring.md.

    Returns:
        Each row with `answer`, `samples` and `scores`. What could not be computed is `None`, with
        the reason under `errors`.

    Examples:
        >>> import bayes_uq as bq
        >>> lm = bq.load("tests/data/checkpoints/smollm2", dtype="float32")
        >>> sorted(bq.score(lm, ["Who wrote Hamlet?"], samples=0)[0]["scores"])
        ['mean_token_entropy', 'perplexity', 'sequence_nll']
    """
    settings = parse_options(Settings, options)
    if posterior not in (None, "dropout") or (posterior and isinstance(model, Posterior)):
        raise InputError(
            'posterior can be "dropout", around a plain model. Any other posterior goes in the '
            "model's place: bq.score(posterior, rows)."
        )
    checked = check_rows(rows, task_of(model).kind)
    if isinstance(calibration, str | Path):
        calibration = load_calibration(calibration)
    if calibration is not None:
        _check_calibration(calibration, model, settings, posterior)
    return Records(score_stream(model, checked, settings, bool(posterior), calibration))


def score_stream(
    model: Any,
    rows: Iterable[Row],
    settings: Settings,
    dropout: bool = False,
    calibration: Calibration | None = None,
    dtype: str | None = None,
) -> Iterator[Row]:
    """`score` for checked rows, which are read and given back a few at a time.

    `dtype` is for the helping models, where there is no local model to take it from.
    """
    settings = task_of(model).pose(settings)

    def work(share: Iterable[Row]) -> Iterator[Row]:
        if task_of(model).kind == "answers":
            return _score_answers(model, share, settings, dropout, calibration, dtype)
        return score_classes(model, share, settings)

    records = share_out(work, rows, mesh_of(model))
    return records if calibration is None else map(calibration.apply, records)


def plan_run(
    settings: Settings, abilities: Iterable[str], members: bool, calibration: Calibration | None
) -> Plan:
    """The plan for the settings' scores and for those that the calibration needs."""
    if calibration is None:
        return make_plan(settings, set(abilities), members=members)
    return make_plan(settings, set(abilities), members=members, also=calibration.scores, later=NAME)


def _plan_for(
    model: Any, settings: Settings, dropout: bool, calibration: Calibration | None
) -> Plan:
    generator = None if model is None else generator_for(model)
    if dropout and not isinstance(generator, Local):
        raise InputError("A posterior takes a local model's weights.")
    several = dropout or isinstance(model, Posterior)
    if settings.members is not None and not several:
        raise InputError('members needs a posterior, such as posterior="dropout".')
    several = several and engines_for(model).members(settings.seed, settings.members).members > 1
    return plan_run(settings, generator.abilities if generator else (), several, calibration)


def _score_answers(
    model: Any,
    rows: Iterable[Row],
    settings: Settings,
    dropout: bool,
    calibration: Calibration | None,
    dtype: str | None,
) -> Iterator[Row]:
    keep_compiled_programs()
    plan = _plan_for(model, settings, dropout, calibration)
    generator, needs = None if model is None else generator_for(model), set(plan.needs)
    if isinstance(generator, Local):
        dtype = generator.engine.model.embed.tokens.dtype.name
    tools = make_tools(plan, settings, generator, choose_dtype(dtype))

    draws = DEFAULT_SAMPLES * bool(needs & {"samples", "draws"})
    draws = draws if settings.samples is None else settings.samples
    draws = min(draws, FIRST_DRAWS) if "more_samples" in needs else draws
    needs |= {"completion"} if "member_answer" in needs else set()
    stream = add_answers(map(Evidence, rows), generator, settings, needs, draws=draws)
    if needs & {"member_answer", "member_samples"}:
        members = engines_for(model).members(settings.seed, settings.members)
        # The importance weights need equal shares, drawn from each member's own distribution.
        each = max(1, round((settings.samples or DEFAULT_SAMPLES) / members.members))
        stream = add_members(
            stream,
            members,
            settings,
            with_answer="member_answer" in needs,
            draws=each * members.members * ("member_samples" in needs and settings.samples != 0),
            sampling=Sampling(),
        )
    first = 2 if isinstance(generator, Local) else _REMOTE_BATCH
    gathered = gather(stream, plan.steps, tools, first_batch=first)
    return (make_record(evidence, plan.scores) for evidence in gathered)


def _check_calibration(
    calibration: Calibration, model: Any, settings: Settings, posterior: str | None
) -> None:
    plan = None
    if task_of(model).kind == "answers":
        plan = _plan_for(model, settings, bool(posterior), calibration)
    if isinstance(model, Posterior):  # a run records a saved one's digest, which this one lacks
        fitted = (calibration.settings or {}).get("posterior")
        posterior = "fitted" if fitted in (None, "dropout") else fitted
    calibration.check(describe(model, settings, plan, posterior))


def generate(model: Any, rows: Rows, **options: Any) -> list[Generation]:
    """Each row's greedy answer and `samples` samples (none by default), with their probabilities.

    The model, rows and options are as in `score`. A row's own `answer` and `samples` are scored
    instead of generated. With a posterior the centre gives the answer, the members take turns at
    drawing the samples, and `log_probs` has a row for each member.

    Examples:
        >>> import bayes_uq as bq
        >>> lm = bq.load("tests/data/checkpoints/smollm2", dtype="float32")
        >>> [(answer, samples)] = bq.generate(lm, ["Who?"], samples=3, max_new_tokens=2)
        >>> answer.log_probs.shape, len(samples)
        ((1, 2), 3)
    """
    settings = task_of(model).pose(parse_options(Options, {"samples": 0} | options))
    generator, evidences = generator_for(model), map(Evidence, check_rows(rows))
    draws = settings.samples or 0
    if not isinstance(model, Posterior):
        if settings.members is not None:
            raise InputError("members needs a posterior: see bq.wrap.")
        stream = add_answers(evidences, generator, settings, {"completion", "draws"}, draws=draws)
        return [_generation(n, e, "completion", "draws") for n, e in enumerate(stream, 1)]
    stream = add_members(
        add_answers(evidences, generator, settings, {"completion"}, draws=0),
        engines_for(model).members(settings.seed, settings.members),
        settings,
        with_answer=True,
        draws=draws,
        sampling=settings.sampling,
        keep_given=True,
    )
    return [_generation(n, e, "member_answer", "member_samples") for n, e in enumerate(stream, 1)]


def _generation(number: int, evidence: Evidence, answer: str, samples: str) -> Generation:
    try:
        return Generation(evidence[answer], tuple(evidence[samples]))
    except InputError as error:
        raise InputError(f"Row {number}: {error}") from None
