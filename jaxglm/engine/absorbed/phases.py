"""The iteration for one model with absorbed factors, and its certificates of separation.

When a step certifies that some rows are separated, they are removed and the rest are fitted again:
that fit is the limit of the whole.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg

from jaxglm.designs.grouped import GroupedDesign
from jaxglm.designs.grouped_gram import GroupedGram
from jaxglm.engine.absorbed.level_search import move_to_higher_maximum
from jaxglm.engine.absorbed.newton import Newton, NewtonState, eliminate_effects, invert_information
from jaxglm.engine.absorbed.rows import RowBlocks, RowStart
from jaxglm.engine.absorbed.subspace import Point, Subspace
from jaxglm.objective.model import Model, Settings
from jaxglm.objective.solution import ALIASED, AT_BOUNDARY, DIVERGING, FREE, Solution, Status
from jaxglm.solvers.driver import loop_on_host, run_iterations


class _Certificate(NamedTuple):
    rows: np.ndarray
    # A direction that is zero on the rows that are left, and its eta.
    direction: Point
    change: np.ndarray


class Phases:
    """Fits the rows of `mask`, which are among `active_rows`. X and the offset must be finite."""

    def __init__(
        self,
        model: Model,
        design: GroupedDesign,
        settings: Settings,
        start: RowStart,
        active_rows: RowBlocks,
        mask: np.ndarray,
    ) -> None:
        self.model, self.settings, self.start, self.traits = (
            model,
            settings,
            start,
            active_rows.traits,
        )
        self.active_rows, self.n_iter = active_rows, 0
        self.certificates: list[_Certificate] = []
        self.rows = self._select_rows(mask)
        # The first point is a step of IRLS or, where a row's curvature may vanish, least squares.
        weight, self.target = self.rows.effective_weight, start.default_eta - model.offset
        if self.traits.is_exponential:
            terms = self.rows.compute_terms(start.default_eta, start.auxiliary_eta, False)
            weight = np.maximum(terms.information.weight, 1e-100 * mask)
            limit = 4 * self.traits.eta_domain.unit or np.inf
            self.target += np.clip(terms.score / np.where(mask, weight, 1), -limit, limit)
        self.full_space = self.space = Subspace(model.X, design, weight)

    def _select_rows(self, mask: np.ndarray) -> RowBlocks:
        """Another row stays in the likelihood if its limit depends on an auxiliary parameter."""
        rows, start = self.active_rows, self.start
        if np.array_equal(mask, rows.mask):
            return rows
        if not len(start.auxiliary_eta):
            return RowBlocks(self.model, mask)
        scores = rows.compute_auxiliary_scores(start.limit_eta, start.auxiliary_eta)
        is_informative = (np.abs(scores) > 1e-6 * rows.effective_weight).any(0)
        return RowBlocks(self.model, mask, is_informative & rows.mask & ~mask)

    def run(self) -> tuple[Solution, Point, np.ndarray]:
        """The solution, with Pearson's statistic for its dispersion; the estimate; and its eta."""
        while (state := self._run_phase()) is None:
            pass
        point = self.space.to_original(state.point)
        if self.certificates:
            eta = self._compute_predictor(point) + self.model.offset
        # An earlier direction does not move a later one's rows the wrong way.
        for rows, direction, change in reversed(self.certificates):
            length = ((self.start.limit_eta - eta) / change)[rows].max(initial=0)
            point, eta = point.add(direction, length), eta + length * change
        return self._finalize(state, point.coef), point, state.eta

    def _compute_predictor(self, point: Point) -> np.ndarray:
        return self.model.X @ point.coef + self.space.design.matvec(point.effects)

    def _init_state(self, newton: Newton) -> NewtonState:
        space, offset, mask = self.space, np.asarray(self.model.offset), self.rows.mask
        state = newton.init(space.project(self.target, 1e-2), offset)
        if not state.is_stalled:
            return state._replace(converged=not mask.any() and not self.rows.is_auxiliary.any())
        # That point is outside the domain of eta. A constant is inside, if the offset allows any.
        offsets = np.broadcast_to(offset, mask.shape)[mask]
        extreme_offset = offsets.min() if self.traits.eta_domain.low > -np.inf else offsets.max()
        effects = np.zeros(space.design.level_count)
        effects[space.design.slices[0]] = self.start.default_eta[mask].mean() - extreme_offset
        return newton.init(Point(np.zeros(space.Z.shape[1]), effects), offset)

    def _run_phase(self) -> NewtonState | None:
        """The last state, or None if rows were separated."""
        newton = Newton(self.rows, self.space, self.start, self.settings.get_tolerance(np.float64))

        def step(_: Any, state: Any) -> Any:
            previous_change, state = state.max_change, newton.step(state)
            if state.converged and self.traits.is_redescending:
                return move_to_higher_maximum(newton, state)
            # Towards a limit, steps keep their length.
            is_suspect = state.is_running and state.max_change > previous_change / 4
            return None if is_suspect and self._remove_separated_rows(state) else state

        state, count = run_iterations(
            "absorbed", step, lambda state: bool(state and state.is_running),
            self._init_state(newton), self.settings.max_iter - self.n_iter, loop_on_host,
        )  # fmt: skip
        self.n_iter += int(count)
        return state

    def _remove_separated_rows(self, state: NewtonState) -> bool:
        """Make a step exactly zero on the rows that it barely moves, then check every other row."""
        signs, space = self.start.signs, self.space
        margins = signs * state.change
        violation, max_margin = np.abs(state.change * (margins <= 0)).max(), margins.max()
        if not violation < max_margin / 100:
            return False
        is_moving = margins > max(10 * violation, 1e-6 * max_margin)
        reduced = self._restrict_space(~is_moving)
        correction = reduced.to_original(reduced.project(state.change))
        direction = space.to_original(state.step).add(correction, -1)
        change = self._compute_predictor(direction)
        margins, rounding = signs * change, 1e-7 * max_margin
        is_separated = is_moving & (margins > 100 * rounding)
        if (margins[is_moving] < -rounding).any() or not is_separated.any():
            return False
        self.certificates.append(_Certificate(is_separated, direction, change))
        is_same = np.array_equal(is_separated, is_moving)
        self.space = reduced if is_same else self._restrict_space(~is_separated)
        self.rows = self._select_rows(self.rows.mask & ~is_separated)
        return True

    def _restrict_space(self, mask: np.ndarray) -> Subspace:
        space, is_independent = self.space, self.full_space.basis.is_independent
        X, weight = self.model.X * is_independent, space.weight * mask
        return Subspace(X, space.design, weight, space.gram.is_poorly_connected)

    def _compute_information(self, state: NewtonState) -> Any:
        if self.rows.is_concave:
            return state.information
        point = state.eta, state.auxiliary_eta, self.settings.observed
        terms = state.terms._replace(information=self.rows.compute_information(*point))
        design, weight = self.space.design, terms.information.weight
        gram = GroupedGram(design, weight, None, state.is_poorly_connected)
        no_score = np.zeros(design.level_count)
        return eliminate_effects(self.space, gram, terms, no_score, True, 0, 0).model.information

    def _finalize(self, state: NewtonState, coef: np.ndarray) -> Solution:
        space, full_basis, p = self.space, self.full_space.basis, len(coef)
        is_independent, has_rows = full_basis.is_independent, self.rows.frequency.any()
        columns = np.select(
            [space.basis.is_independent, is_independent], [FREE, DIVERGING], ALIASED
        )
        auxiliary = np.where(state.at_limit, AT_BOUNDARY, FREE if has_rows else ALIASED)
        statuses = np.append(columns, auxiliary).astype(np.int8)
        factor, converged = np.zeros((len(statuses),) * 2), state.converged
        factor[:p, :p] = np.where(is_independent, space.basis.null_space, full_basis.null_space)
        if converged and (statuses == FREE).any():
            # From the columns of Z and the auxiliary predictors to the user's parameters.
            transform = scipy.linalg.block_diag(space.transform, np.eye(len(auxiliary)))
            is_free = np.append(np.ones(space.Z.shape[1], bool), auxiliary == FREE)
            try:
                inverse = invert_information(self._compute_information(state)[is_free][:, is_free])
                factor[:, statuses == FREE] = transform[:, is_free] @ inverse
                converged = bool(np.isfinite(inverse).all())
            except np.linalg.LinAlgError:
                converged = False

        eta, bounds = state.eta[self.rows.mask], self.traits.eta_domain.bounds
        is_on_bound = any((np.abs(eta - x) < 1e-7 * np.abs(eta).mean()).any() for x, _ in bounds)
        conditions = {
            Status.NOT_CONVERGED: not converged,
            Status.SEPARATED: self.certificates,
            Status.BOUNDARY: is_on_bound or state.at_limit.any(),
            Status.RANK_DEFICIENT: not is_independent.all(),
        }
        status = next((key for key, holds in conditions.items() if holds), Status.CONVERGED)
        return Solution._make(
            [coef, state.auxiliary_eta, statuses, factor, state.terms.pearson, None,
             np.int32(self.n_iter), np.int32(status)]
        )  # fmt: skip
