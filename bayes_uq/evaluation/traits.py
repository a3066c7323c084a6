"""What a record shows at no cost, beside its scores. A calibration weighs these too."""

from collections.abc import Mapping
from typing import Any

PREFIX = "trait:"


def traits(record: Mapping[str, Any]) -> dict[str, float]:
    """The traits that the record has, by name."""
    found = {"truncated": float(record.get("truncated") is True)}
    return {PREFIX + name: value for name, value in found.items()}
