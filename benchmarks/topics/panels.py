"""Poisson models with absorbed effects and clustered standard errors, beside pyfixest."""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxglm
from benchmarks.harness import Benchmark, format_shape, get_estimates
from benchmarks.timing import Result
from benchmarks.topics.scripts import time_processes

_REGRESSORS = [f"x{j}" for j in range(5)]
_RIGHT_SIDE = f" ~ {' + '.join(_REGRESSORS)} | worker + firm"
_SCRIPT = "import pandas as pd, {}; data = pd.read_csv('input.csv'); print({}.summary())"
# pyfixest's default tolerances leave differences of this size.
_PEER_RTOL = 2e-3


def simulate_panel(
    sizes: list[int], is_well_connected: bool = True, response_count: int = 1
) -> tuple[pd.DataFrame, np.ndarray]:
    """`sizes` counts rows, workers and firms. Poorly connected firms form a chain."""
    row_count, worker_count, firm_count = sizes
    rng = np.random.default_rng(0)
    worker = rng.integers(worker_count, size=row_count)
    firm = rng.integers(firm_count, size=row_count)
    if not is_well_connected:
        moves = rng.choice([-1, 0, 1], row_count, p=[0.015, 0.97, 0.015])
        firm = np.clip(worker * firm_count // worker_count + moves, 0, firm_count - 1)
    effects = rng.normal(0, 0.5, worker_count)[worker] + rng.normal(0, 0.5, firm_count)[firm]
    X = rng.normal(size=(row_count, len(_REGRESSORS))) + effects[:, None] / 2
    mean = np.exp(X @ np.linspace(-0.2, 0.3, len(_REGRESSORS)) + effects)
    y = rng.poisson(mean, (response_count, row_count))
    return pd.DataFrame(X, columns=_REGRESSORS).assign(worker=worker, firm=firm, y=y[0]), y


def fit_jaxglm(data: pd.DataFrame, y: Any = None) -> Result:
    fit = jaxglm.glm("y" * (y is None) + _RIGHT_SIDE, data, "poisson", y=y)
    return get_estimates(fit.robust(clusters="worker"))


def fit_pyfixest(data: pd.DataFrame, uses_lsmr: bool = False) -> Result:
    import pyfixest

    demeaner = pyfixest.LsmrDemeaner() if uses_lsmr else pyfixest.MapDemeaner()
    fit = pyfixest.fepois("y" + _RIGHT_SIDE, data, vcov={"CRV1": "worker"}, demeaner=demeaner)
    return {"coef": fit.coef().to_numpy(), "se": fit.se().to_numpy()}


def _draw_panel_sizes(bench: Benchmark, *nominal_sizes: int) -> list[int]:
    return [bench.scale_size(size) for size in bench.draw_sizes(*nominal_sizes)]


def _describe_panel(sizes: list[int]) -> str:
    return f"Poisson, {format_shape(sizes[0], 5)}, effects of {sizes[1]:,} and {sizes[2]:,} levels"


def time_large(bench: Benchmark, is_well_connected: bool) -> None:
    sizes = _draw_panel_sizes(bench, 1_000_000, 100_000, 1_000)
    data, _ = simulate_panel(sizes, is_well_connected)
    bench.time_jaxglm(_describe_panel(sizes), partial(fit_jaxglm, data))
    # Alternating projections take minutes on a chain.
    for label in ["pyfixest"] * is_well_connected + ["pyfixest, LSMR"]:
        call = partial(fit_pyfixest, data, "LSMR" in label)
        bench.time_peer(label, call, _PEER_RTOL, min_speedup=2)


def time_scaling(bench: Benchmark, is_well_connected: bool) -> None:
    sizes, costs = _draw_panel_sizes(bench, 1_000_000, 100_000, 1_000), []
    for scaled_sizes in (sizes, [10 * size for size in sizes]):
        data, _ = simulate_panel(scaled_sizes, is_well_connected)
        bench.time_jaxglm(_describe_panel(scaled_sizes), partial(fit_jaxglm, data))
        costs.append((bench.seconds, bench.peak_bytes))
    for label, small, large in zip(("time", "peak memory"), *costs, strict=True):
        bench.check_limit(f"{label} at 10 times the size", large / small, maximum=15)


def time_responses(bench: Benchmark, firm_count: int) -> None:
    response_count, *sizes = bench.draw_sizes(200, 50_000, 5_000, firm_count)
    data, y = simulate_panel(sizes, response_count=bench.scale_size(response_count))

    def fit_sample() -> Result:
        fits = [fit_pyfixest(data.assign(y=row)) for row in y[:4]]
        return {key: np.array([fit[key] for fit in fits]) for key in fits[0]}

    bench.time_jaxglm(f"{len(y)} responses, {_describe_panel(sizes)}", partial(fit_jaxglm, data, y))
    bench.time_peer("pyfixest", fit_sample, 10 * _PEER_RTOL, min_speedup=10, sample=(4, len(y)))


def time_small(bench: Benchmark) -> None:
    sizes = bench.draw_sizes(5_000, 1_000, 5)
    data, _ = simulate_panel(sizes)
    bench.time_jaxglm(_describe_panel(sizes), partial(fit_jaxglm, data))
    bench.time_peer("pyfixest", partial(fit_pyfixest, data), _PEER_RTOL)


def time_script(bench: Benchmark) -> None:
    sizes, formula = bench.draw_sizes(5_000, 1_000, 5), repr("y" + _RIGHT_SIDE)
    calls = {
        "jaxglm": f"jaxglm.glm({formula}, data, 'poisson').robust(clusters='worker')",
        "pyfixest": f"pyfixest.fepois({formula}, data, vcov={{'CRV1': 'worker'}})",
    }
    with tempfile.TemporaryDirectory() as directory:
        simulate_panel(sizes)[0].to_csv(Path(directory, "input.csv"))
        own, peer = (
            partial(time_processes, [sys.executable, "-c", _SCRIPT.format(*item)], directory)
            for item in calls.items()
        )
        bench.time_jaxglm(f"{_describe_panel(sizes)}, empty cache", partial(own, clears_cache=True))
        bench.time_jaxglm(f"{_describe_panel(sizes)}, filled cache", own)
        bench.time_peer("pyfixest", peer)


WORKLOADS = {
    "well-connected": partial(time_large, is_well_connected=True),
    "poorly-connected": partial(time_large, is_well_connected=False),
    "scaling-well-connected": partial(time_scaling, is_well_connected=True),
    "scaling-poorly-connected": partial(time_scaling, is_well_connected=False),
    "responses": partial(time_responses, firm_count=10),
    "responses-many-firms": partial(time_responses, firm_count=500),
    "small": time_small,
    "script": time_script,
}
