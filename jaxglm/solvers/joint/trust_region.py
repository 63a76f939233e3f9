"""Newton's method within a trust region, for an information matrix that may be indefinite.

A point is the coefficients of all predictors, followed by `auxiliary_eta`. The length of a step is
the root mean square of the changes of eta, each in the unit of its link.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import block_diag

from jaxglm.designs.stacked import StackedDesign
from jaxglm.families.link_range import find_eta_domain
from jaxglm.numerics.control import materialize, select_tree
from jaxglm.numerics.linalg import compute_inverse_factor, fused_matvec, mask_with_identity
from jaxglm.numerics.types import (
    AuxiliaryVector,
    Count,
    Flag,
    Matrix,
    ParameterMatrix,
    ParameterVector,
    RowVector,
    Scalar,
    Vector,
)
from jaxglm.objective.problem import Problem
from jaxglm.objective.quadratic import RowTerms, sum_rows
from jaxglm.objective.shrinkage import Shrinkage
from jaxglm.solvers.driver import run_iterations
from jaxglm.solvers.multistart import compute_robust_weight

_INITIAL_RADIUS, _MAX_DAMPING_ATTEMPTS = 2.5, 60
# A step that should gain less than this, per unit of weight, may be lost in rounding.
_MIN_MEASURABLE_GAIN = 1e-3


class Evaluation(NamedTuple):
    point: ParameterVector
    # The log-likelihood less any penalty. The derivatives are of the log-likelihood alone.
    value: Scalar
    score: ParameterVector
    information: ParameterMatrix
    # A step's squared length is its quadratic form in this matrix, over the total weight.
    metric: ParameterMatrix


class Proposal(NamedTuple):
    step: ParameterVector
    length: Scalar
    # Twice the increase that the quadratic model predicts.
    decrement: Scalar
    is_damped: Flag


class Limits(NamedTuple):
    tolerance: Any
    # The decrement, per unit of a row's weight, below which slow progress ends a run.
    flat_decrement: Any


class State(NamedTuple):
    best: Evaluation
    proposal: Proposal
    radius: Scalar
    n_iter: Count
    converged: Flag
    # The likelihood has all but stopped rising, but steps are not shrinking as Newton's do.
    is_flat: Flag
    is_running: Flag


def _multiply_vector(matrix: Matrix, vector: Vector) -> Vector:
    # Fused into a following product, this one would be repeated for each of its entries.
    return materialize(fused_matvec(matrix, vector))


def solve_with_factor(factor: Matrix, vector: Vector) -> Vector:
    """F F' vector."""
    return _multiply_vector(factor, _multiply_vector(factor.T, vector))


class Objective:
    """One model's penalised log-likelihood, in the columns of `design`."""

    def __init__(self, problem: Problem, design: StackedDesign, ties: Matrix | None = None) -> None:
        """`ties` maps the point's last entries to `auxiliary_eta`."""
        self.problem, self.design, self.ties = problem, design, ties
        self.p, k = design.column_count, len(problem.auxiliary_names)
        self.total_weight = problem.effective_weight.sum()
        self.row_weight = self.total_weight / problem.active.sum()
        self.gram = design.compute_common_gram(problem.effective_weight)
        self.shrinkage: Shrinkage | None = None
        self.is_penalised = jnp.zeros(self.p + k, bool)
        if shrinkage := problem.shrinkage:
            self.shrinkage = jax.tree.map(lambda x: jnp.pad(x, (0, k)), shrinkage)
            self.is_penalised = jnp.pad(shrinkage.is_penalised, (0, k))
        is_untied = jnp.ones(k, bool) if ties is None else ties.any(0)
        self.is_free = jnp.concatenate([jnp.diag(self.gram) != 0, is_untied]) | self.is_penalised
        self.has_unit = _find_link_units(problem)

    def compute_etas(self, point: ParameterVector) -> tuple[RowVector, AuxiliaryVector]:
        auxiliary_eta = point[self.p :] if self.ties is None else self.ties @ point[self.p :]
        return self.design.matvec(point[: self.p]) + self.problem.offset, auxiliary_eta

    def evaluate(self, point: ParameterVector) -> Evaluation:
        problem, p, count = self.problem, self.p, self.problem.predictor_count
        rows = problem.differentiate(*self.compute_etas(point))
        value, score, information, _ = sum_rows(
            self.design, RowTerms(*rows[:4], jnp.zeros((), problem.dtype))
        )
        if self.ties is not None:
            score = score.at[p:].set(score[p:] @ self.ties)
        information = self.tie_information(information)
        if self.shrinkage:
            value -= self.shrinkage.compute_cost(point)
        # Without a unit from its link, eta is measured in standard deviations of one row.
        gram, weight = self.gram, problem.repeat_rows(problem.effective_weight)
        if not self.has_unit[:count].all():
            robust = compute_robust_weight(weight, rows.score, rows.observed.weight)
            has_unit = self.has_unit[:count].repeat(len(problem.y))
            gram = self.design.gram(jnp.where(has_unit, weight, robust))
        robust = jnp.abs(jnp.diag(information)[p:]) + score[p:] ** 2 / self.total_weight
        auxiliary = jnp.where(self.has_unit[count:], self.total_weight, robust)
        metric = jnp.pad(gram, (0, len(auxiliary))) + jnp.diag(jnp.pad(auxiliary, (p, 0)))
        if self.shrinkage:
            # Penalised columns may be collinear.
            metric += jnp.diag(jnp.diag(metric) * self.is_penalised / 100)
        return Evaluation(point, value, score, information, metric)

    def tie_information(self, information: ParameterMatrix) -> ParameterMatrix:
        if self.ties is None:
            return information
        ties = block_diag(jnp.eye(self.p, dtype=self.ties.dtype), self.ties)
        return ties.T @ information @ ties

    def compute_rounding(self, at: Evaluation) -> ParameterVector:
        """What is added to the diagonal of the information, so that a flat direction is regular."""
        return 64 * self.problem.eps * (jnp.abs(jnp.diag(at.information)) + jnp.diag(at.metric))

    def propose_step(self, at: Evaluation, radius: Scalar) -> Proposal:
        """Newton's step, with as much damping as makes it an ascent of at most `radius`."""
        score = jnp.where(self.is_free, at.score, 0)
        information = at.information + jnp.diag(self.compute_rounding(at))
        diagonal = jnp.diag(at.metric)
        norm = jnp.sqrt((score**2 / jnp.where(diagonal > 0, diagonal, jnp.inf)).sum())
        min_damping = norm / (16 * radius * jnp.sqrt(self.total_weight)) + self.problem.eps

        def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
            count, damping, _ = state
            matrix = mask_with_identity(information + damping * at.metric, self.is_free)
            if self.shrinkage:
                step, _ = self.shrinkage.compute_step(matrix, score, at.point, self.is_free)
            else:
                step = solve_with_factor(compute_inverse_factor(matrix), score)
            gain = 2 * score - _multiply_vector(at.information, step)
            decrement = fused_matvec(gain, step)
            if self.shrinkage:
                decrement += 2 * self.shrinkage.compute_saving(at.point, step)
            squared_length = (
                fused_matvec(_multiply_vector(at.metric, step), step) / self.total_weight
            )
            proposal = Proposal(step, jnp.sqrt(jnp.abs(squared_length)), decrement, damping > 0)
            return count + 1, jnp.maximum(4 * damping, min_damping), proposal

        def is_unacceptable(state: tuple[Any, ...]) -> Flag:
            count, damping, proposal = state
            is_ascent = proposal.decrement >= -self.problem.eps * self.total_weight
            is_acceptable = (proposal.length <= radius) & is_ascent
            return ~is_acceptable & (count < _MAX_DAMPING_ATTEMPTS) & jnp.isfinite(damping)

        zero = jnp.zeros_like(radius)
        untried = Proposal(jnp.zeros_like(score), zero + jnp.nan, zero, jnp.array(False))
        return lax.while_loop(is_unacceptable, attempt, (jnp.int32(0), zero, untried))[2]

    def init_state(self, point: ParameterVector, is_running: Flag) -> State:
        zero, false = jnp.zeros((), point.dtype), jnp.array(False)
        zeros = jnp.zeros((len(point),) * 2, point.dtype)
        return State(
            Evaluation(point, zero - jnp.inf, zeros[0], zeros, zeros),
            Proposal(zeros[0], zero, zero + jnp.inf, false),
            zero + _INITIAL_RADIUS, jnp.int32(0), false, false, is_running,
        )  # fmt: skip

    def take_step(self, state: State, limits: Limits) -> State:
        """Try the proposal, and make the next."""
        tolerance, flat_decrement = limits
        problem, (previous, tried, radius) = self.problem, state[:3]
        trial, is_first = self.evaluate(previous.point + tried.step), state.n_iter == 0
        gain, negligible = trial.value - previous.value, _MIN_MEASURABLE_GAIN * self.row_weight
        magnitude = jnp.abs(trial.value) + problem.effective_weight @ jnp.abs(problem.y)
        negligible = jnp.maximum(negligible, 256 * problem.eps * magnitude)
        is_trusted = (tried.decrement < negligible) & (gain > -negligible)
        is_finite = jnp.isfinite(trial.value + trial.score.sum() + trial.information.sum())
        is_accepted = is_finite & (is_first | is_trusted | (gain > 0))
        ratio = jnp.where(is_first | is_trusted, 1, 2 * gain / tried.decrement)
        radius = jnp.where(ratio > 0.75, jnp.maximum(radius, 3 * tried.length), radius)
        radius = jnp.where(is_accepted & (ratio > 0.2), radius, tried.length / 3)
        best = select_tree(is_accepted, trial, previous)
        proposal = self.propose_step(best, radius)

        decrement, is_newton = proposal.decrement, ~proposal.is_damped
        is_small = decrement <= tolerance**2 * self.total_weight
        converged = is_newton & is_small & (proposal.length <= 100 * tolerance)
        is_slow = decrement >= tried.decrement / 30
        # Steps that have stopped shrinking, and are this short, are rounding.
        converged |= is_newton & is_slow & (proposal.length <= problem.eps**0.45) & is_trusted
        is_flat = is_slow & (decrement < flat_decrement * self.row_weight) & ~converged
        # A step that is short only because longer ones failed says nothing about the gain left.
        is_flat &= is_newton | (proposal.length > 0.05)
        is_usable = jnp.isfinite(best.value + proposal.length) & (radius > problem.eps)
        updated = State(
            best, proposal, radius, state.n_iter + 1, converged & is_usable, is_flat & is_usable,
            is_usable & ~converged & ~is_flat,
        )  # fmt: skip
        return select_tree(state.is_running, updated, state)

    def iterate(
        self,
        state: State,
        limits: Limits,
        max_iterations: Any,
        should_continue: Callable[[State], Flag] = lambda state: state.is_running,
    ) -> tuple[State, Count]:
        return run_iterations(
            f"trust_region_{self.problem.dtype}", lambda _, x: self.take_step(x, limits),
            should_continue, state, max_iterations,
        )  # fmt: skip


def _find_link_units(problem: Problem) -> np.ndarray:
    """For each predictor and auxiliary parameter, whether its link gives eta a unit."""
    density = problem.density
    class_names = list(density.parameters)[: density.class_parameter_count]
    has_unit = [problem.traits.eta_domain.unit > 0]
    for name in problem.estimated_names:
        parameter = density.parameters[name]
        has_unit.append(
            name in class_names
            or parameter.is_positive
            or find_eta_domain(parameter.link, -np.inf, np.inf).unit > 0
        )
    return np.array(has_unit)
