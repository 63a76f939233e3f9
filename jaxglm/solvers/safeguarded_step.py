"""One step of the safeguarded Newton solver, in an orthonormal basis."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxglm.designs.base import AbstractDesign, AbstractMatrixDesign
from jaxglm.numerics.linalg import compute_inverse_factor, mask_with_identity
from jaxglm.numerics.qr import compute_inverse_r_factor
from jaxglm.numerics.types import (
    AuxiliaryMask,
    AuxiliaryVector,
    ColumnMask,
    ColumnMatrix,
    ColumnVector,
    Count,
    Flag,
    Matrix,
    RowVector,
    Scalar,
)
from jaxglm.objective.problem import Problem
from jaxglm.objective.quadratic import RowTerms, sum_rows
from jaxglm.objective.shrinkage import Shrinkage
from jaxglm.solvers.barrier import Barrier
from jaxglm.solvers.line_search import find_step_length
from jaxglm.solvers.newton_step import compute_decrement_threshold, compute_newton_step
from jaxglm.solvers.parameter_limits import jump_to_limits


class SafeguardedState(NamedTuple):
    # eta = X coef + offset + primal_residual. Steps remove the residual, so that no feasible
    # start is needed.
    coef: ColumnVector
    primal_residual: RowVector
    auxiliary_eta: AuxiliaryVector
    at_limit: AuxiliaryMask
    dual: Matrix
    barrier_level: Scalar
    n_iter: Count
    # The last step, before its length was chosen, and its squared Newton decrement.
    coef_step: ColumnVector
    auxiliary_step: AuxiliaryVector
    decrement: Scalar
    has_active_bound: Flag
    converged: Flag
    is_stalled: Flag

    @classmethod
    def init(
        cls,
        problem: Problem,
        design: AbstractDesign,
        eta: RowVector,
        auxiliary_eta: AuxiliaryVector,
    ) -> "SafeguardedState":
        """The design's columns are orthonormal or zero."""
        coef = design.rmatvec(problem.mask_rows(eta - problem.offset))
        false, zero = jnp.array(False), jnp.zeros((), problem.dtype)
        return cls(
            coef, problem.mask_rows(eta - problem.offset - design.matvec(coef)), auxiliary_eta,
            jnp.zeros(len(auxiliary_eta), bool),
            jnp.zeros((len(problem.traits.eta_domain.bounds), len(eta)), problem.dtype), zero,
            jnp.int32(0), 0 * coef, 0 * auxiliary_eta, zero + jnp.inf, false, false, false,
        )  # fmt: skip

    @property
    def is_running(self) -> Flag:
        return ~self.converged & ~self.is_stalled

    def compute_eta(self, problem: Problem, design: AbstractDesign) -> RowVector:
        return design.matvec(self.coef) + problem.offset + self.primal_residual


def compute_weighted_inverse_factor(
    design: AbstractMatrixDesign, weight: RowVector, is_independent: ColumnMask
) -> ColumnMatrix:
    """F with F F' the inverse of X' W X, by QR, which is stable for weights of any range."""
    placeholders = jnp.diag((~is_independent).astype(weight.dtype))
    return compute_inverse_r_factor(design.compute_gram_factor(weight), placeholders)


def compute_step(
    problem: Problem,
    shrinkage: Shrinkage | None,
    design: AbstractMatrixDesign,
    is_independent: ColumnMask,
    eta_scale: Scalar,
    tolerance: float,
    state: SafeguardedState,
) -> SafeguardedState:
    """`eta_scale` is the size of eta that the data suggest."""
    traits, domain, eps = problem.traits, problem.traits.eta_domain, problem.eps
    eta, total_weight = state.compute_eta(problem, design), problem.effective_weight.sum()
    # With one sign, eta cannot cancel to nothing, and is its own scale even beside an outlier.
    unit = domain.unit or eta_scale / (1000 if domain.bounds else 1)
    scale = unit + jnp.abs(eta).max() + jnp.abs(problem.offset).max()
    is_feasible = jnp.abs(state.primal_residual).max() <= 1024 * eps * scale
    residual = jnp.where(is_feasible, 0, state.primal_residual)

    derivatives = problem.differentiate(eta, state.auxiliary_eta)
    score, fisher, observed = derivatives.score, derivatives.scoring_weight, derivatives.observed
    barrier = Barrier.build(problem, eta, score, state.dual, state.barrier_level, scale)
    # Where the likelihood is flat or straight, a floor keeps steps finite and above rounding.
    floor = problem.mask_rows(16 * eps * jnp.abs(score).max() / scale)
    added_weight, may_use_newton = barrier.weight + floor, is_feasible & (state.n_iter > 0)
    weight = jnp.where(may_use_newton, jnp.maximum(observed.weight, 0), fisher) + added_weight
    target = score + barrier.compute_score() + (fisher + added_weight) * residual
    model = sum_rows(design, RowTerms.select(derivatives, weight)._replace(score=target))
    factor = state.coef[:, None][:, :0]
    if not shrinkage:
        factor = compute_weighted_inverse_factor(design, fisher + added_weight, is_independent)
    if not (traits.is_canonical or shrinkage):
        # Newton's step, wherever the observed information is positive definite.
        gram = design.right_multiply(factor).gram(observed.weight + added_weight)
        newton = compute_inverse_factor(mask_with_identity(gram, is_independent))
        factor = jnp.where(may_use_newton & (jnp.abs(newton) < 1e4).all(), factor @ newton, factor)
    step = compute_newton_step(
        model, factor, is_exponential=traits.is_exponential,
        is_moving=~state.at_limit & is_feasible, is_near=is_feasible,
    )  # fmt: skip
    if shrinkage:
        step = step.apply_shrinkage(shrinkage, model, state.coef, is_independent)
    change = design.matvec(step.coef) - residual
    relative_change = jnp.abs(change).max() / scale + jnp.abs(step.auxiliary_eta).sum() / 10

    def get_threshold(tolerance: float) -> Scalar:
        rounding = (fisher + barrier.weight).sum() * (4 * eps * scale) ** 2
        family = problem.model.family
        return (
            compute_decrement_threshold(family, model.pearson, total_weight, tolerance) + rounding
        )

    def is_within(tolerance: float) -> Flag:
        is_short = relative_change <= min(tolerance, 1e-3)
        return is_feasible & (step.decrement <= get_threshold(tolerance)) & is_short

    def move(length: Scalar) -> tuple[RowVector, AuxiliaryVector]:
        return eta + length * change, state.auxiliary_eta + length * step.auxiliary_eta

    def compute_slope(length: Scalar) -> Scalar:
        rows, auxiliary = problem.compute_score(*move(length))
        slope = (rows + barrier.compute_score(length * change)) @ change
        if shrinkage:
            # From just short of the point, where the lasso may have a corner.
            coef = state.coef + length * (1 - 4 * eps) * step.coef
            slope += shrinkage.compute_gradient(coef) @ step.coef
        return slope + auxiliary @ step.auxiliary_eta

    def has_decreased(length: Scalar) -> Flag:
        # Slopes can miss a local minimum, which only a likelihood that is not concave has.
        if problem.is_concave:
            return jnp.array(False)
        value = problem.compute_loglik(*move(length)) + barrier.compute_change(length * change)
        if shrinkage:
            value += shrinkage.compute_cost(state.coef)
            value -= shrinkage.compute_cost(state.coef + length * step.coef)
        magnitude = jnp.abs(model.value) + problem.effective_weight @ jnp.abs(problem.y)
        return ~(value >= model.value - 1e-3 - eps**0.5 * magnitude)

    max_length = barrier.compute_max_length(change)
    if domain.unit:
        max_length = jnp.minimum(max_length, (30 + 2 * jnp.abs(eta).max()) / jnp.abs(change).max())
    is_close = is_within(eps**0.3)
    length = find_step_length(
        compute_slope, has_decreased, max_length, is_trusted=~is_feasible | is_close,
        may_extend=(state.n_iter > 0) & (step.decrement > total_weight),
    )  # fmt: skip

    auxiliary_eta, reaches_limit = jump_to_limits(
        problem, eta, state.auxiliary_eta, step, state.auxiliary_step
    )
    reaches_limit &= ~state.at_limit
    # Steps that have stopped shrinking are rounding. Steps that the floor cut short prove nothing.
    converged = is_within(tolerance) | (is_close & (step.decrement >= state.decrement))
    converged &= barrier.level <= get_threshold(tolerance)
    converged &= bool(shrinkage) or floor.max() * (factor**2 * is_independent).sum() < 0.5
    applied = jnp.where(reaches_limit.any(), 0, length)
    residual = state.primal_residual - applied * residual
    if not (domain.bounds or traits.rule.has_moving_ends):
        # Steps go unchecked while there is a residual, and here any eta is valid without it.
        residual = jnp.where(jnp.abs(residual).max() < 5 * domain.unit, 0, residual)
    return SafeguardedState(
        state.coef + jnp.where(applied > 0, applied * step.coef, 0),
        residual,
        auxiliary_eta + jnp.where(applied > 0, applied * step.auxiliary_eta, 0),
        state.at_limit | reaches_limit,
        barrier.update_dual(length * change),
        # The first step is plain Fisher scoring.
        jnp.where(state.n_iter == 0, -1, barrier.update_level(length, is_feasible)),
        state.n_iter + 1,
        jnp.where(is_feasible, step.coef, 0),
        step.auxiliary_eta,
        step.decrement,
        barrier.has_active_bound(problem, observed.weight, scale),
        converged,
        (length == 0) & ~reaches_limit.any(),
    )
