"""Fisher scoring for one tall model, in passes over blocks of rows and in constant memory.

A sample of the blocks gives a start and a Gram matrix. Passes over all of them then need only the
score, until the last, which also takes the information.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxglm.designs.stores import DenseStore, merge_extrema
from jaxglm.numerics.precision import eager_context
from jaxglm.numerics.types import AuxiliaryVector, Count, Flag, Matrix, RowMask, RowVector
from jaxglm.objective.model import Model, Settings
from jaxglm.objective.problem import Problem
from jaxglm.objective.quadratic import RowTerms, compute_row_terms, sum_rows
from jaxglm.objective.solution import Solution, Status
from jaxglm.runtime.devices import get_cpu_device, use_device
from jaxglm.runtime.executables import jit_on_host
from jaxglm.runtime.memory import allocate_aligned
from jaxglm.runtime.pool import parallel_map
from jaxglm.runtime.progress import Progress
from jaxglm.solvers.driver import loop_on_host, run_iterations
from jaxglm.solvers.scoring_iteration import (
    FisherScoring,
    RowSummary,
    ScoringState,
    compute_final_information,
    init_state,
    needs_final_information,
)

_SAMPLE_STRIDE, _SAMPLE_TOLERANCE, _SAMPLE_ROWS_PER_COLUMN = 8, 0.05, 100
# Up to this many columns a Gram matrix costs little more than reading the rows.
_MAX_NARROW_COLUMNS = 10


class _Totals(NamedTuple):
    """Of some blocks of rows."""

    quadratic: Any
    # The number of observations, the total weight, and the number of blocks with invalid rows.
    counts: Any
    offset_max_abs: Any
    # (2, p): each column's minimum and maximum.
    extrema: Any

    def merge(self, other: "_Totals") -> "_Totals":
        sums = jax.tree.map(operator.add, self[:2], other[:2])
        offset_max_abs = np.maximum(self.offset_max_abs, other.offset_max_abs)
        return _Totals._make([*sums, offset_max_abs, merge_extrema(self.extrema, other.extrema)])


class _Pass(NamedTuple):
    state: Any
    # From the last pass, or the sample; None before either.
    totals: Any
    needs_gram: bool
    is_finished: bool = False


@jit_on_host(1)
def _compute_block_terms(
    final_observed: bool | None,
    block: Model,
    predictor: RowVector,
    row_count: Count,
    auxiliary_eta: AuxiliaryVector,
    is_near: Flag,
    is_first: Flag,
) -> tuple[RowTerms, RowMask, Matrix, RowVector]:
    """Unless `final_observed` is None, the terms hold the information for the covariance."""
    is_missing = block.drop_missing & jnp.isnan(predictor)
    problem = Problem(block, only=(jnp.arange(len(predictor)) < row_count) & ~is_missing)
    eta = problem.mask_rows(predictor) + problem.offset
    is_invalid = (~problem.is_valid() & problem.active.any()) | ~jnp.isfinite(eta).all()
    start_eta = lax.cond(is_first, problem.compute_default_eta, lambda: eta)
    terms = compute_row_terms(problem, start_eta, auxiliary_eta, is_near, is_first)
    # The iteration does not read the value, which would cost each row its constant terms.
    terms = terms._replace(value=jnp.zeros((), problem.dtype))
    if final_observed is not None:
        information = compute_final_information(problem, eta, auxiliary_eta, final_observed)
        terms = terms._replace(information=information)
    summary = RowSummary.compute(problem, predictor[:0])
    counts = jnp.array([summary.n_obs, summary.total_weight, is_invalid], problem.dtype)
    return terms, problem.active, counts, summary.offset_max_abs


def _build_scoring(model: Model, tolerance: float, totals: _Totals) -> FisherScoring:
    (n_obs, total_weight, _), (low, high) = totals.counts, totals.extrema
    summary = RowSummary(n_obs, total_weight, jnp.maximum(-low, high), totals.offset_max_abs)
    shrinkage = model.penalty.get_shrinkage(total_weight, (low == high) & (low != 0))
    return FisherScoring(
        model.family, model.family.get_traits(model.aux), summary, shrinkage, tolerance
    )


_init = jit_on_host(3)(init_state)


@jit_on_host(1)
def _step(tolerance: float, model: Model, totals: _Totals, state: Any, is_first: Flag) -> Any:
    return _build_scoring(model, tolerance, totals).step(state, totals.quadratic, is_first)


@jit_on_host(1)
def _finalize(is_final: bool, model: Model, totals: _Totals, state: ScoringState) -> Solution:
    information = totals.quadratic.information if is_final else None
    return _build_scoring(model, 0, totals).finalize(state, information)


class _Stream:
    def __init__(
        self, model: Model, store: DenseStore, dtype: np.dtype, progress: Progress
    ) -> None:
        self.store, self.dtype, self.progress = store, dtype, progress
        # The products with X are computed on the host, so the rest is cheapest there too.
        self.device = get_cpu_device()
        self.rows = model.replace(family=None, start=None, penalty=None)
        no_rows = dict.fromkeys(["y", "weights", "frequency", "offset"])
        self.model = self.cast(model.replace(aux=dict.fromkeys(model.aux), **no_rows))

    def cast(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: np.asarray(x, self.dtype), tree)

    def _pad(self, values: np.ndarray) -> np.ndarray:
        padded = allocate_aligned((self.store.block_row_count,), self.dtype)
        padded[: len(values)], padded[len(values) :] = values, 0
        return padded

    @np.errstate(all="ignore")
    def _sum_block(
        self, state: Any, flags: tuple[bool, ...], final_observed: bool | None, rows: slice
    ) -> _Totals:
        is_first, needs_gram, needs_extrema = flags
        block, count = self.store.read_block(rows), rows.stop - rows.start
        predictor = block.matvec(state.coef)
        if not np.isfinite(predictor.sum()):
            block, nonfinite_rows = block.zero_nonfinite(), block.find_nonfinite_rows()
            predictor = block.matvec(state.coef) + nonfinite_rows
        model = jax.tree.map(lambda values: self._pad(values[rows]), self.rows)
        with eager_context(self.dtype), use_device(self.device):
            result = _compute_block_terms(
                final_observed, model.replace(family=self.model.family), self._pad(predictor),
                count, state.auxiliary_eta, state.is_near, is_first,
            )  # fmt: skip
        terms, active, *totals = jax.tree.map(np.asarray, result)
        weight, cross, auxiliary, _ = terms.information
        information = type(terms.information)(weight[:count], cross[:, :count], auxiliary)
        terms = terms._replace(score=terms.score[:count], information=information)
        gram: Any = None if needs_gram else np.zeros((block.column_count,) * 2)
        extrema = block.compute_extrema(active[:count]) if needs_extrema else np.zeros((2, 0))
        return _Totals._make([sum_rows(block, terms, gram), *totals, extrema])

    def sum_blocks(self, block_slices: list[slice], state: Any, *options: Any) -> _Totals:
        parts = parallel_map(
            functools.partial(self._sum_block, state, *options), block_slices, True
        )
        parts = self.progress.track(parts, len(block_slices), f"pass {state.n_iter + 1}")
        return self.cast(functools.reduce(_Totals.merge, parts))

    def iterate(
        self, block_slices: list[slice], state: Any, settings: Settings, sample: Any
    ) -> _Pass:
        """`sample` is None, or the totals of a sample at which `state` is the maximum."""
        p, tolerance = self.store.shape[1], settings.get_tolerance(self.dtype)

        def run_pass(iteration: Any, previous: _Pass) -> _Pass:
            state, known, needs_gram, _ = previous
            is_first = bool(state.n_iter == 0 and self.model.start is None)
            # A penalty must know exactly which columns are constant.
            needs_extrema = not iteration and (known is None or not self.model.penalty.is_zero)
            totals = self.sum_blocks(
                block_slices, state, (is_first, needs_gram, needs_extrema), None
            )
            if not needs_extrema:
                totals = totals._replace(extrema=known.extrema)
            if not needs_gram:
                gram = known.quadratic.information[:p, :p] * (totals.counts[1] / known.counts[1])
                totals.quadratic.information[:p, :p] = gram
            updated = jax.device_get(_step(tolerance, self.model, totals, state, is_first))
            if totals.counts[2]:
                updated = updated._replace(converged=np.False_, is_running=np.False_)
            decrement = updated.relative_decrement
            rate = decrement / state.relative_decrement if iteration else np.nan
            is_last = decrement * min(np.nan_to_num(rate, nan=1e-3), 1) <= 1
            is_slow = rate > 0.01 or (np.isnan(rate) and sample is None)
            is_finished = needs_gram if updated.converged else not updated.is_running
            needs_gram = bool(p <= _MAX_NARROW_COLUMNS or is_slow or is_last)
            return _Pass(updated, totals, needs_gram, is_finished)

        initial = _Pass(state, sample, p <= _MAX_NARROW_COLUMNS or sample is None)
        max_passes = min(settings.max_iter - int(state.n_iter), 24) or 1
        result, _ = run_iterations(
            "streaming", run_pass, lambda x: not x.is_finished, initial, max_passes, loop_on_host
        )
        return result._replace(is_finished=result.is_finished and result.state.converged)


def solve_streaming(
    model: Model, store: DenseStore, settings: Settings, dtype: np.dtype, progress: Progress
) -> Solution | None:
    """The solution of a model without X or batch axes, or None if it needs the second tier."""
    stream, block_slices, p = (
        _Stream(model, store, dtype, progress),
        store.block_slices,
        store.shape[1],
    )
    is_shrunk, sample = not model.penalty.is_zero, None
    with eager_context(dtype), use_device(stream.device), np.errstate(all="ignore"):
        state = jax.device_get(_init(p, dtype, is_shrunk, stream.model.family))
        if model.start is not None:
            state = state._replace(coef=np.nan_to_num(stream.model.start))
        sampled = block_slices[1::_SAMPLE_STRIDE]
        is_enough = len(sampled) * store.block_row_count >= _SAMPLE_ROWS_PER_COLUMN * p
        if is_enough and len(block_slices) >= _SAMPLE_STRIDE // 2:
            loose = Settings(tol=_SAMPLE_TOLERANCE, max_iter=settings.max_iter // 2 + 1)
            warm_up = stream.iterate(sampled, state, loose, None)
            if warm_up.is_finished and warm_up.totals.extrema.any(0).all():
                state, sample = warm_up[:2]
        state, totals, _, converged = stream.iterate(block_slices, state, settings, sample)
        if not converged:
            return None
        if is_final := needs_final_information(model.family.get_traits(model.aux), is_shrunk):
            final = stream.sum_blocks(block_slices, state, (False, True, False), settings.observed)
            totals = totals._replace(quadratic=final.quadratic)
        solution = jax.tree.map(np.array, _finalize(is_final, stream.model, totals, state))
    return solution if solution.status < Status.NOT_CONVERGED else None
