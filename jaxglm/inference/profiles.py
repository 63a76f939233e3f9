"""Profile likelihoods: refits of the whole batch with one contrast fixed at chosen values."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxglm.engine.batch import Batch
from jaxglm.execution.blocks import select_models
from jaxglm.execution.task import Task
from jaxglm.families.link_range import find_eta_domain
from jaxglm.inference import ratios, restrictions, wald
from jaxglm.inference.combinations import get_directions
from jaxglm.inference.estimates import Estimates
from jaxglm.inference.hypotheses import read_hypothesis
from jaxglm.inference.reports import Profile
from jaxglm.inference.restrictions import LinearConstraint, Measure
from jaxglm.inference.search import MAX_ITERATIONS, Search
from jaxglm.numerics.distributions import compute_upper_quantile
from jaxglm.numerics.precision import apply_precision_rule, get_namespace, is_traced
from jaxglm.numerics.types import BatchArray, BatchColumns
from jaxglm.objective.model import Settings
from jaxglm.objective.solution import DIVERGING, Solution, Status
from jaxglm.validation import arrays

_CURVE_POINTS = 61
# Unfinished models continue as a subset, never so small as to need a new compilation.
_MIN_SUBSET_SIZE = 512


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Path:
    """One contrast of each model. The values to fix it at have one more leading axis."""

    data: Batch
    a: BatchColumns
    is_independent: BatchColumns
    estimate: BatchArray
    at_estimate: Measure
    # Refits start on the line origin + value * direction.
    origin: BatchColumns
    direction: BatchColumns
    # The part of the estimate that diverges under separation.
    divergent_part: BatchArray
    settings: Settings = field(metadata={"static": True})
    same_design: bool = field(metadata={"static": True})

    def refit(self, values: BatchArray) -> tuple[Batch, LinearConstraint, Solution]:
        start = self.origin + values[..., None] * self.direction
        constraint = LinearConstraint(self.a[None], self.is_independent[None], values, start)
        data, view = self.data.with_leading_axis(), Task(restrictions.apply_constraint)
        solution = data.solve(self.settings, view, constraint, same_design=self.same_design)
        return data, constraint, solution

    def measure(self, values: BatchArray) -> Measure:
        data, constraint, solution = self.refit(values)
        return data.map(restrictions.measure_constrained_fit, constraint, solution)

    def compute_lr_statistic(self, result: Measure) -> BatchArray:
        difference = result.negative_twice_loglik - self.at_estimate.negative_twice_loglik
        return get_namespace(result).maximum(difference, 0)

    def select(self, key: Any) -> "_Path":
        shape = self.estimate.shape
        selected = select_models(dataclasses.replace(self, data=None), shape, key)  # type: ignore[arg-type]
        return dataclasses.replace(selected, data=self.data.select(shape, key))


def _map_contrasts(
    fit: Estimates, compute: Callable[..., Any], matrix: BatchArray, *columns: BatchArray
) -> Any:
    """`compute(path, se, ...)` for each contrast, given estimates, se and more in `columns`."""
    ratios.require_likelihood(fit, "a profile")
    xp, solution, data = get_namespace(fit.solution, matrix, columns), fit.solution, fit.batch
    at_estimate = data.map(restrictions.measure_fit, solution)
    is_independent, same_design = restrictions.find_independent_columns(fit)
    # The component of the coefficients that the unseparated rows leave undetermined.
    projection = get_directions(solution, DIVERGING)[..., : fit.column_count]
    divergent_part = (projection @ solution.coef[..., None])[..., 0]
    finite_coef = solution.coef - divergent_part
    factor = fit.covariance_factor[..., : fit.column_count, :]

    def map_contrast(entries: tuple[BatchArray, ...]) -> BatchArray:
        a, estimate, se, *rest = entries
        is_diverging = xp.isinf(se)
        covariance = (factor @ (a @ factor)[..., None])[..., 0]
        direction = xp.where(is_diverging[..., None], divergent_part, covariance)
        length = (direction @ a)[..., None]
        direction = xp.where(length != 0, direction / xp.where(length != 0, length, 1), 0)
        origin = finite_coef - (finite_coef @ a)[..., None] * direction
        path = _Path(
            data, restrictions.add_shared_axes(a, len(fit.shape)), is_independent,
            xp.where(fit.status <= Status.SEPARATED, estimate, np.nan), at_estimate, origin,
            direction, xp.where(is_diverging, divergent_part @ a, 0),
            fit.settings.reset_solver_options(), same_design,
        )  # fmt: skip
        return compute(path, se, *rest)

    entries = matrix, *(xp.moveaxis(column, -1, 0) for column in columns)
    if is_traced((solution, entries)):
        return jax.tree.map(lambda x: xp.moveaxis(x, 0, -1), lax.map(map_contrast, entries))
    result = [map_contrast(entry) for entry in zip(*entries, strict=True)]
    return jax.tree.map(lambda *parts: xp.stack(parts, -1), *result)


def compute_confidence_limits(
    fit: Estimates, matrix: BatchArray, estimate: BatchArray, se: BatchArray, tail: float
) -> BatchArray:
    """The lower and upper limits, (2, ..., k), each with `tail` beyond it."""
    quantile = abs(compute_upper_quantile(tail, fit.wald_df))
    target = ratios.compute_critical_lr_statistic(fit, quantile)
    support = fit.family.density.support
    saturation_eta = find_eta_domain(fit.family.link, support.low, support.high).saturation_eta

    def find_limits(path: _Path, se: BatchArray) -> BatchArray:
        return _find_limits(path, quantile * se, target, saturation_eta)

    result = _map_contrasts(fit, find_limits, matrix, estimate, se)
    xp = get_namespace(result)
    is_expected = xp.moveaxis(~xp.isnan(estimate), -1, 0) & (target >= 0)
    has_failed = xp.moveaxis(xp.isnan(result).any(0), -1, 0)
    ratios.warn_on_refit_failures(
        fit, has_failed, "profile intervals have a limit that is", is_expected
    )
    # A one-sided level below a half puts each limit on the far side of the estimate.
    return result[::-1] if tail > 0.5 else result


def _find_limits(
    path: _Path, margin: BatchArray, target: BatchArray, saturation_eta: float
) -> BatchArray:
    xp = get_namespace(path.estimate, margin)
    side = xp.asarray([-1, 1], margin.dtype).reshape(2, *(1,) * margin.ndim)
    unit = xp.where((margin > 0) & (margin < np.inf), margin, (xp.abs(path.estimate) + 1) / 100)
    divergence = xp.abs(path.divergent_part)
    unit = xp.where(divergence != 0, divergence / saturation_eta, unit)
    # A diverging estimate has no limit on its own side; the other is sought from its finite part.
    first = xp.where(divergence != 0, divergence, unit)
    first = xp.where(side * path.divergent_part > 0, np.inf, first)
    first = xp.where(target == 0, 0, first)
    first = xp.where(xp.isnan(path.estimate + target), np.nan, first)
    search = Search.initialize(first, divergence, unit)
    if not is_traced((path, search)):
        return path.estimate + side * _finish_search(path, side, target, search, 0)

    constant_path, constant_target, search = lax.stop_gradient((path, target, search))
    advance = functools.partial(_advance_search, constant_path, side, constant_target)
    _, search = lax.while_loop(
        lambda state: (state[0] < MAX_ITERATIONS) & ~state[1].done.all(),
        lambda state: (state[0] + 1, advance(state[1], state[0])),
        (0, search),
    )
    limits = constant_path.estimate + side * xp.where(search.done, search.distance, np.nan)
    # A Newton step of length zero carries the derivative of the solution.
    is_regular = xp.isfinite(limits) & (search.slope > 0) & (target > 0)
    result = path.measure(xp.where(is_regular, limits, xp.nan_to_num(constant_path.estimate)))
    is_regular &= xp.isfinite(result.negative_twice_loglik)
    ratio = xp.where(is_regular, path.compute_lr_statistic(result), 1)
    ratio = ratio / xp.where(is_regular, target, 1)
    slope = xp.where(is_regular, 2 * search.slope, 1)
    return limits - side * (ratio - lax.stop_gradient(ratio)) / slope


def _advance_search(
    path: _Path, side: BatchArray, target: BatchArray, search: Search, iteration: int | jax.Array
) -> Search:
    xp = get_namespace(search)
    result = path.measure(xp.where(search.done, np.nan, path.estimate + side * search.distance))
    height = xp.sqrt(path.compute_lr_statistic(result) / target)
    slope = side * result.slope / (2 * target * height)
    # If as many rows still separate, they do so at any value.
    is_still_separated = result.separated_count == path.at_estimate.separated_count
    is_flat = (path.divergent_part != 0) & result.is_solved & is_still_separated
    return search.advance(iteration, height, slope, result.is_solved, is_flat)


def _finish_search(
    path: _Path, side: BatchArray, target: BatchArray, search: Search, first_iteration: int
) -> BatchArray:
    xp, shape = get_namespace(search), path.estimate.shape
    for iteration in range(first_iteration, MAX_ITERATIONS):
        is_pending = ~np.asarray(search.done).all(0)
        if not is_pending.any():
            break
        size = max(int(is_pending.sum()), _MIN_SUBSET_SIZE)
        if xp is np and 3 * size < math.prod(shape):
            key: Any = np.unravel_index(np.resize(np.flatnonzero(is_pending), size), shape)
            rest = Search(*(part[:, *key] for part in search))
            subset = path.select(key), side.reshape(2, 1), target[key]
            search.distance[:, *key] = _finish_search(*subset, rest, iteration)
            return search.distance
        search = _advance_search(path, side, target, search, iteration)
    return xp.where(search.done, search.distance, np.nan)


def _compute_signed_root(
    fit: Estimates, path: _Path, values: BatchArray, result: Measure
) -> BatchArray:
    """Negative below the estimate and positive above it."""
    xp = get_namespace(result)
    root = xp.sqrt(ratios.convert_to_f(fit, path.compute_lr_statistic(result)))
    root = xp.where(result.is_solved, xp.sign(values - path.estimate) * root, np.nan)
    return xp.where(values == path.estimate, 0, root)


def compute_statistics(
    fit: Estimates, matrix: BatchArray, estimate: BatchArray, se: BatchArray, null: BatchArray
) -> BatchArray:
    """The signed roots for `matrix @ coef = null`, with the sign that Wald's statistic has."""
    xp = get_namespace(estimate, null)
    if np.broadcast_shapes(null.shape, estimate.shape) != estimate.shape:
        raise ValueError("a profile test takes one null value per model; for more use fit.profile")

    def compute_at_null(path: _Path, se: BatchArray, null: BatchArray) -> BatchArray:
        values = (null + 0 * path.estimate)[None]
        return -_compute_signed_root(fit, path, values, path.measure(values))[0]

    null = xp.broadcast_to(null, estimate.shape)
    result = _map_contrasts(fit, compute_at_null, matrix, estimate, se, null)
    has_failed = xp.moveaxis(xp.isnan(result) & ~xp.isnan(estimate), -1, 0)
    ratios.warn_on_refit_failures(fit, has_failed, "profile tests are", fit.likelihood_scale > 0)
    return result


def compute_curve(fit: Estimates, a: Any, values: Any) -> Profile:
    matrix = read_hypothesis(fit, a, 0).matrix
    if len(matrix) != 1:
        raise ValueError(f"a profile is of one contrast, not {len(matrix)}")
    estimate, se, *_ = wald.compute_combinations(fit, matrix)
    values = _build_value_grid(fit, matrix, estimate, se) if values is None else values
    values = apply_precision_rule(fit.solution, fit.axis_labels.align_models("values", values, -2))
    values = arrays.read_numbers("values", values)
    shape = arrays.broadcast_batch_shapes({"the fit": fit.shape, "values": values.shape[:-1]})
    if not values.ndim or not values.size or shape != fit.shape:
        raise ValueError(f"values must have shape (m,) or (*batch, m), not {values.shape}")
    xp = get_namespace(estimate, values)
    values = xp.broadcast_to(values, (*fit.shape, values.shape[-1])).astype(estimate.dtype)

    def compute_at_values(path: _Path, se: BatchArray) -> tuple[BatchArray, BatchArray]:
        fixed_values = xp.moveaxis(values, -1, 0) + 0 * path.estimate
        data, constraint, solution = path.refit(fixed_values)
        result = data.map(restrictions.measure_constrained_fit, constraint, solution)
        loglik = -path.compute_lr_statistic(result) / (2 * fit.likelihood_scale)
        has_free_dispersion = fit.family.estimates_dispersion and not fit.moderation
        if fit.family.density.complete and has_free_dispersion and not fit.penalty_kind:
            # The dispersion is profiled out too.
            loglik = data.map(restrictions.compute_constrained_loglik, constraint, solution)
            loglik = xp.where(xp.isinf(result.negative_twice_loglik), -np.inf, loglik)
        elif fit.family.density.complete:
            loglik += fit.batch.map(ratios.compute_penalised_loglik, fit.solution)
        statistic = _compute_signed_root(fit, path, fixed_values, result)
        return xp.where(result.is_solved, loglik, np.nan), statistic

    result = _map_contrasts(fit, compute_at_values, matrix, estimate, se)
    return Profile(values, *(xp.moveaxis(part[..., 0], 0, -1) for part in result))


def _build_value_grid(
    fit: Estimates, matrix: BatchArray, estimate: BatchArray, se: BatchArray
) -> BatchArray:
    xp = get_namespace(estimate)
    lower, upper = compute_confidence_limits(fit, matrix, estimate, se, 0.0005)
    if is_traced(lower) or np.isinf(np.stack([lower, upper])).any():
        # Where a limit is infinite, go well onto the plateau.
        near_lower, near_upper = compute_confidence_limits(fit, matrix, estimate, se, 0.25)
        lower, upper = (
            xp.where(xp.isinf(lower), upper - 3 * (upper - near_upper), lower),
            xp.where(xp.isinf(upper), lower + 3 * (near_lower - lower), upper),
        )
        half_width = xp.abs(estimate) + 1
        lower = xp.where(xp.isfinite(lower), lower, estimate - half_width)
        upper = xp.where(xp.isfinite(upper), upper, estimate + half_width)
    return lower + (upper - lower) * xp.linspace(0, 1, _CURVE_POINTS, dtype=lower.dtype)
