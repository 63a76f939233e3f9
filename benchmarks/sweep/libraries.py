"""Each library's results at its default settings, as `LibraryResult`."""

import collections
import warnings

import numpy as np

import jaxglm
from benchmarks import peers
from benchmarks.sweep.judge import LibraryResult
from benchmarks.sweep.problems import MAX_ROWS, SweepProblem


def fit_batched(problems: list[SweepProblem]) -> list[LibraryResult]:
    """One call per family, link and column count, padded with rows of frequency 0."""
    batches = collections.defaultdict(list)
    for problem in problems:
        batches[problem.family, problem.link, problem.X.shape[1]].append(problem)
    results = {}
    for batch in batches.values():
        arrays = [
            {**_get_arrays(problem), "frequency": np.ones_like(problem.y)} for problem in batch
        ]
        padded = {key: np.stack([_pad_rows(model[key]) for model in arrays]) for key in arrays[0]}
        try:
            fit = _fit_arrays(batch[0], padded)
            results |= {problem.index: _convert_fit(fit[i]) for i, problem in enumerate(batch)}
        except Exception as error:
            results |= {problem.index: _convert_error(error) for problem in batch}
    return [results[problem.index] for problem in problems]


def fit_unbatched(problem: SweepProblem) -> LibraryResult:
    try:
        return _convert_fit(_fit_arrays(problem, _get_arrays(problem)))
    except Exception as error:
        return _convert_error(error)


def fit_statsmodels(problem: SweepProblem) -> LibraryResult:
    """Any warning during the fit, even of an overflow, counts as a flag."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = peers.create_statsmodels_glm(problem)
        caught.clear()  # some links warn regardless of the data
        try:
            fit = model.fit()
            coef, se = fit.params, fit.bse
        except Exception as error:
            return _convert_error(error)
    names = sorted({warning.category.__name__ for warning in caught})
    return LibraryResult(
        message=" ".join(names if fit.converged else [*names, "not converged"]) or "converged",
        is_trusted=fit.converged and not names,
        is_separated="PerfectSeparationWarning" in names,
        coef=coef,
        se=se,
        rank=round(fit.df_model) + 1,
    )


def _get_arrays(problem: SweepProblem) -> dict[str, np.ndarray]:
    return {"X": problem.X, "y": problem.y, "weights": problem.weights, "offset": problem.offset}


def _pad_rows(array: np.ndarray) -> np.ndarray:
    return np.concatenate([array, np.zeros((MAX_ROWS - len(array), *array.shape[1:]))])


def _fit_arrays(problem: SweepProblem, arrays: dict[str, np.ndarray]):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxglm.FitWarning)
        return jaxglm.fit(family=problem.create_family(), **arrays)


def _convert_fit(fit) -> LibraryResult:
    status = jaxglm.Status(int(fit.status))
    return LibraryResult(
        message=status.name,
        is_trusted=bool(fit.converged),
        is_separated=status == jaxglm.Status.SEPARATED,
        coef=fit.coef if fit.converged else None,
        se=fit.se,
        rank=int(fit.rank),
    )


def _convert_error(error: Exception) -> LibraryResult:
    return LibraryResult(f"{type(error).__name__}: {str(error)[:80]}")
