"""Linear systems in D' W D, for the dummy columns D of absorbed factors.

The largest factor's block is diagonal, and is eliminated exactly. The Schur complement in the other
levels is solved by conjugate gradients: with a diagonal preconditioner while that converges fast,
and else with a banded Cholesky factor. No array has more than a fixed number of entries per row.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse import csgraph

from jaxglm.designs.grouped import GroupedDesign, replace_entries

# The most entries per row of the data: in a dense table or a band, and in a sparse product.
_MAX_DENSE_ENTRIES, _MAX_PRODUCT_ENTRIES = 8, 32
_MAX_DENSE_LEVELS, _MIN_ROW_COUNT = 256, 2**13
# With three factors or more, the rank is exact up to this many levels outside the largest.
_MAX_EXACT_RANK_LEVELS = 2048
_EPS = np.finfo(float).eps


class GroupedGram:
    """Raises `LinAlgError` wherever it finds that the matrix is not positive semidefinite."""

    def __init__(
        self,
        design: GroupedDesign,
        weight: np.ndarray,
        min_diagonal: np.ndarray | None = None,
        is_poorly_connected: bool = False,
    ) -> None:
        """A diagonal entry below `min_diagonal` is replaced by that, or its own magnitude."""
        diagonal = design.rmatvec(weight)
        if min_diagonal is not None:
            diagonal = np.maximum(np.abs(diagonal), min_diagonal)
        if not (diagonal >= 0).all():
            raise np.linalg.LinAlgError("a level has a negative weight")
        self.diagonal, self.is_poorly_connected = diagonal, is_poorly_connected
        self._first, self._rest, self._factor_slices, table, within = design.partition
        self._inverse = _invert(diagonal[self._first])[:, None]
        self._row_count = max(len(weight), _MIN_ROW_COUNT)
        if not len(self._rest):
            return

        self._table, self._within = (replace_entries(x, weight) for x in (table, within))
        # A ridge just above the rounding of each level's sums makes the system regular.
        own = np.where(diagonal[self._rest] > 0, diagonal[self._rest], 1)
        self._ridge = (own * (1e-13 + 2 * _EPS * design.row_counts[self._rest]))[:, None]
        self._own = own[:, None] + self._ridge
        self._schur: Any = None
        self._precondition: Callable[[np.ndarray], np.ndarray] = self._own.__rtruediv__
        is_small = math.prod(table.shape) <= _MAX_DENSE_ENTRIES * self._row_count
        self._is_direct = is_small and len(self._rest) <= _MAX_DENSE_LEVELS
        if self._is_direct:
            self._table = self._table.toarray("F")
            self._schur = self._form_schur()
            factor = np.linalg.cholesky(self._schur)
            self._precondition = lambda rows: scipy.linalg.lapack.dpotrs(factor, rows, lower=1)[0]
        elif is_poorly_connected:
            self._build_preconditioner()

    def _form_schur(self) -> Any:
        """Dense if the table is, and None if it would be too large."""
        table = self._table
        if isinstance(table, np.ndarray):
            within = np.diag(self._own[:, 0]) + self._within.toarray()
            return within - table.T.dot(table * self._inverse)
        self._table = table = table.tocsr()
        entry_count = (np.diff(table.indptr).astype(float) ** 2).sum()
        if entry_count > _MAX_PRODUCT_ENTRIES * self._row_count:
            return None
        eliminated = table.T @ (sparse.diags_array(self._inverse[:, 0]) @ table)
        return (sparse.diags_array(self._own[:, 0]) + self._within - eliminated).tocsr()

    def _build_preconditioner(self) -> None:
        self.is_poorly_connected, self._schur = True, self._form_schur()
        if self._schur is None:
            return
        # A factor such as the year touches every level, so each factor gets a band of its own.
        max_entries = _MAX_DENSE_ENTRIES * self._row_count
        solvers = [(x, _factor_band(self._schur[x, x], max_entries)) for x in self._factor_slices]
        self._precondition = lambda rows: np.concatenate([solve(rows[x]) for x, solve in solvers])

    def _multiply_schur(self, vectors: np.ndarray) -> np.ndarray:
        if self._schur is not None:
            return self._schur @ vectors
        eliminated = self._table.T @ (self._inverse * (self._table @ vectors))
        return self._own * vectors + self._within @ vectors - eliminated

    def solve(
        self, rhs: np.ndarray, tolerance: float, max_errors: Any = 0.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """A solution for each column of `rhs`, and rhs' inverse rhs, whose error is second order.

        A column is solved to the relative `tolerance`, or until its estimated error in that
        quadratic form is below its entry of `max_errors`.
        """
        # Scaling the rows of a narrow matrix is faster in this order.
        rhs = np.asfortranarray(rhs)
        solution = np.empty_like(rhs)
        solution[self._first] = first = self._inverse * rhs[self._first]
        quadratic = rhs[self._first].T.dot(first)
        if not len(self._rest):
            return solution, quadratic
        reduced = rhs[self._rest] - self._table.T.dot(first)
        floors = max_errors + 1e-24 * np.diag(quadratic)
        rest, residual = (
            (self._precondition(reduced), 0)
            if self._is_direct
            else self._run_conjugate_gradients(reduced, tolerance, floors)
        )
        solution[self._rest] = rest
        solution[self._first] -= np.multiply(self._inverse, self._table @ rest, order="F")
        return solution, quadratic + reduced.T @ rest + rest.T @ (residual + self._ridge * rest)

    def _run_conjugate_gradients(
        self, rhs: np.ndarray, tolerance: float, floors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The solutions and their residuals."""
        solution, residual, columns = np.zeros_like(rhs), rhs.copy(), np.arange(rhs.shape[1])
        direction = self._precondition(residual)
        norms = _dot_columns(residual, direction)
        targets = tolerance**2 * norms + floors
        for iteration in range(10 * len(rhs) + 100):
            if not (is_running := norms > targets[columns]).any():
                return solution, residual
            columns, norms = columns[is_running], norms[is_running]
            direction = direction.compress(is_running, 1)
            product = self._multiply_schur(direction)
            lengths = norms / _dot_columns(direction, product)
            if not (lengths > 0).all():
                break
            solution[:, columns] += lengths * direction
            residual[:, columns] = remainder = residual[:, columns] - lengths * product
            preconditioned = self._precondition(remainder)
            previous, norms = norms, _dot_columns(remainder, preconditioned)
            direction = preconditioned + norms / previous * direction
            if not self.is_poorly_connected and iteration > 1 and (norms > 0.3 * previous).any():
                self._build_preconditioner()
                return self._run_conjugate_gradients(rhs, tolerance, floors)
        raise np.linalg.LinAlgError("conjugate gradients did not converge")

    def compute_exact_rank(self) -> int | None:
        """None if that needs too large a matrix."""
        if len(self._rest) > _MAX_EXACT_RANK_LEVELS:
            return None
        is_used = self.diagonal[self._rest] > 0
        unit_vectors = np.diag(is_used / np.sqrt(self._own[:, 0]))
        if self._schur is None:
            self._schur = self._form_schur()
        width = max(_MAX_DENSE_ENTRIES * self._row_count // len(self._inverse), 1)
        panels = np.split(unit_vectors, range(width, len(is_used), width), 1)
        scaled = np.hstack(list(map(self._multiply_schur, panels))) * np.diag(unit_vectors)[:, None]
        # Pivoting would accept a first pivot of any size.
        rank = scipy.linalg.lapack.dpstrf(scaled, tol=1e-8)[2] * (scaled.max() > 1e-8)
        return int(np.count_nonzero(self._inverse) + rank)


def compute_rank(design: GroupedDesign, mask: np.ndarray) -> int:
    """The rank of D on the rows of `mask`; an upper bound for three large factors or more."""
    if len(design.sizes) > 2:
        rank = GroupedGram(design, mask.astype(float)).compute_exact_rank()
        if rank is not None:
            return rank
    is_used = design.rmatvec(mask) > 0
    rank = int(np.count_nonzero(is_used))
    for factor, levels in enumerate(design.slices):
        components = (design.find_components(x, factor, mask)[1] for x in range(factor))
        rank -= max((len(np.unique(x[is_used[levels]])) for x in components), default=0)
    return rank


def _invert(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values), where=values > 1e-300)


def _dot_columns(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", left, right)


def _factor_band(matrix: Any, max_entries: int) -> Callable[[np.ndarray], np.ndarray]:
    """A solver for `matrix`, or for its diagonal if no order of its rows gives a narrow band."""
    order = csgraph.reverse_cuthill_mckee(matrix, symmetric_mode=True)
    positions, entries = np.argsort(order), matrix.tocoo()
    rows, columns = positions[entries.row], positions[entries.col]
    width = np.abs(rows - columns).max() + 1
    width = width if int(width) * len(order) <= max_entries else 1
    is_stored = (rows >= columns) & (rows - columns < width)
    band = np.zeros((width, len(order)))
    band[(rows - columns)[is_stored], columns[is_stored]] = entries.data[is_stored]
    factor = scipy.linalg.cholesky_banded(band, lower=True, check_finite=False), True
    return lambda x: scipy.linalg.cho_solve_banded(factor, x[order], check_finite=False)[positions]
