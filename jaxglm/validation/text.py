"""Checks on text: numbers that arrived as text, and levels that are spelled in several ways."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.validation.naming import format_values
from jaxglm.validation.warnings import warn

# A number as spreadsheets and locales write it: with a sign, a currency, parentheses, a percent
# sign, an exponent, and any decimal or thousands separator.
_AFFIX = r"[\s$€£¥₹%()+\-\u2212\u2013]*"
_DIGITS = r"(?:\d+(?:[.,'\u2019\s_]\d{2,3})*(?:[.,]\d*)?|[.,]\d+)(?:[eE][+-]?\d+)?"
_NUMBER = re.compile(rf"['=]?{_AFFIX}{_DIGITS}[\s$€£¥₹%)\-]*")
_DECIMAL = re.compile(r"-?\d+(?:\.\d+)?")
_NUMERIC_PREFIX = re.compile(r"\W*\d")
# Text that marks an error or a missing value in a numeric column.
_PLACEHOLDER = re.compile(r"(?i)\W*|#.*|err.*|\W*(?:n\W?[ad]|nan|null|missing|inf)\W*")

# Text with more levels than these is increasingly unlikely to be meant as categories.
_FEW_LEVELS, _SOME_LEVELS, _MANY_LEVELS = 10, 50, 1000
# The levels of a real factor have at least this many rows, on average.
_MIN_ROWS_PER_LEVEL = 2


class NonNumericError(TypeError, ValueError):
    """A column holds something else where numbers are required."""


def describe_non_numeric(column: pd.Series) -> str:
    """The end of a message about a column that should hold numbers."""
    values = column.drop_duplicates().tolist()
    words = [value for value in values if not _NUMBER.fullmatch(str(value))]
    numbers = [value for value in values if isinstance(value, str) and _NUMBER.fullmatch(value)]
    if not numbers:
        return f"not values like {values[0]!r}"
    return f"but is text such as {numbers[0]!r}{_format_words(words)}; convert it to a numeric type"


def _format_words(words: list[str]) -> str:
    return f" (apart from {format_values(words)})" if words else ""


def check_text_levels(name: str, levels: list[str], counts: np.ndarray) -> None:
    """Refuse text that is evidently numbers or identifiers. Warn where it is ambiguous."""
    is_number = np.array([bool(_NUMBER.fullmatch(level)) for level in levels])
    numbers = [level for level, flag in zip(levels, is_number, strict=True) if flag]
    words = [level for level, flag in zip(levels, is_number, strict=True) if not flag]
    has_repeats = counts.sum() >= _MIN_ROWS_PER_LEVEL * len(levels)
    prefix = f"{name} is text with {len(levels):,} levels, each of which would get a column"
    remedy = f"Convert the column to a numeric type, or write C({name}) if they are categories"

    is_placeholder = ~is_number & [bool(_PLACEHOLDER.fullmatch(level)) for level in levels]
    is_word = ~is_number & ~is_placeholder
    if (
        len(numbers) > max(int(is_word.sum()), 1)
        and counts[is_number].sum() > counts[is_word].sum()
    ):
        examples = format_values(sorted(numbers, key=str.isdigit), 3)
        are_digits = all(map(str.isdigit, numbers))
        are_decimals = len(levels) <= _FEW_LEVELS and all(map(_DECIMAL.fullmatch, numbers))
        # A label such as "3+" is a level, however rare. Another rare word is an invalid cell.
        is_label = all(re.fullmatch(r"\d+\s*(\+|-\s*\d+)", word) for word in words)
        has_invalid_cell = is_placeholder.any() or (not is_label and counts[~is_number].sum() <= 2)
        max_levels = _SOME_LEVELS if words else _MANY_LEVELS
        may_be_codes = (are_digits or are_decimals) and has_repeats and len(levels) <= max_levels
        if has_invalid_cell or not may_be_codes:
            raise NonNumericError(
                f"{prefix}, but they read as numbers{_format_words(words)}: {examples}. {remedy}"
            )
        has_fixed_width = are_digits and len(set(map(len, numbers))) == 1
        is_padded = any(len(number) > 1 and number[0] == "0" for number in numbers)
        if not (has_fixed_width and (is_padded or len(levels) <= _FEW_LEVELS)):
            warn(
                f"{name} is text that reads as numbers{_format_words(words)}: {examples}. It was "
                f"fitted as {len(levels):,} categories. {remedy}"
            )
    elif len(levels) > _FEW_LEVELS:
        # Dates and amounts with units begin as numbers do.
        are_amounts = np.mean([bool(_NUMERIC_PREFIX.match(level)) for level in levels]) > 0.9
        has_many = len(levels) > _MANY_LEVELS
        if sum([has_many, bool(are_amounts), not has_repeats]) >= 2:
            raise NonNumericError(
                f"{prefix}: {format_values(levels, 3)}. If they are numbers, convert the column to "
                f"a numeric type; if they are categories, write C({name}), or use by= for a model "
                "per level"
            )


def fold_text(level: Any) -> Any:
    """A level without its letter case, whitespace, invisible characters and final period."""
    if not isinstance(level, str):
        return level
    visible = re.sub(r"[\s\x00-\x1f\u200b\ufeff]", "", unicodedata.normalize("NFKC", level))
    return visible.casefold().removesuffix(".")


def group_spellings(levels: Iterable[Any]) -> dict[Any, list[Any]]:
    """The levels, by their folded text."""
    spellings = defaultdict(list)
    for level in levels:
        spellings[fold_text(level)].append(level)
    return spellings


def warn_on_spelling_variants(name: str, levels: Iterable[Any], consequence: str) -> None:
    collisions = [group for group in group_spellings(levels).values() if len(group) > 1]
    if collisions:
        examples = "; ".join(map(format_values, collisions[:3])) + "; ..." * (len(collisions) > 3)
        warn(
            f"{name} has values that differ only by letter case, spaces or a final period "
            f"({examples}). {consequence}"
        )
