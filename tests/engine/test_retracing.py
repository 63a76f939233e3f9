"""Compiled code is reused wherever a user would expect it to be."""

import jax
import numpy as np
import pytest
from helpers import record_compilations, simulate

import jaxglm
from jaxglm import families, links

pytestmark = pytest.mark.uncached


def test_compilations_are_counted():
    with record_compilations() as events:
        jax.jit(lambda x: x + 1)(1.0)
    assert len(events) == 1


@pytest.mark.parametrize(
    "build",
    [
        families.poisson,
        families.negative_binomial,
        families.tweedie,
        families.student_t,
        lambda: families.gamma(links.power(0.3)),
        lambda: families.quasi(abs, "log"),
    ],
)
def test_a_family_built_twice_is_equal(build):
    assert build() == build()
    assert hash(build()) == hash(build())


def test_new_data_of_a_similar_size_compile_nothing():
    assert np.isfinite(jaxglm.fit(*simulate(), "poisson").aic)
    with record_compilations() as events:
        for seed, n in enumerate(range(33, 64, 5)):
            assert np.isfinite(jaxglm.fit(*simulate(n=n, seed=seed), families.poisson()).aic)
    assert events == []


def test_new_values_of_a_fixed_parameter_compile_nothing():
    X, y = simulate("negative_binomial")
    jaxglm.fit(X, y, families.negative_binomial(1.0))
    with record_compilations() as events:
        for theta in (0.5, 2, 30.0):
            jaxglm.fit(X, y, families.negative_binomial(theta))
    assert events == []


def test_the_size_of_a_long_batch_compiles_nothing():
    X, y = simulate(models=(20_011,))
    jaxglm.fit(X, y, "poisson")
    with record_compilations() as events:
        for models in (20_000, 17_389, 15_013):
            jaxglm.fit(X, y[:models], "poisson")
    assert events == []


def test_fits_of_new_data_do_not_retrace_a_function_that_takes_them():
    traces = []

    @jax.jit
    def compute_slope(fit):
        traces.append(fit)
        return fit.coef[1]

    for seed in range(3):
        compute_slope(jaxglm.fit(*simulate(seed=seed), families.poisson()))
    assert len(traces) == 1
