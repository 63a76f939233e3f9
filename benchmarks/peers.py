"""Adapters from a `Problem` to other libraries. Each library is imported on its first call."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from benchmarks import rlang
from benchmarks.data import Problem
from benchmarks.timing import Result

_STATSMODELS_LINKS = {"cloglog": "CLogLog", "inverse": "InversePower"}
_SURVREG = """
fits <- sapply(seq_len(nrow(y)), function(i) {
  fit <- survreg(Surv(y[i, ], event[i, ]) ~ X - 1)
  c(1 / fit$scale, coef(fit)[1] + lgamma(1 + fit$scale), coef(fit)[-1])
})
list(shape = fits[1, ], coef = t(fits[-1, ]))
"""


def stack_results(results: list[Result]) -> Result:
    return {key: np.array([result[key] for result in results]) for key in results[0]}


def fit_in_loop(fit_model: Callable[[Problem], Result], problem: Problem, count: int) -> Result:
    """Applies an adapter for one model to each of the first `count` models."""
    results = [fit_model(problem.select_models(i).drop_missing_rows()) for i in range(count)]
    return results[0] if problem.y.ndim == 1 else stack_results(results)


def create_statsmodels_glm(problem: Problem) -> Any:
    import statsmodels.api as sm

    link = getattr(sm.families.links, _STATSMODELS_LINKS.get(problem.link, problem.link.title()))()
    family = getattr(sm.families, problem.family.title().replace("_", ""))(link)
    return sm.GLM(problem.y, problem.X, family, problem.offset, var_weights=problem.weights)


def fit_statsmodels(problem: Problem) -> Result:
    if problem.family not in ("negative_binomial", "beta", "student_t"):
        fit = create_statsmodels_glm(problem).fit()
        return {"coef": fit.params, "se": fit.bse}
    from statsmodels.discrete.discrete_model import NegativeBinomial
    from statsmodels.miscmodels.tmodel import TLinearModel
    from statsmodels.othermod.betareg import BetaModel

    create_model = {
        "negative_binomial": NegativeBinomial,
        "beta": BetaModel,
        "student_t": functools.partial(TLinearModel, fix_df=4),
    }[problem.family]
    with contextlib.redirect_stdout(None):  # the constructor of TLinearModel prints
        fit = create_model(problem.y, problem.X).fit(method="bfgs", maxiter=200, disp=False)
    theta = {"theta": 1 / fit.params[-1]} if problem.family == "negative_binomial" else {}
    return {"coef": fit.params[:-1], "observed_se": fit.bse, **theta}


def fit_statsmodels_formula(formula: str, frame: Any, family: str) -> Result:
    from statsmodels.formula.api import glm
    from statsmodels.genmod import families

    fit = glm(formula, frame, family=getattr(families, family.title())()).fit()
    return {"coef": fit.params, "se": fit.bse, "p_value": fit.pvalues}


def fit_rustystats(problem: Problem) -> Result:
    """The array routine that its data frame interface calls."""
    from rustystats._rustystats import fit_glm_py

    X, y = np.asarray(problem.X, float), np.asarray(problem.y, float)
    family = problem.family.replace("_", "")
    fit = fit_glm_py(y, X, family, problem.link, offset=problem.offset, weights=problem.weights)
    # For these families its dispersion estimator differs, so the standard errors are not compared.
    key = "other_se" if family in ("gamma", "tweedie") else "se"
    return {"coef": fit.params, key: fit.bse()}


def fit_rustystats_frame(frame: Any, family: str) -> Result:
    """Regresses the first column, "y", of a polars frame on the others."""
    from rustystats import glm_dict

    terms = {name: {"type": "linear"} for name in frame.columns[1:]}
    fit = glm_dict(response="y", terms=terms, data=frame, family=family).fit()
    return {"coef": fit.params, "se": fit.bse()}


def fit_glum(problem: Problem, compute_se: bool = False, **options: Any) -> Result:
    """`problem.X` may be a sparse matrix or a data frame. `options` go to the estimator."""
    from glum import GeneralizedLinearRegressor

    X, y, options = problem.X, problem.y, {"fit_intercept": False, "gradient_tol": 1e-6, **options}
    model = GeneralizedLinearRegressor(family=problem.family, link=problem.link, **options)
    model.fit(X, y, sample_weight=problem.weights, offset=problem.offset)
    coef = np.r_[model.intercept_, model.coef_] if model.fit_intercept else model.coef_
    if not compute_se:
        return {"coef": coef}
    se = model.std_errors(X, y, dispersion=1.0, robust=False, expected_information=True)
    return {"coef": coef, "se": se * np.sqrt(1 - len(coef) / len(y))}  # removes n / (n - p)


def fit_scikit_learn(problem: Problem, solver: str) -> Result:
    """It has no standard errors."""
    from sklearn.linear_model import GammaRegressor, LogisticRegression, PoissonRegressor

    options = {"solver": solver, "fit_intercept": False, "tol": 1e-6}
    arrays = problem.X, problem.y, problem.weights
    if problem.family == "binomial":
        return {"coef": LogisticRegression(C=np.inf, **options).fit(*arrays).coef_[0]}
    regressor = {"poisson": PoissonRegressor, "gamma": GammaRegressor}[problem.family]
    return {"coef": regressor(alpha=0, **options).fit(*arrays).coef_}


def fit_survreg(problem: Problem, event: np.ndarray | None = None) -> Result:
    """A loop over all models, in R. `event` is 0 where `y` is censored."""
    event = np.ones_like(problem.y) if event is None else event
    return rlang.time_script("survival", _SURVREG, X=problem.X, y=problem.y, event=event)


def fit_glmax(problem: Problem) -> Result:
    """All models in one `jit(vmap)`."""
    with jax.enable_x64(problem.X.dtype == np.float64):
        return _compile_glmax(problem.family, problem.X.ndim, problem.y.ndim)(problem.X, problem.y)


@functools.cache
def _compile_glmax(family: str, x_ndim: int, y_ndim: int) -> Callable:
    import glmax

    jax.config.update("jax_enable_x64", False)  # importing glmax enables it for the process
    model = getattr(glmax, family.title())()

    def fit_model(X, y):
        result = glmax.infer(glmax.fit(model, X, y))
        return {"coef": result.params.beta, "se": result.se}

    in_axes = 0 if x_ndim == 3 else None, 0
    return jax.jit(jax.vmap(fit_model, in_axes) if y_ndim == 2 else fit_model)
