"""The time of contrasts, robust standard errors and profile intervals, given the fit."""

from functools import partial

import numpy as np
from scipy import stats

import jaxglm
from benchmarks import rlang
from benchmarks.harness import Benchmark

_FITS = "fits <- lapply(seq_len(nrow(y)), function(i) glm(y[i, ] ~ X - 1, family = binomial))"
_CONFINT = """
limits <- suppressMessages(sapply(fits, confint, simplify = "array"))
list(limits = aperm(limits, c(3, 1, 2)))
"""


def time_contrast(bench: Benchmark) -> None:
    problem = bench.simulate("poisson", (10_000, 500, 8))
    fit = jaxglm.fit(problem.X, problem.y, "poisson")
    a = np.subtract(*np.eye(problem.X.shape[1])[1:3])

    def run_jaxglm() -> dict:
        result = fit.contrast(a)
        return {"p_value": result.p_value, "lower": result.lower, "upper": result.upper}

    bench.time_jaxglm(problem.description, run_jaxglm)
    bench.time_baseline("the fit", problem.fit_jaxglm, max_time_ratio=0.25)
    estimate, se = fit.coef @ a, np.sqrt(fit.cov @ a @ a)
    lower, upper = stats.norm.interval(0.95, estimate, se)
    p_value = 2 * stats.norm.sf(np.abs(estimate / se))
    bench.check_result("closed form", {"p_value": p_value, "lower": lower, "upper": upper})


def time_hc3(bench: Benchmark) -> None:
    problem = bench.simulate("poisson", (10_000, 500, 8))
    X, y, fit = problem.X, problem.y, jaxglm.fit(problem.X, problem.y, "poisson")
    bench.time_jaxglm(problem.description, lambda: {"robust_se": fit.robust("HC3").se})
    bench.time_baseline("the fit", problem.fit_jaxglm, max_time_ratio=2)
    mu = np.exp(fit.coef[:50] @ X.T)
    influence = X @ np.linalg.inv(X.T * mu[:, None] @ X)
    leverage = mu * (influence * X).sum(axis=-1)
    terms = influence * ((y[:50] - mu) / (1 - leverage))[..., None]
    bench.check_result("closed form", {"robust_se": np.linalg.norm(terms, axis=1)}, rtol=1e-5)


def time_profile(bench: Benchmark) -> None:
    problem, sample_size = bench.simulate("binomial", (1_000, 200, 5)), bench.scale_size(30)
    X, y, fit = problem.X, problem.y, jaxglm.fit(problem.X, problem.y, "binomial")
    bench.time_jaxglm(problem.description, lambda: {"limits": fit.conf_int(method="profile")})
    call = partial(rlang.time_script, "MASS", _CONFINT, setup=_FITS, X=X, y=y[:sample_size])
    # R interpolates the profile with a spline, which limits the agreement.
    bench.time_peer("R confint loop", call, 1e-3, min_speedup=100, sample=(sample_size, len(y)))


WORKLOADS = {"contrast": time_contrast, "hc3": time_hc3, "profile": time_profile}
