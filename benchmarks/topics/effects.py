"""All average marginal effects of a logistic model, and a lasso that chooses its own grid."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import jaxglm
from benchmarks import rlang
from benchmarks.harness import Benchmark, format_shape
from benchmarks.topics.scripts import time_processes

_GLMNET = 'list(alphas = cv.glmnet(X, c(y), family = "binomial", foldid = c(fold))$lambda)'
_SCRIPT = """
import pandas as pd, {module}
data = pd.read_csv("input.csv")
formula = "y ~ " + " + ".join(data.columns[1:])
print({call})
"""


def _simulate_frame(bench: Benchmark, *nominal_shape: int) -> pd.DataFrame:
    (row_count, column_count), rng = bench.draw_sizes(*nominal_shape), np.random.default_rng(0)
    X = rng.normal(size=(bench.scale_size(row_count, 64), column_count - 1))
    eta = X @ rng.normal(0, column_count**-0.5, column_count - 1) - 0.5
    frame = pd.DataFrame(X).add_prefix("x")
    frame.insert(0, "y", (rng.logistic(size=len(X)) < eta).astype(int))
    return frame


def _read_effects(fit: jaxglm.Fit) -> dict:
    effects = fit.marginal_effects()
    return {"estimate": effects.estimate, "se": effects.se}


def _read_margins(fit) -> dict:
    margins = fit.get_margeff()
    return {"estimate": margins.margeff, "se": margins.margeff_se}


def time_slopes(bench: Benchmark, shape: tuple[int, int], min_speedup: float | None) -> None:
    import statsmodels.api as sm

    frame = _simulate_frame(bench, *shape)
    X, formula = np.ascontiguousarray(frame.assign(y=1.0)), "y ~ " + " + ".join(frame.columns[1:])
    peer = partial(_read_margins, sm.Logit(frame.y.to_numpy(), X).fit(disp=0))
    fits = {
        "arrays": jaxglm.fit(X, frame.y.to_numpy(), "binomial"),
        "a formula": jaxglm.glm(formula, frame, "binomial"),
    }
    for interface, fit in fits.items():
        description = f"logistic, {format_shape(*X.shape)}, from {interface}"
        bench.time_jaxglm(description, partial(_read_effects, fit))
        bench.time_peer("statsmodels get_margeff", peer, 1e-6, min_speedup=min_speedup)


def time_batch(bench: Benchmark) -> None:
    import statsmodels.api as sm

    problem, sample_size = bench.simulate("binomial", (10_000, 500, 8)), 20
    fit = jaxglm.fit(problem.X, problem.y, "binomial")
    bench.time_jaxglm(problem.description, partial(_read_effects, fit))
    fits = [sm.Logit(y, problem.X).fit(disp=0) for y in problem.y[:sample_size]]

    def run_loop() -> dict:
        return {"se": np.array([_read_margins(fit)["se"] for fit in fits])}

    bench.time_peer("statsmodels get_margeff loop", run_loop, sample=(len(fits), len(fit)))


def time_script(bench: Benchmark) -> None:
    frame = _simulate_frame(bench, 100_000, 20)
    call = 'jaxglm.glm(formula, data, "binomial").marginal_effects()'
    command = [sys.executable, "-c", _SCRIPT.format(module="jaxglm", call=call)]
    call = "smf.logit(formula, data).fit().get_margeff().summary()"
    peer = [
        sys.executable,
        "-c",
        _SCRIPT.format(module="statsmodels.formula.api as smf", call=call),
    ]
    description = f"reading, fitting and effects in a new process, {format_shape(*frame.shape)}"
    with tempfile.TemporaryDirectory() as directory:
        frame.to_csv(Path(directory, "input.csv"), index=False)
        run_script = partial(time_processes, command, directory)
        bench.time_jaxglm(f"{description}, filled cache", run_script)
        bench.time_peer("statsmodels", partial(time_processes, peer, directory))
        bench.time_baseline("jaxglm with an empty cache", partial(run_script, clears_cache=True))


def time_cross_validation(bench: Benchmark, shape: tuple[int, int]) -> None:
    frame, lasso = _simulate_frame(bench, *shape), jaxglm.penalties.lasso(standardize=True)
    fold = np.arange(len(frame)) % 5

    def run_jaxglm() -> dict:
        result = jaxglm.cross_validate("y ~ .", frame, "binomial", lasso, fold)
        return {"alphas": result.alphas}

    bench.time_jaxglm(
        f"logistic lasso, own grid, 5 folds, {format_shape(*frame.shape)}", run_jaxglm
    )
    arrays = {"X": frame.to_numpy()[:, 1:], "y": frame.y.to_numpy(), "fold": fold + 1}
    bench.time_peer("cv.glmnet", partial(rlang.time_script, "glmnet", _GLMNET, **arrays))


WORKLOADS = {
    "slopes": partial(time_slopes, shape=(100_000, 20), min_speedup=10),
    "slopes-small": partial(time_slopes, shape=(200, 5), min_speedup=None),
    "batch": time_batch,
    "script": time_script,
    "lasso-grid": partial(time_cross_validation, shape=(20_000, 50)),
    "lasso-grid-small": partial(time_cross_validation, shape=(200, 10)),
}
