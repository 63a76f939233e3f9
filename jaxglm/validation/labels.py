"""The one rule for labelled arguments: they are aligned by their labels, or refused.

An axis of a Series or frame is reordered to the labels of the model's rows, columns or batch. An
array has no labels and is read by position, as is any argument along an axis that has no labels
in the model. pandas is imported only once a labelled argument is seen.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxglm.validation import arrays
from jaxglm.validation.locking import PANDAS_LOCK, hold_pandas_lock
from jaxglm.validation.naming import build_unknown_name_error, format_values

if TYPE_CHECKING:
    from pandas import Index

    from jaxglm.validation.table import Table


def get_axis_labels(value: Any, axis: int) -> "Index | None":
    """The labels of a Series or frame along axis -1 or -2, or None."""
    if hasattr(value, "iloc"):
        return value.axes[axis] if value.ndim >= -axis else None
    names = arrays.get_column_names(value) if axis == -1 else None
    return None if names is None else build_index(names)


@hold_pandas_lock
def build_index(labels: Any) -> "Index":
    import pandas as pd

    return pd.Index(labels)


def has_labels(value: Any) -> bool:
    return hasattr(value, "iloc") or hasattr(value, "columns")


def convert_mapping(value: Any) -> Any:
    """A dict from labels to values as a Series; anything else as it is."""
    if not isinstance(value, Mapping):
        return value
    import pandas as pd

    with PANDAS_LOCK:
        return pd.Series(dict(value))


@hold_pandas_lock
def find_positions(
    given: "Index", expected: "Index", allow_absent: bool = False
) -> np.ndarray | None:
    """The position in `given` of each expected label, or None if the labels do not match.

    With `allow_absent`, `given` may be a subset, and the position of an absent label is -1.
    """
    if given.nlevels != expected.nlevels or not (allow_absent or len(given) == len(expected)):
        return None
    if given.nlevels > 1 and None not in given.names and set(given.names) == set(expected.names):
        given = given.reorder_levels(expected.names)
    if given.equals(expected):
        return np.arange(len(given))

    def look_up_positions(given: "Index", expected: "Index") -> np.ndarray | None:
        if not (given.is_unique and expected.is_unique):
            return None
        positions = given.get_indexer(expected)
        return positions if np.count_nonzero(positions >= 0) == len(given) else None

    positions = look_up_positions(given, expected)
    if positions is None and given.dtype != expected.dtype:
        # Polars column names and coefficient names are text, even where the labels are numbers.
        return look_up_positions(given.map(str), expected.map(str))
    return positions


def match_labels(subject: str, given: "Index", expected: "Index", target: str) -> np.ndarray:
    """`find_positions`, or a ValueError that lists the differences."""
    if (positions := find_positions(given, expected)) is None:
        raise _build_mismatch_error(subject, given, expected, f"of {target}", target)
    return positions


def _build_mismatch_error(
    subject: str, given: "Index", expected: "Index", description: str, target: str
) -> ValueError:
    given_text, expected_text = set(map(str, given)), set(map(str, expected))
    sides = {
        f"only in {target}": expected_text - given_text,
        f"not in {target}": given_text - expected_text,
    }
    details = [
        f"{side}: {format_values(sorted(labels))}" for side, labels in sides.items() if labels
    ]
    for labels in () if details else (given, expected):
        if not labels.is_unique:
            details = [
                f"repeated labels are ambiguous: {format_values(labels[labels.duplicated()])}"
            ]
    return ValueError(
        f"{subject} must be the labels {description} ({'; '.join(details)}). "
        "To match by position, pass an array, as from .to_numpy()"
    )


def _is_default_index(labels: "Index") -> bool:
    return labels.dtype.kind == "i" and np.array_equal(labels, np.arange(len(labels)))


def _describe_axis(name: str, value: Any, axis: int) -> str:
    is_columns = axis == -1 and np.ndim(value) != 1
    return f"the {'columns' if is_columns else 'index'} of {name}"


def _reorder(name: str, value: Any, positions: np.ndarray | None, axis: int) -> Any:
    if positions is None or np.array_equal(positions, np.arange(np.shape(value)[axis])):
        return value
    if hasattr(value, "iloc"):
        with PANDAS_LOCK:
            return value.take(positions, axis=value.ndim + axis)
    return arrays.read_numbers(name, value, allow_masked=True).take(positions, axis)


def align_axis(name: str, value: Any, axis: int, expected: "Index | None", target: str) -> Any:
    """`value` with its labelled `axis`, if it has one, in the order of `expected`."""
    if expected is None or (given := get_axis_labels(value, axis)) is None:
        return value
    subject = _describe_axis(name, value, axis)
    return _reorder(name, value, match_labels(subject, given, expected, target), axis)


def align_columns(
    name: str, value: Any, names: Sequence[str] | None, fill_absent: bool = False
) -> Any:
    """A dict, Series or frame with an entry per column of X, in the order of `names`.

    With `fill_absent`, a column that `value` does not name is zero.
    """
    if names is None and isinstance(value, Mapping):
        raise ValueError(f"{name} as a dict needs column names; fit a data frame, or pass a vector")
    value = convert_mapping(value)
    if names is None or (given := get_axis_labels(value, -1)) is None:
        return value
    expected = build_index(names)
    if not fill_absent:
        return align_axis(name, value, -1, expected, "the columns of X")
    if (positions := find_positions(given, expected, allow_absent=True)) is None:
        for label in map(str, given):
            if label not in names:
                raise build_unknown_name_error(label, "the name of a coefficient", names)
        positions = match_labels(_describe_axis(name, value, -1), given, expected, "the fit")
    return np.where(positions < 0, 0, arrays.read_numbers(name, value)[..., positions])


@dataclass(frozen=True, eq=False)
class Labels:
    """The labels of a fit's rows and models. Static in a pytree, so it compares by value."""

    rows: "Index | None" = None
    # Along the last batch axis.
    models: "Index | None" = None
    # The data of a formula: its columns can be named, and one of them may identify the rows.
    table: "Table | None" = None
    # For one group of a fit with by=, its positions among the rows.
    row_subset: np.ndarray | None = None

    def __hash__(self) -> int:
        return hash((self.rows is None, self.models is None))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Labels) or self.table is not other.table:
            return False
        pairs = (self.rows, other.rows), (self.models, other.models)
        return self.row_subset is other.row_subset and all(
            a is b or (a is not None and b is not None and a.equals(b)) for a, b in pairs
        )

    def select_models(self, shape: tuple[int, ...], key: Any) -> "Labels":
        """The labels of `fit[key]`, whose models have none unless its last axis runs over them."""
        if self.models is None:
            return self
        positions = np.broadcast_to(np.arange(len(self.models)), shape)[key]
        models = None
        if positions.ndim and positions.size:
            first = positions[(0,) * (positions.ndim - 1)]
            models = self.models[first] if (positions == first).all() else None
        return dataclasses.replace(self, models=models)

    def get_column(self, name: str, column: str) -> Any:
        """The column of a formula's data that the argument `name` refers to, without labels."""
        if self.table is None:
            raise TypeError(
                f"{name}={column!r} is a column name, which needs a fit from jaxglm.glm; "
                "pass a value for each row"
            )
        return self.table[column].array

    def align_models(self, name: str, value: Any, axis: int = -1) -> Any:
        if self.models is None or (given := get_axis_labels(value, axis)) is None:
            return value
        # A frame of one row broadcasts, whether it is this argument or y.
        is_shared = len(self.models) == 1 or (axis == -2 and len(given) == 1)
        if is_shared and len(given) != len(self.models):
            return value
        return align_axis(name, value, axis, self.models, "the models")

    def align_rows(self, name: str, value: Any) -> Any:
        """A numeric argument of shape (..., n), in the order of the models and the rows."""
        if isinstance(value, str) and self.table is not None:
            value = self.get_column(name, value)
        shape = getattr(value, "shape", ())
        if not shape or (len(shape) == 2 and shape[0] == self._row_count != shape[1]):
            # A transposed frame gets the more helpful error about its shape.
            return value
        value = self.align_models(name, value, -2)
        return _reorder(name, value, self.find_rows(name, value), -1)

    def find_rows(self, name: str, value: Any, allow_absent: bool = False) -> np.ndarray | None:
        """Each row's position along the last axis of `value`, or None if it is in order."""
        given, subset = get_axis_labels(value, -1), self.row_subset
        if given is not None and self.rows is None:
            given = None if self.table is None or _is_default_index(given) else given
        if given is None:
            has_all_rows = subset is not None and np.shape(value)[-1:] == (self._row_count,)
            return subset if has_all_rows else None
        subject = _describe_axis(name, value, -1)
        if subset is None:
            return self.match_rows(subject, given, allow_absent)
        if self.rows is not None and len(given) == len(subset):
            return match_labels(subject, given, self.rows[subset], "the group's rows")
        return self.match_rows(subject, given, allow_absent)[subset]

    @hold_pandas_lock
    def match_rows(self, subject: str, given: "Index", allow_absent: bool = False) -> np.ndarray:
        """Each row's position in `given`, by the index or else by a column of the table."""
        candidates = {} if self.rows is None else {"index": self.rows}
        if candidates and (positions := find_positions(given, self.rows, allow_absent)) is not None:
            return positions
        if self.table is None:
            return match_labels(subject, given, self.rows, "the rows")
        # A default index would match any column that ranks the rows.
        if not (candidates and _is_default_index(given)):
            candidates |= {f"column {x!r}": build_index(self.table[x]) for x in self.table.names}
        matches = {
            key: positions
            for key, labels in candidates.items()
            if (positions := find_positions(given, labels, allow_absent)) is not None
        }
        if len({positions.tobytes() for positions in matches.values()}) == 1:
            return next(iter(matches.values()))
        if matches:
            raise ValueError(
                f"{subject} match the data's {' and '.join(matches)} in different orders"
            )
        given_text = set(map(str, given))
        closest = max(
            candidates, key=lambda key: len(given_text.intersection(map(str, candidates[key])))
        )
        description = (
            "of the data's rows, held in its index or in one column. The closest is its " + closest
        )
        raise _build_mismatch_error(subject, given, candidates[closest], description, "the data")

    @property
    def _row_count(self) -> int | None:
        source = self.rows if self.table is None else self.table
        return None if source is None else len(source)


NO_LABELS = Labels()
