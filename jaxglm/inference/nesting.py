"""Check that two fits are of the same rows, and that one is a special case of the other."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.designs.dense import DenseDesign
from jaxglm.designs.stacked import StackedDesign
from jaxglm.execution.task import Task
from jaxglm.inference.estimates import Estimates
from jaxglm.numerics.types import BatchArray, BatchMatrix, BatchRows, RowVector
from jaxglm.objective.model import Model
from jaxglm.objective.problem import Problem
from jaxglm.runtime.devices import to_host

_DIFFERENT_DATA = "the models must have the same y, weights and rows, in the same order"


class Sample(NamedTuple):
    # (p, rows)
    X: BatchMatrix
    offset: BatchRows
    y: BatchRows
    effective_weight: BatchRows


def _get_models(fit: Estimates) -> list[Model]:
    """The fit's batch of models or, with by=, one batch for each size class."""
    data = fit.batch
    return [part.model for part in getattr(data, "parts", [data])]


def suggest_aic(*fits: Estimates) -> str:
    return "; compare them by aic" if all(fit.family.density.complete for fit in fits) else ""


def check_nesting(
    reduced: Estimates, full: Estimates, shape: tuple[int, ...], df: BatchArray
) -> tuple[Sample, Sample] | None:
    """Check the first valid pair of models row by row, and every pair by sums of its rows."""
    is_valid = np.broadcast_to(~np.isnan(reduced.n_obs + full.n_obs), shape)
    if np.any(is_valid & ~np.isclose(reduced.n_obs, full.n_obs, rtol=1e-6)):
        raise ValueError(
            "the models were fitted on different numbers of rows; if a column has missing values, "
            "leave those rows out of both"
        )
    if np.any(is_valid & (df < 0)):
        raise ValueError("reduced has more parameters than full; the order is (reduced, full)")
    if not is_valid.any():
        return None
    first = np.unravel_index(is_valid.argmax(), shape)

    def select_first(fit: Estimates) -> Estimates:
        pairs = zip(first[len(shape) - len(fit.shape) :], fit.shape, strict=True)
        return fit[tuple(i % size for i, size in pairs)] if fit.shape else fit

    models = select_first(reduced), select_first(full)
    names = _list_predictors(reduced, full)
    is_summed = names or any(fit.batch.is_stored for fit in models)
    sum_count = 2 * full.column_count + 61 if is_summed else 0

    def read_sample(fit: Estimates) -> Sample:
        sample = fit.batch.map(Task.of(_sample_rows, sum_count=sum_count, names=names))
        X, offset, y, weight = map(np.asarray, sample)
        rows = slice(None) if sum_count else weight > 0
        return Sample(X[:, rows], offset[rows], y[weight > 0], weight[weight > 0])

    inner, outer = map(read_sample, models)
    rows = [(inner.y, outer.y), (inner.effective_weight, outer.effective_weight)]
    if inner.y.shape != outer.y.shape or not all(np.allclose(a, b, 1e-6, 0) for a, b in rows):
        raise ValueError(_DIFFERENT_DATA)
    _require_span(inner, outer, np.array(True), suggest_aic(reduced, full))
    if math.prod(shape) > 1:
        _check_all_pairs(reduced, full, is_valid)
    return inner, outer


def _list_predictors(*fits: Estimates) -> tuple[str, ...]:
    """The parameters that have a design in any of the fits, after mu; empty for plain fits."""
    entries = [entry for fit in fits for entry in fit.family.density.predictors]
    return tuple(dict.fromkeys(name for name, _, _ in entries))


def _stack_predictors(problem: Problem, names: tuple[str, ...]) -> StackedDesign:
    """A block for each of `names`: its design, or a column of ones for a constant."""
    design, density = problem.design, problem.density
    X = (design.base if isinstance(design, StackedDesign) else design).to_dense()
    width = X.shape[1] + 1
    # Thresholds act as an intercept.
    first = int(density.support_name != "ordered")
    ranges = {"mu": (1, width)} | {x: (a + 1, b + 1) for x, a, b in density.predictors}
    ranges["mu"] = first, ranges["mu"][1]
    base = DenseDesign(jnp.pad(X, ((0, 0), (1, 0)), constant_values=1)).mask_rows(problem.active)
    return StackedDesign(base, tuple(ranges.get(name, (0, 1)) for name in names))


def _sample_rows(model: Model, sum_count: int, names: tuple[str, ...]) -> Sample:
    """With `sum_count`, that many sums of rows replace them, which keeps any linear relation."""
    problem = Problem(model)
    X = _stack_predictors(problem, names) if names else problem.design
    offset = problem.offset[: len(problem.y)]
    if sum_count:
        grouping = _compute_multipliers(problem), jnp.cumsum(problem.active) % sum_count, sum_count
        X = DenseDesign(X.sum_groups(*grouping))
        offset = DenseDesign(offset[:, None]).sum_groups(*grouping)[:, 0]
        offset = jnp.pad(offset, (0, X.shape[0] - sum_count))
    y = jnp.where(problem.active, problem.y, 0)
    return Sample(X.to_dense().T, offset, y, problem.effective_weight)


def _compute_multipliers(problem: Problem) -> RowVector:
    """Pseudo-random numbers by position among the rows in use, the same in either precision."""
    position = jnp.cumsum(problem.active) % 1021
    return (position * position % 1021 * position % 1021 + 1).astype(problem.dtype) / 1024


def _summarise_rows(model: Model, sum_count: int, names: tuple[str, ...]) -> Sample:
    """Checksums of y and of the weights, each with its scale, and any mixtures of the rows."""
    problem = Problem(model)
    y, weight = problem.mask_rows(problem.y), problem.effective_weight
    y, weight = (
        jnp.stack([_compute_multipliers(problem) @ x, jnp.abs(x).sum()]) for x in (y, weight)
    )
    if not sum_count:
        return Sample(None, None, y, weight)  # type: ignore[arg-type]
    return _sample_rows(model, sum_count, names)._replace(y=y, effective_weight=weight)


def _check_all_pairs(reduced: Estimates, full: Estimates, is_valid: np.ndarray) -> None:
    # Where all models share X and the offset, the first pair determines the nesting.
    models = [*_get_models(reduced), *_get_models(full)]
    offsets = [model.offset for model in models if model.offset is not None]
    is_varying = any(math.prod(model.X.shape[:-2]) > 1 for model in models)
    is_varying |= len(models) > 2 or any(math.prod(x.shape[:-1]) > 1 for x in offsets)
    task = Task.of(
        _summarise_rows,
        sum_count=full.column_count + 4 if is_varying else 0,
        names=_list_predictors(reduced, full),
    )
    inner, outer = (jax.tree.map(to_host, fit.batch.map(task)) for fit in (reduced, full))
    tolerance = 1e-6 if inner.y.dtype == outer.y.dtype == np.float64 else 1e-4
    for a, b in ((inner.y, outer.y), (inner.effective_weight, outer.effective_weight)):
        is_different = is_valid & (abs(a - b)[..., 0] > tolerance * b[..., 1])
        if is_different.any():
            raise ValueError(
                f"{_DIFFERENT_DATA}, which model {_locate_first(is_different)} does not"
            )
    if is_varying:
        _require_span(inner, outer, is_valid, suggest_aic(reduced, full))


def _locate_first(mask: np.ndarray) -> int | tuple[int, ...]:
    index = tuple(map(int, np.argwhere(mask)[0]))
    return index[0] if len(index) == 1 else index


def _require_span(inner: Sample, outer: Sample, is_valid: BatchArray, advice: str) -> None:
    """The reduced columns, and the change of offset, must be combinations of the full columns."""

    def normalise_columns(columns: BatchMatrix) -> np.ndarray:
        columns = np.nan_to_num(columns.astype(float), posinf=0, neginf=0).mT
        scale = abs(columns).max(-2, keepdims=True)
        return columns / np.where(scale > 0, scale, 1)

    # A change of offset that is only rounding would be scaled up to one.
    is_same = np.isclose(inner.offset, outer.offset, 1e-6, 0).all(-1, keepdims=True)
    change = np.where(is_same, 0, inner.offset - outer.offset)[..., None, :]
    X = np.broadcast_to(inner.X, (*change.shape[:-2], *inner.X.shape[-2:]))
    columns = normalise_columns(np.concatenate([X, change], -2))
    basis, singular_values, _ = np.linalg.svd(normalise_columns(outer.X), full_matrices=False)
    basis *= (singular_values > 1e-14 * singular_values[..., :1])[..., None, :]
    residuals = abs(columns - basis @ (basis.mT @ columns)).max(-2)
    is_outside = is_valid & (residuals > 1e-4).any(-1)
    if is_outside.any():
        j = int(residuals[is_outside][0].argmax())
        part = "its offset" if j == X.shape[-2] else f"its column {j}"
        location = f" in model {_locate_first(is_outside)}" if is_outside.ndim else ""
        raise ValueError(
            f"the reduced model is not nested in the full one, which cannot express {part}"
            f"{location}{advice}"
        )
