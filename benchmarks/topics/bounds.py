"""A fit's time against hardware lower bounds, and the overhead of automatic differentiation."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxglm
from benchmarks import closed_form
from benchmarks.data import simulate, simulate_problem
from benchmarks.harness import Benchmark, call_in_float64, print_row
from benchmarks.timing import Timer


def _time_read(values: np.ndarray) -> float:
    parts = np.array_split(values.reshape(-1).view(np.uint64), os.process_cpu_count())
    with ThreadPoolExecutor(len(parts)) as pool:
        return Timer(lambda: {"max": max(pool.map(np.max, parts))}).time_warm_calls().median_seconds


def _time_multiply_add() -> float:
    a, b = np.ones((2, 1500, 1500))
    return Timer(lambda: {"product": a @ b}).time_warm_calls().median_seconds / len(a) ** 3


def time_against_bounds(bench: Benchmark, shape: tuple) -> None:
    """Any solver must read the data once, and form one Gram matrix per model for its covariance."""
    problem = simulate_problem("poisson", *shape)
    bench.time_jaxglm(problem.description, problem.fit_jaxglm)
    products = problem.y.size * shape[2] * (shape[2] + 1) / 2
    lower_bounds = {
        "reading the data once": _time_read(problem.X) + _time_read(problem.y),
        "one Gram at BLAS's peak": products * _time_multiply_add(),
    }
    for label, seconds in lower_bounds.items():
        print_row(label, f"{seconds:.3g} s", f"time ratio {bench.seconds / seconds:.1f}x")


def time_autodiff(bench: Benchmark, family: str) -> None:
    """Each row's score and weight, on a block that stays in cache."""
    resolved_family = jaxglm.families.resolve(family)
    y = simulate(family, None, 2**15, 2)[1]
    eta = np.random.default_rng(0).normal(size=y.shape)

    def evaluate_autodiff(y, eta):
        return resolved_family.score(y, eta), resolved_family.information(y, eta)

    def evaluate_closed_form(y, eta):
        mu, weight = closed_form.compute_mean_and_weight(jnp, eta, family)
        return y - mu, weight

    @partial(jax.jit, static_argnums=0)
    def run_passes(evaluate, y, eta):
        def run_pass(_, previous):
            # The compiler cannot hoist work that depends on the previous iteration.
            return evaluate(y, eta + 1e-30 * (previous[0] + previous[1]))

        return {"score_and_weight": jax.lax.fori_loop(0, 200, run_pass, (y, y))}

    run = partial(call_in_float64, run_passes)
    bench.time_jaxglm(f"200 passes over {len(y):,} rows", partial(run, evaluate_autodiff, y, eta))
    bench.time_peer("closed form", partial(run, evaluate_closed_form, y, eta), rtol=1e-10)


WORKLOADS = {
    "responses": partial(time_against_bounds, shape=(10_000, 500, 8)),
    "tall": partial(time_against_bounds, shape=(None, 1_000_000, 50)),
    "autodiff-poisson": partial(time_autodiff, family="poisson"),
    "autodiff-logistic": partial(time_autodiff, family="binomial"),
}
