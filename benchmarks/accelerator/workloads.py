"""The jobs that are timed. `scale` is the share of the full size, for a CPU or a small GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

import jaxglm
from benchmarks import closed_form
from benchmarks.data import simulate
from benchmarks.harness import format_shape

Call = Callable[[], dict[str, Any]]


class Workload(NamedTuple):
    title: str
    call: Call
    # The size of the input, which any method must read once.
    input_bytes: int
    max_seconds: float | None = None
    baseline_name: str | None = None
    baseline: Call | None = None
    # The baseline runs on this share of the models, and its time is scaled up.
    baseline_share: float = 1
    min_speedup: float | None = None


def _bind_fit(X: Any, y: Any, family: str, members: tuple[str, ...] = ("coef", "se")) -> Call:
    def call() -> dict[str, Any]:
        fit = jaxglm.fit(X, y, family, progress=False)
        return {name: getattr(fit, name) for name in members}

    return call


def _repeat(values: np.ndarray, count: int, xp: Any = jnp) -> Any:
    """Simulating is slower than fitting, so large inputs repeat a simulated part."""
    return xp.asarray(values)[xp.arange(count) % len(values)]


def _against_closed_form(
    title: str, X: Any, y: Any, family: str, min_speedup: float, share: float = 1, **targets: Any
) -> Workload:
    part = y if share == 1 else y[: round(share * len(y))]
    return Workload(
        title, _bind_fit(X, y, family), X.nbytes + y.nbytes,
        baseline_name="closed form", baseline=lambda: closed_form.jitted(X, part, family),
        baseline_share=len(part) / len(y), min_speedup=min_speedup, **targets,
    )  # fmt: skip


def build_poisson_on_device(scale: float) -> Workload:
    count = round(1_000_000 * scale)
    X, y = simulate("poisson", min(count, 20_000), 500, 8)
    title = f"Poisson, {format_shape(count, 500, 8)}, on the device"
    # The closed form holds a weighted copy of the design for every model.
    arrays = jnp.asarray(X), _repeat(y, count)
    return _against_closed_form(title, *arrays, "poisson", 3, share=0.2, max_seconds=0.1)


def build_poisson_from_numpy(scale: float) -> Workload:
    count = round(1_000_000 * scale)
    X, y = simulate("poisson", min(count, 20_000), 500, 8)
    y = _repeat(y, count, np)
    return Workload(
        f"Poisson, {format_shape(count, 500, 8)}, from NumPy", _bind_fit(X, y, "poisson"), y.nbytes,
        baseline_name="transfer of y", baseline=lambda: {"y": jax.device_put(y)},
        min_speedup=1 / 1.5,
    )  # fmt: skip


def build_logistic_designs(scale: float) -> Workload:
    count = round(100_000 * scale)
    X, y = simulate("binomial", min(count, 5_000), 500, 8, own_designs=True)
    title = f"logistic, a design each, {format_shape(count, 500, 8)}, on the device"
    return _against_closed_form(title, _repeat(X, count), _repeat(y, count), "binomial", 2)


def build_negative_binomial(scale: float) -> Workload:
    X, y = simulate("negative_binomial", round(20_000 * scale), 100, 4)
    title = f"negative binomial, {format_shape(len(y), 100, 4)}, from NumPy"
    return Workload(title, _bind_fit(X, y, "negative_binomial"), y.nbytes, max_seconds=0.03)


def build_screen(scale: float) -> Workload:
    count, rng = round(1_000_000 * scale), np.random.default_rng(1)
    X, _ = simulate("binomial", None, 5_000, 10)
    y = rng.random(5_000) < 0.02 * np.exp(0.3 * X[:, 1])
    frequencies = np.geomspace(0.002, 0.5, min(count, 4_000))[:, None]
    genotypes = (rng.random((2, len(frequencies), 5_000)) < frequencies).sum(0, np.int8)
    X, y, genotypes = jnp.asarray(X), jnp.asarray(y), _repeat(genotypes, count)

    def call() -> dict[str, Any]:
        screen = jaxglm.screen(X, y, genotypes, "binomial", "saddlepoint", estimates=False)
        return {"p_value": screen.p_value}

    title = f"saddlepoint screen, {format_shape(count, 5_000)} int8 candidates, on the device"
    return Workload(title, call, genotypes.nbytes, max_seconds=1)


def build_tall(scale: float) -> Workload:
    count = round(4_000_000 * scale)
    X, y = simulate("poisson", None, min(count, 400_000), 50)
    title = f"one Poisson model, {format_shape(count, 50)}, on the device"
    return _against_closed_form(title, _repeat(X, count), _repeat(y, count), "poisson", 1)


WORKLOADS = {
    "poisson": build_poisson_on_device,
    "poisson-numpy": build_poisson_from_numpy,
    "logistic": build_logistic_designs,
    "negative-binomial": build_negative_binomial,
    "screen": build_screen,
    "tall": build_tall,
}


def build_numpy_jobs(scale: float) -> dict[str, Call]:
    """Jobs on both sides of the size at which a GPU pays. None may be slower beside one."""
    jobs = {}

    def add(family: str, count: int | None, rows: int, columns: int, own: bool = False) -> None:
        if count is None:
            rows = max(round(rows * scale), 100)
        else:
            count = max(round(count * scale), 8)
        title = f"{family}, {format_shape(count or 1, rows, columns)}{', a design each' * own}"
        jobs[title] = _bind_fit(*simulate(family, count, rows, columns, own), family)

    add("binomial", None, 100, 5)
    add("poisson", 1_000, 500, 8)
    add("poisson", 40_000, 500, 8)
    add("gaussian", 20_000, 300, 6)
    add("binomial", 20_000, 100, 5, own=True)
    add("poisson", None, 300_000, 30)
    X, y = simulate("poisson", max(round(20_000 * scale), 8), 200, 4)
    y[::20] = 0
    jobs["poisson, 5% separated, with deviance"] = _bind_fit(X, y, "poisson", ("se", "deviance"))
    rng = np.random.default_rng(0)
    levels = rng.integers(200, size=max(round(200_000 * scale), 5_000))
    indicators = sparse.csr_array((np.ones(len(levels)), (np.arange(len(levels)), levels)))
    jobs["poisson, sparse design"] = _bind_fit(indicators, rng.poisson(3, len(levels)), "poisson")
    return jobs
