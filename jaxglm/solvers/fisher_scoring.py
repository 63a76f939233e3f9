"""The first tier: full scoring steps, with checks that leave any doubtful model NOT_CONVERGED.

It runs under a `vmap` over BLOCK_AXIS, and may stop once nearly all of the block is done.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxglm.designs.augmented import SharedColumns
from jaxglm.designs.base import AbstractDesign
from jaxglm.numerics.control import select_tree
from jaxglm.numerics.precision import cast_floats
from jaxglm.numerics.reductions import BLOCK_AXIS, count_in_block
from jaxglm.numerics.types import Count, Flag, RowVector
from jaxglm.objective.model import Model, Settings
from jaxglm.objective.problem import Problem
from jaxglm.objective.quadratic import evaluate, sum_information
from jaxglm.objective.solution import DEFERRED, Solution, Status
from jaxglm.solvers.driver import run_iterations
from jaxglm.solvers.local_maxima import reject_if_doubtful
from jaxglm.solvers.scoring_iteration import (
    FisherScoring,
    RowSummary,
    ScoringState,
    compute_final_information,
    init_state,
    needs_final_information,
)

# The first steps are taken in float32, or on a sample of the rows, until they are this short.
_WARM_UP_TOLERANCES = 0.01, 0.05
# With fewer rows, steps in float32 save less time than their loop takes to compile.
_MIN_FLOAT32_ROWS = 32
# A model with this many rows, in all and per column, is sampled. The stride is prime, so that it
# seldom matches a period of the data.
_MIN_SAMPLED_ROWS, _MIN_SAMPLED_ROWS_PER_COLUMN, _SAMPLE_STRIDE = 2**17, 2_000, 17


class _Stage:
    """Fisher scoring on one version of a model: its own, in float32, or a sample of its rows."""

    def __init__(self, model: Model, shared: AbstractDesign | None, *tolerances: float) -> None:
        self.problem = problem = Problem(model)
        self.design = shared or problem.design.prepare_for_scoring(lax.axis_size(BLOCK_AXIS))
        summary = RowSummary.compute(problem, self.design.compute_column_max_abs())
        self.scoring = FisherScoring(
            model.family, problem.traits, summary, problem.shrinkage, *tolerances
        )

    def compute_eta(self, state: ScoringState) -> RowVector:
        return self.design.matvec(state.coef) + self.problem.offset

    def step(self, state: ScoringState, eta: RowVector, is_first: Flag) -> ScoringState:
        point = eta, state.auxiliary_eta, state.is_near, is_first
        updated = self.scoring.step(state, evaluate(self.problem, self.design, *point), is_first)
        # A finished model is frozen, so its result does not depend on its neighbours.
        return select_tree(state.is_running, updated, state)

    def iterate(
        self, state: ScoringState, is_cold: Any, max_iterations: int, disable_early_exit: Any
    ) -> tuple[ScoringState, Flag]:
        """The last state, and whether the model is deferred so as not to hold up its block."""
        initial_eta = None if is_cold is False else self.problem.compute_initial_eta()

        def step(iteration: Count, state: ScoringState) -> ScoringState:
            if initial_eta is None:
                return self.step(state, self.compute_eta(state), jnp.array(False))
            is_first = (iteration == 0) & is_cold
            eta = jnp.where(is_first, initial_eta, self.compute_eta(state))
            return self.step(state, eta, is_first)

        max_deferred = jnp.where(disable_early_exit, 0, lax.axis_size(BLOCK_AXIS) // 16)
        state, count = run_iterations(
            f"scoring_{self.problem.dtype}", step,
            lambda state: count_in_block(state.is_running) > max_deferred, state, max_iterations,
        )  # fmt: skip
        return state, state.is_running & (count < max_iterations)


def _is_worth_sampling(model: Model) -> bool:
    n, p = model.design.shape
    is_tall = n >= max(_MIN_SAMPLED_ROWS, _MIN_SAMPLED_ROWS_PER_COLUMN * p)
    return is_tall and model.start is None and model.design.is_dense


def sample_rows(model: Model) -> Model:
    rows = jax.tree.map(lambda x: x[::_SAMPLE_STRIDE], model.replace(family=None, penalty=None))
    return rows.replace(family=model.family, penalty=model.penalty)


def _start_from_sample(
    model: Model, state: ScoringState, max_iterations: int
) -> tuple[ScoringState, Flag]:
    """The state at the maximum for a sample of the rows, or else `state`; and whether it is so."""
    stage = _Stage(sample_rows(model), None, *_WARM_UP_TOLERANCES)
    result, _ = stage.iterate(state, True, max_iterations, True)
    is_usable = result.converged & stage.scoring.is_independent.all()
    result = result._replace(converged=state.converged, is_running=state.is_running)
    return select_tree(is_usable, result, state), is_usable


def solve_fisher_scoring(
    model: Model,
    shared: SharedColumns | None,
    disable_early_exit: Flag,
    settings: Settings,
    from_offset: bool = False,
) -> Solution:
    """With `from_offset`, the offset alone is known to be a good start."""
    stage = _Stage(model, shared, settings.get_tolerance(model.y.dtype))
    problem, scoring, is_valid = stage.problem, stage.scoring, stage.problem.is_valid()
    is_plain = problem.traits.is_exponential and not problem.auxiliary_names
    max_iterations = min(settings.max_iter, 14 if is_plain else 24)
    warm_up_iterations = max_iterations // 2
    is_shrunk = scoring.shrinkage is not None
    state = init_state(stage.design.column_count, problem.dtype, is_shrunk, model.family)
    state = state._replace(is_running=is_valid & stage.design.is_valid_on(problem.active))
    is_cold: Any = not from_offset
    was_deferred = jnp.array(False)

    if from_offset:
        # Outside the loop, models that share an offset share this step's work on the rows.
        state = stage.step(state, problem.offset, jnp.array(True))
    has_warm_up = len(model.y) >= _MIN_FLOAT32_ROWS and model.start is None
    if shared and shared.float32_design and problem.traits.eta_domain.unit and has_warm_up:
        warm_up = _Stage(cast_floats(model, "float32"), shared.float32_design, *_WARM_UP_TOLERANCES)
        state, was_deferred = warm_up.iterate(
            cast_floats(state, "float32"), is_cold, warm_up_iterations, disable_early_exit
        )
        is_running = (state.converged | state.is_running) & ~was_deferred & (state.n_iter > 0)
        state = cast_floats(state, problem.dtype)
        state = state._replace(converged=jnp.array(False), is_running=is_running)
        is_cold, max_iterations = False, max_iterations - warm_up_iterations
    elif is_cold and not shared and _is_worth_sampling(model):
        state, is_warm = _start_from_sample(model, state, warm_up_iterations)
        is_cold = ~is_warm
        max_iterations = min(max_iterations, settings.max_iter - warm_up_iterations)
    state, is_deferred = stage.iterate(state, is_cold, max_iterations, disable_early_exit)

    information = None
    # The loop's state has a factor for each model, even where the information is shared.
    is_shared = shared is not None and problem.traits.has_constant_weight
    if is_shared or needs_final_information(problem.traits, is_shrunk):
        point = stage.compute_eta(state), state.auxiliary_eta
        rows = compute_final_information(problem, *point, settings.observed)
        if settings.observed or problem.traits.is_exponential:
            # This block is then the observed one, which the last step has just computed.
            rows = rows._replace(auxiliary=state.auxiliary_information)
        information = sum_information(stage.design, rows)
    solution = reject_if_doubtful(model, scoring.finalize(state, information, stage.design))
    status = jnp.where(was_deferred | is_deferred, DEFERRED, solution.status)
    status = jnp.where(is_valid, status, Status.INVALID_INPUT)
    # A failed model keeps its coefficients only if they are a good start for the second tier.
    coef = jnp.where((status == Status.NOT_CONVERGED) & ~state.is_diverging, jnp.nan, solution.coef)
    return solution._replace(coef=coef, status=status.astype(jnp.int32))
