"""How a function that a formula calls depends on its rows, and so whether it applies to new ones.

A function is a black box, so it is probed: called again on subsets of the fitted rows.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.formula.calls import RowFunction
from jaxglm.formula.rowdata import select_rows

_MAX_PROBE_ROWS = 256


def are_equal(first: Any, second: Any, rtol: float = 1e-6) -> np.ndarray:
    """For each row, whether two results are equal up to rounding, or both missing."""
    first, second = np.asarray(first), np.asarray(second)
    if first.shape != second.shape:
        return np.zeros(len(first), bool)
    if rtol and first.dtype.kind == second.dtype.kind == "f":
        spread = np.ptp(finite) if (finite := first[np.isfinite(first)]).size else 0
        # Relative to the spread, so that a large mean does not hide a difference.
        is_equal = np.isclose(first, second, 1e-13, rtol * spread, equal_nan=True)
    else:
        is_null, other_is_null = pd.isna(first), pd.isna(second)
        is_equal, is_valid = is_null & other_is_null, ~is_null & ~other_is_null
        is_equal[is_valid] = first[is_valid].astype(object) == second[is_valid].astype(object)
    return is_equal.reshape(len(first), -1).all(1)


def _try_rows(function: RowFunction, inputs: Sequence[Any], indices: np.ndarray) -> Any:
    """The result for some rows, or None if the function rejects them."""
    try:
        return function([select_rows(values, indices) for values in inputs])
    except Exception:
        return None


def _sample_rows(row_count: int) -> np.ndarray:
    size = min(row_count, _MAX_PROBE_ROWS)
    return np.random.default_rng(0).choice(row_count, size, replace=False)


def _generate_subsets(inputs: Sequence[Any], output: Any) -> Iterator[np.ndarray]:
    """Random rows, then the extreme rows, which expose clipping and thresholds."""
    sample = _sample_rows(len(output))
    yield sample[: (len(sample) + 1) // 2]
    yield sample[:3]
    extremes = {0, int(sample[0])}
    for values in (*inputs, output):
        if values.ndim == 1 and values.dtype.kind in "biufmM":
            extremes |= {int(values.argmin()), int(values.argmax())}
        elif values.ndim == 1 and len(counts := values.value_counts()):
            extremes.add(int(np.argmax([x == counts.index[0] for x in values.array[:1000]])))
    yield from np.array(sorted(extremes))[:, None]


def _is_row_wise(function: RowFunction, inputs: Sequence[Any], output: Any) -> bool:
    expected, is_conclusive = np.asarray(output), False
    for indices in _generate_subsets(inputs, output):
        if (result := _try_rows(function, inputs, indices)) is not None:
            is_conclusive = True
            if not are_equal(expected[indices], result).all():
                return False
    return is_conclusive


def depends_on_order(function: RowFunction, inputs: Sequence[Any]) -> bool:
    indices = _sample_rows(len(inputs[0]))
    shuffled, ordered = (_try_rows(function, inputs, x) for x in (indices, np.sort(indices)))
    if shuffled is None or ordered is None:
        return False
    return not are_equal(np.asarray(shuffled)[np.argsort(indices)], ordered).all()


def _is_windowed(function: RowFunction, inputs: Sequence[Any], output: Any) -> bool:
    """Whether consecutive rows alone give their results, or else missing values."""
    expected, row_count = np.asarray(output), len(output)
    for start in {1, row_count // 3, row_count // 2, max(row_count - 3, 0)}:
        for length in (row_count // 4 + 2, _MAX_PROBE_ROWS):
            indices = np.arange(start, min(start + min(length, _MAX_PROBE_ROWS), row_count))
            if (result := _try_rows(function, inputs, indices)) is None:
                return False
            is_null = pd.isna(np.asarray(result)).reshape(len(indices), -1).any(1)
            if not (is_null | are_equal(expected[indices], result)).all():
                return False
    return True


def _fit_affine(values: Any, output: Any) -> list[float] | None:
    """(x0, y0, slope) if `output` equals y0 + slope * (values - x0) up to rounding."""
    if output is None or output.size != len(values) or values.size != len(values):
        return None
    if values.dtype.kind not in "biuf" or output.dtype != np.float64:
        return None
    x, y = np.ravel(np.asarray(values, float)), np.ravel(np.asarray(output))
    low, high = x.argmin(), x.argmax()
    slope = (y[high] - y[low]) / (x[high] - x[low])
    # Any function of two values is affine.
    if len(pd.unique(x)) < 3 or not are_equal(y, y[low] + slope * (x - x[low]), 1e-12).all():
        return None
    return [float(x[low]), float(y[low]), float(slope)]


def classify_function(function: RowFunction, inputs: Sequence[Any], output: Any) -> dict[str, Any]:
    """The state of a call. Its "dependence" says what the result for one row depends on.

    "row": that row only. "affine": also on constants, which are recovered as "coefficients".
    "window": a bounded number of neighbouring rows. "global": the other rows, in any other way.
    """
    if function.is_sequential:
        return {"dependence": "window" if _is_windowed(function, inputs, output) else "global"}
    if _is_row_wise(function, inputs, output):
        return {"dependence": "row"}
    if len(inputs) == 1 and (coefficients := _fit_affine(inputs[0], output)):
        # Ranks are affine in equally spaced values, but not in the cubes of those values.
        values = inputs[0].astype(float)
        standardized = (values - values.min()) / np.ptp(np.asarray(values))
        skewed = values.min() + standardized**3 * np.ptp(np.asarray(values))
        if _fit_affine(skewed, _try_rows(function, [skewed], np.arange(len(skewed)))):
            return {"dependence": "affine", "coefficients": coefficients, "ndim": output.ndim}
    return {"dependence": "global"}


def apply_affine(state: dict[str, Any], values: Any) -> np.ndarray:
    x0, y0, slope = state["coefficients"]
    result = y0 + slope * (np.ravel(np.asarray(values, float)) - x0)
    return result if state["ndim"] == 1 else result[:, None]


def record_sample(function: RowFunction, inputs: Sequence[Any]) -> tuple[list[Any], Any] | None:
    """Some inputs and their results, by which a later change to the function is detected."""
    indices = np.sort(_sample_rows(len(inputs[0])))
    output = _try_rows(function, inputs, indices)
    return None if output is None else ([select_rows(x, indices) for x in inputs], output)


def has_changed(function: RowFunction, sample: tuple[list[Any], Any]) -> bool:
    inputs, expected = sample
    result = _try_rows(function, inputs, np.arange(len(expected)))
    return result is None or not are_equal(expected, result, 1e-9).all()


def find_fitted_rows(
    fitted_index: pd.Index, fitted_columns: dict[str, Any], index: pd.Index, columns: dict[str, Any]
) -> np.ndarray | None:
    """Each row's position in the fitted data, if all have a fitted row's label and values."""
    if index.equals(fitted_index):
        positions = np.arange(len(index))
    elif fitted_index.is_unique and index.nlevels == fitted_index.nlevels:
        positions = fitted_index.get_indexer(index)
    else:
        return None
    is_match = (positions >= 0).all() and all(
        are_equal(select_rows(values, positions), columns[name], rtol=0).all()
        for name, values in fitted_columns.items()
    )
    return positions if is_match else None
