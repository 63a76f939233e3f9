"""One run from the default start, with checks that leave any doubtful model NOT_CONVERGED."""

import dataclasses
from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import lax

from jaxglm.designs.shared import SharedDesign
from jaxglm.designs.stacked import StackedDesign
from jaxglm.numerics.control import compute_if, select_tree
from jaxglm.numerics.linalg import compute_inverse_factor, mask_with_identity
from jaxglm.numerics.reductions import BLOCK_AXIS, count_in_block
from jaxglm.numerics.types import Count, Flag, ParameterVector, Scalar
from jaxglm.objective.model import Model, Settings
from jaxglm.objective.problem import Problem
from jaxglm.objective.solution import ALIASED, DEFERRED, FREE, Solution, Status
from jaxglm.solvers.driver import run_iterations
from jaxglm.solvers.fisher_scoring import sample_rows
from jaxglm.solvers.joint.estimate import build_solution, compute_factor
from jaxglm.solvers.joint.starts import compute_start, count_starts, may_reject_outliers
from jaxglm.solvers.joint.trust_region import Limits, Objective, State, solve_with_factor
from jaxglm.solvers.newton_step import compute_covariance_factor

_MAX_ITERATIONS = 40
# Newton's method is still slow at this decrement only if the parameters diverge.
_FLAT_DECREMENT = 1e-4
# Where the standard errors of eta have a larger root mean square, other maxima are plausible.
_MAX_ETA_ERROR = 1.0
_MIN_SAMPLED_ROWS, _MIN_ROWS_PER_COEFFICIENT = 2**15, 400


class _Chord(NamedTuple):
    point: ParameterVector
    step: ParameterVector
    decrement: Scalar
    is_running: Flag


def solve_first_tier(
    model: Model, shared: SharedDesign | None, disable_early_exit: Flag, settings: Settings
) -> Solution:
    problem, block_size = Problem(model), lax.axis_size(BLOCK_AXIS)
    design = cast(StackedDesign, problem.design)
    is_valid = problem.is_valid()
    if shared:
        design, is_usable = (
            dataclasses.replace(design, base=shared),
            shared.is_valid_on(problem.active),
        )
    else:
        design, is_usable = design.prepare_for_scoring(block_size), jnp.array(True)
    objective = Objective(problem, design)
    if not shared and _is_worth_sampling(objective):
        start = _start_from_sample(model, objective, settings.get_tolerance(problem.dtype))
    else:
        start = compute_start(objective, model.start)
    state = objective.init_state(start, is_valid & is_usable)
    max_deferred = jnp.where(disable_early_exit, 0, block_size // 16)
    max_iterations = min(settings.max_iter, _MAX_ITERATIONS)
    state, count = objective.iterate(
        state, Limits(settings.get_tolerance(problem.dtype), _FLAT_DECREMENT), max_iterations,
        lambda state: count_in_block(state.is_running) > max_deferred,
    )  # fmt: skip
    solution = _finalize(objective, state, settings)
    status = jnp.where(state.is_running & (count < max_iterations), DEFERRED, solution.status)
    return solution._replace(
        status=jnp.where(is_valid, status, Status.INVALID_INPUT).astype(jnp.int32)
    )


def _is_worth_sampling(objective: Objective) -> bool:
    model, row_count = objective.problem.model, len(objective.problem.y)
    is_plain = (
        model.start is None and model.penalty.is_zero and not isinstance(model.X, StackedDesign)
    )
    return is_plain and row_count >= max(_MIN_SAMPLED_ROWS, _MIN_ROWS_PER_COEFFICIENT * objective.p)


def _start_from_sample(model: Model, objective: Objective, tolerance: float) -> ParameterVector:
    """Fit a sample of the rows, then take steps with its information while those shrink quickly."""
    problem = Problem(sample_rows(model))
    sample = Objective(problem, cast(StackedDesign, problem.design))
    state = sample.init_state(compute_start(sample, None), jnp.array(True))
    state, _ = sample.iterate(state, Limits(0.01, _FLAT_DECREMENT), _MAX_ITERATIONS)
    information = state.best.information * (objective.total_weight / sample.total_weight)
    factor = compute_inverse_factor(mask_with_identity(information, objective.is_free))

    def step(_: Count, chord: _Chord) -> _Chord:
        point = chord.point + chord.step
        rows, auxiliary = objective.problem.compute_score(*objective.compute_etas(point))
        score = jnp.concatenate([objective.design.rmatvec(rows), auxiliary])
        step = solve_with_factor(factor, score)
        decrement = step @ score
        is_running = decrement > tolerance**2 * objective.total_weight
        stopped = chord._replace(is_running=jnp.array(False))
        return select_tree(
            decrement < chord.decrement / 2, _Chord(point, step, decrement, is_running), stopped
        )

    point = state.best.point
    chord = _Chord(
        point, jnp.zeros_like(point), jnp.full((), jnp.inf, point.dtype), state.converged
    )
    chord, _ = run_iterations("chord", step, lambda x: x.is_running, chord, _MAX_ITERATIONS)
    is_usable = jnp.isfinite(chord.decrement)
    return compute_if(~is_usable, lambda: compute_start(objective, None), chord.point + chord.step)


def _finalize(objective: Objective, state: State, settings: Settings) -> Solution:
    problem, best = objective.problem, state.best
    point = best.point + state.proposal.step
    statuses = jnp.where(objective.is_free, FREE, ALIASED)
    statuses, factor = compute_factor(objective, best._replace(point=point), statuses, settings)
    observed = factor
    if not settings.observed:
        observed = compute_covariance_factor(
            best.information, statuses == FREE, objective.shrinkage
        )
    variances = (jnp.where(statuses == FREE, observed, 0) ** 2).sum(-1)
    # The information loses as many digits as the largest variance inflation factor has.
    inflation = variances * jnp.maximum(jnp.diag(best.information), jnp.diag(best.metric))
    is_solved = state.converged & (inflation.max() < (1e7 if problem.dtype == jnp.float64 else 1e3))
    is_solved &= jnp.isfinite(factor).all()
    if count_starts(problem) > 1:
        row_weight = objective.total_weight / problem.frequency.sum()
        squared_error = (best.metric @ factor * factor).sum() * row_weight / objective.total_weight
        is_solved &= squared_error < _MAX_ETA_ERROR**2
        is_solved &= not may_reject_outliers(problem)
    status = jnp.where(objective.is_free.all(), Status.CONVERGED, Status.RANK_DEFICIENT)
    status = jnp.where(is_solved, status, Status.NOT_CONVERGED)
    factor = jnp.where(statuses == ALIASED, jnp.eye(len(point), dtype=problem.dtype), factor)
    return build_solution(objective, point, statuses, factor, state.n_iter, status)
