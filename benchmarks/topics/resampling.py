"""The bootstrap, and cross-validation along a penalty path."""

from functools import partial

import numpy as np

import jaxglm
from benchmarks import peers, rlang
from benchmarks.data import Problem, simulate
from benchmarks.harness import Benchmark, format_shape

_FOLD_COUNT = 5
_GLMNET = """
fit <- cv.glmnet(X, y, family = "poisson", alpha = l1_ratio, lambda = alphas, foldid = fold + 1,
                 standardize = FALSE, thresh = 1e-10)
list(curve = fit$cvm / fit$cvm[1], coef = as.vector(coef(fit, s = "lambda.min")))
"""


def time_bootstrap(bench: Benchmark) -> None:
    resample_count, sample_size = bench.scale_size(2_000, minimum=100), 100
    X, y = simulate("binomial", None, 2_000, 10)

    def run_jaxglm() -> dict:
        coef = jaxglm.bootstrap(jaxglm.fit(X, y, "binomial"), n_resamples=resample_count).coef
        return {"se": coef.std(axis=0)}

    def run_statsmodels() -> dict:
        resamples = np.random.default_rng(0).integers(len(y), size=(sample_size, len(y)))
        problems = (Problem("binomial", "logit", X[indices], y[indices]) for indices in resamples)
        fits = peers.stack_results([peers.fit_statsmodels(problem) for problem in problems])
        return {"se": fits["coef"].std(axis=0)}

    bench.time_jaxglm(f"logistic, {format_shape(resample_count, 2_000, 10)}", run_jaxglm)
    # The two draw different resamples, so they agree only to Monte Carlo error.
    sample = sample_size, resample_count
    bench.time_peer("statsmodels loop", run_statsmodels, rtol=0.2, min_speedup=100, sample=sample)


def _cross_validate_glum(X, y, fold, alphas, l1_ratio) -> dict:
    from glum import GeneralizedLinearRegressorCV
    from sklearn.model_selection import PredefinedSplit

    options = {"alphas": alphas, "l1_ratio": l1_ratio, "cv": PredefinedSplit(fold)}
    model = GeneralizedLinearRegressorCV(family="poisson", gradient_tol=1e-6, **options).fit(X, y)
    curve = model.deviance_path_.reshape(_FOLD_COUNT, -1).mean(axis=0)
    return {"curve": curve / curve[0], "coef": np.r_[model.intercept_, model.coef_]}


def time_cross_validation(bench: Benchmark, l1_ratio: float) -> None:
    row_count = _FOLD_COUNT * bench.scale_size(1_000, minimum=100)
    X, y = simulate("poisson", None, row_count, 50)
    slopes = np.ascontiguousarray(X[:, 1:])
    fold = np.arange(row_count) % _FOLD_COUNT
    alphas = np.geomspace(1, 1e-4, 50) * (1 if l1_ratio else 30)

    def run_jaxglm() -> dict:
        penalty = (jaxglm.penalties.lasso if l1_ratio else jaxglm.penalties.ridge)(alphas)
        result = jaxglm.cross_validate(X, y, "poisson", penalty, folds=_FOLD_COUNT, groups=fold)
        curve = result.deviance.mean(axis=0)
        return {"curve": curve / curve[0], "coef": result.fit.coef}

    description = f"Poisson, {_FOLD_COUNT} folds x 50 alphas on {row_count:,} x 50, and the refit"
    bench.time_jaxglm(description, run_jaxglm)
    call = partial(_cross_validate_glum, slopes, y, fold, alphas, l1_ratio)
    bench.time_peer("glum", call, min_speedup=2)
    path = {"alphas": alphas, "l1_ratio": np.array([l1_ratio])}
    call = partial(rlang.time_script, "glmnet", _GLMNET, X=slopes, y=y, fold=fold, **path)
    bench.time_peer("cv.glmnet", call, min_speedup=2)


WORKLOADS = {
    "bootstrap": time_bootstrap,
    "cross-validate-ridge": partial(time_cross_validation, l1_ratio=0.0),
    "cross-validate-lasso": partial(time_cross_validation, l1_ratio=1.0),
}
