"""Likelihood ratios: the statistics of nested fits, and their reference distributions."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxglm.inference import likelihood
from jaxglm.inference.estimates import Estimates
from jaxglm.inference.fitted import Fitted
from jaxglm.inference.hypotheses import build_joint_test
from jaxglm.inference.reports import JointTest
from jaxglm.numerics.precision import get_namespace, is_traced
from jaxglm.numerics.types import BatchArray, Scalar
from jaxglm.objective.model import Model
from jaxglm.objective.problem import Problem
from jaxglm.objective.solution import Solution, Status
from jaxglm.validation.warnings import warn


def evaluate_negative_twice_loglik(fitted: Fitted) -> Scalar:
    """Minus twice the log-likelihood at unit dispersion, with any prior, up to a constant."""
    problem, model = fitted.all_rows, fitted.model
    if problem.traits.is_exponential and not problem.auxiliary_names:
        # The deviance avoids cancellation at any scale of y.
        value = problem.frequency @ likelihood.compute_fitted_deviances(fitted)
    else:
        value = -2 * problem.compute_loglik(fitted.eta, fitted.auxiliary_eta)
    log_prior = model.penalty.compute_log_prior(problem, fitted.solution.coef)
    return value - 2 * log_prior * model.family.fixed.get("dispersion", 1)


def compute_negative_twice_loglik(model: Model, solution: Solution) -> Scalar:
    """`evaluate_negative_twice_loglik`, or NaN where no maximum was found."""
    value = evaluate_negative_twice_loglik(Fitted(model, solution))
    return jnp.where(solution.status <= Status.SEPARATED, value, jnp.nan)


def compute_penalised_loglik(model: Model, solution: Solution) -> Scalar:
    value = likelihood.compute_loglik(model, solution)
    return value + model.penalty.compute_log_prior(Problem(model), solution.coef)


def require_likelihood(fit: Estimates, feature: str) -> None:
    fit.require_covariance(feature)
    if fit.robust_kind:
        raise ValueError(
            f"{feature} would rest on the likelihood and ignore the robust covariance; use "
            "wald_test or a Wald interval, or the fit from before robust()"
        )


def _has_small_sample_correction(fit: Estimates) -> bool:
    return fit.small_sample and bool(fit.family.auxiliary_names)


def _mask_nonpositive(values: BatchArray) -> BatchArray:
    return get_namespace(values).where(values > 0, values, np.nan)


def convert_to_f(
    fit: Estimates, lr_statistic: BatchArray, is_corrected: bool | None = None
) -> BatchArray:
    """A likelihood-ratio statistic as df times F. Either form is exact for a Gaussian."""
    if _has_small_sample_correction(fit) if is_corrected is None else is_corrected:
        df_resid = _mask_nonpositive(fit.df_resid)
        return get_namespace(lr_statistic).expm1(lr_statistic / fit.n_obs) * df_resid
    return lr_statistic / fit.likelihood_scale


def compute_critical_lr_statistic(fit: Estimates, quantile: BatchArray) -> BatchArray:
    """The likelihood-ratio statistic at which the signed root reaches a quantile of t or z."""
    if _has_small_sample_correction(fit):
        return fit.n_obs * fit.xp.log1p(quantile**2 / _mask_nonpositive(fit.df_resid))
    return quantile**2 * fit.likelihood_scale


def compute_ratio_test(
    fit: Estimates, lr_statistic: BatchArray, df: BatchArray, test: str
) -> JointTest:
    """The "lr" or "F" test of a restriction of `fit` with `df` fewer parameters."""
    xp = get_namespace(lr_statistic)
    lr_statistic = xp.maximum(lr_statistic, 0)
    df_numerator = xp.maximum(df, 1).astype(lr_statistic.dtype)
    has_auxiliary = bool(fit.family.auxiliary_names)
    if fit.moderation is not None:
        statistic = xp.where(fit.has_constant_response, np.nan, lr_statistic / fit.likelihood_scale)
        ratio = statistic / df_numerator
        return build_joint_test(ratio if test == "F" else statistic, ratio, df, fit.wald_df)
    if test == "F":
        ratio = convert_to_f(fit, lr_statistic, is_corrected=has_auxiliary) / df_numerator
        has_scale = has_auxiliary or fit.family.estimates_dispersion
        return build_joint_test(ratio, ratio, df, fit.df_resid if has_scale else None)
    df_resid = fit.df_resid if _has_small_sample_correction(fit) else None
    ratio = convert_to_f(fit, lr_statistic) / df_numerator
    return build_joint_test(lr_statistic / fit.likelihood_scale, ratio, df, df_resid)


def compute_score_test(
    reduced_status: BatchArray, full: Estimates, statistic: BatchArray, df: BatchArray
) -> JointTest:
    """From Rao's statistic at unit dispersion."""
    xp, is_solved = get_namespace(statistic), reduced_status <= Status.SEPARATED
    if full.family.estimates_dispersion:
        is_solved = is_solved & (full.status <= Status.SEPARATED)
    statistic = xp.where(is_solved, statistic / full.likelihood_scale, np.nan)
    ratio = statistic / xp.maximum(df, 1).astype(statistic.dtype)
    return build_joint_test(statistic, ratio, df, None)


def warn_on_refit_failures(
    fit: Estimates, has_failed: BatchArray, subject: str, where: Any = True
) -> None:
    """Warn if the refits of solved models failed, counting only those selected by `where`."""
    if is_traced((has_failed, where)):
        return
    if count := np.count_nonzero(has_failed & where & (fit.status <= Status.SEPARATED)):
        warn(
            f"{count:,} {subject} NaN, since the restricted model has no valid fit or did not "
            "converge; the Wald method needs no refit"
        )
