"""The nonparametric bootstrap of a fit, over rows or clusters."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.api.result import Fit
from jaxglm.execution.task import Task
from jaxglm.inference.rows import resize_rows
from jaxglm.numerics.precision import is_traced
from jaxglm.numerics.types import BatchArray, BatchColumns, RowVector
from jaxglm.objective.model import Model, Settings
from jaxglm.objective.problem import Problem
from jaxglm.objective.solution import ALIASED, DIVERGING, FREE, Solution, Status
from jaxglm.procedures import resampling_units
from jaxglm.procedures.bootstrap_intervals import (
    compute_acceleration,
    compute_bca_probabilities,
    compute_quantiles,
)
from jaxglm.runtime import memory
from jaxglm.validation.warnings import warn

# The most frequencies, or entries of solutions, that are held at once.
_MAX_CHUNK_ENTRIES = 2**24


@dataclass(frozen=True, eq=False)
class Bootstrap:
    """The result of `bootstrap`.

    Attributes:
        coef: `(n_resamples, ..., p)`; NaN where a resample does not determine a coefficient.
        status: the `Status` of each resample, `(n_resamples, ...)`.
        n_failed: for each model, the number of resamples that lack a coefficient of `fit`.
        fit: the fit that was resampled.
    """

    coef: BatchColumns = field(repr=False)
    status: BatchArray = field(repr=False)
    n_failed: BatchArray
    fit: Fit
    _clusters: np.ndarray | None = field(repr=False)
    # `coef`, but infinite where separation makes a coefficient diverge.
    _extended_coef: np.ndarray = field(repr=False)

    @property
    def se(self) -> BatchColumns:
        """Each coefficient's standard deviation over the resamples that determine it."""
        deviation = np.ma.masked_invalid(np.asarray(self.coef)).std(0, ddof=1)
        return self.fit.xp.asarray(deviation.filled(np.nan), self.coef.dtype)

    def conf_int(self, level: float = 0.95, method: str = "percentile") -> BatchArray:
        """Compute a confidence interval for each coefficient.

        A coefficient that diverges in a resample counts as infinite, so a confidence limit may be
        infinite too. Other undetermined coefficients are excluded.

        Args:
            level: the confidence level.
            method: `"percentile"`, or `"bca"`, which corrects for bias and skewness and takes
                several times the memory of a dense X.

        Returns:
            The confidence limits, `(..., p, 2)`.

        Raises:
            ValueError: if `level` is not between 0 and 1, or `method` is unknown.
        """
        if method not in ("percentile", "bca"):
            raise ValueError(f'method must be "percentile" or "bca", not {method!r}')
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, not {level}")
        fit, draws = self.fit.joint, self._extended_coef
        probabilities = np.array([1 - level, 1 + level]) / 2
        if method == "bca":
            acceleration = _map_batches(fit, _compute_acceleration, self._clusters, axis=0)
            estimate, acceleration = np.asarray(fit.coef), np.asarray(acceleration)
            probabilities = compute_bca_probabilities(draws, estimate, acceleration, probabilities)
        limits = compute_quantiles(draws, probabilities)[..., self.fit.selection.indices, :]
        return fit.xp.asarray(limits, draws.dtype)

    @property
    def predictors(self) -> dict[Any, "Bootstrap"]:
        """The same resamples, for each entry of the fit's `predictors`."""
        coef = self.fit.xp.asarray(
            np.where(np.isinf(self._extended_coef), np.nan, self._extended_coef)
        )
        return {
            name: dataclasses.replace(self, coef=fit.selection.take(coef), fit=fit)
            for name, fit in self.fit.predictors.items()
        }


def bootstrap(
    fit: Fit,
    n_resamples: int = 2000,
    seed: Any = 0,
    *,
    clusters: Any = None,
    solver: Any = None,
    progress: bool | None = None,
) -> Bootstrap:
    """Refit a model, or each of a batch, to rows or whole clusters drawn with replacement.

    Args:
        fit: the fit to repeat, with its weights, offset and penalty. The family's auxiliary
            parameters are estimated again.
        n_resamples: the number of resamples.
        seed: anything that `numpy.random.default_rng` takes.
        clusters: a label for each row or, for a fit from `glm`, a column name. A Series is
            aligned by its index. A row that the fit excludes needs no label.
        solver: for a fit made with an optax solver, the one for the resamples; L-BFGS by default.
        progress: forces the progress bar on or off.

    Returns:
        A `Bootstrap`. The call warns if a resample leaves a coefficient undetermined.

    Raises:
        TypeError: if `fit` is not a `Fit`, or is traced.
        ValueError: if `fit` has no data or is moderated, rows with fractional frequencies would be
            drawn, the labels of `clusters` do not match, or `solver` is given for the default
            solver's fit.
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"bootstrap takes the result of jaxglm.fit, not {type(fit).__name__}")
    if is_traced(fit):
        raise TypeError("bootstrap cannot be traced; inside jit, pass counts to fit(frequency=)")
    if fit.moderation is not None:
        raise ValueError(
            "bootstrap refits each model alone, and would discard the moderated dispersion; "
            "fit without moderate=True"
        )
    resampling_units.check_count("n_resamples", n_resamples)
    shown, fit = fit, fit.joint
    memory.check_available(
        16 * n_resamples * np.size(fit.coef), "the resampled coefficients", "use fewer resamples"
    )
    data: Any = fit.batch
    codes = None
    if clusters is not None:
        row_count = data.layout.row_count if _has_groups(fit) else data.n_rows
        codes = resampling_units.read_groups(
            "clusters", clusters, fit.axis_labels, row_count, fit.compute_active_rows
        )
    settings, rng = _choose_settings(fit, solver), np.random.default_rng(seed)

    def refit_batch(part: Fit, codes: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        # An estimate that is on a boundary or diverges is a poor start value.
        is_interior = np.all(part.status <= Status.RANK_DEFICIENT)
        start = jax.tree.map(lambda leaf: leaf[None], part.solution) if is_interior else None
        batch, coefs, statuses = part.batch.with_leading_axis(), [], []
        for frequency in _generate_frequencies(part, codes, n_resamples, rng, not _has_groups(fit)):
            solution = batch.solve(
                settings, Task(_build_resampled_model), frequency, start, progress=progress
            )
            coefs.append(_extract_coefficients(solution, part))
            statuses.append(solution.status)
        return np.concatenate(coefs), np.concatenate(statuses)

    extended, status = _map_batches(fit, refit_batch, codes, axis=1)
    extended[:, np.isnan(fit.coef)] = np.nan
    coef = np.where(np.isinf(extended), np.nan, extended) if np.isinf(extended).any() else extended
    is_undetermined = np.isnan(coef) & ~np.isnan(fit.coef)
    n_failed, total = is_undetermined.any(-1).sum(0), is_undetermined[..., 0].size
    if n_failed.any():
        warn(
            f"{n_failed.sum():,} of {total:,} resamples left some coefficient "
            "undetermined (see .status). It is NaN there and left out of se; conf_int counts it as "
            "infinite where it diverges. Merge rare levels, or use a penalty"
        )
    xp = fit.xp
    n_failed = xp.asarray(n_failed)[()]
    coef = xp.asarray(shown.selection.take(coef))
    return Bootstrap(coef, xp.asarray(status), n_failed, shown, codes, extended)


def _choose_settings(fit: Fit, solver: Any) -> Settings:
    if fit.penalty_kind == "optimiser":
        return dataclasses.replace(fit.settings, solver=solver or _build_default_optimiser())
    if solver is not None:
        raise ValueError("solver= is for repeating a fit that was itself made with solver=")
    # Only coefficients are kept, and a Newton step this short leaves an error of its square.
    return dataclasses.replace(fit.settings, tol=fit.settings.tol or 1e-4)


@functools.cache
def _build_default_optimiser() -> Any:
    import optax

    return optax.lbfgs()


def _has_groups(fit: Fit) -> bool:
    return hasattr(fit, "map_size_classes")


def _map_batches(
    fit: Any, function: Callable[..., Any], codes: np.ndarray | None, axis: int
) -> Any:
    """`function(batch, codes)`, with the codes of each model's rows numbered from zero.

    A fit by groups is several batches, whose results are joined along `axis`.
    """

    def apply_to_batch(batch: Fit, codes: np.ndarray | None) -> Any:
        if codes is not None:
            codes = resampling_units.renumber_codes(codes, batch.batch.model.y.shape[-1])
            codes = codes[(None,) * (len(batch.shape) + 1 - codes.ndim)]
        return function(batch, codes)

    if _has_groups(fit):
        return fit.map_size_classes(apply_to_batch, codes, axis)
    return apply_to_batch(fit, codes)


def _compute_acceleration(fit: Fit, codes: np.ndarray | None) -> BatchColumns:
    n, p = fit.batch.model.X.shape[-2:]
    memory.check_available(
        48 * n * p, "the influences for BCa intervals", 'use method="percentile"'
    )
    return fit.batch.map(compute_acceleration, fit.solution, codes)


def _build_resampled_model(model: Model, frequency: RowVector, fitted: Solution | None) -> Model:
    frequency = resize_rows(frequency, len(model.y)).astype(model.y.dtype)
    if fitted is None:
        return model.replace(frequency=frequency, start=None)
    start = fitted.coef
    if fitted.covariance_factor.size and model.penalty.is_zero:
        # A first step with the fit's own information saves one with the resample's.
        problem = Problem(model)
        eta = problem.design @ start + problem.offset
        score, _ = problem.compute_score(eta, fitted.auxiliary_eta)
        ratio = frequency / jnp.where(problem.frequency > 0, problem.frequency, 1)
        factor = jnp.where(
            fitted.parameter_status == FREE, fitted.covariance_factor[: len(start)], 0
        )
        start += (problem.repeat_rows(ratio) * score) @ problem.design @ (factor @ factor.T)
    return model.replace(frequency=frequency, start=start)


def _get_effective_frequency(model: Model) -> RowVector:
    return Problem(model).frequency


def _generate_frequencies(
    fit: Fit, codes: np.ndarray | None, n_resamples: int, rng: np.random.Generator, is_joint: bool
) -> Iterator[np.ndarray]:
    """The resamples' frequencies, (resamples, ..., n), a chunk at a time."""
    used = np.asarray(fit.batch.map(_get_effective_frequency))
    n, is_valid = used.shape[-1], np.asarray(fit.status != Status.INVALID_INPUT)
    used = np.where(is_valid[..., None], used, 0)
    if codes is None and (used % 1).any():
        raise ValueError("rows can be drawn only if frequency is whole; pass fractions as weights")
    # Models with the same rows get the same draws. Groups are independent, even of equal size.
    first_indices: dict[bytes, int] = {}
    rows = used.reshape(-1, n)
    keys = [
        first_indices.setdefault(row.tobytes(), i) if is_joint else i for i, row in enumerate(rows)
    ]
    distinct, inverse = np.unique(keys, return_inverse=True)
    shape = fit.shape if len(distinct) > 1 else (1,) * len(fit.shape)

    def draw_resamples(model: int, count: int) -> np.ndarray:
        frequency = rows[model]
        if codes is None:
            return resampling_units.draw_frequencies(rng, frequency.astype(float), count)
        model_codes = np.broadcast_to(codes, used.shape)[np.unravel_index(model, fit.shape)]
        is_present = np.bincount(model_codes, frequency) > 0
        if is_present.sum() == 1:
            if is_joint and len(distinct) == 1:
                raise ValueError("clusters must have at least two labels among a model's rows")
            # In a batch, only this model's resamples fail.
            is_present[:] = False
        return resampling_units.draw_frequencies(rng, is_present, count)[:, model_codes] * frequency

    sizes = math.prod(shape) * n, fit.solution.covariance_factor.size, fit.solution.coef.size
    size = math.ceil(n_resamples / math.ceil(n_resamples * max(sizes) / _MAX_CHUNK_ENTRIES))
    for first in range(0, n_resamples, size):
        count = min(size, n_resamples - first)
        drawn = np.stack([draw_resamples(i, count) for i in distinct], 1)
        yield (drawn[:, inverse] if len(distinct) > 1 else drawn).reshape(count, *shape, n)


def _extract_coefficients(solution: Solution, fit: Fit) -> np.ndarray:
    """Infinite where a coefficient diverges, and NaN where the resample says nothing about it."""
    solution = jax.tree.map(np.asarray, solution)
    coef, factor, status = solution.coef, solution.covariance_factor, solution.status
    if not factor.size:
        # An optax solver can tell that columns depend on each other, but not which.
        return np.where((status == Status.CONVERGED)[..., None], coef, np.nan)
    p, is_aliased = coef.shape[-1], solution.parameter_status == ALIASED
    is_newly_aliased = is_aliased & (np.asarray(fit.solution.parameter_status) != ALIASED)
    is_affected = factor[..., :p, :] != 0
    is_undetermined = (is_affected & is_newly_aliased[..., None, :]).any(-1) | is_aliased[..., :p]
    diverges = (is_affected & (solution.parameter_status == DIVERGING)[..., None, :]).any(-1)
    coef = np.where(diverges, np.copysign(np.inf, coef), coef)
    return np.where(is_undetermined | (status > Status.SEPARATED)[..., None], np.nan, coef)
