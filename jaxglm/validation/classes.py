"""Class labels as the indices that a log-likelihood takes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxglm.families.classes import MAX_CLASS_COUNT
from jaxglm.families.density import Density
from jaxglm.numerics.precision import get_namespace, is_traced
from jaxglm.validation.locking import hold_pandas_lock
from jaxglm.validation.naming import format_values
from jaxglm.validation.warnings import warn

type Classes = tuple[Any, ...]


def read_classes(
    y: Any, density: Density, name: str = "y", classes: Sequence[Any] | None = None
) -> tuple[Any, Classes]:
    """Each entry's index among the classes, or NaN if it is missing; and the classes.

    They are `classes`, or else the family's, or else the distinct entries in their natural order.
    """
    classes = tuple(classes or density.classes)
    if is_traced(y):
        if not (classes := classes or tuple(range(density.class_count))):
            raise TypeError(
                f"{name} is traced, so its classes cannot be counted; list them, as in "
                f"families.{density.name}(classes=range(3))"
            )
        return _encode_numbers(y, classes), classes
    if np.ma.is_masked(y):
        y = y.astype(float if y.dtype.kind in "biuf" else object).filled(np.nan)
    is_numeric = isinstance(y, np.ndarray | jax.Array) and y.dtype.kind in "biuf"
    if is_numeric and not any(isinstance(label, str) for label in classes):
        y = y if isinstance(y, jax.Array) else np.asarray(y)
        present = [x for x in np.unique(np.asarray(y)).tolist() if x == x]
        classes = _check_classes(name, present, classes or tuple(map(_simplify_number, present)))
        is_encoded = classes == tuple(range(len(classes)))
        return y if is_encoded else _encode_numbers(y, classes), classes
    return _read_labels(y, name, density.support_name == "ordered", classes)


def _simplify_number(label: Any) -> Any:
    return int(label) if isinstance(label, float) and label.is_integer() else label


def _encode_numbers(y: Any, classes: Classes) -> Any:
    """A value that is no class gets -1, which is invalid input."""
    xp = get_namespace(y)
    if any(isinstance(label, str) for label in classes):
        raise TypeError(f"a traced y holds numbers, but the classes are {format_values(classes)}")
    codes = sum(xp.int8(index + 1) * (y == label) for index, label in enumerate(classes)) - 1
    return xp.where(y != y, y, codes) if y.dtype.kind == "f" else codes


def _check_classes(name: str, present: Sequence[Any], classes: Classes) -> Classes:
    if len(classes) > MAX_CLASS_COUNT:
        raise ValueError(
            f"{name} has {len(classes):,} classes, and at most {MAX_CLASS_COUNT} are allowed: "
            f"{format_values(classes)}. Merge rare ones, or use a family for numbers"
        )
    if unknown := [label for label in present if label not in classes]:
        raise ValueError(
            f"{name} has values that are not classes: {format_values(unknown)}. The classes are "
            f"{format_values(classes)}"
        )
    if any(isinstance(label, float) and abs(label) == np.inf for label in classes):
        raise ValueError(f"{name} must hold class labels, not an infinity")
    if len(classes) < 2:
        raise ValueError(f"{name} must have at least two classes, not {list(classes)}")
    return classes


@hold_pandas_lock
def _read_labels(y: Any, name: str, is_ordered: bool, classes: Classes) -> tuple[Any, Classes]:
    import pandas as pd

    from jaxglm.validation.table import convert_series
    from jaxglm.validation.text import fold_text, group_spellings, warn_on_spelling_variants

    if np.ndim(y) == 1 and hasattr(y, "to_list") and hasattr(y, "name"):
        column = convert_series(y if not isinstance(y, pd.Index) else y.to_series())
    else:
        is_categorical = isinstance(y, pd.Categorical)
        column = pd.Series(y if is_categorical else np.asarray(y, object).ravel(), copy=False)
    codes, uniques = pd.factorize(column)
    present = [_simplify_number(x.item() if isinstance(x, np.generic) else x) for x in uniques]
    if not classes:
        has_categories = isinstance(column.dtype, pd.CategoricalDtype)
        levels = column.cat.categories.tolist() if has_categories else present
        try:
            is_chosen = has_categories and (column.cat.ordered or levels != sorted(levels))
            levels = levels if is_chosen else sorted(levels, key=fold_text)
        except TypeError:
            raise TypeError(
                f"{name} mixes labels of several types: {format_values(levels)}"
            ) from None
        if is_ordered and not is_chosen and isinstance(next(iter(levels), None), str):
            raise ValueError(
                f"{name} is text, whose order is unknown: {format_values(levels)}. Make it an "
                "ordered categorical, or list them in order: families.ordinal(classes=[...])"
            )
        if empty := [label for label in levels if label not in present]:
            warn(f"{name} has classes without a row, which were left out: {format_values(empty)}")
        spellings = group_spellings(map(_simplify_number, (x for x in levels if x in present)))
        # A class is named by its commonest spelling.
        counts = dict(zip(present, np.bincount(codes[codes >= 0]), strict=True))
        classes = tuple(max(group, key=counts.__getitem__) for group in spellings.values())
    warn_on_spelling_variants(name, present, "They were fitted as one class")
    folded = {fold_text(label): label for label in classes}
    present = [x if x in classes else folded.get(fold_text(x), x) for x in present]
    _check_classes(name, present, classes)
    indices = np.array([*map(classes.index, present), np.nan])[codes].reshape(np.shape(y))
    if isinstance(y, pd.DataFrame):
        return pd.DataFrame(indices, y.index, y.columns), classes
    return pd.Series(indices, y.index) if isinstance(y, pd.Series) else indices, classes
