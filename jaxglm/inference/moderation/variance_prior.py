"""Empirical Bayes for a dispersion, whose prior is a scaled inverse chi-squared distribution.

The prior comes from the moments of the log dispersions (Smyth 2004). It has a trend, and is made
resistant to outliers (Phipson et al. 2016), where the batch shows a need. Arrays have one axis.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxglm.inference.moderation.trends import build_spline_basis

# The significance level of the tests for a trend and for outliers.
_LEVEL = 1e-4
# With outliers, these fractions of the lowest and the highest dispersions do not affect the prior.
_TRIMMED_FRACTIONS = 0.05, 0.1
# The trimmed estimate needs this many models, and uses at most this many.
_MIN_TRIMMED_COUNT, _MAX_TRIMMED_COUNT = 20, 2**15
# This stands for infinite degrees of freedom in the F distribution.
_MAX_DF = 1e7


class VariancePrior(NamedTuple):
    scale: np.ndarray
    df: np.ndarray


def estimate_variance_prior(
    raw: np.ndarray, df: np.ndarray, covariate: np.ndarray, is_used: np.ndarray
) -> VariancePrior:
    """The prior of every model, from the dispersions `raw[is_used]`, each on its `df`."""
    raw, df, count = raw[is_used], df[is_used], is_used.sum()
    basis = build_spline_basis(covariate, is_used, 4 if count >= 30 else 1)
    if not _has_trend(_center_logarithms(raw, df), basis[is_used]):
        basis = basis[:, :1]
    used_basis = basis[is_used]
    coef, common_df = _match_moments(raw, df, used_basis)
    prior_df = np.full(len(basis), common_df)
    tail = _compute_tail(raw / np.exp(used_basis @ coef), df, common_df)
    if count >= _MIN_TRIMMED_COUNT:
        sample = np.argsort(-tail)[:: -(-count // _MAX_TRIMMED_COUNT)]
        trimmed, trimmed_df = _match_trimmed_moments(raw[sample], df[sample], used_basis[sample])
        ratio = raw / np.exp(used_basis @ trimmed)
        # Outliers mask themselves in the first prior, and the second is noisy in its far tail.
        if _has_outliers(np.sqrt(tail * _compute_tail(ratio, df, trimmed_df))):
            coef, prior_df[:] = trimmed, trimmed_df
            prior_df[is_used] = _reduce_outlier_df(ratio, df, min(trimmed_df, df.sum()))
    return VariancePrior(np.exp(basis @ coef), prior_df)


def _center_logarithms(raw: np.ndarray, df: np.ndarray) -> np.ndarray:
    """Unbiased estimates of the logs of the true dispersions."""
    return np.log(raw) - special.digamma(df / 2) + np.log(df / 2)


def _compute_tail(ratio: np.ndarray, df: np.ndarray, prior_df: float | np.ndarray) -> np.ndarray:
    return special.fdtrc(df, np.minimum(prior_df, _MAX_DF), ratio)


def _has_trend(values: np.ndarray, basis: np.ndarray) -> bool:
    """By an F test without the highest values, since an outlier's mean is often extreme too."""
    is_retained = values <= np.quantile(values, 1 - _TRIMMED_FRACTIONS[0])
    values, basis = values[is_retained], basis[is_retained]
    (count, width), fitted = basis.shape, basis @ np.linalg.lstsq(basis, values)[0]
    ratio = np.var(fitted) / np.var(values - fitted) * (count - width) / max(width - 1, 1)
    return special.fdtrc(width - 1, count - width, ratio) < _LEVEL


def _has_outliers(tail: np.ndarray) -> bool:
    """Whether the smallest tail probabilities are too small for a uniform sample."""
    count = len(tail)
    ranks = 2 ** np.arange(int(count * _TRIMMED_FRACTIONS[1]).bit_length())
    probabilities = special.betainc(ranks, count + 1 - ranks, np.sort(tail)[ranks - 1])
    return probabilities.min() < _LEVEL


def _match_moments(raw: np.ndarray, df: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, float]:
    """The coefficients of the log of the prior's scale, and its degrees of freedom."""
    values, (count, width) = _center_logarithms(raw, df), basis.shape
    coef = np.linalg.solve(basis.T @ basis, values @ basis)
    distinct_df, df_counts = np.unique(df, return_counts=True)
    sampling_variance = special.polygamma(1, distinct_df / 2) @ df_counts / count
    variance = ((values - basis @ coef) ** 2).sum() / (count - width) - sampling_variance
    if variance <= 0:
        return (coef if width > 1 else np.log([raw.mean()])), np.inf
    # Newton's method on the reciprocal of the trigamma function, which is nearly linear.
    half_df = 0.5 + 1 / variance
    for _ in range(20):
        trigamma, derivative = special.polygamma([1, 2], half_df)
        half_df += trigamma * (1 - trigamma / variance) / derivative
    coef[0] += special.digamma(half_df) - np.log(half_df)
    return coef, 2 * half_df


def _match_trimmed_moments(
    raw: np.ndarray, df: np.ndarray, basis: np.ndarray
) -> tuple[np.ndarray, float]:
    """Replace the extreme dispersions by the quantiles that the prior expects, to convergence.

    The arguments are in increasing order of the ratio of `raw` to its trend.
    """
    probability = (np.arange(len(raw)) + 0.5) / len(raw)
    is_extreme = (probability < _TRIMMED_FRACTIONS[0]) | (probability > 1 - _TRIMMED_FRACTIONS[1])
    raw = raw.copy()
    for _ in range(100):
        coef, prior_df = _match_moments(raw, df, basis)
        quantiles = special.fdtri(df[is_extreme], min(prior_df, _MAX_DF), probability[is_extreme])
        previous, raw[is_extreme] = raw[is_extreme], np.exp(basis[is_extreme] @ coef) * quantiles
        if np.allclose(previous, raw[is_extreme], 1e-4, 0):
            break
    return coef, prior_df


def _reduce_outlier_df(ratio: np.ndarray, df: np.ndarray, prior_df: float) -> np.ndarray:
    """Each model's prior df: lower by its probability of being an outlier."""
    tail = _compute_tail(ratio, df, prior_df)
    order = np.argsort(tail)
    # An outlier has the degrees of freedom under which the most extreme ratio is the median.
    candidates = np.geomspace(prior_df, 1e-3, 200)
    outlier_df = np.interp(
        0.5, _compute_tail(ratio[order[0]], df[order[0]], candidates), candidates
    )
    expected_share = np.minimum(tail[order] * len(tail) / (np.arange(len(tail)) + 0.5), 1)
    result = np.empty_like(tail)
    result[order] = outlier_df + np.maximum.accumulate(expected_share) * (prior_df - outlier_df)
    return result
