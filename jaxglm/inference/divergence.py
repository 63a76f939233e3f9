"""A moderated fit's F tests of one contrast, which also serve where the contrast diverges."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxglm.execution.task import Task
from jaxglm.inference import ratios, restrictions
from jaxglm.inference.combinations import standardise_difference
from jaxglm.inference.estimates import Estimates
from jaxglm.inference.restrictions import LinearConstraint
from jaxglm.numerics.types import ColumnMask, ColumnVector, Scalar
from jaxglm.objective.model import Model, Settings
from jaxglm.objective.solution import Solution
from jaxglm.solvers.safeguarded_newton import solve_safeguarded_newton

# A moderated fit holds only NumPy arrays, which the general array types cannot express.
type HostArray = Any
# A smaller F statistic is within the solver's tolerance of zero.
_NEGLIGIBLE_RATIO = 1e-8


def _compute_ratio(
    model: Model,
    solution: Solution,
    a: ColumnVector,
    is_independent: ColumnMask,
    value: Scalar,
    settings: Settings,
) -> tuple[Scalar, Any]:
    """The F statistic for a'coef = value, and its derivative in `value`."""
    constraint = LinearConstraint(a, is_independent, value, None)  # type: ignore[arg-type]
    refit = solve_safeguarded_newton(restrictions.apply_constraint(model, constraint), settings)
    result = restrictions.measure_constrained_fit(model, constraint, refit)
    reduced = jnp.where(result.is_solved, result.negative_twice_loglik, jnp.nan)
    lr_statistic = reduced - ratios.compute_negative_twice_loglik(model, solution)
    return lr_statistic / solution.dispersion, result.slope / solution.dispersion


def _compute_ratios(
    fit: Estimates, a: HostArray, values: HostArray, where: HostArray
) -> tuple[HostArray, HostArray]:
    """`_compute_ratio` for the models at which `where` is true, and NaN for the others."""
    into = np.full(fit.shape, np.nan), np.full(fit.shape, np.nan)
    if not where.any():
        return into
    task = Task.of(_compute_ratio, settings=fit.settings.reset_solver_options())
    a, values = restrictions.add_shared_axes(a, len(fit.shape)), np.broadcast_to(values, fit.shape)
    extras = fit.solution, a, ~fit.is_aliased, values
    return fit.batch.map_hard_subset(task, *extras, where=np.asarray(where), into=into)


def compute_signed_roots(
    fit: Estimates, a: HostArray, estimate: HostArray, null: Any, where: HostArray
) -> HostArray:
    """The root of F for a'coef = null, with the sign of Wald's t; NaN where not `where`."""
    ratio = _compute_ratios(fit, a, null, where)[0]
    ratios.warn_on_refit_failures(fit, np.isnan(ratio), "F tests are", where)
    return np.sign(estimate - null) * np.sqrt(np.where(ratio < _NEGLIGIBLE_RATIO, 0, ratio))


def _get_saved(fit: Estimates, a: HostArray) -> list[HostArray] | None:
    """The statistic and finite estimate, if `a` is a coefficient of a fit without its data."""
    if fit.saved_divergence is None or not np.count_nonzero(a) == 1 == a.sum():
        return None
    return [part[..., a.argmax()] for part in fit.saved_divergence]


def compute_statistics(
    fit: Estimates, matrix: HostArray, estimate: HostArray, se: HostArray, null: HostArray
) -> HostArray:
    """Wald's t for each row of `matrix` or, where `se` is infinite, the signed root of F."""
    statistics = standardise_difference(estimate - null, se)
    is_diverging = np.isinf(se) & ~fit.has_constant_response[..., None]
    if is_diverging.any() and statistics.shape != se.shape:
        raise ValueError("a contrast that diverges takes one null value per model, not several")
    for k in np.flatnonzero(is_diverging.reshape(-1, len(matrix)).any(0)):
        values, where = np.broadcast_to(null, se.shape)[..., k], is_diverging[..., k]
        if (saved := _get_saved(fit, matrix[k])) and not values.any():
            root = saved[0]
        else:
            root = compute_signed_roots(fit, matrix[k], estimate[..., k], values, where)
        statistics[..., k] = np.where(where, root, statistics[..., k])
    return statistics


def compute_finite_estimates(
    fit: Estimates, a: HostArray, estimate: HostArray, se: HostArray, statistic: HostArray
) -> HostArray:
    """`estimate` or, where it diverges, the value at which F is one, or half its value at zero.

    For a group of zero counts, that is the estimate from a total count of about one half.
    """
    if saved := _get_saved(fit, a):
        return saved[1]
    is_diverging, log_target = np.isinf(se), np.log(np.minimum(statistic**2 / 2, 1))
    # The first value is where a Poisson's F, which falls exponentially, would reach its target.
    value = np.nan_to_num(np.sign(statistic) * (np.log(statistic**2) - log_target), nan=0)
    is_pending = is_diverging & (np.abs(statistic) > 0)
    for _ in range(8):
        ratio, slope = _compute_ratios(fit, a, value, is_pending)
        # Newton's method on log F, which is nearly linear.
        step = np.where(
            ratio > _NEGLIGIBLE_RATIO, (log_target - np.log(ratio)) * ratio / slope, np.nan
        )
        step = np.where(np.isfinite(step), np.clip(step / value, -0.9, 9), -0.5) * value
        value = np.where(is_pending, value + step, value)
        is_pending = is_pending & (np.abs(step) > 0.05 * np.abs(value))
    return np.where(is_diverging, value, estimate)
