"""Tukey's tail probabilities for a batch of tests. SciPy's take about 10 ms for each value."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import interpolate, special
from scipy.optimize import elementwise

# Beyond this t, two differences are never large together, so Bonferroni's bound is exact.
_MAX_T = 16
# Trapezoid nodes for the log of a scale estimate, in its asymptotic standard deviations.
_NODES = np.arange(-32, 7, 0.2)


@functools.lru_cache(maxsize=32)
def _tabulate_inflation(mean_count: int) -> Callable[[Any], Any]:
    """log(P(any standardised difference of the means exceeds t) / P(a given one does))."""
    t, z = np.linspace(0, _MAX_T, 1601)[:, None], np.arange(-9, 22, 0.05)
    # The largest mean is at z, and not all of the others are within the range below it.
    log_below = special.log_ndtr(z)
    with np.errstate(divide="ignore"):
        log_within = np.log1p(-np.exp(special.log_ndtr(z - np.sqrt(2) * t) - log_below))
    density = mean_count * np.exp((mean_count - 1) * log_below - z**2 / 2) / np.sqrt(2 * np.pi)
    tail = -0.05 * np.expm1((mean_count - 1) * log_within) @ density
    spline = interpolate.make_interp_spline(t[:, 0], np.log(tail / special.erfc(t[:, 0] / 2**0.5)))
    return lambda t: spline(np.minimum(t, _MAX_T))


def compute_log_tukey_tail(t: Any, mean_count: int, df: Any) -> np.ndarray:
    """log P(the largest pairwise |t statistic| among the means exceeds |t|). No `df` means z."""
    inflation, t = _tabulate_inflation(mean_count), np.abs(t)

    def compute_log_normal_tail(t: np.ndarray) -> np.ndarray:
        return np.log(2) + special.log_ndtr(-t) + inflation(t)

    if df is None:
        return np.minimum(compute_log_normal_tail(t), 0)
    # The nodes are centred on the integrand's mode, so that far tails keep their precision.
    shift = -np.log1p(t**2 / df) / 2
    total = normaliser = np.asarray(-np.inf)
    for node in _NODES:
        x = node / np.sqrt(2 * df)
        normaliser = np.logaddexp(normaliser, df * (x - np.expm1(2 * x) / 2))
        x = x + shift
        log_tail = compute_log_normal_tail(t * np.exp(x))
        total = np.logaddexp(total, df * (x - np.expm1(2 * x) / 2) + log_tail)
    return np.minimum(total - normaliser, 0)


def compute_tukey_quantile(tail: float, mean_count: int, df: Any) -> np.ndarray:
    """The t at which `compute_log_tukey_tail` is log(tail)."""
    distinct, indices = np.unique(np.inf if df is None else df, return_inverse=True)

    def compute_error(t: np.ndarray, distinct: np.ndarray) -> np.ndarray:
        return compute_log_tukey_tail(t, mean_count, None if df is None else distinct) - np.log(
            tail
        )

    # Between the quantiles for one comparison and for Bonferroni's bound.
    low, high = (-special.stdtrit(distinct, tail / x) for x in (2, mean_count * (mean_count - 1)))
    bracket = 0.999 * low, 1.001 * high
    roots = elementwise.find_root(
        compute_error, bracket, args=(distinct,), tolerances={"xrtol": 1e-10}
    )
    return roots.x[indices].reshape(np.shape(df))
