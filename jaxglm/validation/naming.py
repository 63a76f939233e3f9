"""Names and values in error messages."""

import difflib
from collections.abc import Iterable
from typing import Any

import numpy as np


def format_values(values: Iterable[Any], max_count: int = 6) -> str:
    """The first few values, for a message."""
    values = [value.item() if isinstance(value, np.generic) else value for value in values]
    suffix = f" and {len(values) - max_count:,} more" if len(values) > max_count else ""
    return ", ".join(map(repr, values[:max_count])) + suffix


def build_unknown_name_error(name: str, description: str, known_names: Iterable[str]) -> ValueError:
    known_names = list(map(str, known_names))
    matches = difflib.get_close_matches(name, known_names, n=1)
    hint = (
        f"did you mean {matches[0]!r}?"
        if matches
        else f"there are {format_values(known_names, 12)}"
    )
    if matches and not matches[0].isidentifier():
        hint += f" In a formula, write it as `{matches[0]}`"
    return ValueError(f"{name!r} is not {description}; {hint}")
