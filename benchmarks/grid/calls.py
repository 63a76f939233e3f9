"""The methods of a finished Poisson fit, in each library."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special


class Method(NamedTuple):
    # Each takes its library's result and the design.
    jaxglm: Callable
    statsmodels: Callable
    # From the design, the response, the coefficients and their standard errors.
    numpy: Callable | None = None


def _compute_unit_deviance(X, y, coef):
    mu = np.exp(coef @ X.T)
    return 2 * (y * np.log(np.maximum(y, 1) / mu) - y + mu), y - mu


def _compute_residuals(X, y, coef, se):
    deviance, difference = _compute_unit_deviance(X, y, coef)
    return np.copysign(np.sqrt(np.abs(deviance)), difference)


def _compute_loglik(X, y, coef, se):
    eta = coef @ X.T
    return (y * eta - np.exp(eta) - special.gammaln(y + 1)).sum(-1)


def _refit_model(fit, X, **options):
    return type(fit.model)(fit.model.endog, X, fit.model.family).fit(**options)


def _compute_drop1(fit, X):
    deviances = [_refit_model(fit, np.delete(X, j, 1)).deviance for j in range(X.shape[1])]
    return np.array(deviances) - fit.deviance


def _format_summary(fit, X):
    str(fit.summary())
    return fit.aic


def _select_slopes(X):
    return np.eye(X.shape[1])[1:]


CALLS = {
    "predict": Method(
        lambda fit, X: fit.predict(X),
        lambda fit, X: fit.predict(X),
        lambda X, y, coef, se: np.exp(coef @ X.T),
    ),
    "deviance": Method(
        lambda fit, X: fit.deviance,
        lambda fit, X: fit.deviance,
        lambda X, y, coef, se: _compute_unit_deviance(X, y, coef)[0].sum(-1),
    ),
    "residuals": Method(
        lambda fit, X: fit.residuals(), lambda fit, X: fit.resid_deviance, _compute_residuals
    ),
    "loglik": Method(lambda fit, X: fit.loglik, lambda fit, X: fit.llf, _compute_loglik),
    "conf_int": Method(
        lambda fit, X: fit.conf_int(),
        lambda fit, X: fit.conf_int(),
        lambda X, y, coef, se: coef[..., None] + se[..., None] * special.ndtri([0.025, 0.975]),
    ),
    "null_deviance": Method(lambda fit, X: fit.null_deviance, lambda fit, X: fit.null_deviance),
    "predict_interval": Method(
        lambda fit, X: fit.predict_interval(X).upper,
        lambda fit, X: fit.get_prediction(X).conf_int()[:, 1],
    ),
    "leverage": Method(lambda fit, X: fit.leverage(), lambda fit, X: fit.get_hat_matrix_diag()),
    "cooks_distance": Method(
        lambda fit, X: fit.cooks_distance(), lambda fit, X: fit.get_influence().cooks_distance[0]
    ),
    "robust": Method(
        lambda fit, X: fit.robust("HC0").se,
        lambda fit, X: _refit_model(fit, X, cov_type="HC0", start_params=fit.params).bse,
    ),
    "drop1": Method(lambda fit, X: fit.drop1().statistic, _compute_drop1),
    "wald_test": Method(
        lambda fit, X: fit.wald_test(_select_slopes(X)).statistic,
        lambda fit, X: fit.wald_test(_select_slopes(X), scalar=True).statistic,
    ),
    "summary": Method(_format_summary, _format_summary),
}
