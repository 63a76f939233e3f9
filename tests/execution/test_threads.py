from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from helpers import assert_same_fit, read_output, simulate, start_python

import jaxglm


def test_calls_from_several_threads_give_the_same_fits():
    jobs = [
        (*simulate(family, models, seed=seed), family)
        for seed in range(4)
        for family in ("poisson", "gaussian")
        for models in ((), (10_007,))
    ]
    with ThreadPoolExecutor(4) as pool:
        fits = list(pool.map(lambda job: jaxglm.fit(*job), jobs))
    for fit, job in zip(fits, jobs, strict=True):
        assert fit.coef.dtype == np.float64
        assert_same_fit(fit, jaxglm.fit(*job), rtol=1e-14)


def test_threads_may_race_to_a_new_family():
    X, y = simulate()
    family = jaxglm.Family(lambda y, mu: jax.scipy.stats.poisson.logpmf(y, mu), "log", "count")
    with ThreadPoolExecutor(3) as pool:
        fits = list(pool.map(lambda _: jaxglm.fit(X, y, family), range(3)))
    for fit in fits:
        assert_same_fit(fit, jaxglm.fit(X, y, "poisson"))


def test_a_running_fit_does_not_change_another_threads_precision():
    X, y = simulate(models=(10_007,))
    with ThreadPoolExecutor(1) as pool:
        running, dtypes = pool.submit(jaxglm.fit, X, y, "poisson"), {jnp.ones(1).dtype}
        while not running.done():
            dtypes.add(jnp.ones(1).dtype)
    assert dtypes == {np.dtype(np.float32)}
    assert running.result().coef.dtype == np.float64


def test_wide_blocks_on_every_core_do_not_deadlock():
    code = """
import numpy as np, jaxglm
rng = np.random.default_rng(0)
X, y = rng.normal(size=(200, 60)) / 8, rng.poisson(2, size=(1024, 200))
print(all(jaxglm.fit(X, y, "poisson").converged.all() for _ in range(5)))
"""
    assert read_output(start_python(code), timeout=120) == "True"


def test_blas_thread_count_is_restored_after_overlapping_calls():
    code = """
from concurrent.futures import ThreadPoolExecutor
import scipy.linalg, threadpoolctl
from jaxglm.runtime.pool import serial_blas
def counts():
    return {library["num_threads"] for library in threadpoolctl.threadpool_info()}
before = counts()
with ThreadPoolExecutor(1) as other:
    other.submit(serial_blas.__enter__).result()
    with serial_blas:
        other.submit(serial_blas.__exit__).result()
        during = counts()
    print(during, counts() == before)
"""
    assert read_output(start_python(code)) == "{1} True"
