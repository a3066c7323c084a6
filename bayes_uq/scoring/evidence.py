"""What is known about one row's answer. Steps add to it, and the record is made from it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from bayes_uq.errors import InputError
from bayes_uq.records.rows import Row

Note = Callable[[str], None]  # records a remark on the running step, for `score_details`


@dataclass(eq=False)
class Evidence:
    """A row, what was found for it, and why the rest could not be."""

    row: Row
    found: dict[str, Any] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)

    def __getitem__(self, need: str) -> Any:
        """The evidence, or an `InputError` with the reason that it is missing."""
        if need in self.missing:
            raise InputError(self.missing[need])
        return self.found[need]

    @property
    def truncated(self) -> bool:
        """Whether a token limit cut the answer off."""
        if "answer" in self.row:
            return self.row.get("truncated") is True
        return "completion" in self.found and self.found["completion"].truncated

    @contextmanager
    def gathering(self, *needs: str) -> Iterator[None]:
        """Turn an `InputError` into the reason that `needs` are missing for this row alone."""
        try:
            yield
        except InputError as error:
            self.missing |= {need: str(error) for need in needs if need not in self.found}


def require[T](result: T | InputError) -> T:
    """A result, unless it is the error that stands in its place."""
    if isinstance(result, InputError):
        raise InputError(str(result))
    return result


def usable[T](results: Iterable[T | InputError], note: Note, what: str) -> list[T]:
    """The results that did not fail. Some failures are noted; if all fail, the step does."""
    results = list(results)
    kept = [result for result in results if not isinstance(result, InputError)]
    if failed := [result for result in results if isinstance(result, InputError)]:
        if not kept:
            raise InputError(str(failed[0]))
        note(f"{len(failed)} of {len(results)} {what} failed. The first: {failed[0]}")
    if not kept:
        raise InputError(f"There are no {what}.")
    return kept
