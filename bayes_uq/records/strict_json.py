"""JSON without its silent failures: repeated keys, NaN, broken Unicode and endless nesting."""

import json
import math
import re
from typing import Any

from bayes_uq.errors import InputError

MAX_DEPTH = 32
SURROGATE = re.compile("[\ud800-\udfff]")

# Objects stay tuples of pairs until `checked` sees them, so that a repeated key can name its row.
_DECODER = json.JSONDecoder(object_pairs_hook=tuple)


def parse(text: str, where: str, fix: str) -> Any:
    """Parse `text`, leaving it to `checked` to finish each row."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        raise InputError(
            f"{where}: not valid JSON at {line}column {error.colno} ({error.msg}). {fix}"
        ) from None
    except RecursionError:
        raise _too_deep(where) from None
    except ValueError:
        raise InputError(f"{where}: a number has too many digits. Put it in quotes.") from None


def checked(value: Any, where: str, depth: int = 0) -> Any:
    """Plain data from what `parse` gave, refusing whatever could not be written back."""
    if depth > MAX_DEPTH:
        raise _too_deep(where)
    if isinstance(value, str):
        check_unicode(value, where)
    elif isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{where}: JSON has no NaN or infinite numbers. Write null instead.")
    elif isinstance(value, list):
        return [checked(item, where, depth + 1) for item in value]
    elif isinstance(value, tuple):
        fields = {}
        for key, item in value:
            check_unicode(key, where)
            if key in fields:
                raise InputError(f"{where}: the key {key[:60]!r} appears twice. Remove one.")
            fields[key] = checked(item, where, depth + 1)
        return fields
    return value


def check_unicode(text: str, where: str) -> None:
    """Refuse half of a surrogate pair, which no tokeniser or UTF-8 file can hold."""
    if not text.isascii() and (found := SURROGATE.search(text)):
        raise InputError(
            f"{where}: {found.group()!a} is half of a character (a lone surrogate). Remove it."
        )


def _too_deep(where: str) -> InputError:
    return InputError(f"{where}: values are nested more than {MAX_DEPTH} deep. Flatten them.")
