"""Showing text in a terminal or a notebook. It is never read as markup or as control codes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from rich.text import Text

from bayes_uq.errors import InputError

# Control characters and those that reorder text.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_SHADES = {0.75: "black on #ff9e9e", 0.5: "black on #ffcf9e", 0.25: "black on #fff3b8"}
# The classes keep Jupyter from typesetting what stands between two dollar signs.
_HTML = """<div class="tex2jax_ignore mathjax_ignore">{% if rows %}<table>
<tr>{% for text in header %}<th style="text-align: left">{{ text }}</th>{% endfor %}</tr>
{% for row in rows %}<tr>
{%- for text in row %}<td style="text-align: left">{{ text }}</td>{% endfor -%}
</tr>
{% endfor %}</table>{% endif %}{% for note in notes %}<p>{{ note }}</p>{% endfor %}</div>"""


def plain(text: str, style: str = "") -> Text:
    """Text on one line, with anything that a terminal would obey spelled out."""
    return Text(_UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text), style)


def cell(value: Any) -> str:
    """A value in a table."""
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def html_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], notes: Iterable[str] = ()
) -> str:
    """A table for a notebook, with a paragraph for each note."""
    from jinja2 import Template  # `--help` imports this file

    template = Template(_HTML, autoescape=True, finalize=lambda text: plain(text).plain)
    return template.render(header=header, rows=list(rows), notes=notes)


def shade(record: Mapping[str, Any]) -> Text:
    """A record's answer with each doubtful sentence shaded, and followed by its doubt.

    A notebook shows the result as it is; in a terminal, pass it to `rich.print`. Doubt from 0.25 is
    yellow, from 0.5 orange and from 0.75 red. A sentence with several claims takes its worst.

    Examples:
        >>> claims = [{"start": 0, "end": 3, "doubt": 0.1}, {"start": 4, "end": 7, "doubt": 0.9}]
        >>> shade({"answer": "Hi. No.", "score_details": {"claims": claims}}).plain
        'Hi. No. [0.90]'
    """
    if not (claims := record.get("score_details", {}).get("claims")):
        raise InputError('The record has no claims. Score it with scores="selfcheck_nli".')
    answer, shown, done = record["answer"], Text(), 0
    for (start, end), alike in groupby(claims, lambda claim: (claim["start"], claim["end"])):
        doubt = max((claim["doubt"] for claim in alike if claim["doubt"] is not None), default=None)
        style = next((s for least, s in _SHADES.items() if (doubt or 0) >= least), "")
        shown.append(_lines(answer[done:start])).append(_lines(answer[start:end], style))
        shown.append(" [?]" if doubt is None else f" [{doubt:.2f}]" if style else "", "dim")
        done = end
    return shown.append(_lines(answer[done:]))


def _lines(text: str, style: str = "") -> Text:
    return Text("\n").join(plain(line, style) for line in text.split("\n"))
