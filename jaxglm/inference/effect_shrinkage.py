"""Shrink one effect of each model towards zero, under a prior that is estimated from the batch."""

import numpy as np

# Each scale of the prior's mixture is this multiple of the one before.
_SCALE_RATIO = 2.0
_MAX_SCALE_COUNT = 24
_ITERATIONS = 200


def shrink_effects(estimate: np.ndarray, se: np.ndarray) -> np.ndarray:
    """Posterior means under a mixture of normals about zero, whose weights are fitted by EM.

    Such a prior leaves large, precise effects nearly as they are (Stephens 2017). An infinite `se`
    gives zero, and a NaN gives NaN.
    """
    result = np.where(np.isinf(se), 0, estimate + 0 * se)
    is_used = np.isfinite(estimate + se) & (se > 0)
    if not estimate[is_used].any():
        return result
    estimate, variance = estimate[is_used], se[is_used] ** 2
    largest, smallest = 2 * np.abs(estimate).max(), np.sqrt(variance.min()) / 2
    count = int(np.clip(np.log(largest / smallest) / np.log(_SCALE_RATIO), 1, _MAX_SCALE_COUNT))
    prior_variance = np.geomspace(largest, min(smallest, largest / 2), count + 1)[:, None] ** 2
    total = prior_variance + variance
    loglik = -(estimate**2 / total + np.log(total)) / 2
    likelihood = np.exp(np.maximum(loglik - loglik.max(0), -200))
    weights = np.ones(len(total))
    for _ in range(_ITERATIONS):
        # One further model, shared among the components, keeps every weight positive.
        weights = weights * (likelihood @ (1 / (weights @ likelihood))) + 1 / len(weights)
    shrinkage_factor = weights @ (likelihood * prior_variance / total) / (weights @ likelihood)
    result[is_used] = estimate * shrinkage_factor
    return result
