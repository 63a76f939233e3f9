"""Intervals and tests for coefficients and contrasts, by either method."""

from typing import Any

import jax
import numpy as np

from jaxglm.inference import divergence, profiles, wald
from jaxglm.inference.combinations import standardise_difference
from jaxglm.inference.estimates import Estimates
from jaxglm.inference.hypotheses import (
    check_choice,
    compute_signed_p_values,
    compute_tail_area,
    read_hypothesis,
)
from jaxglm.inference.reports import Contrast, Interval
from jaxglm.numerics.precision import get_namespace

_METHODS = ("wald", "profile")


def compute_coefficient_intervals(fit: Estimates, level: float, method: str) -> Interval:
    check_choice("method", method, _METHODS)
    tail = compute_tail_area(level)
    shown = fit.selection.indices
    coef, se = (x.reshape(*fit.shape, shown.size) for x in (fit.coef, fit.se))
    if method == "wald":
        lower, upper = wald.compute_confidence_limits(fit, coef, se, tail)
    else:
        matrix = fit.xp.eye(fit.column_count, dtype=coef.dtype)[shown.ravel()]
        lower, upper = profiles.compute_confidence_limits(fit, matrix, coef, se, tail)
    return Interval(fit.coef, fit.se, lower.reshape(fit.coef.shape), upper.reshape(fit.coef.shape))


def compute_contrast(
    fit: Estimates, a: Any, null: Any, alternative: str, level: float, method: str
) -> Contrast:
    check_choice("method", method, _METHODS)
    tail = compute_tail_area(level, alternative)
    matrix, null, is_single = read_hypothesis(fit, a, null)
    estimate, se, estimable, _ = wald.compute_combinations(fit, matrix)
    if method == "wald":
        if fit.moderation is None:
            statistic = standardise_difference(estimate - null, se)
        else:
            statistic = divergence.compute_statistics(fit, matrix, estimate, se, null)
        lower, upper = wald.compute_confidence_limits(fit, estimate, se, tail)
    else:
        statistic = profiles.compute_statistics(fit, matrix, estimate, se, null)
        lower, upper = profiles.compute_confidence_limits(fit, matrix, estimate, se, tail)
    xp = get_namespace(statistic)
    if alternative == "greater":
        upper = xp.where(xp.isnan(lower), lower, np.inf)
    if alternative == "less":
        lower = xp.where(xp.isnan(upper), upper, -np.inf)
    p_values = compute_signed_p_values(statistic, fit.t_df, alternative)
    contrast = Contrast(estimate, se, lower, upper, statistic, *p_values, estimable)
    return jax.tree.map(lambda x: x[..., 0], contrast) if is_single else contrast
