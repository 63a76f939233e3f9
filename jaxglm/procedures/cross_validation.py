"""Cross-validation of a penalty's strength."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.api.result import Fit
from jaxglm.engine.batch import Batch
from jaxglm.families import Family
from jaxglm.inference import likelihood
from jaxglm.inference.clusters import get_active_rows
from jaxglm.inference.coefficient_index import locate_coefficients
from jaxglm.inference.rows import resize_rows
from jaxglm.numerics.precision import (
    apply_precision_rule,
    get_namespace,
    is_traced,
    numerics_context,
)
from jaxglm.numerics.types import (
    BatchArray,
    BatchColumns,
    BatchRows,
    Matrix,
    RowVector,
    Scalar,
    Vector,
)
from jaxglm.objective.model import Model
from jaxglm.objective.penalty import NO_PENALTY
from jaxglm.objective.problem import Problem, estimate_dispersion
from jaxglm.objective.solution import Status
from jaxglm.penalties import ElasticNet
from jaxglm.procedures import resampling_units
from jaxglm.procedures.penalty_grid import NULL_ALPHA, build_alpha_grid
from jaxglm.solvers.path import FOLD_AXIS, follow_path
from jaxglm.validation import arrays
from jaxglm.validation.labels import Labels
from jaxglm.validation.warnings import collect_warnings, warn

# This many folds follow the path together, and share each pass over X.
_FOLDS_PER_PASS = 3


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The result of `cross_validate`.

    Attributes:
        alphas: the grid of penalty strengths.
        deviance: `(folds, alphas)`, the held-out deviance per unit of weight; NaN where a fit
            failed. With an estimated auxiliary parameter or several predictors it is
            minus twice the log-likelihood, since deviances could not be compared.
        status: the `Status` of each fit, `(folds, alphas)`.
        fold: the fold in which each row was held out.
        best_alpha: the alpha with the least mean deviance, among those with no failed fit.
        alpha_1se: the largest alpha whose mean deviance is within one standard error of that.
        fit: the fit to all rows at `best_alpha`, as from `fit` or `glm`.
    """

    alphas: BatchArray = field(repr=False)
    deviance: BatchArray = field(repr=False)
    status: BatchArray = field(repr=False)
    fold: np.ndarray = field(repr=False)
    best_alpha: float
    alpha_1se: float
    fit: Fit


class _FoldFits(NamedTuple):
    """Each leads with (folds, alphas)."""

    coef: BatchColumns
    auxiliary_eta: Any
    status: BatchArray


def choose_penalty(
    fit_model: Callable[..., Fit],
    penalty: Any,
    folds: Any,
    groups: Any,
    seed: Any,
    allows_paths: bool,
) -> CrossValidation:
    """`fit_model` is `fit` or `glm`, with all arguments bound but the penalty."""
    if not (np.ndim(folds) or isinstance(folds, str)):
        resampling_units.check_count("folds", folds)
    elif groups is not None:
        raise ValueError("folds has a label for each row, so groups has no effect; leave it out")
    grid = _read_grid(penalty)
    # This fit validates and aligns the arguments. The last fit repeats its warnings.
    with collect_warnings() as null_notes:
        alpha = NULL_ALPHA if grid is None else grid.max()
        null = fit_model(penalty=_replace_alpha(penalty, alpha), keep_data=True)
    if is_traced((null.solution, grid)):
        raise TypeError(
            "cross_validate cannot be traced; inside jit, pass folds to fit(frequency=)"
        )
    if null.shape:
        raise ValueError(
            "cross_validate takes one model: X must be (n, p), y and the rest (n,), and a formula "
            "has no by="
        )

    data = null.batch
    grid = apply_precision_rule(null.solution, build_alpha_grid(null) if grid is None else grid)
    fold = _assign_folds(data, null.axis_labels, groups, folds, np.random.default_rng(seed))
    training = (fold != np.arange(fold.max() + 1)[:, None]).astype(float)
    if data.model.frequency is not None:
        training = training * data.model.frequency[: data.n_rows]
    fits = _fit_paths(data, training, grid) if allows_paths else None
    if fits is None:
        with collect_warnings() as notes:
            batch = fit_model(
                penalty=_replace_alpha(penalty, grid), frequency=training[:, None], keep_data=True
            )
        known_lines, solution = "\n".join(null_notes).splitlines(), batch.solution
        if lines := [x for x in "\n".join(notes).splitlines() if x not in known_lines]:
            warn("\n".join(lines))
        fits = _FoldFits(solution.coef, solution.auxiliary_eta, solution.status)
    held_out = _build_held_out_model(data, fold, fits.coef)
    deviance = Batch(held_out, None, held_out.y.shape[-1], data.dtype).map(_compute_scores, fits)

    best, alpha_1se = _choose_alpha(np.asarray(deviance), np.asarray(grid))
    fit = fit_model(penalty=_replace_alpha(penalty, grid[best]))
    return CrossValidation(grid, deviance, fits.status, fold, float(grid[best]), alpha_1se, fit)


def _replace_alpha(penalty: Any, alpha: Any) -> ElasticNet:
    return dataclasses.replace(penalty, alpha=arrays.read_numbers("alpha", alpha))


def _read_grid(penalty: Any) -> BatchArray | None:
    if not isinstance(penalty, ElasticNet):
        raise TypeError(
            f"penalty must have strengths to choose from, as penalties.ridge() has, not {penalty!r}"
        )
    parts = (penalty.alpha, 1), (penalty.l1_ratio, 0), (penalty.factors, 1)
    if any(part is not None and np.ndim(part) > max_ndim for part, max_ndim in parts):
        raise ValueError("give a vector of alphas, with one l1_ratio and one vector of factors")
    if penalty.alpha is None:
        return None
    if not (grid := arrays.read_numbers("alpha", penalty.alpha).reshape(-1)).size:
        raise ValueError("the penalty is empty: it has no values of alpha")
    return grid


def _assign_folds(
    data: Batch, labels: Labels, groups: Any, folds: Any, rng: np.random.Generator
) -> np.ndarray:
    n, is_active = data.n_rows, np.asarray(data.map_rows(get_active_rows))
    if np.ndim(folds) or isinstance(folds, str):
        codes = resampling_units.read_groups("folds", folds, labels, n, lambda: is_active)
        if len(used := np.unique(codes[is_active])) < 2:
            raise ValueError("folds must have at least two labels among the rows in use")
        return np.minimum(np.searchsorted(used, codes), len(used) - 1)
    codes = np.arange(n)
    if groups is not None:
        codes = resampling_units.read_groups("groups", groups, labels, n, lambda: is_active)
    sizes = np.bincount(codes, is_active)
    if (count := np.count_nonzero(sizes)) < folds:
        units = "rows" if groups is None else "groups"
        raise ValueError(f"{folds} folds need at least as many {units}, but there are {count}")
    return resampling_units.assign_folds(rng, sizes, folds)[codes]


def _is_scored_by_likelihood(family: Family) -> bool:
    """Deviances at different values of a parameter other than mu cannot be compared."""
    return bool(family.shapes or family.density.predictors)


def _fit_paths(data: Batch, training: BatchRows, grid: BatchArray) -> _FoldFits | None:
    """Warm-started fits, which are several times faster. None unless all converge regularly."""
    family, folds = data.model.family, len(training)
    if _is_scored_by_likelihood(family) or not family.get_traits(data.model.aux).is_exponential:
        return None
    fold_groups = np.resize(np.arange(folds), (-(-folds // _FOLDS_PER_PASS), _FOLDS_PER_PASS))
    data, penalty = data.with_leading_axis(), _replace_alpha(data.model.penalty, grid)
    coef, is_converged = data.map(_follow_paths, training[fold_groups], common=(penalty,))
    coef = coef.reshape(-1, *coef.shape[2:])[:folds]
    status = get_namespace(coef).full(coef.shape[:-1], Status.CONVERGED, np.int32)
    return _FoldFits(coef, coef[..., :0], status) if is_converged.all() else None


def _follow_paths(model: Model, frequencies: Matrix, penalty: ElasticNet) -> Any:
    def follow_fold(frequency: RowVector) -> Any:
        frequency = resize_rows(frequency, len(model.y)).astype(model.y.dtype)
        return follow_path(model.replace(frequency=frequency), penalty)

    return jax.vmap(follow_fold, axis_name=FOLD_AXIS)(frequencies)


def _build_held_out_model(data: Batch, fold: np.ndarray, coef: BatchColumns) -> Model:
    """A batch of each fold's rows, padded with frequency zero.

    Its X has a column for each alpha and predictor: its eta without the offset.
    """
    model, xp, sizes = data.model, get_namespace(coef), np.bincount(fold, minlength=len(coef))
    is_valid = np.arange(sizes.max()) < sizes[:, None]
    index = np.zeros(is_valid.shape, int)
    index[is_valid] = np.argsort(fold, kind="stable")

    def compute_predictors(rows: np.ndarray, coef: BatchColumns) -> BatchArray:
        if data.is_stored:
            store: Any = data.store
            return store.matvec(np.asarray(coef).T)[rows] + store.find_nonfinite_rows()[rows, None]
        with np.errstate(all="ignore"), numerics_context():
            return model.X[rows] @ coef.T

    predictors, columns = locate_coefficients(model.family, model.X.shape[-1])
    coef = xp.where(xp.isfinite(coef), coef, 0)
    if predictors.any():
        # For each predictor, a coefficient for every column of X.
        index_of = np.full((predictors[-1] + 1, model.X.shape[-1]), -1)
        index_of[predictors, columns] = np.arange(len(columns))
        coef = xp.where(index_of < 0, 0, coef[..., index_of]).reshape(
            len(coef), -1, index_of.shape[1]
        )
    rows = model.replace(X=None, family=None, start=None, penalty=NO_PENALTY)
    rows = jax.tree.map(lambda x: x[index], rows)
    return rows.replace(
        X=xp.stack(list(map(compute_predictors, index, coef))),
        family=jax.tree.map(lambda value: value[None], model.family),
        frequency=is_valid if rows.frequency is None else is_valid * rows.frequency,
    )


def _compute_scores(model: Model, fits: _FoldFits) -> Vector:
    """One fold's mean deviance at each alpha."""
    problem = Problem(model)

    def compute_score(fit: _FoldFits, predictor: RowVector) -> Scalar:
        point = problem.mask_rows(predictor) + problem.offset, fit.auxiliary_eta
        if _is_scored_by_likelihood(model.family):
            total = -2 * problem.compute_loglik(*point)
        else:
            pearson, count = problem.differentiate(*point).pearson, problem.frequency.sum()
            dispersion = estimate_dispersion(model.family, pearson, count)
            total = problem.frequency @ likelihood.compute_row_deviances(
                problem, *point, dispersion
            )
        # A mean outside its range has an infinite deviance.
        total = jnp.where(jnp.isnan(total), jnp.inf, total)
        mean = total / problem.effective_weight.sum()
        return jnp.where(fit.status <= Status.BOUNDARY, mean, jnp.nan)

    return jax.vmap(compute_score)(fits, model.X.T.reshape(len(fits.status), -1))


def _choose_alpha(deviance: np.ndarray, alphas: np.ndarray) -> tuple[int, float]:
    """The index of the best alpha, and the largest alpha within one standard error of it."""
    mean = deviance.mean(0)
    if not np.isfinite(mean).any():
        raise ValueError(
            "no alpha has a finite held-out deviance in every fold: the fits failed, or predict "
            "means outside their range; try larger alphas or another link"
        )
    best = int(np.nanargmin(mean))
    error = deviance[:, best].std(ddof=1) / np.sqrt(len(deviance))
    return best, float(alphas[mean <= mean[best] + error].max())
