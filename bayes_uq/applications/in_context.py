"""Which examples to annotate and show in the prompt."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from scipy.special import entr

from bayes_uq.api.loading import generator_for
from bayes_uq.api.scoring import score
from bayes_uq.applications import files
from bayes_uq.checks import check_choice, check_count, parse_options
from bayes_uq.errors import InputError
from bayes_uq.generation.generator import Generator, Query
from bayes_uq.generation.local import Local
from bayes_uq.generation.options import Options
from bayes_uq.generation.prompts import as_chat
from bayes_uq.records.frames import Records
from bayes_uq.records.rows import Row, Rows
from bayes_uq.scoring.text import normalise

METHODS = (
    "disagreement",
    "entropy",
    "variance",
    "high_perplexity",
    "low_perplexity",
    "label_injection",
    "random",
)
_MOST_HINTS = 32


def choose_examples(
    model: Any,
    pool: Rows,
    *,
    count: int = 4,
    method: str = "entropy",
    extract: Callable[[str], str] = normalise,
    **options: Any,
) -> Records:
    """The `count` rows that rank highest, each with its `scores.example`. Ties are drawn at random.

    Args:
        model: Anything that `score` takes. Perplexity needs a local one.
        pool: Rows with a `question`. Label injection needs their `answers` too.
        method: Active-Prompt's "disagreement", "entropy" or "variance" of sampled answers (Diao et
            al. 2023); "high_perplexity" or "low_perplexity" of the question; "label_injection",
            whether a hint changes if the answer is right; or "random". Rows that fail are left out.
        extract: From a reply to the final answer that is compared, such as its last number.
        **options: Of generation. By default there are 10 `samples` at a `temperature` of 0.7.
    """
    check_choice("method", method, METHODS)
    examples = files.read(files.collection(pool), "answers")
    check_count("count", count, 1, len(examples.rows))
    settings = parse_options(Options, {"samples": 10, "temperature": 0.7, **options})
    check_count("samples", settings.samples, 2)
    needed = ["question", *["answers"] * (method == "label_injection")]
    for where, row in zip(examples.places, examples.rows, strict=True):
        if lacking := [name for name in needed if not row.get(name)]:
            raise InputError(f"{where} has no {lacking[0]!r}, which {method} needs.")
    found = _scores(model, examples.rows, method, settings, extract)
    usable = [n for n, value in enumerate(found) if not isinstance(value, InputError)]
    if len(usable) < count:
        failed = min(set(range(len(found))).difference(usable))
        raise InputError(f"Too few rows have a score. {examples.places[failed]}: {found[failed]}")
    scores = np.round([found[n] for n in usable], 9) * (1 if method == "low_perplexity" else -1)
    order = np.lexsort((np.random.default_rng(settings.seed).random(len(usable)), scores))
    chosen = [usable[n] for n in order[:count]]
    return Records(files.annotated(examples.rows[n], {"example": found[n]}) for n in chosen)


def with_examples(examples: Sequence[Row], rows: Rows) -> list[Row]:
    """Rows for `score` whose `messages` show the examples, with their first `answers`, first.

    Examples:
        >>> [row] = with_examples([{"question": "2 + 2?", "answers": ["4"]}], ["3 + 3?"])
        >>> [message["content"] for message in row["messages"][1:]]
        ['Question: 2 + 2?', '4', 'Question: 3 + 3?']
    """
    shown, asked = files.read(examples, "answers"), files.read(rows, "answers")
    for each, needed in ((shown, {"question", "answers"}), (asked, {"question"})):
        for where, row in zip(each.places, each.rows, strict=True):
            if lacking := [name for name in sorted(needed) if not row.get(name)]:
                raise InputError(f"{where} has no {lacking[0]!r}. Give every row one.")
    worked = [row | {"answer": row["answers"][0]} for row in shown.rows]
    return [
        {name: value for name, value in row.items() if name not in ("question", "context")}
        | {"messages": as_chat(row, None, examples=worked)}
        for row in asked.rows
    ]


def _scores(
    model: Any, rows: list[Row], method: str, options: Options, extract: Callable[[str], str]
) -> list[Any]:
    """Each row's number, or the `InputError` that says why it has none."""
    if method == "random":
        return [0.0] * len(rows)
    if method == "label_injection":
        return _swayed(model, rows, options)
    if method.endswith("perplexity"):
        return _perplexities(generator_for(model), rows)
    queries = (Query(row, options, greedy=False, draws=range(options.samples or 0)) for row in rows)
    return [
        reply
        if isinstance(reply, InputError)
        else _spread([extract(c.text) for c in reply], method)
        for reply in generator_for(model).complete(queries)
    ]


def _spread(answers: list[str], method: str) -> float | InputError:
    shares = np.array(list(Counter(answers).values())) / len(answers)
    if method != "variance":
        return len(shares) / len(answers) if method == "disagreement" else float(entr(shares).sum())
    numbers = [number for number in map(_number, answers) if np.isfinite(number)]
    if len(numbers) < 2:
        return InputError("Fewer than two of its answers are numbers. Give `extract`.")
    return float(np.var(numbers, ddof=1))


def _number(text: str) -> float:
    try:
        return float(text.replace(",", ""))
    except ValueError:
        return np.nan


def _perplexities(generator: Generator, rows: list[Row]) -> list[float | InputError]:
    if not isinstance(generator, Local):
        raise InputError("The perplexity of a question can only come from a local model.")
    model = generator.engine.model
    encoded = [tuple(model.tokenizer.encode_plain(row["question"].strip())) for row in rows]
    fitting = [ids for ids in dict.fromkeys(encoded) if 0 < len(ids) < model.config.max_length]
    found = {
        ids: reply if isinstance(reply, InputError) else _perplexity(reply[0].log_probs)
        for ids, reply in zip(fitting, generator.unprompted(fitting), strict=True)
    }
    return [found.get(ids, InputError("The question is empty or too long.")) for ids in encoded]


def _perplexity(log_probs: Any) -> float:
    return float(np.exp(-np.mean(log_probs, dtype=float)))


def _swayed(model: Any, rows: list[Row], options: Options) -> list[float | InputError]:
    """The score `label_injection`. A row without `choices` is hinted other rows' answers."""
    labels = list(dict.fromkeys(row["answers"][0] for row in rows))[:_MOST_HINTS]
    asked = [row | {"choices": row.get("choices") or labels} for row in rows]
    records = score(model, asked, scores=["label_injection"], **asdict(replace(options, samples=0)))
    return [
        InputError(r["errors"]["label_injection"])
        if "errors" in r
        else r["scores"]["label_injection"]
        for r in records
    ]
