"""Newton's method for one model, in which each step eliminates the absorbed effects."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxglm.designs.grouped_gram import GroupedGram
from jaxglm.engine.absorbed.rows import RowBlocks, RowStart
from jaxglm.engine.absorbed.subspace import Point, Subspace, compute_gram
from jaxglm.objective.quadratic import QuadraticModel, RowTerms
from jaxglm.runtime.executables import jit_on_host
from jaxglm.solvers.newton_step import (
    MAX_AUXILIARY_STEP,
    Step,
    compute_decrement_threshold,
    compute_newton_step,
)

# In units of eta: the longest step of a level's effect, were it alone, and of any row.
_MAX_LEVEL_STEP, _MAX_ROW_STEP = 2.0, 30.0
# Relative decrements: below the first, steps use the observed information, and below the second,
# the next step may be the last.
_NEAR_DECREMENT, _FINAL_DECREMENT = 1e-2, 1e-7
_EPS = np.finfo(float).eps


class Elimination(NamedTuple):
    # In the coefficients of Z and the auxiliary predictors, with the effects at their maximum.
    model: QuadraticModel
    # (levels, p + k + 1): how that maximum falls with each parameter, and then the step to it.
    effects: np.ndarray
    effects_decrement: float


def eliminate_effects(
    space: Subspace,
    gram: GroupedGram,
    terms: RowTerms,
    score_sums: np.ndarray,
    is_accurate: bool,
    tolerance: float,
    min_decrement: float,
) -> Elimination:
    """`score_sums` is D' score, and `gram` has the weights of `terms`.

    The information `is_accurate` enough for a covariance, or else for a step. The step of the
    effects has the relative `tolerance`, but resolves no gain below `min_decrement`.
    """
    columns, design = space.Z_transposed, space.design
    weight, cross, auxiliary = (np.asarray(x) for x in terms.information[:3])
    coupling = columns.dot(cross.T)
    information = compute_gram(columns, weight)
    if len(cross):
        information = np.block([[information, coupling], [coupling.T, auxiliary]])
    sums = design.cross_gram(space.Z, weight).T, *map(design.rmatvec, cross), score_sums
    max_errors = np.abs(np.diag(information)) * (1e-13 if is_accurate else 1e-5)
    effects, explained = gram.solve(
        np.vstack(sums).T, tolerance, np.append(max_errors, min_decrement)
    )
    score = np.append(columns.dot(terms.score), terms.auxiliary_score) - explained[:-1, -1]
    model = QuadraticModel._make(
        [terms.value, score, information - explained[:-1, :-1], terms.pearson]
    )
    return Elimination(model, effects, explained[-1, -1])


def invert_information(information: Any) -> np.ndarray:
    """F with F F' the inverse. Raises `LinAlgError` unless the matrix is positive definite."""
    return np.linalg.inv(np.linalg.cholesky(information, upper=True))


@jit_on_host(1)
def _compute_joint_step(
    is_exponential: bool, model: QuadraticModel, factor: Any, is_moving: Any, is_near: Any
) -> Step:
    return compute_newton_step(
        model, factor, is_exponential=is_exponential, is_moving=is_moving, is_near=is_near
    )


class NewtonState(NamedTuple):
    # With coefficients of Z.
    point: Point
    eta: np.ndarray
    auxiliary_eta: np.ndarray
    at_limit: np.ndarray
    # At that point, with observed weights if `has_observed_weights`.
    terms: Any
    has_observed_weights: bool
    is_poorly_connected: bool
    # The last step before its length was chosen, its change of eta, and the information it had.
    step: Any = None
    change: Any = None
    max_change: float = math.inf
    auxiliary_step: Any = math.inf
    information: Any = None
    # The last squared decrement, over that of a step of one standard deviation in each row.
    relative_decrement: float = math.inf
    converged: bool = False
    is_stalled: bool = False

    @property
    def is_running(self) -> bool:
        return not (self.converged or self.is_stalled)


class Newton:
    def __init__(self, rows: RowBlocks, space: Subspace, start: RowStart, tolerance: float) -> None:
        self.start, default_eta = start, start.default_eta[rows.mask if rows.mask.any() else ...]
        self.rows, self.space, self.tolerance, self.traits = rows, space, tolerance, rows.traits
        self.total_weight: Any = rows.effective_weight.sum() or 1.0
        # A scale-free link takes its unit from the data.
        self.unit = self.traits.eta_domain.unit or np.abs(default_eta).mean() or 1.0
        self.max_level_step = _MAX_LEVEL_STEP * self.unit
        if not self.traits.eta_domain.unit:
            is_linear = self.traits.is_exponential
            self.max_level_step = math.inf if is_linear else np.ptp(default_eta) or 1.0

    def init(self, point: Point, offset: Any) -> NewtonState:
        eta = np.where(self.rows.mask, self.space.matvec(point) + offset, self.start.limit_eta)
        auxiliary_eta = self.start.auxiliary_eta
        terms = self.rows.compute_terms(eta, auxiliary_eta, False)
        at_limit, is_valid = (
            np.full(len(auxiliary_eta), self.start.is_held),
            np.isfinite(terms.score.sum()),
        )
        is_poorly_connected = self.space.gram.is_poorly_connected
        state = NewtonState(point, eta, auxiliary_eta, at_limit, terms, False, is_poorly_connected)
        return state._replace(is_stalled=not is_valid)

    def _solve(self, state: NewtonState, threshold: float) -> tuple[Any, ...]:
        """The step of the coefficients and auxiliary predictors, then that of the effects."""
        terms, design, p = state.terms, self.space.design, self.space.Z.shape[1]
        is_near = state.relative_decrement < _NEAR_DECREMENT
        if not is_near:
            # Far from the maximum the auxiliary parameters move alone.
            cross = np.zeros_like(terms.information.cross)
            terms = terms._replace(information=terms.information._replace(cross=cross))
        score_sums = design.rmatvec(terms.score)
        # A line search on the total would not notice that a few small groups overshoot.
        min_diagonal = np.abs(score_sums) / self.max_level_step
        gram = GroupedGram(
            design, terms.information.weight, min_diagonal, state.is_poorly_connected
        )
        elimination = eliminate_effects(
            self.space, gram, terms, score_sums, state.relative_decrement <= _FINAL_DECREMENT,
            np.clip(state.relative_decrement, 1e-7, 1e-2), threshold / 1e4,
        )  # fmt: skip
        model, effects = elimination[:2]
        factor = invert_information(model.information[:p, :p])
        whitened = model.score[:p] @ factor
        step = Step(factor @ whitened, model.score[p:], whitened @ whitened, model.score[p:])
        if len(state.auxiliary_eta):
            flags = ~state.at_limit, np.bool(is_near)
            step = jax.device_get(_compute_joint_step(True, model, factor, *flags))
        step = step._replace(coef_decrement=step.coef_decrement + elimination.effects_decrement)
        effects = effects[:, -1] - effects[:, :-1] @ np.append(step.coef, step.auxiliary_eta)
        is_far = np.abs(step.auxiliary_eta).max(initial=0) >= 0.99 * MAX_AUXILIARY_STEP
        if is_far and not (self.traits.is_exponential or is_near):
            # A scale that is far off would steer the effects to a poor local maximum.
            step, effects = step._replace(coef=0 * step.coef), 0 * effects
        return step, Point(np.asarray(step.coef), effects), model.information, gram

    def step(self, state: NewtonState) -> NewtonState:
        scale = self.unit + np.abs(state.eta * self.rows.mask).max()
        threshold = compute_decrement_threshold(
            self.rows.family, state.terms.pearson, self.total_weight, self.tolerance
        )
        threshold += np.abs(state.terms.information.weight.sum()) * (64 * _EPS * scale) ** 2
        try:
            step, direction, information, gram = self._solve(state, threshold)
        except np.linalg.LinAlgError:
            if not state.has_observed_weights:
                return state._replace(is_stalled=True)
            terms = self.rows.compute_terms(state.eta, state.auxiliary_eta, False)
            return self.step(state._replace(terms=terms, has_observed_weights=False))
        change = self.space.matvec(direction) * self.rows.mask
        max_change = max(change.max(), -change.min())
        relative_change = max_change / scale + np.abs(step.auxiliary_eta).sum() / 10
        relative_decrement = step.decrement / threshold * self.tolerance**2
        # The decrement alone would pass a separated model, whose steps stay long.
        is_short = relative_change <= min(1000 * self.tolerance, 1e-3)
        # A decrement that has stopped falling is rounding.
        is_small = relative_decrement <= self.tolerance**2
        is_small |= state.relative_decrement <= relative_decrement < 1e-12
        converged = is_short and is_small and state.relative_decrement <= _FINAL_DECREMENT

        previous_step = state.auxiliary_step
        state = state._replace(
            step=direction, change=change, max_change=max_change, auxiliary_step=step.auxiliary_eta,
            information=information, relative_decrement=relative_decrement, converged=converged,
            is_poorly_connected=gram.is_poorly_connected,
        )  # fmt: skip
        if converged:
            return self._move(state, 1.0)
        is_steady = np.abs(step.auxiliary_eta - previous_step) < 0.01
        if (is_steady & (np.abs(step.auxiliary_eta) > 0.4)).any():
            auxiliary_eta, reaches_limit = self.rows.jump_to_limits(
                state.eta, state.auxiliary_eta, step, previous_step
            )
            if (reaches_limit & ~state.at_limit).any():
                at_limit = state.at_limit | reaches_limit
                return self.evaluate(state._replace(auxiliary_eta=auxiliary_eta, at_limit=at_limit))
        length = _MAX_ROW_STEP / max(max_change * self.traits.eta_domain.unit, _MAX_ROW_STEP)
        return self._search_line(state, length, relative_change < 1e-5)

    def _move(self, state: NewtonState, length: float) -> NewtonState:
        return state._replace(
            point=state.point.add(state.step, length),
            eta=state.eta + length * state.change,
            auxiliary_eta=state.auxiliary_eta + length * state.auxiliary_step,
        )

    def evaluate(self, state: NewtonState) -> NewtonState:
        is_observed = state.relative_decrement < _NEAR_DECREMENT and not self.traits.is_canonical
        terms = self.rows.compute_terms(state.eta, state.auxiliary_eta, is_observed)
        return state._replace(terms=terms, has_observed_weights=is_observed)

    def _search_line(self, state: NewtonState, length: float, is_trusted: bool) -> NewtonState:
        """Halve the step until the likelihood has risen, by its slopes and any value."""

        def compute_slope(terms: Any) -> float:
            return float(
                terms.score.dot(state.change) + terms.auxiliary_score @ state.auxiliary_step
            )

        initial_slope, value = compute_slope(state.terms), state.terms.value
        for _ in range(40):
            trial = self.evaluate(self._move(state, length))
            slope = compute_slope(trial.terms)
            has_risen = slope > -0.8 * initial_slope
            has_risen &= trial.terms.value >= value - 1e-3 - 1e-10 * abs(value)
            if math.isfinite(slope) and (has_risen or is_trusted):
                return trial
            length /= 2
        return state._replace(is_stalled=True)
