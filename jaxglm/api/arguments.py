"""The arguments of `fit`, aligned by their labels and put under the precision rule."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxglm.families import Family
from jaxglm.numerics.precision import apply_precision_rule, is_traced, list_jax_arrays
from jaxglm.objective.penalty import ElasticNet
from jaxglm.validation import arrays
from jaxglm.validation.labels import (
    NO_LABELS,
    Labels,
    align_columns,
    get_axis_labels,
    has_labels,
    match_labels,
)

_PLAIN_TYPES = {np.ndarray, type(None)}


class Arguments(NamedTuple):
    """In the order of X's rows and columns, and of y's models."""

    # y, weights, frequency, offset and any candidates.
    rows: dict[str, Any]
    aux: Any
    family: Family
    start: Any
    penalty: Any
    labels: Labels


def prepare_arguments(
    X: Any,
    rows: Mapping[str, Any],
    aux: Any,
    family: Family,
    start: Any = None,
    penalty: Any = None,
    candidates: Any = None,
) -> Arguments:
    """The rows are labelled by the index of X, or else by y; the models by the index of y.

    A screen's `candidates` are aligned to the rows, and returned among them.
    """
    has_options = aux is not None or penalty is not None or family.fixed
    if not has_options and set(map(type, [X, *rows.values(), start, candidates])) <= _PLAIN_TYPES:
        # There are no labels to align, and no JAX arrays to convert.
        rows = {**rows} if candidates is None else {**rows, "candidates": candidates}
        return Arguments(rows, aux, family, start, penalty, NO_LABELS)
    aux = dict(aux) if isinstance(aux, Mapping) else aux
    named_aux = {f"aux[{key!r}]": x for key, x in aux.items()} if isinstance(aux, dict) else {}
    per_row, labels = {**rows, **named_aux}, NO_LABELS
    others = [X, candidates, start, *family.fixed.values(), *jax.tree.leaves(penalty)]
    if isinstance(start, Mapping) or any(map(has_labels, [*per_row.values(), *others])):
        labels = _read_labels(X, per_row)
        rows = {name: labels.align_rows(name, value) for name, value in rows.items()}
        if named_aux:
            aux = {key: labels.align_rows(f"aux[{key!r}]", x) for key, x in aux.items()}
        candidates = Labels(labels.rows).align_rows("candidates", candidates)
        names = arrays.get_column_names(X)
        family, start, penalty = align_options(labels, names, family, start, penalty)
    rows = dict(rows) if candidates is None else {**rows, "candidates": candidates}
    # Candidates are columns of the design, so sharded ones are fitted on their devices.
    is_sharded = any(not is_traced(x) and len(x.devices()) > 1 for x in list_jax_arrays(candidates))
    data = X, rows["y"], candidates if is_sharded else None
    converted = apply_precision_rule(data, (rows, aux, family, start, penalty))
    return Arguments._make([*converted, labels])


def _read_labels(X: Any, per_row: Mapping[str, Any]) -> Labels:
    y, rows = per_row["y"], get_axis_labels(X, -2)
    # A frame with a column per model is refused later, for its shape.
    if rows is None and has_labels(y) and y.shape[-1:] == np.shape(X)[-2:-1]:
        rows = get_axis_labels(y, -1)
    labels = Labels(rows, get_axis_labels(y, -2))
    for axis, expected in ((-1, labels.rows), (-2, labels.models)):
        if expected is None:
            _require_same_order(per_row, axis)
    return labels


def _require_same_order(per_row: Mapping[str, Any], axis: int) -> None:
    """Along an axis that X and y leave unlabelled, every argument is read by position."""
    axis_labels = {name: get_axis_labels(value, axis) for name, value in per_row.items()}
    labelled = [(name, x) for name, x in axis_labels.items() if x is not None and len(x) > 1]
    for name, labels in labelled[1:]:
        first_name, first = labelled[0]
        positions = match_labels(f"the labels of {name}", labels, first, first_name)
        if (np.diff(positions) != 1).any():
            raise ValueError(
                f"{first_name} and {name} have their labels in different orders, and X and y have "
                "none to align them to; pass y with its labels, or reorder one of them"
            )


def align_options(
    labels: Labels, names: Sequence[str] | None, family: Family, start: Any, penalty: Any
) -> tuple[Family, Any, Any]:
    """The arguments with a value per model or per column, as arrays in their order."""

    def align_option(name: str, value: Any, per_column: bool = False) -> Any:
        if not (has_labels(value) or isinstance(value, Mapping)):
            return value
        value = labels.align_models(name, value, -2 if per_column else -1)
        value = align_columns(name, value, names) if per_column else value
        return np.array(arrays.read_numbers(name, value), float)

    family = family.replace_fixed({name: align_option(name, x) for name, x in family.fixed.items()})
    if isinstance(penalty, ElasticNet):
        penalty = dataclasses.replace(
            penalty,
            alpha=align_option("alpha", penalty.alpha),
            l1_ratio=align_option("l1_ratio", penalty.l1_ratio),
            factors=align_option("factors", penalty.factors, per_column=True),
        )
    return family, align_option("start", start, per_column=True), penalty
