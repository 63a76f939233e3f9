"""From a data frame to a tidy table."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

import jaxglm
from benchmarks import peers
from benchmarks.data import Problem, simulate_problem
from benchmarks.harness import Benchmark, get_estimates

_FORMULA = "outcome ~ dose + age + arm"
_LEVELS = {"district": 700, "vehicle": 250, "job": 50}


def _simulate_groups(group_count: int):
    rng = np.random.default_rng(0)
    site = rng.permutation(np.repeat(np.arange(group_count), rng.integers(30, 901, group_count)))
    dose, age = rng.standard_normal((2, len(site)))
    is_treated = rng.random(len(site)) < 0.5
    probability = expit(0.3 * dose - 0.2 * age + 0.3 * is_treated)
    outcome = (rng.random(len(site)) < probability).astype(int)
    arm = pd.Categorical.from_codes(is_treated.astype(int), ["control", "treated"])
    return pd.DataFrame({"site": site, "outcome": outcome, "dose": dose, "age": age, "arm": arm})


def _fit_statsmodels_groups(frame) -> dict:
    def fit_group(group):
        return pd.DataFrame(peers.fit_statsmodels_formula(_FORMULA, group, "binomial"))

    table = frame.groupby("site").apply(fit_group)
    return {key: table[key].unstack()[["dose", "age"]].to_numpy() for key in ("coef", "se")}


def time_groups(bench: Benchmark) -> None:
    count, sample_size = bench.scale_size(*bench.draw_sizes(5_000)), bench.scale_size(100)
    frame = _simulate_groups(count)

    def run_jaxglm() -> dict:
        fit = jaxglm.glm(_FORMULA, frame, "binomial", by="site")
        fit.to_frame()
        slopes = [list(fit.names).index(name) for name in ("dose", "age")]
        return {"coef": fit.coef[:, slopes], "se": fit.se[:, slopes]}

    bench.time_jaxglm(f"logistic, {count:,} groups of 30 to 900 rows, 4 columns", run_jaxglm)
    call = partial(_fit_statsmodels_groups, frame[frame.site < sample_size])
    bench.time_peer("groupby over statsmodels", call, min_speedup=100, sample=(sample_size, count))


def time_to_frame(bench: Benchmark) -> None:
    problem = bench.simulate("poisson", (100_000, 100, 5))
    fit = jaxglm.fit(problem.X, problem.y, "poisson")
    bench.time_jaxglm(problem.description, lambda: {"rows": len(fit.to_frame())})
    bench.time_baseline("the fit", problem.fit_jaxglm, max_time_ratio=1)
    bench.check_result("models x terms", {"rows": fit.se.size})


def _simulate_claims(row_count: int):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.standard_normal((row_count, 2)), columns=["age", "value"])
    eta = 0.5 + 0.2 * frame.age - 0.1 * frame.value
    for name, count in _LEVELS.items():
        codes = rng.integers(count, size=row_count)
        frame[name] = pd.Categorical.from_codes(codes, [f"{name}{i:03}" for i in range(count)])
        eta += rng.normal(0, 0.2, count)[codes]
    return frame.assign(claims=rng.poisson(np.exp(eta)))


def time_factors(bench: Benchmark) -> None:
    frame = _simulate_claims(bench.scale_size(500_000, minimum=50_000))
    formula = f"claims ~ age + value + {' + '.join(_LEVELS)}"
    bench.time_jaxglm(
        f"Poisson, {len(frame):,} rows, {sum(_LEVELS.values()):,} levels in 3 factors, 2 slopes",
        lambda: get_estimates(jaxglm.glm(formula, frame, "poisson")),
    )
    problem = Problem("poisson", "log", frame.drop(columns="claims"), frame.claims)
    call = partial(peers.fit_glum, problem, compute_se=True, fit_intercept=True, drop_first=True)
    bench.time_peer("glum, categorical columns", call, min_speedup=1)


def time_small(bench: Benchmark) -> None:
    problem = simulate_problem("binomial", None, *bench.draw_sizes(100, 5))
    formula, columns = problem.build_formula()
    arguments = formula, pd.DataFrame(columns), "binomial"
    bench.time_jaxglm(problem.description, lambda: get_estimates(jaxglm.glm(*arguments)))
    bench.time_peer("statsmodels", partial(peers.fit_statsmodels_formula, *arguments))


WORKLOADS = {
    "groups": time_groups,
    "to-frame": time_to_frame,
    "factors": time_factors,
    "small": time_small,
}
