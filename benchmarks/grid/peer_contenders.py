"""Binds the adapters of `benchmarks.peers` to a cell. A loop is timed on the first few models."""

from functools import partial

import jaxglm
from benchmarks import closed_form, peers
from benchmarks.data import Problem
from benchmarks.grid.calls import CALLS
from benchmarks.grid.cells import Cell, Contender

_LOOP_ADAPTERS = {
    "statsmodels": peers.fit_statsmodels,
    "rustystats": peers.fit_rustystats,
    "glum": peers.fit_glum,
    "lbfgs": partial(peers.fit_scikit_learn, solver="lbfgs"),
    "newton": partial(peers.fit_scikit_learn, solver="newton-cholesky"),
    "lstsq": lambda problem: closed_form.solve_least_squares(problem.X, problem.y),
}


def _sample_models(
    problem: Problem, max_models: int = 20, max_design_size: int = 300_000
) -> tuple[Problem, float]:
    """The first models, and their fraction of all models."""
    n, p = problem.X.shape[-2:]
    sample = problem.select_models(slice(min(max_models, max(max_design_size // (n * p), 1))))
    return sample, sample.model_count / problem.model_count


def _create_method_contender(peer: str, method_name: str, problem: Problem) -> Contender:
    method = getattr(CALLS[method_name], peer)
    if peer == "numpy":
        fit = jaxglm.fit(problem.X, problem.y, problem.family)
        return Contender(lambda: {method_name: method(problem.X, problem.y, fit.coef, fit.se)})
    (sample, fraction), fits = _sample_models(problem, 5), []

    def refit_models() -> None:  # a statsmodels result caches its members
        models = map(sample.select_models, range(sample.model_count))
        fits[:] = [peers.create_statsmodels_glm(model).fit() for model in models]

    def call_method() -> dict:
        results = [{method_name: method(fit, problem.X)} for fit in fits]
        return results[0] if problem.y.ndim == 1 else peers.stack_results(results)

    return Contender(call_method, fraction, refit_models)


def create_peer_contender(peer: str, cell: Cell, problem: Problem) -> Contender:
    if cell.call:
        return _create_method_contender(peer, cell.call, problem)
    sample, fraction = _sample_models(problem)
    match peer:
        case "statsmodels-formula":
            import pandas as pd

            formula, columns = problem.build_formula()
            call = partial(peers.fit_statsmodels_formula, formula, pd.DataFrame(columns))
            return Contender(partial(call, problem.family))
        case "rustystats-frame":
            import polars as pl

            frame = pl.DataFrame(problem.build_formula()[1])
            return Contender(partial(peers.fit_rustystats_frame, frame, problem.family))
        case "glmax":
            sample, fraction = _sample_models(problem, 20_000, 2_000_000)
            return Contender(partial(peers.fit_glmax, sample), fraction)
        case "survreg":
            return Contender(partial(peers.fit_survreg, sample), fraction)
        case "lstsq" if problem.X.ndim == 2:
            return Contender(partial(_LOOP_ADAPTERS[peer], problem))
    call = partial(peers.fit_in_loop, _LOOP_ADAPTERS[peer], sample, sample.model_count)
    return Contender(call, fraction)
