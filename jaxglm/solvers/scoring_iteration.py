"""The init, step and finalize of Fisher scoring. They see rows only through sums over them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxglm.designs.base import AbstractDesign
from jaxglm.families import Family
from jaxglm.families.probing.traits import Traits
from jaxglm.numerics.linalg import compute_inverse_factor, mask_with_identity
from jaxglm.numerics.types import (
    AuxiliaryVector,
    ColumnMask,
    ColumnVector,
    Count,
    Flag,
    Matrix,
    ParameterMatrix,
    RowVector,
    Scalar,
)
from jaxglm.objective import interpolation
from jaxglm.objective.problem import (
    Problem,
    RowInformation,
    estimate_dispersion,
    get_initial_auxiliary_eta,
)
from jaxglm.objective.quadratic import QuadraticModel
from jaxglm.objective.shrinkage import Shrinkage
from jaxglm.objective.solution import ALIASED, AT_BOUNDARY, FREE, Solution, Status
from jaxglm.solvers.newton_step import (
    MAX_AUXILIARY_STEP,
    compute_covariance_factor,
    compute_decrement_threshold,
    compute_newton_step,
)


class RowSummary(NamedTuple):
    """What the iteration needs of the rows, apart from the quadratic model."""

    n_obs: Scalar
    total_weight: Scalar
    column_max_abs: ColumnVector
    offset_max_abs: Scalar

    @classmethod
    def compute(cls, problem: Problem, column_max_abs: ColumnVector) -> "RowSummary":
        totals = problem.frequency.sum(), problem.effective_weight.sum()
        return cls(*totals, column_max_abs, jnp.abs(problem.offset).max())


class ScoringState(NamedTuple):
    coef: ColumnVector
    auxiliary_eta: AuxiliaryVector
    # From the last step: F with F F' the inverse Gram matrix, and the largest diagonal entry of
    # that matrix for columns scaled to one.
    factor: Matrix
    max_diagonal: Scalar
    pearson: Scalar
    auxiliary_information: Matrix
    # The last step's squared decrement over the threshold for convergence.
    relative_decrement: Scalar
    # A bound on the last step's change of eta, plus its change of the auxiliary predictors.
    step_length: Scalar
    is_near: Flag
    # The likelihood is close to a supremum that the parameters seem to approach without end.
    is_diverging: Flag
    n_iter: Count
    converged: Flag
    is_running: Flag


def init_state(column_count: int, dtype: Any, is_shrunk: bool, family: Family) -> ScoringState:
    p, k, false, zero = column_count, len(family.shapes), jnp.array(False), jnp.zeros((), dtype)
    return ScoringState(
        jnp.zeros(p, dtype), get_initial_auxiliary_eta(family, dtype),
        jnp.zeros((p, 0 if is_shrunk else p), dtype), zero, zero, jnp.zeros((k, k), dtype),
        zero, zero, false, false, jnp.int32(0), false, ~false,
    )  # fmt: skip


def needs_final_information(traits: Traits, is_shrunk: bool) -> bool:
    """Otherwise the last step has already inverted the information."""
    return is_shrunk or bool(traits.auxiliary_names) or not traits.is_canonical


def compute_final_information(
    problem: Problem, eta: RowVector, auxiliary_eta: AuxiliaryVector, observed: bool
) -> RowInformation:
    if observed or not interpolation.should_interpolate(problem):
        return problem.compute_information(eta, auxiliary_eta, observed)
    return interpolation.interpolate_information(problem, eta, auxiliary_eta)


@dataclass(frozen=True)
class FisherScoring:
    family: Family
    traits: Traits
    summary: RowSummary
    shrinkage: Shrinkage | None
    tolerance: float
    # A converged step changes the coefficients by at most this share of their size.
    max_relative_step: float = 3e-4

    @property
    def is_independent(self) -> ColumnMask:
        is_penalised = self.shrinkage.is_penalised if self.shrinkage else False
        return (self.summary.column_max_abs != 0) | is_penalised

    def step(self, state: ScoringState, model: QuadraticModel, is_first: Flag) -> ScoringState:
        summary, p = self.summary, len(state.coef)
        max_abs, eps = summary.column_max_abs, float(jnp.finfo(state.coef.dtype).eps)
        gram = mask_with_identity(model.information[:p, :p], self.is_independent)
        factor = state.factor if self.shrinkage else compute_inverse_factor(gram)
        step = compute_newton_step(
            model, factor, is_exponential=self.traits.is_exponential, is_moving=~is_first,
            is_near=state.is_near,
        )  # fmt: skip
        if self.shrinkage:
            step = step.apply_shrinkage(self.shrinkage, model, state.coef, self.is_independent)
        coef = state.coef + step.coef

        max_diagonal = jnp.where(max_abs != 0, jnp.diag(gram) / max_abs**2, 0).max()
        scale = (jnp.abs(coef) * max_abs).sum() + summary.offset_max_abs
        scale += self.traits.eta_domain.unit
        unit = compute_decrement_threshold(self.family, model.pearson, summary.total_weight, 1)
        threshold = self.tolerance**2 * unit + max_diagonal * (16 * eps * scale) ** 2
        # The decrement alone would pass a separated model, whose steps stay long.
        eta_change = (jnp.abs(step.coef) * max_abs).sum()
        auxiliary_change = jnp.abs(step.auxiliary_eta).sum()
        change = eta_change / scale + auxiliary_change / 10
        is_short = change <= min(10 * self.tolerance, self.max_relative_step)
        converged = ~is_first & (step.decrement <= threshold) & is_short
        # Towards a limit, steps keep their length while the gain from them vanishes.
        length = eta_change + auxiliary_change
        is_steady = (jnp.abs(length - state.step_length) < length / 50) & (change > 0.003)
        # A step that was shortened to the limit for auxiliary predictors is steady regardless.
        max_decrement = jnp.where(auxiliary_change < 0.75 * MAX_AUXILIARY_STEP, 0.25, 1e-3)
        is_diverging = is_steady & (step.decrement < max_decrement * unit / summary.n_obs)
        is_diverging &= ~converged
        return ScoringState(
            coef, state.auxiliary_eta + step.auxiliary_eta, factor, max_diagonal, model.pearson,
            model.information[p:, p:], step.decrement / threshold, length,
            ~is_first & (step.decrement < unit / 4), is_diverging, state.n_iter + 1, converged,
            ~converged & ~is_diverging & jnp.isfinite(change),
        )  # fmt: skip

    def finalize(
        self,
        state: ScoringState,
        information: ParameterMatrix | None,
        design: AbstractDesign | None = None,
    ) -> Solution:
        """With a `design`, the state is in its columns and the solution in the user's."""
        p, k, is_independent = len(state.coef), len(state.auxiliary_eta), self.is_independent
        statuses = jnp.where(is_independent, FREE, ALIASED)
        if self.shrinkage:
            statuses = jnp.where(self.shrinkage.find_zeros(state.coef), AT_BOUNDARY, statuses)
        statuses = jnp.pad(statuses, (0, k), constant_values=FREE).astype(jnp.int8)

        coef, factor = state.coef, state.factor
        if information is not None:
            factor = compute_covariance_factor(information, statuses == FREE, self.shrinkage)
        factor = jnp.where(statuses == FREE, factor, 0)
        # The Gram matrix loses as many digits as its condition number has.
        variances = (factor[:p] ** 2).sum(-1) * self.summary.column_max_abs**2
        max_condition = 1e7 if factor.dtype == jnp.float64 else 1e3
        is_well_conditioned = state.max_diagonal * variances.max() < max_condition
        is_solved = state.converged & is_well_conditioned & jnp.isfinite(factor).all()
        status = jnp.where(is_independent.all(), Status.CONVERGED, Status.RANK_DEFICIENT)
        status = jnp.where(is_solved, status, Status.NOT_CONVERGED).astype(jnp.int32)

        null_space = jnp.eye(p, dtype=factor.dtype)
        if design is not None:
            coef, null_space = design.to_original(coef), design.get_null_space()
            factor = jnp.concatenate([design.to_original(factor[:p]), factor[p:]])
        factor = jnp.where(statuses == ALIASED, jnp.pad(null_space, (0, k)), factor)
        n_obs = self.summary.n_obs
        dispersion = estimate_dispersion(self.family, state.pearson, n_obs - is_independent.sum())
        return Solution(
            coef, state.auxiliary_eta, statuses, factor, dispersion, n_obs, state.n_iter, status
        )
