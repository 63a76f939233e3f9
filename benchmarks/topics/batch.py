"""Many responses on one design, and one design per model."""

from functools import partial

from benchmarks import closed_form, peers
from benchmarks.harness import Benchmark

# These peers have loose tolerances: their largest error in a batch is about 1e-4.
_LOOSE_RTOL = 1e-3


def time_shared_design(bench: Benchmark, family: str, shape: tuple) -> None:
    problem, sample_size = bench.simulate(family, shape), bench.scale_size(150)
    bench.time_jaxglm(problem.description, problem.fit_jaxglm)
    bench.time_peer("glmax, jit(vmap)", partial(peers.fit_glmax, problem), min_speedup=10)
    call = partial(peers.fit_in_loop, peers.fit_statsmodels, problem, sample_size)
    bench.time_peer("statsmodels loop", call, min_speedup=150, sample=(sample_size, len(problem.y)))
    call = partial(closed_form.fit_blocked_numpy, problem.X, problem.y, family)
    bench.time_peer("blocked NumPy IRLS", call, _LOOSE_RTOL, min_speedup=2)


def time_batched_designs(bench: Benchmark, shape: tuple) -> None:
    problem = bench.simulate("binomial", shape, "own-designs")
    bench.time_jaxglm(problem.description, problem.fit_jaxglm)
    call = partial(peers.fit_glmax, problem)
    bench.time_peer("glmax, jit(vmap)", call, _LOOSE_RTOL, min_speedup=4)
    call = partial(closed_form.jitted, problem.X, problem.y, "binomial")
    bench.time_peer("closed form, jit(vmap)", call, _LOOSE_RTOL, min_speedup=2.5)


def time_gaussian(bench: Benchmark, shape: tuple) -> None:
    problem = bench.simulate("gaussian", shape)
    bench.time_jaxglm(problem.description, problem.fit_jaxglm)
    call = partial(closed_form.solve_least_squares, problem.X, problem.y)
    bench.time_peer("numpy.linalg.lstsq", call, rtol=1e-8, min_speedup=2)


_time_poisson = partial(time_shared_design, family="poisson")
_time_logistic = partial(time_shared_design, family="binomial")
WORKLOADS = {
    "responses-poisson": partial(_time_poisson, shape=(10_000, 500, 8)),
    "responses-logistic": partial(_time_logistic, shape=(10_000, 500, 8)),
    "designs-logistic": partial(time_batched_designs, shape=(20_000, 100, 5)),
    "gaussian": partial(time_gaussian, shape=(10_000, 500, 8)),
}
