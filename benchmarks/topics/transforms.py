"""A fit inside the user's own `grad`, `vmap` and `jit`."""

from functools import partial

import jax
import numpy as np

import jaxglm
from benchmarks.harness import Benchmark, call_in_float64, get_estimates


def time_gradient(bench: Benchmark) -> None:
    problem = bench.simulate("poisson", (10_000, 500, 8))
    X, y = problem.X, problem.y

    def compute_loss(X, y):
        return (jaxglm.fit(X, y, "poisson").coef ** 2).sum() / 2

    @jax.jit
    def compute_value_and_gradient(X, y):
        value, (X_gradient, y_gradient) = jax.value_and_grad(compute_loss, (0, 1))(X, y)
        return {"value": value, "X_gradient": X_gradient, "y_gradient": y_gradient}

    call = partial(call_in_float64, compute_value_and_gradient, X, y)
    bench.time_jaxglm(f"value and gradient in X and y, {problem.description}", call)
    call = partial(call_in_float64, jax.jit(lambda X, y: {"value": compute_loss(X, y)}), X, y)
    bench.time_baseline("the value only, jitted", call, max_time_ratio=2.5)
    coef = jaxglm.fit(X, y, "poisson").coef[:50]
    information = X.T * np.exp(coef @ X.T)[:, None] @ X
    y_gradient = np.linalg.solve(information, coef[..., None])[..., 0] @ X.T
    bench.check_result("closed form", {"y_gradient": y_gradient}, rtol=1e-5)


def time_vmap(family: str, shape: tuple, features: list[str], bench: Benchmark) -> None:
    problem = bench.simulate(family, shape, *features)
    in_axes = 0 if problem.X.ndim == 3 else None, 0
    program = jax.jit(jax.vmap(lambda X, y: get_estimates(jaxglm.fit(X, y, family)), in_axes))
    call = partial(call_in_float64, program, problem.X, problem.y)
    bench.time_jaxglm(f"jit(vmap(fit)), {problem.description}", call)
    bench.time_baseline("the direct batch call", problem.fit_jaxglm, max_time_ratio=2)


WORKLOADS = {
    "gradient": time_gradient,
    "vmap-responses": partial(time_vmap, "poisson", (10_000, 500, 8), []),
    "vmap-designs": partial(time_vmap, "binomial", (20_000, 100, 5), ["own-designs"]),
}
