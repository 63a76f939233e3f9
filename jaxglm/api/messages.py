"""Describe the models whose status is not CONVERGED: the cause, and the remedy."""

from typing import Any

import jax
import numpy as np

from jaxglm.api.remedies import UNRESOLVED_ADVICE, FitContext, get_advice
from jaxglm.engine.batch import Batch
from jaxglm.numerics.types import BatchArray, RowMask, RowVector
from jaxglm.objective.model import Model
from jaxglm.objective.problem import Problem
from jaxglm.objective.solution import Status
from jaxglm.runtime.devices import to_host


def describe_statuses(
    status: BatchArray,
    data: Batch,
    shared_names: frozenset[str],
    context: FitContext | None = None,
    is_unresolved: BatchArray | None = None,
) -> str | None:
    """The warning for these statuses. Raises if a single model or shared data is invalid."""
    status = to_host(status)
    if not status.any():
        return None
    cause, invalid = "", np.argwhere(status == Status.INVALID_INPUT)
    if len(invalid):
        first = tuple(map(int, invalid[0]))
        violations = _describe_violations(data.select(status.shape, first) if first else data)
        for name, message in violations:
            if name in shared_names or not first:
                raise ValueError(message)
        index = first[0] if len(first) == 1 else first
        cause = f"in model {index}, {violations[0][1]}"
    context = context or FitContext(data.model)
    warning = count_statuses(status, cause, context, is_unresolved)
    if context.layout and context.layout.classes and warning:
        warning += _describe_empty_classes(status, data, context.layout.classes)
    return warning


def _find_empty_classes(model: Model) -> jax.Array:
    problem = Problem(model)
    return ~((problem.y == np.arange(problem.density.class_count)[:, None]) & problem.active).any(
        -1
    )


def _describe_empty_classes(status: np.ndarray, data: Batch, classes: tuple[Any, ...]) -> str:
    is_empty = np.broadcast_to(
        to_host(data.map(_find_empty_classes)), (*status.shape, len(classes))
    )
    counts = is_empty[status != Status.INVALID_INPUT].sum(0)
    return "".join(
        f"\n  class {label!r} has no rows" + f" in {count:,} of the models" * bool(status.ndim)
        for label, count in zip(classes, counts, strict=True)
        if count
    )


def count_statuses(
    status: BatchArray,
    cause_of_invalid: str,
    context: FitContext,
    is_unresolved: BatchArray | None = None,
) -> str | None:
    """The warning for these statuses, if any needs one.

    `is_unresolved` is from `rounding.find_unresolved_models`, and broadcasts against `status`.
    """
    status = to_host(status)
    if not status.any():
        return None
    is_rounded = (status == Status.NOT_CONVERGED) & (
        is_unresolved is not None and to_host(is_unresolved)
    )
    counts = np.bincount(status[~is_rounded], minlength=len(Status))
    entries: list[tuple[Any, Status, str]] = []
    for key in Status:
        if key == Status.NOT_CONVERGED and is_rounded.any():
            entries.append((np.count_nonzero(is_rounded), key, UNRESOLVED_ADVICE))
        if key == Status.INVALID_INPUT and counts[key]:
            entries.append((counts[key], key, f"results are NaN; {cause_of_invalid}"))
        elif key and counts[key]:
            entries.append((counts[key], key, get_advice(key, context)))
    if not status.ndim:
        return f"the fit is {entries[0][1].name}: {entries[0][2]}"
    lines = [f"{model_count:,} {key.name}: {advice}" for model_count, key, advice in entries]
    heading = (
        f"{status.size - counts[0]:,} of {status.size:,} models need attention (see fit.status)"
    )
    return "\n  ".join([heading, *lines])


def _find_violations(model: Model) -> list[dict[tuple[str, str], tuple[RowMask, RowVector]]]:
    """For X and then each of the problem's rules, the offending rows and the values there."""
    problem = Problem(model)
    nonfinite_values = problem.design.find_nonfinite_rows()
    violations = {("X", "finite"): (nonfinite_values != 0, nonfinite_values)}
    violations |= {
        key: (rows, model.get_row_arrays()[key[0]])
        for key, rows in problem.find_violations().items()
    }
    return [{key: value} for key, value in violations.items()]


def _describe_violations(data: Batch) -> list[tuple[str, str]]:
    """Each invalid argument of one model, with its error message."""
    parameters = data.model.family.density.parameters
    has_designs = any(start for _, start, _ in data.model.family.density.predictors)
    violations = [
        (name, f"{name} must be {parameters[name].rule}, not {value}")
        for name, value in data.model.family.fixed.items()
        if not parameters[name].contains(value)
    ]
    for entry in data.map(_find_violations):
        [((name, rule), (rows, values))] = jax.tree.map(to_host, entry).items()
        indices = np.flatnonzero(rows)
        if not len(indices):
            continue
        value = float(values[indices[0]])
        subject = "X or a parameter's design" if name == "X" and has_designs else name
        location = f"row {indices[0]}" + f" (and {len(indices) - 1:,} more)" * (len(indices) > 1)
        if np.isnan(value):
            message = f'{subject} is NaN in {location}; pass missing="drop" to leave such rows out'
        else:
            message = f"{subject} must be {rule}, but is {value:g} in {location}"
        # The last rule involves other arguments too, so it is not attributed to shared data.
        if "likelihood" not in rule:
            violations.append((name, message))
        elif not violations:
            for key, row in data.model.aux.items():
                message += f"; {key} is {float(to_host(row)[indices[0]]):g} there"
            violations.append(("", message))
    return violations or [
        ("", "no rows are left: each has zero weight or frequency, or is missing")
    ]
