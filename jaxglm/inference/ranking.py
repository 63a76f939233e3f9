"""One contrast of each model of a batch, with what a table of results needs."""

from typing import Any

import numpy as np

from jaxglm.inference import contrasts, divergence
from jaxglm.inference.effect_shrinkage import shrink_effects
from jaxglm.inference.estimates import Estimates
from jaxglm.inference.hypotheses import check_choice, compute_signed_p_values, read_hypothesis
from jaxglm.inference.moderation.cox_reid import summarise_rows
from jaxglm.inference.multiplicity import adjust_p
from jaxglm.runtime.pool import serial_blas


@np.errstate(all="ignore")
def compute_ranking(
    fit: Estimates, a: Any, test: str = "wald"
) -> tuple[np.ndarray, dict[str, Any]]:
    """The flat indices of the models by increasing p-value, and the columns before sorting."""
    check_choice("test", test, ("wald", "F"))
    if not fit.shape:
        raise ValueError("this needs a batch of models, not one")
    if test == "F" and fit.moderation is None:
        raise ValueError('test="F" needs a fit with moderate=True; for this one use drop1')
    fit.require_covariance("a ranking")
    matrix, null, _ = read_hypothesis(fit, a, 0)
    if len(matrix) != 1:
        raise ValueError(
            f"this needs one contrast, not {len(matrix)}; test several jointly with wald_test, "
            "drop1 or compare"
        )
    if np.any(null):
        raise ValueError("this needs a contrast without a constant, which is tested against zero")
    result = contrasts.compute_contrast(fit, a, 0, "two-sided", 0.95, "wald")
    parts = result.estimate, result.se, result.statistic, result.p_value, result.log_p_value
    arrays: list[Any] = [np.asarray(x, float).reshape(fit.shape) for x in parts]
    estimate, se, statistic, p, log_p = arrays
    if test == "F":
        roots = divergence.compute_signed_roots(fit, matrix[0], estimate, 0.0, np.isfinite(se))
        statistic = np.where(np.isfinite(se), roots, statistic)
        p, log_p = compute_signed_p_values(statistic, fit.wald_df, "two-sided")
    if fit.moderation is None:
        rows = getattr(fit, "conditional_fit", fit)
        mean = np.asarray(fit.mask_invalid(rows.batch.map(summarise_rows, rows.solution).mean))
        effect, effect_se = estimate, np.where(np.isinf(se), np.nan, se)
    else:
        mean = np.asarray(fit.moderation.mean)
        effect = divergence.compute_finite_estimates(fit, matrix[0], estimate, se, statistic)
        effect_se = np.where(np.isinf(se) & (effect != 0), np.abs(effect / statistic), se)
    with serial_blas:
        shrunken = shrink_effects(effect, effect_se)
    columns = {"mean": mean, "estimate": estimate, "shrunken_estimate": shrunken, "se": se}
    columns |= {"p_value": p, "q_value": adjust_p(p)}
    return np.argsort(log_p, None, kind="stable"), {k: np.ravel(x) for k, x in columns.items()}
