"""A search for a higher maximum, where outliers give a level's own likelihood several."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from jaxglm.engine.absorbed.newton import Newton, NewtonState
from jaxglm.engine.absorbed.subspace import Point

_REWEIGHTING_COUNT = 8
# A level's other maximum may be the higher one once all parameters have followed. That is tried
# for this many levels, if they lose no more than this log-likelihood alone.
_TRIAL_COUNT, _MAX_LOSS, _MAX_TRIAL_STEPS = 4, 2.0, 25


def move_to_higher_maximum(newton: Newton, state: NewtonState) -> NewtonState:
    """A state from which to go on, or else the converged `state` itself."""
    design, trials = newton.space.design, []
    for factor, sign in itertools.product(range(len(design.sizes)), (1, -1)):
        shifts, gains = _find_other_maxima(newton, state, factor, sign)
        if (gains > 1e-6).any():
            return _shift_levels(newton, state, factor, shifts * (gains > 1e-6))
        levels = np.argsort(-gains)[:_TRIAL_COUNT]
        trials += [(-gains[i], factor, i, shifts[i]) for i in levels if gains[i] > -_MAX_LOSS]
    for _, factor, level, shift in sorted(trials)[:_TRIAL_COUNT]:
        shifts = shift * (np.arange(design.sizes[factor]) == level)
        trial = _shift_levels(newton, state, factor, shifts)
        for _ in range(_MAX_TRIAL_STEPS):
            if not (trial := newton.step(trial)).is_running:
                break
            if trial.terms.value > state.terms.value + 1e-6 + 1e-12 * abs(state.terms.value):
                return trial
    return state


def _find_other_maxima(
    newton: Newton, state: NewtonState, factor: int, sign: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each level's shift towards its outliers of one sign, and the gain: -inf without outliers."""
    rows, design, auxiliary_eta = newton.rows, newton.space.design, state.auxiliary_eta
    codes, shifts = design.codes[factor], np.zeros(design.sizes[factor])
    sum_levels: Any = functools.partial(np.bincount, codes, minlength=len(shifts))
    gaps: Any = np.where(rows.mask, newton.start.default_eta - state.eta, 0)
    is_outlier = rows.compute_terms(state.eta, auxiliary_eta, True).information.weight < 0
    weight = 1.0 * (is_outlier & (sign * gaps > 0))
    has_outliers = sum_levels(weight) > 0
    # Iteratively reweighted means, from the mean of those outliers.
    for iteration in range(_REWEIGHTING_COUNT):
        totals = sum_levels(weight)
        shifts = np.where(has_outliers & (totals > 0), sum_levels(weight * gaps) / totals, shifts)
        if not iteration:
            first_shifts = shifts
        score = rows.compute_terms(state.eta + shifts[codes], auxiliary_eta, False).score
        ratios = abs(score / (gaps - shifts[codes]))
        weight = np.where(ratios < np.inf, ratios, 0)
    new, old = (rows.compute_logliks(state.eta + x, auxiliary_eta) for x in (shifts[codes], 0))
    gains = sum_levels(new - old)
    has_returned = (np.abs(shifts) <= np.abs(first_shifts) / 4) & (gains <= 1e-6)
    return shifts, np.where(has_returned, -np.inf, gains)


def _shift_levels(
    newton: Newton, state: NewtonState, factor: int, shifts: np.ndarray
) -> NewtonState:
    design = newton.space.design
    effects = np.zeros(design.level_count)
    effects[design.slices[factor]] = shifts
    state = state._replace(
        point=state.point.add(Point(0 * state.point.coef, effects)),
        eta=state.eta + design.matvec(effects) * newton.rows.mask,
    )
    return newton.evaluate(state._replace(converged=False, relative_decrement=math.inf))
