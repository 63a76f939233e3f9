"""Restricted models, as views of one model's data: without some columns, or with a'coef fixed."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxglm.inference import likelihood, ratios
from jaxglm.inference.estimates import Estimates
from jaxglm.inference.fitted import Fitted
from jaxglm.numerics.types import BatchArray, BatchColumns, ColumnMask, RowVector, Scalar
from jaxglm.objective.model import Model
from jaxglm.objective.problem import stack_offset
from jaxglm.objective.solution import Solution, Status


def add_shared_axes(value: BatchArray, ndim: int) -> BatchArray:
    """A value for every model of a batch with `ndim` axes."""
    return value[(None,) * ndim]


def drop_columns(model: Model, dropped: ColumnMask) -> Model:
    if model.penalty.depends_on_design:
        # Firth's prior stays that of the whole design.
        start = jnp.zeros(len(dropped), model.y.dtype)
        return model.replace(penalty=model.penalty.fix_coefficients(dropped), start=start)
    # Multiplying keeps a missing value missing, so the same rows are fitted.
    return model.replace(X=model.design * ~dropped, start=None)


def compute_reduced_negative_twice_loglik(
    model: Model, dropped: ColumnMask, solution: Solution
) -> Scalar:
    return ratios.compute_negative_twice_loglik(drop_columns(model, dropped), solution)


class LinearConstraint(NamedTuple):
    """The restriction a'coef = value, in the model with only the independent columns."""

    a: BatchColumns
    is_independent: BatchColumns
    value: BatchArray
    start: BatchColumns


def _select_pivot(
    model: Model, constraint: LinearConstraint
) -> tuple[ColumnMask, RowVector, Scalar]:
    """The column to eliminate, as a mask, as values, and as its entry of `a`."""
    magnitude = jnp.abs(constraint.a) / model.design.compute_column_max_abs()
    j = jnp.argmax(jnp.where(constraint.is_independent, magnitude, 0))
    return jnp.arange(len(constraint.a)) == j, model.design.get_column(j), constraint.a[j]


def apply_constraint(model: Model, constraint: LinearConstraint) -> Model:
    """Substitute for one coefficient. A value of NaN makes the model invalid, at no cost."""
    is_pivot, column, entry = _select_pivot(model, constraint)
    ratios_to_pivot = jnp.where(is_pivot, 0, constraint.a / entry)
    X = model.design.subtract_column(jnp.argmax(is_pivot), ratios_to_pivot)
    X = X * jnp.asarray(constraint.is_independent)
    offset = (
        0 if model.offset is None else stack_offset(model.family.density, model.offset, len(column))
    )
    if model.penalty.depends_on_design:
        # The change of columns has determinant one, so the prior is as it was.
        start = jnp.where(is_pivot, constraint.value / entry, constraint.start)
        offset += jnp.zeros_like(column) * constraint.value
        penalty = model.penalty.fix_coefficients(is_pivot)
        return model.replace(X=X, offset=offset, start=start, penalty=penalty)
    offset = offset + column * (constraint.value / entry)
    return model.replace(X=X * ~is_pivot, offset=offset, start=constraint.start)


class Measure(NamedTuple):
    # Infinite where no means within the family's range meet the restriction.
    negative_twice_loglik: BatchArray
    # Its derivative in the constraint's value, or NaN where the score does not give that.
    slope: BatchArray
    separated_count: BatchArray
    is_solved: BatchArray


def measure_fit(model: Model, solution: Solution) -> Measure:
    return _measure_likelihood(Fitted(model, solution), None)


def measure_constrained_fit(
    model: Model, constraint: LinearConstraint, solution: Solution
) -> Measure:
    _, column, entry = _select_pivot(model, constraint)
    return _measure_likelihood(
        Fitted(apply_constraint(model, constraint), solution), column / entry
    )


def _measure_likelihood(fitted: Fitted, direction: RowVector | None) -> Measure:
    problem, status = fitted.problem, fitted.solution.status
    value, is_solved = ratios.evaluate_negative_twice_loglik(fitted), status <= Status.SEPARATED
    slope = jnp.full_like(value, jnp.nan)
    if direction is not None and fitted.model.penalty.is_zero:
        # At a maximum the other parameters contribute nothing, unless they are on a boundary.
        score = problem.compute_score(fitted.eta, fitted.auxiliary_eta)[0]
        slope = -2 * score @ problem.mask_rows(direction)
    if problem.traits.eta_domain.bounds:
        slope = jnp.where(status == Status.BOUNDARY, jnp.nan, slope)
        eta = fitted.eta[: len(problem.y)]
        is_inside = problem.mask_rows(problem.traits.eta_domain.contains(eta), True)
        is_outside = ~is_inside.all() & ~is_solved
        value, is_solved = jnp.where(is_outside, jnp.inf, value), is_solved | is_outside
    is_valid = status != Status.INVALID_INPUT
    value = jnp.where(is_valid, value, jnp.nan)
    return Measure(value, slope, fitted.separated.sum(), is_solved & is_valid)


def compute_constrained_loglik(
    model: Model, constraint: LinearConstraint, solution: Solution
) -> Scalar:
    return likelihood.compute_loglik(apply_constraint(model, constraint), solution)


def find_independent_columns(fit: Estimates) -> tuple[BatchColumns, bool]:
    """Which columns are not aliased, and whether that is known to be the same for all models."""
    is_independent = ~fit.is_aliased
    if fit.xp is np:
        rows = is_independent[np.asarray(fit.status <= Status.SEPARATED)]
        if len(rows) and (rows == rows[0]).all():
            return add_shared_axes(rows[0], len(fit.shape)), True
    return is_independent, False
