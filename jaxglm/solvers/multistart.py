"""A start value near the global maximum of a likelihood that is not concave.

The starts are, in order: least squares; that run's result with each auxiliary parameter perturbed;
least trimmed squares from subsets of the rows that are chosen by leverage or by fitted value; and
the same from elemental subsets. All are deterministic, and each is iterated to a loose tolerance.
Most elemental starts are skipped if all earlier runs end at one point.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxglm.designs.basis import find_basis
from jaxglm.families.saturation import find_best_eta
from jaxglm.numerics.control import select_tree
from jaxglm.numerics.linalg import compute_inverse_factor, fused_matvec, mask_with_identity
from jaxglm.numerics.types import (
    AuxiliaryMask,
    AuxiliaryVector,
    ColumnMatrix,
    ColumnVector,
    Count,
    Flag,
    RowCodes,
    RowMask,
    RowVector,
    Scalar,
)
from jaxglm.objective.model import Model
from jaxglm.objective.problem import Problem
from jaxglm.objective.quadratic import RowTerms, sum_rows
from jaxglm.objective.shrinkage import Shrinkage
from jaxglm.solvers.driver import run_iterations
from jaxglm.solvers.newton_step import compute_newton_step

_SUBSET_COUNT = 6
_MAX_ITERATIONS = 60
# In units of log-likelihood at unit weights.
_TOLERANCE = 1e-4
# The elemental starts together cost about this many multiplications per iteration.
_OPERATION_BUDGET = 2**25


class Start(NamedTuple):
    eta: RowVector
    auxiliary_eta: AuxiliaryVector


class _Candidate(NamedTuple):
    coef: ColumnVector
    auxiliary_eta: AuxiliaryVector
    objective: Scalar
    newton_decrement_squared: Scalar
    # For each auxiliary parameter, whether the information about it is almost zero here.
    is_flat: AuxiliaryMask

    @classmethod
    def create(cls, coef: ColumnVector, auxiliary_eta: AuxiliaryVector) -> "_Candidate":
        """A point that has not been evaluated."""
        infinity = jnp.full((), jnp.inf, coef.dtype)
        return cls(coef, auxiliary_eta, -infinity, infinity, jnp.zeros(len(auxiliary_eta), bool))


class _Run(NamedTuple):
    point: _Candidate
    coef_step: ColumnVector
    auxiliary_step: AuxiliaryVector
    # Whether the next step uses the observed information.
    is_near: Flag
    holds_coef: Flag
    is_duplicate: Flag
    is_finished: Flag


class _Progress(NamedTuple):
    start_index: Count
    # The result of start 0.
    pilot: _Candidate
    best: _Candidate
    # Whether two runs have ended at different points.
    is_multimodal: Flag


def uses_row_subsets(model: Model) -> bool:
    """A caller's `start` selects the local maximum in the coefficients."""
    return model.family.get_traits(model.aux).is_redescending and model.start is None


def compute_robust_weight(
    weight: RowVector, score: RowVector, observed_weight: RowVector
) -> RowVector:
    """A positive curvature that bounds the IRLS weight of a Student t with df >= 1."""
    return jnp.abs(observed_weight) + score**2 / jnp.where(weight > 0, weight, 1)


def find_start(problem: Problem, shrinkage: Shrinkage | None) -> Start:
    """The best local maximum, or the default start if no run that beats the first converges."""
    search = _Search(problem, shrinkage)

    def try_start(state: _Progress) -> _Progress:
        index, pilot, best, is_multimodal = state
        run = search.maximize(index, *search.build_start(index, pilot), best)
        result, tolerance = run.point, search.get_tolerance(best.objective)
        # A run that does not converge may be approaching a pole, such as a scale of zero.
        is_better = search.is_converged(result) & ~(result.objective <= best.objective + tolerance)
        is_same = run.is_duplicate | (jnp.abs(result.objective - best.objective) <= 100 * tolerance)
        return _Progress(
            index + 1,
            select_tree(index == 0, result, pilot),
            select_tree((index == 0) | is_better, result, best),
            is_multimodal | ((index > 0) & ~is_same),
        )

    def is_unfinished(state: _Progress) -> Flag:
        limit = jnp.where(state.is_multimodal, search.max_start_count, search.min_start_count)
        return state.start_index < limit

    initial_auxiliary = problem.get_initial_auxiliary_eta()
    initial = _Candidate.create(
        jnp.zeros(search.design.column_count, problem.dtype), initial_auxiliary
    )
    progress = _Progress(jnp.int32(0), initial, initial, jnp.array(False))
    best = lax.while_loop(is_unfinished, try_start, progress).best
    eta = search.design.matvec(best.coef) + problem.offset
    # The solver detects a parameter's limit from the steps towards it, so some must remain.
    clipped = jnp.clip(best.auxiliary_eta, initial_auxiliary - 3, initial_auxiliary + 3)
    start = Start(eta, jnp.where(best.is_flat, clipped, best.auxiliary_eta))
    is_converged = search.is_converged(best)
    return select_tree(is_converged, start, Start(problem.compute_initial_eta(), initial_auxiliary))


class _Search:
    def __init__(self, problem: Problem, shrinkage: Shrinkage | None) -> None:
        self.problem, self.shrinkage = problem, shrinkage
        X, traits = problem.design, problem.traits
        row_count, width = X.shape
        is_unpenalised = ~shrinkage.is_penalised if shrinkage else jnp.ones(width, bool)
        basis = find_basis(X * is_unpenalised)
        if shrinkage:
            basis = basis.add_columns(X, ~is_unpenalised)
        self.Z, self.is_independent = X @ basis.transform, basis.is_independent
        self.design = self.Z.prepare_for_scoring(1)
        self.unit_weight = problem.effective_weight.sum() / problem.frequency.sum()
        self.perturbation_count = 2 * len(problem.auxiliary_names) * traits.may_be_singular
        self.min_start_count = self.max_start_count = 1 + self.perturbation_count
        self.target = problem.compute_initial_eta()
        if uses_row_subsets(problem.model):
            max_count = _OPERATION_BUDGET // (row_count * width * (width + 8))
            elemental_count = max(4, min(max_count, 24 * width, 144))
            self.min_start_count += _SUBSET_COUNT + min(4 * width, elemental_count)
            self.max_start_count += _SUBSET_COUNT + elemental_count
            self.target = self._find_row_maxima(self.target)
            whitened = self.Z @ self._invert_gram(problem.effective_weight)
            self.leverage = whitened.compute_row_squares()
        self.target = problem.mask_rows(self.target - problem.offset)

    def _find_row_maxima(self, eta: RowVector) -> RowVector:
        problem, eta_domain = self.problem, self.problem.traits.eta_domain
        maximize_row = functools.partial(find_best_eta, problem.density, eta_domain)
        best_eta = problem.map_rows(maximize_row, eta, problem.get_initial_auxiliary_eta())
        # A row on the boundary of the support has its maximum at infinity.
        limit = 4 * eta_domain.unit or jnp.inf
        return jnp.clip(best_eta, eta - limit, eta + limit)

    def get_tolerance(self, objective: Scalar) -> Scalar:
        return _TOLERANCE * self.unit_weight + 16 * self.problem.eps * jnp.abs(objective)

    def is_converged(self, candidate: _Candidate) -> Flag:
        tolerance = 100 * self.get_tolerance(candidate.objective)
        return jnp.isfinite(tolerance) & (candidate.newton_decrement_squared <= tolerance)

    def _invert_gram(self, weight: RowVector) -> ColumnMatrix:
        gram = self.design.gram(weight)
        if self.shrinkage:
            # Penalised columns may be collinear.
            gram += jnp.diag(self.problem.eps**0.5 * jnp.diag(gram))
        mask = self.is_independent & (jnp.diag(gram) != 0)
        return compute_inverse_factor(mask_with_identity(gram, mask))

    def _solve_least_squares(self, is_selected: RowMask) -> ColumnVector:
        """The other rows determine only what the selected ones do not."""
        weight = self.problem.effective_weight * jnp.where(is_selected, 1, self.problem.eps**0.6)
        factor = self._invert_gram(weight)
        return fused_matvec(
            factor, fused_matvec(factor.T, self.design.rmatvec(weight * self.target))
        )

    def build_start(self, index: Count, pilot: _Candidate) -> tuple[ColumnVector, AuxiliaryVector]:
        """The coefficients and `auxiliary_eta` of start `index`. `pilot` is start 0's result."""
        problem, auxiliary_count = self.problem, len(self.problem.auxiliary_names)
        subset_index = index - 1 - self.perturbation_count
        if uses_row_subsets(problem.model):
            coef = self._fit_trimmed(subset_index, pilot)
        else:
            coef = self._solve_least_squares(problem.active)
        is_perturbation = (index > 0) & (subset_index < 0)
        is_perturbed = is_perturbation & (jnp.arange(auxiliary_count) == (index - 1) // 2)
        # The pilot's auxiliary parameters have the data's units, but one may be diverging.
        initial = problem.get_initial_auxiliary_eta()
        auxiliary_eta = jnp.where(pilot.is_flat, initial, pilot.auxiliary_eta)
        auxiliary_eta += is_perturbed * (1 - 2 * (index % 2)).astype(problem.dtype)
        return jnp.where(is_perturbation, pilot.coef, coef), auxiliary_eta

    def _fit_trimmed(self, subset_index: Count, pilot: _Candidate) -> ColumnVector:
        """Least squares on a subset, then concentration steps. A negative index uses every row."""
        problem, width = self.problem, self.design.column_count
        row_count = len(problem.y)
        relative_leverage = self.leverage / problem.compute_average(self.leverage)
        fitted = self.design.matvec(pilot.coef)
        is_central, is_low = relative_leverage <= 1, fitted <= problem.compute_average(fitted)
        priority = problem.mask_rows(hash_rows(row_count, subset_index).astype(jnp.float32), -1)
        is_elemental = priority >= lax.top_k(priority, min(width, row_count))[0][-1]
        subsets = [problem.active, relative_leverage < 2, is_central, ~is_central, is_low, ~is_low]
        conditions = [subset_index <= i for i in range(_SUBSET_COUNT)]
        is_selected = jnp.select(conditions, subsets, is_elemental)
        is_structured = subset_index < _SUBSET_COUNT
        step_count = jnp.where(subset_index < 0, 0, jnp.where(is_structured, 3, subset_index % 3))
        coverage = jnp.where(is_structured | (subset_index % 2 == 0), 0.5, 0.75)
        retained_count = width + (coverage * (problem.active.sum() - width)).astype(jnp.int32)

        def concentrate(step: Count, coef: ColumnVector) -> ColumnVector:
            distance = problem.mask_rows(jnp.abs(self.target - self.design.matvec(coef)), jnp.inf)
            is_retained = lax.cond(
                step == 0,
                lambda: is_selected,
                lambda: distance <= jnp.sort(distance, stable=False)[retained_count - 1],
            )
            return self._solve_least_squares(is_retained)

        return lax.fori_loop(0, step_count + 1, concentrate, jnp.zeros(width, problem.dtype))

    def maximize(
        self, index: Count, coef: ColumnVector, auxiliary_eta: AuxiliaryVector, best: _Candidate
    ) -> _Run:
        """Damped steps, until convergence or until the run reaches the maximum `best`."""
        problem, design, shrinkage = self.problem, self.design, self.shrinkage
        is_perturbation = (index > 0) & (index <= self.perturbation_count)

        def iterate(iteration: Count, state: _Run) -> _Run:
            coef = state.point.coef + state.coef_step
            auxiliary_eta = state.point.auxiliary_eta + state.auxiliary_step
            eta = design.matvec(coef) + problem.offset
            derivatives = problem.differentiate(eta, auxiliary_eta)
            score, observed_weight = derivatives.score, derivatives.observed.weight
            objective = derivatives.loglik - (shrinkage.compute_cost(coef) if shrinkage else 0)
            robust_weight = compute_robust_weight(problem.effective_weight, score, observed_weight)
            weight = jnp.where(state.is_near & (not shrinkage), observed_weight, robust_weight)
            model = sum_rows(design, RowTerms.select(derivatives, weight))
            # What a start does not set adapts first: the coefficients, or the other parameters.
            holds_auxiliary = is_perturbation & (iteration < 4)
            factor = coef[:, None][:, :0] if shrinkage else self._invert_gram(weight)
            step = compute_newton_step(
                model, jnp.where(state.holds_coef, 0, factor), is_near=state.is_near,
                is_exponential=problem.traits.is_exponential, is_moving=~holds_auxiliary,
            )  # fmt: skip
            if shrinkage:
                step = step.apply_shrinkage(shrinkage, model, coef, self.is_independent)
                step = step._replace(coef=jnp.where(state.holds_coef, 0, step.coef))

            tolerance = self.get_tolerance(objective)
            is_usable = jnp.isfinite(step.decrement)
            is_partial = holds_auxiliary | state.holds_coef
            decrement = jnp.where(is_partial | ~is_usable, jnp.inf, step.decrement)
            is_duplicate = (objective <= best.objective) & (
                robust_weight @ design.matvec(coef - best.coef) ** 2
                + problem.effective_weight.sum() * ((auxiliary_eta - best.auxiliary_eta) ** 2).sum()
                < 0.01 * problem.effective_weight.sum()
            )
            is_flat = jnp.abs(jnp.diag(derivatives.observed.auxiliary)) < 0.1 * self.unit_weight
            accepted = _Run(
                _Candidate(coef, auxiliary_eta, objective, decrement, is_flat),
                jnp.where(is_usable, step.coef, 0),
                jnp.where(is_usable, step.auxiliary_eta, 0),
                is_near=decrement < self.unit_weight,
                holds_coef=state.holds_coef & (jnp.abs(step.auxiliary_eta).sum() > 0.5),
                is_duplicate=is_duplicate,
                is_finished=(decrement <= tolerance) | is_duplicate | ~(is_usable | state.is_near),
            )
            rejected = state._replace(
                coef_step=state.coef_step / 2,
                auxiliary_step=state.auxiliary_step / 2,
                is_finished=iteration == 0,
            )
            is_accepted = objective >= state.point.objective - tolerance / 10
            is_accepted &= jnp.isfinite(objective + score.sum())
            return select_tree(is_accepted, accepted, rejected)

        false = jnp.array(False)
        initial = _Run(
            _Candidate.create(coef, auxiliary_eta), 0 * coef, 0 * auxiliary_eta,
            false, ~is_perturbation & bool(problem.auxiliary_names), false, false,
        )  # fmt: skip
        return run_iterations(
            "multistart", iterate, lambda x: ~x.is_finished, initial, _MAX_ITERATIONS
        )[0]


def hash_rows(row_count: int, seed: Count) -> RowCodes:
    """A pseudo-random 24-bit integer for each row index, which padding does not change."""
    bits = jnp.arange(row_count, dtype=jnp.uint32) + (seed.astype(jnp.uint32) << 22)
    for multiplier in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(multiplier)
    return bits >> 8
