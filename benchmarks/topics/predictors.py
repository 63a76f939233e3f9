"""Models with several predictors: zero-inflated counts, ordered classes and unordered ones."""

import warnings
from collections.abc import Callable
from functools import partial

import numpy as np

import jaxglm
from benchmarks import rlang
from benchmarks.harness import Benchmark, format_shape
from benchmarks.timing import Result

# Each fits the model of the response v from matrices, and gives its coefficients and their errors.
_R_LOOP = """
fits <- sapply(seq_len(nrow(y)), function(i) {{ v <- y[i, ]; {fit} }})
half <- seq_len(nrow(fits) / 2)
list(coef = t(fits[half, ]), se = t(fits[-half, ]))
"""
_PSCL = """
fit <- zeroinfl(v ~ X - 1 | Z - 1, dist = "negbin")
c(coef(fit), sqrt(diag(vcov(fit))))
"""
_CLM = """
fit <- clm.fit(factor(v), cbind("(Intercept)" = 1, X))
c(fit$beta, tail(sqrt(diag(fit$vcov)), ncol(X)))
"""
_MULTINOM = """
fit <- multinom(factor(v) ~ X - 1, Hess = TRUE, trace = FALSE)
c(t(coef(fit)), sqrt(diag(vcov(fit))))
"""


def _draw_design(rng: np.random.Generator, row_count: int, column_count: int) -> np.ndarray:
    return np.column_stack([np.ones(row_count), rng.normal(size=(row_count, column_count - 1))])


def _draw_classes(rng: np.random.Generator, X: np.ndarray, *shape: int) -> np.ndarray:
    """`shape` is any batch axis, and then the number of classes."""
    eta = rng.normal(size=(*shape, X.shape[1])) @ X.T / np.sqrt(X.shape[1])
    return np.argmax(eta + rng.gumbel(size=eta.shape), -2)


def _fit(X: np.ndarray, y: np.ndarray, family: object, **options: object) -> Result:
    fit = jaxglm.fit(X, y, family, small_sample=False, **options).joint
    return {"coef": fit.coef, "se": fit.se}


def _time_peers(
    bench: Benchmark,
    r_fit: tuple[str, str],
    fit_statsmodels: Callable,
    target: int,
    **arrays: np.ndarray,
) -> None:
    """R stops at a relative change of 1e-8 in the log-likelihood, so it agrees loosely."""
    y, (package, code) = arrays["y"], r_fit
    sample = bench.scale_size(60), len(y)
    arrays["y"] = y[: sample[0]]
    call = partial(rlang.time_script, package, _R_LOOP.format(fit=code), **arrays)
    bench.time_peer(f"{package} loop", call, rtol=2e-2, min_speedup=target, sample=sample)
    sample = bench.scale_size(20), len(y)

    def fit_in_loop() -> Result:
        with warnings.catch_warnings(action="ignore"):
            coef, se = np.array([fit_statsmodels(row) for row in y[: sample[0]]]).swapaxes(0, 1)
        return {"coef": coef, "se": se}

    bench.time_peer("statsmodels loop", fit_in_loop, rtol=2e-2, min_speedup=target, sample=sample)


def time_zero_inflated(bench: Benchmark) -> None:
    count, n = bench.draw_sizes(5_000, 300)
    count, rng = bench.scale_size(count), np.random.default_rng(count)
    X, Z = _draw_design(rng, n, 4), _draw_design(rng, n, 2)
    mu = np.exp(([1.5, 0, 0, 0] + rng.normal(size=(count, 4)) * 0.3) @ X.T)
    zero_eta = ([-0.8, 0] + rng.normal(size=(count, 2)) * 0.4) @ Z.T
    y = rng.negative_binomial(2, 2 / (2 + mu)) * (rng.logistic(size=mu.shape) > zero_eta)
    family = jaxglm.families.zero_inflated("negative_binomial")
    call = partial(_fit, X, y, family, designs={"zero_probability": Z})
    bench.time_jaxglm(f"zero-inflated negative binomial, {format_shape(count, n)} x (4 + 2)", call)

    def fit_statsmodels(row: np.ndarray) -> np.ndarray:
        from statsmodels.api import ZeroInflatedNegativeBinomialP

        fit = ZeroInflatedNegativeBinomialP(row, X, Z).fit(disp=False, maxiter=500)
        return np.array([fit.params, fit.bse])[:, [2, 3, 4, 5, 0, 1]]

    _time_peers(bench, ("pscl", _PSCL), fit_statsmodels, 100, X=X, Z=Z, y=y)


def time_ordinal(bench: Benchmark) -> None:
    count, n = bench.draw_sizes(5_000, 300)
    count, rng = bench.scale_size(count), np.random.default_rng(count)
    X = rng.normal(size=(n, 5))
    eta = rng.normal(size=(count, 5)) @ X.T / 2
    y = np.digitize(eta + rng.logistic(size=eta.shape), [-1.8, -0.5, 0.6, 2])
    bench.time_jaxglm(
        f"5 ordered levels, {format_shape(count, n, 5)}", partial(_fit, X, y, "ordinal")
    )

    def fit_statsmodels(row: np.ndarray) -> np.ndarray:
        from statsmodels.miscmodels.ordinal_model import OrderedModel

        fit = OrderedModel(row, X, distr="logit").fit(method="bfgs", disp=False)
        return np.array([fit.params, fit.bse])[:, :5]

    _time_peers(bench, ("ordinal", _CLM), fit_statsmodels, 50, X=X, y=y)


def time_multinomial(bench: Benchmark) -> None:
    count, n = bench.draw_sizes(5_000, 300)
    count, rng = bench.scale_size(count), np.random.default_rng(count)
    X = _draw_design(rng, n, 5)
    y = _draw_classes(rng, X, count, 4)
    bench.time_jaxglm(f"4 classes, {format_shape(count, n, 5)}", partial(_fit, X, y, "multinomial"))

    def fit_statsmodels(row: np.ndarray) -> np.ndarray:
        from statsmodels.api import MNLogit

        fit = MNLogit(row, X).fit(disp=False)
        return np.array([fit.params.T.ravel(), fit.bse.T.ravel()])

    _time_peers(bench, ("nnet", _MULTINOM), fit_statsmodels, 50, X=X, y=y)


def time_tall_multinomial(bench: Benchmark) -> None:
    n, p = bench.draw_sizes(200_000, 30)
    n, rng = bench.scale_size(n, 2_000), np.random.default_rng(n)
    X = _draw_design(rng, n, p)
    y = _draw_classes(rng, X, 8)
    bench.time_jaxglm(f"8 classes, {format_shape(n, p)}", partial(_fit, X, y, "multinomial"))

    def fit_sklearn(solver: str) -> Result:
        from sklearn.linear_model import LogisticRegression

        model = LogisticRegression(
            alpha=0, solver=solver, tol=1e-8, fit_intercept=False, max_iter=500
        )
        coef = model.fit(X, y).coef_
        return {"coef": (coef[1:] - coef[0]).ravel()}

    for solver in ("lbfgs", "newton-cholesky"):
        bench.time_peer(
            f"scikit-learn {solver}, no se", partial(fit_sklearn, solver), min_speedup=2
        )


WORKLOADS = {
    "zero-inflated": time_zero_inflated,
    "ordinal": time_ordinal,
    "multinomial": time_multinomial,
    "multinomial-tall": time_tall_multinomial,
}
