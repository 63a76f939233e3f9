"""Cheap checks of a stationary point, which select models for the multi-start search."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxglm.numerics.linalg import compute_inverse_factor, fused_matvec, mask_with_identity
from jaxglm.numerics.types import Count, Flag, Matrix, ParameterMatrix, RowVector, Scalar
from jaxglm.objective.model import Model
from jaxglm.objective.problem import Problem, compute_pearson
from jaxglm.objective.solution import FREE, Solution, Status
from jaxglm.solvers.multistart import compute_robust_weight, uses_row_subsets

# For three nested subsets: how far above the mean leverage, in its standard deviations under a
# Gaussian design, a row may be.
_LEVERAGE_LIMITS = (3.0, 1.0, 0.1)
# Calibrated on Student t regressions against a search from 80 starts. The fraction is of rows
# with negative curvature, and the change of eta is in standard deviations of one observation.
_MAX_NONCONCAVE_FRACTION = 0.25
_MAX_REJECTED_LEVERAGE = 0.5
_MAX_LR_STATISTIC = 6.0
_MAX_ETA_CHANGE = 1.5
_MAX_INFLATION = 1e3


def needs_check(model: Model) -> bool:
    """Whether the multi-start search applies to the model."""
    return model.family.get_traits(model.aux).may_be_singular or uses_row_subsets(model)


def reject_if_doubtful(model: Model, solution: Solution) -> Solution:
    """The solution, as NOT_CONVERGED if it is singular or a higher maximum is plausible."""
    if not needs_check(model):
        return solution
    problem = Problem(model)
    eta = problem.design @ solution.coef + problem.offset
    curvature = problem.compute_information(eta, solution.auxiliary_eta, observed=True)
    inflation = _compute_inflation(curvature.auxiliary, solution.covariance_factor)
    is_doubtful = inflation > _MAX_INFLATION
    if uses_row_subsets(model):
        is_doubtful |= _may_be_local(problem, solution, eta, curvature.weight)
    is_solved = (solution.status == Status.CONVERGED) | (solution.status == Status.RANK_DEFICIENT)
    status = jnp.where(is_solved & is_doubtful, Status.NOT_CONVERGED, solution.status)
    return solution._replace(status=status.astype(jnp.int32))


def is_singular(information: Matrix, factor: ParameterMatrix) -> Flag:
    """Whether the variance inflation factor of an auxiliary parameter exhausts the precision."""
    return _compute_inflation(information, factor) > (1e7 if factor.dtype == jnp.float64 else 1e4)


def _compute_inflation(information: Matrix, factor: ParameterMatrix) -> Scalar:
    variances = (factor[len(factor) - len(information) :] ** 2).sum(-1)
    return (jnp.abs(jnp.diag(information)) * variances).max(initial=0)


def _may_be_local(
    problem: Problem, solution: Solution, eta: RowVector, observed_weight: RowVector
) -> Flag:
    """Whether the fit treats many or influential rows as outliers, or some rows may mask others.

    A cluster of outliers that the fit follows lies outside one of the subsets, which are chosen
    by leverage and by projections. One scoring step on that subset is then long and significant.
    """
    width = len(solution.coef)
    is_free = solution.parameter_status[:width] == FREE
    Z = problem.design @ jnp.where(is_free, solution.covariance_factor[:width, :width], 0)
    design, rank = Z.prepare_for_scoring(1), is_free.sum().astype(problem.dtype)
    score = problem.compute_score(eta, solution.auxiliary_eta)[0]
    weight = compute_robust_weight(problem.effective_weight, score, observed_weight)
    typical_weight = weight.sum() / problem.effective_weight.sum()
    is_nonconcave = observed_weight < 0
    # A cluster can straddle one split, so there is a second, in a generic direction.
    generic = design.matvec(jnp.cos(2.4 * jnp.arange(width, dtype=problem.dtype)))
    splits = [x <= problem.compute_average(x) for x in (eta - problem.offset, generic)]
    leverage_limits = jnp.array(_LEVERAGE_LIMITS, problem.dtype)
    nested_count = len(_LEVERAGE_LIMITS)

    def check_subset(index: Count, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        is_selected, score, is_doubtful = state
        subset_weight = weight * jnp.where(is_selected, 1, problem.eps**0.4)
        subset_score = jnp.where(is_selected, score, 0)
        factor = compute_inverse_factor(mask_with_identity(design.gram(subset_weight), is_free))
        whitened = fused_matvec(factor.T, design.rmatvec(subset_score))
        change = design.matvec(fused_matvec(factor, whitened))
        explained = (whitened**2).sum() / compute_pearson(subset_score, weight)
        row_count = jnp.where(is_selected, problem.frequency, 0).sum()
        lr_statistic = -(row_count - rank) * jnp.log1p(-jnp.minimum(explained, 0.999))
        length = jnp.abs(change).max() * jnp.sqrt(typical_weight)
        is_masked = (length > _MAX_ETA_CHANGE) & (lr_statistic > _MAX_LR_STATISTIC + rank)
        is_masked |= (length > 3 * _MAX_ETA_CHANGE) & (lr_statistic > _MAX_LR_STATISTIC)

        # The first subset is every row. Its step is zero unless there is a penalty.
        score -= jnp.where(index == 0, weight * change, 0)
        leverage = (Z @ factor).compute_row_squares()
        row_weight = typical_weight * problem.weights
        rejects_leverage = (is_nonconcave & (leverage * row_weight > _MAX_REJECTED_LEVERAGE)).any()
        excess = (leverage * subset_weight.sum() / rank - 1) * jnp.sqrt(rank / 2)
        # After the nested subsets, each subset is followed by its complement.
        is_selected = jnp.select(
            [index < nested_count, index == nested_count + 1, index == nested_count + 3],
            [excess < leverage_limits[jnp.minimum(index, nested_count - 1)], *splits],
            ~is_selected,
        )
        return is_selected, score, is_doubtful | jnp.where(index == 0, rejects_leverage, is_masked)

    initial = (
        problem.active,
        score,
        problem.compute_average(is_nonconcave) > _MAX_NONCONCAVE_FRACTION,
    )
    return lax.fori_loop(0, nested_count + 6, check_subset, initial)[2]
