"""A design matrix, dense or sparse, from the encoded factors of its terms."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxglm.runtime import memory
from jaxglm.runtime.pool import parallel_map

type HostMatrix = np.ndarray | sparse.csr_array

WIDTH_REMEDY = "merge rare levels, or use by= to fit a model per level"
# A design is sparse if it has this many columns, and at most this fraction of it is not zero.
_MIN_SPARSE_COLUMNS, _MAX_SPARSE_DENSITY = 100, 0.1
# Below this many multiplications, a dense Gram matrix is faster, especially in a batch.
_MIN_SPARSE_WORK = 2**26
# A matrix is built in blocks that fit in cache: this many sparse rows, or dense ones of 4 columns.
_BLOCK_ROWS = 2**15


class Encoded(NamedTuple):
    """A factor's columns: `table[codes]`, with a row of the table per level, or just `table`."""

    names: Sequence[str]
    table: HostMatrix
    codes: np.ndarray | None = None

    def select_dense(self, rows: slice) -> np.ndarray:
        return self.table[rows] if self.codes is None else self.table.take(self.codes[rows], 0)

    def compress(self) -> "Encoded":
        if self.codes is None:
            return self
        return self._replace(table=sparse.csr_array(self.table, dtype=float))

    def select_sparse(self, rows: slice) -> sparse.csr_array:
        """Requires a factor from `compress`."""
        if self.codes is not None:
            return self.table[self.codes[rows]]
        values = self.table[rows].astype(float)
        row_count, width = values.shape
        starts = np.arange(row_count + 1, dtype=np.int32) * width
        columns = np.tile(np.arange(width, dtype=np.int32), row_count)
        return sparse.csr_array((values.ravel(), columns, starts), (row_count, width))

    def count_entries_per_row(self) -> float:
        if self.codes is None:
            return len(self.names)
        return np.count_nonzero(self.table, 1)[self.codes].mean()


# A term's columns are all products of one column of each factor, the first varying fastest.
type Product = Sequence[Encoded]


def should_be_sparse(products: Sequence[Product], row_count: int) -> bool:
    width = sum(map(_count_columns, products))
    if width < _MIN_SPARSE_COLUMNS or row_count * width**2 < _MIN_SPARSE_WORK:
        return False
    entries = sum(math.prod(map(Encoded.count_entries_per_row, product)) for product in products)
    return entries <= _MAX_SPARSE_DENSITY * width


def build_dense(products: Sequence[Product], row_count: int) -> np.ndarray:
    boundaries = np.cumsum([0, *map(_count_columns, products)])
    memory.check_available(
        8 * row_count * int(boundaries[-1]),
        f"a dense design of {row_count:,} rows and {boundaries[-1]:,} columns",
        WIDTH_REMEDY,
    )
    matrix, step = (
        np.empty((row_count, boundaries[-1])),
        4 * _BLOCK_ROWS // max(boundaries[-1], 1) + 1,
    )

    @np.errstate(all="ignore")
    def fill_block(start: int) -> None:
        rows = slice(start, start + step)
        for product, first, last in zip(products, boundaries, boundaries[1:], strict=False):
            factors = (factor.select_dense(rows) for factor in product)
            matrix[rows, first:last] = functools.reduce(_multiply_dense, factors)

    list(parallel_map(fill_block, range(0, row_count, step)))
    return matrix


def build_sparse(products: Sequence[Product], row_count: int) -> sparse.csr_array:
    products = [[factor.compress() for factor in product] for product in products]

    @np.errstate(all="ignore")
    def build_block(start: int) -> sparse.csr_array:
        rows = slice(start, start + _BLOCK_ROWS)
        terms = ((factor.select_sparse(rows) for factor in product) for product in products)
        return sparse.hstack([functools.reduce(_multiply_sparse, x) for x in terms], format="csr")

    return sparse.vstack(
        list(parallel_map(build_block, range(0, row_count, _BLOCK_ROWS))), format="csr"
    )


def expand_rows(values: HostMatrix, mask: np.ndarray) -> HostMatrix:
    """`values` in the rows of `mask`, and NaN in the others."""
    if sparse.issparse(values):
        missing_row = sparse.csr_array(([np.nan], [0], [0, 1]), (1, values.shape[1]))
        return sparse.vstack([missing_row, values], format="csr")[np.cumsum(mask) * mask]
    expanded = np.full((len(mask), *values.shape[1:]), np.nan)
    expanded[mask] = values
    return expanded


def _count_columns(product: Product) -> int:
    return math.prod(len(factor.names) for factor in product)


def _multiply_dense(inner: np.ndarray, outer: np.ndarray) -> np.ndarray:
    return np.multiply(outer[:, :, None], inner[:, None], dtype=float).reshape(len(inner), -1)


def _multiply_sparse(inner: sparse.csr_array, outer: sparse.csr_array) -> sparse.csr_array:
    row_count, width = inner.shape
    # For each entry of `outer`, a copy of its row of `inner`.
    copies = inner[np.repeat(np.arange(row_count), np.diff(outer.indptr))]
    counts = np.diff(copies.indptr)
    values = copies.data * np.repeat(outer.data, counts)
    columns = copies.indices + np.repeat(outer.indices.astype(np.int64) * width, counts)
    shape = row_count, width * outer.shape[1]
    return sparse.csr_array((values, columns, copies.indptr[outer.indptr]), shape)
