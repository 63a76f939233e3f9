"""Several runs in an orthonormal basis, which also find what is aliased and what diverges."""

import functools
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import block_diag

from jaxglm.designs.basis import find_basis
from jaxglm.designs.dense import DenseDesign
from jaxglm.designs.stacked import StackedDesign
from jaxglm.numerics.control import compute_if, select_tree
from jaxglm.numerics.types import Count, Flag, Matrix, ParameterMatrix, ParameterVector
from jaxglm.objective.model import Model, Settings
from jaxglm.objective.problem import Problem
from jaxglm.objective.solution import ALIASED, AT_BOUNDARY, DIVERGING, FREE, Solution, Status
from jaxglm.solvers.joint.estimate import build_solution, compute_factor
from jaxglm.solvers.joint.flat_directions import (
    Certificate,
    FlatSpace,
    certify_divergence,
    find_flat_space,
)
from jaxglm.solvers.joint.starts import compute_start, count_starts, perturb_start
from jaxglm.solvers.joint.trust_region import Limits, Objective, State

# For a run that only locates a maximum.
_SEARCH_LIMITS, _MAX_SEARCH_ITERATIONS = Limits(1e-3, 1e-3), 50
# Each step towards a limit divides the remaining gain by e.
_SATURATING_STEP_COUNT = 20


class _Coordinates(NamedTuple):
    """How the solver's parameters map to the user's, auxiliary ones included."""

    transform: ParameterMatrix
    # For each column that depends on earlier ones, the direction that changes nothing.
    null_space: ParameterMatrix


def solve_second_tier(model: Model, settings: Settings) -> Solution:
    problem = Problem(model)
    is_valid, ties = problem.is_valid() & problem.design.is_finite(), _tie_empty_classes(problem)
    design, coordinates = _build_basis(problem, ties)
    objective = Objective(problem, design, ties)
    start = compute_start(objective, model.start)
    is_auxiliary = np.arange(len(start)) >= objective.p
    is_tied = ~objective.is_free & is_auxiliary
    # A direction that is flat at a generic point is flat everywhere.
    at_start = objective.evaluate(start)
    aliased = find_flat_space(objective, at_start, 0.0)
    objective.is_free &= ~aliased.is_pivot

    state = _search(objective, start, is_valid, settings)
    best = state.best._replace(point=state.best.point + state.proposal.step)
    flat, certificate = _find_divergence(objective, state, best.point - start)
    statuses = jnp.select([~objective.is_free, flat.is_pivot], [ALIASED, DIVERGING], FREE)
    statuses, factor = compute_factor(objective, best, statuses, settings)

    # In the user's columns, with the pivots of all flat directions held.
    transform, metric = coordinates.transform, at_start.metric
    null_space = aliased.convert(transform, metric)
    directions = aliased.merge(flat).convert(transform, metric)
    point, factor = transform @ best.point, transform @ factor
    point, factor = point - null_space @ point, factor - directions @ factor
    null_space += coordinates.null_space
    factor = jnp.select([statuses == FREE, statuses == DIVERGING], [factor, directions], null_space)
    statuses = jnp.where((statuses == DIVERGING) & is_auxiliary | is_tied, AT_BOUNDARY, statuses)

    is_finished = (state.converged | state.is_flat) & certificate.is_limit
    conditions = {
        Status.INVALID_INPUT: ~is_valid,
        Status.NOT_CONVERGED: ~(is_finished & jnp.isfinite(factor).all()),
        Status.SEPARATED: certificate.is_separated,
        Status.BOUNDARY: flat.is_pivot.any() | is_tied.any(),
        Status.RANK_DEFICIENT: (statuses == ALIASED).any(),
    }
    status = jnp.select(list(conditions.values()), list(conditions), Status.CONVERGED)
    return build_solution(objective, point, statuses, factor, state.n_iter, status)


def _build_basis(problem: Problem, ties: Matrix | None) -> tuple[StackedDesign, _Coordinates]:
    """Thresholds act as a first column of ones, so the others are made orthogonal to that."""
    first = int(problem.density.support_name == "ordered")
    design = cast(StackedDesign, problem.design).orthonormalize(problem.active if first else None)
    columns = DenseDesign(cast(Matrix, design.transform))
    if shrinkage := problem.shrinkage:
        is_penalised = jnp.pad(shrinkage.is_penalised, (first, 0))
        basis = find_basis(columns * ~is_penalised).add_columns(columns, is_penalised)
    else:
        basis = find_basis(columns)
    k = len(problem.auxiliary_names)
    is_threshold = np.arange(k) < problem.density.threshold_count

    def extend(matrix: Matrix, auxiliary: Matrix) -> ParameterMatrix:
        extended = block_diag(matrix[first:, first:], auxiliary)
        p = len(extended) - k
        return extended.at[p:, :p].set(jnp.where(is_threshold[:, None], -matrix[0, first:], 0))

    identity = jnp.eye(k, dtype=problem.dtype)
    transform = extend(basis.transform, identity if ties is None else ties)
    design = design.right_multiply(basis.transform[:, first:], accurately=True)
    return design, _Coordinates(transform, extend(basis.null_space, 0 * identity))


def _tie_empty_classes(problem: Problem) -> Matrix | None:
    """The thresholds on both sides of an empty class are equal, if that makes it impossible."""
    if problem.density.support_name != "ordered":
        return None
    index, count = np.arange(len(problem.auxiliary_names)), problem.density.threshold_count
    equal = problem.get_initial_auxiliary_eta().at[:count].set(0)
    values = problem.get_parameter_values(equal) | dict(problem.traits.reference_aux)
    values = {
        x: jnp.asarray(start, problem.dtype) for x, start in problem.model.family.params.items()
    } | values
    one = jnp.ones((), problem.dtype)
    is_impossible = ~(problem.density.evaluate_at_eta(one, 0 * one, values) > -jnp.inf)
    is_empty = ~((problem.y == index[:, None]) & problem.active).any(-1)
    is_tied = is_empty & (index > 0) & (index < count) & is_impossible
    return (lax.cummax(jnp.where(is_tied, 0, index))[:, None] == index).astype(problem.dtype)


def _search(
    objective: Objective, start: ParameterVector, is_valid: Flag, settings: Settings
) -> State:
    """Loose runs from several starts, and then a strict one from the best of their results."""
    problem, start_count = objective.problem, count_starts(objective.problem)
    strict = Limits(settings.get_tolerance(problem.dtype), problem.eps**0.65)
    initial = objective.init_state(start, is_valid)
    if start_count == 1:
        return objective.iterate(initial, strict, settings.max_iter)[0]

    def run(index: Count, best: State) -> State:
        is_last = index == start_count
        point = perturb_start(objective, start, index)
        point = jnp.where(is_last | (index == 0), best.best.point, point)
        limits = jax.tree.map(
            lambda x: x.astype(problem.dtype), select_tree(is_last, strict, _SEARCH_LIMITS)
        )
        max_iterations = jnp.where(
            is_last, settings.max_iter, min(settings.max_iter, _MAX_SEARCH_ITERATIONS)
        )
        state, _ = objective.iterate(objective.init_state(point, is_valid), limits, max_iterations)
        # A run that does not finish may be approaching a pole, such as a variance of zero.
        is_finished, was_finished = (x.converged | x.is_flat for x in (state, best))
        is_higher = state.best.value > best.best.value + 3e-3 * objective.row_weight
        is_better = is_finished & (is_higher | ~was_finished) | (index == 0) | is_last
        return select_tree(
            is_better, state._replace(n_iter=state.n_iter + is_last * best.n_iter), best
        )

    return lax.fori_loop(0, jnp.int32(start_count + 1), run, initial)


def _find_divergence(
    objective: Objective, state: State, displacement: ParameterVector
) -> tuple[FlatSpace, Certificate]:
    # The curvature along a diverging direction is about the decrement.
    decrement = state.proposal.decrement / objective.row_weight
    min_curvature = jnp.clip(100 * decrement, objective.problem.eps**0.42, 1e-3)
    flat = find_flat_space(objective, state.best, min_curvature)
    regular = Certificate(jnp.array(True), jnp.array(False))

    def certify() -> Certificate:
        # The path as a whole leads to the limit, or else its last step does.
        rays = jnp.stack([displacement, _SATURATING_STEP_COUNT * state.proposal.step])
        rays = jax.vmap(functools.partial(flat.project, state.best.metric))(rays)
        point = state.best.point + state.proposal.step
        results = lax.map(functools.partial(certify_divergence, objective, point), rays)
        is_limit = results.is_limit & (jnp.arange(2) <= state.is_flat)
        return Certificate(is_limit.any(), (is_limit & results.is_separated).any())

    certificate = compute_if(flat.is_pivot.any(), certify, regular)
    # A maximum can be that flat, if the likelihood falls beyond it.
    is_maximum = state.converged & ~certificate.is_limit
    none = jax.tree.map(jnp.zeros_like, flat)
    return select_tree(is_maximum, (none, regular), (flat, certificate))
