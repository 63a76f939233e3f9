"""Families with an auxiliary parameter: negative binomial and Weibull."""

from dataclasses import replace
from functools import partial

import numpy as np

import jaxglm
from benchmarks import peers, rlang
from benchmarks.data import THETA
from benchmarks.harness import Benchmark

# Unadjusted maximum likelihood. It estimates theta once, not jointly, and so stops short of the
# maximum. Its coefficients agree loosely, and statsmodels is the check of theta.
_GLMGAMPOI = """
fit <- glm_gp(y, design = X, size_factors = FALSE, overdispersion_shrinkage = FALSE,
              do_cox_reid_adjustment = FALSE)
list(coef = fit$Beta)
"""
_EDGER = "list(coef = mglmLevenberg(y, X, dispersion = 1 / theta)$coefficients)"


def time_estimated_theta(bench: Benchmark) -> None:
    problem = bench.simulate("negative_binomial", (20_000, 100, 4), "wide-means")
    bench.time_jaxglm(problem.description, problem.fit_jaxglm)
    sample = bench.scale_size(3_000), problem.model_count
    arrays = {"X": problem.X, "y": problem.y[: sample[0]]}
    call = partial(rlang.time_script, "glmGamPoi", _GLMGAMPOI, **arrays)
    bench.time_peer("glmGamPoi, no se", call, rtol=2e-2, min_speedup=20, sample=sample)
    sample = bench.scale_size(100), problem.model_count
    call = partial(peers.fit_in_loop, peers.fit_statsmodels, problem, sample[0])
    bench.time_peer("statsmodels loop", call, min_speedup=200, sample=sample)


def time_fixed_theta(bench: Benchmark) -> None:
    problem = bench.simulate("negative_binomial", (20_000, 100, 4))
    family = jaxglm.families.negative_binomial(theta=THETA)
    bench.time_jaxglm(problem.description, partial(problem.fit_jaxglm, family))
    arrays = {"X": problem.X, "y": problem.y, "theta": np.array([THETA])}
    call = partial(rlang.time_script, "edgeR", _EDGER, **arrays)
    bench.time_peer("edgeR mglmLevenberg, no se", call, rtol=1e-3, min_speedup=5)


def time_weibull(bench: Benchmark, is_censored: bool) -> None:
    problem, sample_size = bench.simulate("weibull", (10_000, 200, 5)), bench.scale_size(400)
    event, aux = np.ones_like(problem.y), None
    if is_censored:
        follow_up = np.random.default_rng(1).exponential(4, problem.y.shape)
        event = (problem.y <= follow_up).astype(float)
        problem, aux = replace(problem, y=np.minimum(problem.y, follow_up)), {"event": event}
    bench.time_jaxglm(problem.description, partial(problem.fit_jaxglm, aux=aux))
    sampled = slice(sample_size)
    call = partial(peers.fit_survreg, problem.select_models(sampled), event[sampled])
    bench.time_peer("survreg loop", call, min_speedup=30, sample=(sample_size, len(event)))


WORKLOADS = {
    "negative-binomial": time_estimated_theta,
    "negative-binomial-fixed": time_fixed_theta,
    "weibull": partial(time_weibull, is_censored=False),
    "weibull-censored": partial(time_weibull, is_censored=True),
}
