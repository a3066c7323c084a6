"""Scored rows on a terminal, printed one by one."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.columns import Columns
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from bayes_uq.records.display import plain, shade

_HEADLINES = ("semantic_entropy", "total", "aleatoric", "epistemic")
_OTHERWISE = ("mean_token_entropy", "perplexity", "semantic_entropy")  # see docs/choosing.md
_TEXT_WIDTH = 36  # the least that question and answer get together


def table_row(
    record: Mapping[str, Any], *, every_score: bool, header: bool, width: int
) -> RenderableType:
    """One record. The widths are fixed, so rows line up. Scores that do not fit go below it."""
    scores = record["scores"]
    names = list(scores) if every_score else _main(list(scores))
    values = {name: "-" if scores[name] is None else f"{scores[name]:.3f}" for name in names}
    widths = {name: max(6, *map(len, name.split("_"))) for name in names}
    beside = names if sum(widths.values()) + 2 * len(names) + _TEXT_WIDTH <= width else []
    table = Table(box=None, show_header=header, expand=True, pad_edge=False)
    table.add_column("question", ratio=3, overflow="fold")
    table.add_column("answer", ratio=2, overflow="fold")
    for name in beside:
        table.add_column(name.replace("_", " "), justify="right", width=widths[name])
    table.add_row(_question(record), _answer(record), *(values[name] for name in beside))
    if beside:
        return table
    longest = max(map(len, names), default=0)
    listed = [plain(f"{name:{longest}} {value:>7}") for name, value in values.items()]
    return Group(table, Padding(Columns(listed, padding=(0, 3)), (0, 0, 1, 2)))


def _main(names: Sequence[str]) -> list[str]:
    wanted = ["error_probability", *(_HEADLINES if "total" in names else _OTHERWISE)]
    return [name for name in wanted if name in names] or list(names)


def _question(record: Mapping[str, Any]) -> Text:
    text = record.get("question") or record.get("prompt") or str(record.get("text", ""))
    text = (record["messages"][-1]["content"] if "messages" in record else text).strip()
    return plain(text if len(text) < 200 else f"…{text[-200:]}")


def _answer(record: Mapping[str, Any]) -> Text:
    if record["answer"] is None:
        return Text("no answer", "red")
    has_claims = "claims" in record.get("score_details", {})
    answer = shade(record) if has_claims else plain(str(record["answer"]), "bold")
    for mark, key in (("cut off", "truncated"), ("abstain", "abstain")):
        if record.get(key) is True:
            answer.append(f" [{mark}]", "yellow")
    return answer
