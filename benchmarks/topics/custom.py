"""A family written by a user, against the same family built in."""

from functools import partial

import jax.numpy as jnp
from jax.scipy import stats

import jaxglm
from benchmarks.harness import Benchmark

_FAMILY_ARGUMENTS = {
    "poisson": (lambda y, mu: stats.poisson.logpmf(y, mu), "log", "count"),
    "binomial": (lambda y, mu: y * jnp.log(mu) + (1 - y) * jnp.log(1 - mu), "logit", "binary"),
}


def time_custom_family(bench: Benchmark, family: str) -> None:
    problem = bench.simulate(family, (10_000, 500, 8))
    custom_family = jaxglm.Family(*_FAMILY_ARGUMENTS[family])
    bench.time_jaxglm(problem.description, partial(problem.fit_jaxglm, custom_family))
    bench.time_baseline("built-in family", problem.fit_jaxglm, max_time_ratio=1.2)


WORKLOADS = {
    "poisson": partial(time_custom_family, family="poisson"),
    "logistic": partial(time_custom_family, family="binomial"),
}
