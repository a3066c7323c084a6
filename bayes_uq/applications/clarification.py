"""Is the question ambiguous, or does the model not know?"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

from bayes_uq.api.loading import keep_compiled_programs, load, load_nli
from bayes_uq.api.tools import desk_for, identify_model
from bayes_uq.applications import files
from bayes_uq.applications.options import Clarifying
from bayes_uq.checks import parse_options
from bayes_uq.devices.precision import choose_dtype
from bayes_uq.errors import InputError
from bayes_uq.evaluation.correctness import declines
from bayes_uq.generation.generator import Query
from bayes_uq.measures.clarification import DECLINED, split_by_reading, spread
from bayes_uq.models.checkpoint import open_checkpoint
from bayes_uq.records.frames import Records
from bayes_uq.records.rows import Row, Rows, list_value
from bayes_uq.scoring.evidence import Evidence
from bayes_uq.scoring.gathering import Desk, gather
from bayes_uq.scoring.meanings import cluster, led
from bayes_uq.scoring.nli import NLI, compare
from bayes_uq.scoring.replies import read_items
from bayes_uq.scoring.steps import source
from bayes_uq.scoring.templates import filled
from bayes_uq.scoring.text import normalise

ENSEMBLE = ("ambiguity", "ignorance", "excess_ambiguity", "edit_ambiguity", "answer_entropy")
DISAMBIGUATION = ("disambiguated_inconsistency", "denotational_entropy")
MAX_READINGS = 50
_FIELDS = ("answer", "verdict", "ask", "readings", "reading_answers")


def clarify(
    model: Any, rows: Rows, *, clarifier: Any = None, dtype: str | None = None, **options: Any
) -> Records:
    """Each row with a `verdict`, its `readings`, their answers, a question to `ask`, and `scores`.

    Args:
        model: What answers: anything that `score` takes, or a hub id or folder.
        rows: Questions, or mappings with a `question` and perhaps a `context` and `readings`.
        clarifier: What writes the readings of a row that brings none. By default the model.
        dtype: Of the NLI model, and of models given by name.
        **options: The fields of `Clarifying`. See docs/clarification.md.
    """
    return Records(
        clarify_records(model, rows, clarifier, parse_options(Clarifying, options), dtype)
    )


def clarify_records(
    model: Any,
    rows: Rows,
    clarifier: Any,
    options: Clarifying,
    dtype: str | None = None,
    out: Path | None = None,
) -> Iterator[Row]:
    """`clarify`, written to `out` as it goes. Everything is checked before a model loads."""
    examples = files.read(rows, "answers", columns=["readings"])
    examples = examples._replace(
        rows=list(map(_checked, examples.rows, examples.places, strict=True))
    )
    NLI.columns(checkpoint := open_checkpoint(options.nli))
    dtype = choose_dtype(dtype).name

    def desk(given: Any) -> Desk:
        return desk_for(
            load(str(given), dtype=dtype) if isinstance(given, str | PathLike) else given
        )

    def compute(done: int) -> Iterator[Row]:
        keep_compiled_programs()
        tools: dict[str, Any] = {"options": options, "model": desk(model)}
        tools["clarifier"] = tools["model"] if clarifier is None else desk(clarifier)
        tools["nli"] = Desk(partial(compare, partial(load_nli, options.nli, dtype)), remember=True)
        plan = [readings, ensemble, *[disambiguated] * bool(options.interpretations)]
        found = gather(map(Evidence, examples.rows[done:]), plan, tools, first_batch=8)
        return (_record(evidence, options) for evidence in found)

    settings = {field.name: getattr(options, field.name) for field in fields(options)}
    settings |= identify_model("model", model) | identify_model("clarifier", clarifier)
    settings |= {"dtype": dtype, "nli_fingerprint": checkpoint.fingerprint}
    return files.resumed(examples, compute, out, settings)


def _checked(row: Row, where: str) -> Row:
    if "question" not in row:
        raise InputError(f"{where} has no 'question'. Only a question can be given other readings.")
    if "answer" in row and "reading_answers" not in row:  # else it is from an earlier run
        raise InputError(f"{where} has an 'answer', which the model's would replace. Rename it.")
    if row.get("readings") is None:
        return row
    given = list_value(row["readings"], f"{where}: 'readings'", '["Which river?", "Which bank?"]')
    if len(given) > MAX_READINGS or not all(isinstance(r, str) and r.strip() for r in given):
        raise InputError(f"{where}: 'readings' must be up to {MAX_READINGS} texts, none empty.")
    return row | {"readings": given}


def _rewrite(row: Row, template: str, options: Clarifying, draws: int = 0) -> Query:
    if not row["question"].strip():
        raise InputError("The question is empty.")
    text = filled(template, options.templates, question=row["question"].strip())
    writing = replace(
        options,
        system="",
        stop=("\nQuestion:",),
        temperature=1.0,
        max_new_tokens=options.max_reply_tokens,
    )
    return Query({"question": text}, writing, greedy=not draws, draws=range(draws))


def _asking(
    row: Row, text: str, options: Clarifying, *, draws: range, greedy: bool = False
) -> Query:
    asked = {name: row[name] for name in ("id", "context") if name in row} | {"question": text}
    return Query(asked, options, greedy=greedy, draws=draws)


@source
async def readings(row: Row, clarifier: Desk, options: Clarifying) -> list[str]:
    """The row's own readings, or the distinct ones that the clarifier writes."""
    if row.get("readings"):
        return row["readings"]
    [(reply,)] = await clarifier([_rewrite(row, "readings", options)])
    items = read_items(reply.text)
    items = items[:-1] if reply.truncated else items  # the last was cut short
    if not items:
        raise InputError(
            "The clarifier finished no reading. Raise --max-reply-tokens, or change it."
        )
    forms = [normalise(item) for item in items]
    return [items[forms.index(form)] for form in dict.fromkeys(forms)][: options.readings]


@source
async def ensemble(
    row: Row, readings: list[str], model: Desk, nli: Desk, options: Clarifying
) -> dict[str, Any]:
    """Samples for the question and for each reading, in one shared set of meanings."""
    count, asked = options.samples, [row["question"], *readings]
    replies = await model(  # each has draws of its own, so that equal readings are independent
        _asking(row, text, options, draws=range(n * count, (n + 1) * count), greedy=n == 0)
        for n, text in enumerate(asked)
    )
    answer, *samples = (completion.text for reply in replies for completion in reply)
    meanings = (await _meanings(nli, row["question"], samples)).reshape(len(asked), count)
    ambiguity, ignorance, excess = split_by_reading(meanings[1:])
    plain = spread(meanings[0])
    edit = plain - float(np.mean([spread(each) for each in meanings[1:]]))
    usual = [Counter(each.tolist()).most_common(1)[0][0] for each in meanings[1:]]
    verdict = "clear"
    if excess >= options.threshold and len(set(usual)) > 1:
        verdict = "ambiguous"
    elif ignorance >= options.threshold:
        verdict = "unknown"
    return {
        "answer": answer,
        "truncated": replies[0][0].truncated,
        "verdict": verdict,
        "ask": _ask_back(readings, usual) if verdict == "ambiguous" else None,
        "readings": readings,
        "reading_answers": [
            samples[n * count + meanings[n].tolist().index(meaning)]
            for n, meaning in enumerate(usual, 1)
        ],
        **dict(zip(ENSEMBLE, (ambiguity, ignorance, excess, edit, plain), strict=True)),
    }


@source
async def disambiguated(
    row: Row, clarifier: Desk, model: Desk, nli: Desk, options: Clarifying
) -> dict[str, float]:
    """Sample an interpretation and then an answer to it, several times (Cole et al. 2023)."""
    [written] = await clarifier([_rewrite(row, "interpretation", options, options.interpretations)])
    texts = [next(iter(read_items(reply.text)), row["question"]) for reply in written]
    replies = await model(
        _asking(row, text, options, draws=range(n, n + 1)) for n, text in enumerate(texts)
    )
    meanings = await _meanings(nli, row["question"], [reply.text for (reply,) in replies])
    repeats = np.bincount(meanings[meanings != DECLINED], minlength=1).max()
    values = 1 - float(repeats) / len(texts), spread(await cluster(nli, texts))
    return dict(zip(DISAMBIGUATION, values, strict=True))


async def _meanings(
    nli: Desk, question: str, answers: Sequence[str]
) -> Int[np.ndarray, " answers"]:
    """A number for each answer's meaning. Texts that differ only in form need no model."""
    forms = {normalise(text): text for text in answers if not declines(text)}
    numbers = dict.fromkeys(forms, 0)
    if len(forms) > 1:
        found = await cluster(nli, led(f"{question.strip()} ", list(forms.values())))
        numbers = dict(zip(forms, found.tolist(), strict=True))
    return np.array([numbers.get(normalise(text), DECLINED) for text in answers])


def _ask_back(readings: Sequence[str], meanings: Sequence[int]) -> str:
    """A choice among the readings, with only the first of those that get the same answer."""
    offered = [readings[meanings.index(meaning)] for meaning in dict.fromkeys(meanings)]
    return " ".join(["Which do you mean?", *(f"({n}) {r}" for n, r in enumerate(offered, 1))])


def _record(evidence: Evidence, options: Clarifying) -> Row:
    found = {"readings": evidence.found.get("readings")} | evidence.found.get("ensemble", {})
    record = files.annotated(
        evidence.row,
        {name: found.get(name) for name in ENSEMBLE},
        evidence.missing.get("ensemble"),
        **{name: found.get(name) for name in _FIELDS},
    )
    record.pop("truncated", None)  # an earlier run's
    record |= {"truncated": True} if found.get("truncated") else {}
    if not options.interpretations:
        return record
    scores = evidence.found.get("disambiguated", dict.fromkeys(DISAMBIGUATION))
    return files.annotated(record, scores, evidence.missing.get("disambiguated"))
