"""Start values: the default, and others for a likelihood that may have several maxima."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxglm.numerics.control import compute_if
from jaxglm.numerics.linalg import compute_inverse_factor, mask_with_identity
from jaxglm.numerics.types import (
    AuxiliaryVector,
    ColumnVector,
    Count,
    Flag,
    ParameterVector,
    RowVector,
    Vector,
)
from jaxglm.objective.problem import Problem
from jaxglm.solvers.joint.trust_region import Objective, solve_with_factor
from jaxglm.solvers.multistart import hash_rows

# After this many starts, a pair changes each of up to four columns of mu.
_START_COUNT, _MAX_CHANGED_COLUMNS, _ROBUST_START_COUNT = 9, 4, 33


def count_starts(problem: Problem) -> int:
    """One if a caller's `start` selects the maximum, or for classes, which have only one."""
    if problem.has_only_classes or problem.model.start is not None:
        return 1
    if may_reject_outliers(problem):
        return _ROBUST_START_COUNT
    return _START_COUNT + 2 * min(problem.density.predictors[0][2] - 1, _MAX_CHANGED_COLUMNS)


def may_reject_outliers(problem: Problem) -> bool:
    """Whether a maximum can follow a cluster of the rows, and ignore the rest."""
    return problem.traits.is_redescending and problem.traits.rule.interval is not None


def _project(
    objective: Objective, eta: RowVector, coef: ColumnVector, multipliers: RowVector | None = None
) -> ColumnVector:
    """The least-squares fit to `eta`, with the penalised coefficients as in `coef`."""
    problem, is_penalised = objective.problem, objective.is_penalised[: objective.p]
    coef, is_fitted = coef * is_penalised, objective.is_free[: objective.p] & ~is_penalised
    residual = problem.mask_rows(eta - problem.offset)
    if objective.shrinkage:
        residual -= objective.design.matvec(coef)
    gram, weight = objective.gram, problem.effective_weight
    if multipliers is not None:
        weight = weight * multipliers
        gram = objective.design.compute_common_gram(weight)
    target = objective.design.rmatvec(problem.repeat_rows(weight) * residual)
    factor = compute_inverse_factor(mask_with_identity(gram, is_fitted))
    return coef + solve_with_factor(factor, jnp.where(is_fitted, target, 0))


def compute_start(objective: Objective, start: ColumnVector | None) -> ParameterVector:
    """From a model's `start`, but by default for each predictor whose entries are all NaN."""
    problem, count = objective.problem, objective.problem.predictor_count
    eta, auxiliary_eta = problem.compute_default_eta(), problem.get_initial_auxiliary_eta()
    coef = jnp.zeros(objective.p, problem.dtype)
    is_given = jnp.zeros(count, bool)
    if start is not None:
        coef, design = jnp.nan_to_num(start), problem.design
        is_given = (design.abs_matvec(1.0 - jnp.isnan(start)) > 0).reshape(count, -1).any(-1)
        eta = jnp.where(is_given.repeat(len(problem.y)), design @ coef + problem.offset, eta)
    point = jnp.concatenate([_project(objective, eta, coef), auxiliary_eta])
    if problem.traits.rule.interval is None:
        return point
    return _rescale(objective, point, is_given)


def _rescale(objective: Objective, point: ParameterVector, is_given: Flag) -> ParameterVector:
    """Give one positive parameter the units of the residuals, if that raises the likelihood."""
    problem, n, count = (
        objective.problem,
        len(objective.problem.y),
        objective.problem.predictor_count,
    )
    eta, auxiliary_eta = objective.compute_etas(point)
    residual = problem.mask_rows((problem.compute_default_eta() - eta)[:n])
    log_scale = jnp.log(problem.compute_average(residual**2)) / 2
    parameters = [problem.density.parameters[name] for name in problem.estimated_names]
    units = np.eye(1 + len(parameters))[[False, *(x.is_positive for x in parameters)]]
    powers = np.vstack([0 * units[:1], *(power * units for power in (-2, -1, 1, 2))])
    if not len(powers):
        return point
    shifts = jnp.asarray(powers, problem.dtype) * log_scale
    shifts = jnp.where(jnp.pad(is_given, (0, len(auxiliary_eta))), 0, shifts)

    def move(shift: ParameterVector) -> tuple[RowVector, AuxiliaryVector]:
        return eta + shift[:count].repeat(n), auxiliary_eta + shift[count:]

    def find_best_point() -> ParameterVector:
        logliks = lax.map(lambda shift: problem.compute_loglik(*move(shift)), shifts)
        best_eta, best_auxiliary = move(shifts[jnp.nanargmax(logliks)])
        return jnp.concatenate(
            [_project(objective, best_eta, point[: objective.p]), best_auxiliary]
        )

    return compute_if(jnp.isfinite(log_scale) & (abs(log_scale) > 0.7), find_best_point, point)


def perturb_start(objective: Objective, start: ParameterVector, index: Count) -> ParameterVector:
    """Other levels and slopes for each parameter, and mu fitted to a subset of the rows."""
    problem, p, count = objective.problem, objective.p, objective.problem.predictor_count
    noise = _draw_uniform(len(start) + count, (index + 1) // 2, problem)
    diagonal = jnp.diag(objective.gram)
    columns, mu_width = np.arange(p), problem.density.predictors[0][2]
    is_chosen = columns == mu_width - 1 - (index - _START_COUNT) // 2
    direction = jnp.where(columns < mu_width, is_chosen, noise[:p])
    slopes = objective.design.matvec(direction * jnp.where(diagonal > 0, lax.rsqrt(diagonal), 0))
    slopes = slopes.reshape(count, -1)
    # Medians, since one row of high leverage would otherwise leave the others unchanged.
    slopes -= jnp.nanmedian(problem.mask_rows(slopes, jnp.nan), 1, keepdims=True)
    median = jnp.nanmedian(problem.mask_rows(jnp.abs(slopes), jnp.nan), 1, keepdims=True)
    largest = jnp.abs(problem.mask_rows(slopes)).max(1, keepdims=True)
    scale = jnp.where(median > 1e-4 * largest, 1.5 * median, largest / 2)
    slopes /= jnp.where(scale > 1e-3 * scale.max(), scale, jnp.inf)
    # Consecutive starts have opposite slopes. Some are steep, and the last change mu too.
    is_steep = (index > 4) & (index < _START_COUNT) & (not may_reject_outliers(problem))
    slopes *= jnp.where(is_steep, 6, 1.5) * (1 - 2 * (index % 2))
    is_parameter = np.arange(count) > 0
    change = slopes + (2 * noise[len(start) :, None] - 4 * is_steep) * is_parameter[:, None]
    is_changed = (is_parameter | is_chosen[:mu_width].any()) & objective.has_unit[:count]
    change = jnp.where(is_changed[:, None], change, 0).astype(problem.dtype)

    etas = objective.compute_etas(start)[0].reshape(count, -1)
    etas = etas.at[0].set(problem.compute_default_eta()[: len(problem.y)]) + change
    coef = _project(objective, etas.ravel(), start[:p], _select_rows(problem, p, index))
    auxiliary_eta = start[p:] + 2 * noise[p : len(start)] * objective.has_unit[count:]
    return jnp.where(objective.is_free, jnp.concatenate([coef, auxiliary_eta]), start)


def _draw_uniform(size: int, seed: Count, problem: Problem) -> Vector:
    """From -1 to 1."""
    return hash_rows(size, seed).astype(problem.dtype) / 2**23 - 1


def _select_rows(problem: Problem, column_count: int, index: Count) -> RowVector:
    """Weights near zero for the rows that are left out."""
    if may_reject_outliers(problem):
        priority = _draw_uniform(len(problem.y), index, problem)
        is_selected = priority < 3 * column_count / problem.active.sum() - 1
    else:
        # A response at the end of the support may be due to mu or to another parameter.
        is_selected = (problem.y > problem.density.support.low) | (index % 4 > 1)
    return jnp.where(is_selected, 1, problem.eps**0.4).astype(problem.dtype)
