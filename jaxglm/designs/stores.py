"""A design that stays on the host, in memory or on disk, and is multiplied in blocks of rows.

Non-finite entries count as zero in every product; `find_nonfinite_rows` reports their rows. A
`transform` T, which may be None, means the design X @ T.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, final

import numpy as np

from jaxglm.designs.base import AbstractDesign
from jaxglm.runtime.pool import parallel_map
from jaxglm.runtime.sliced import slice_rows, to_dense_array

# The bounds on a block's element count, and the block count that keeps all threads busy.
_BLOCK_SIZE_BOUNDS, _TARGET_BLOCK_COUNT = (2**19, 2**21), 12
# A weighted copy of this many elements stays in cache.
_TILE_SIZE = 2**16
# Wide results are made this many columns at a time.
_PANEL_WIDTH = 32


class Block:
    """Some rows of a design, dense or sparse."""

    def __init__(self, X: Any) -> None:
        self.X = X

    def matvec(self, coef: Any) -> Any:
        return self.X @ coef

    def rmatvec(self, rows: Any) -> Any:
        return rows @ self.X


@final
class DenseBlock(Block, AbstractDesign):
    """As a design, it lets a streamed fit sum its quadratic model on the host."""

    @property
    def column_count(self) -> int:
        return self.X.shape[1]

    def compute_column_max_abs(self) -> Any:
        return np.abs(self.X).max(0)

    def find_nonfinite_rows(self) -> np.ndarray:
        """For each row: NaN if it has one, else infinity if it has that, else zero."""
        return np.where(np.isfinite(self.X), 0, np.abs(self.X)).sum(1)

    def zero_nonfinite(self) -> "DenseBlock":
        return DenseBlock(np.where(np.isfinite(self.X), self.X, 0))

    def iterate_tiles(self, factors: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A few rows at a time: as they are, and each times its factor, until the next tile."""
        n, p = self.X.shape
        size = max(_TILE_SIZE // p, 256)
        scaled = np.empty_like(self.X[:size])
        for i in range(0, n, size):
            tile = self.X[i : i + size]
            yield tile, np.einsum("ij,i->ij", tile, factors[i : i + size], out=scaled[: len(tile)])

    def gram(self, weight: Any) -> Any:
        weight = np.asarray(weight, float)
        if weight.min() < 0:
            return sum(scaled.T @ tile for tile, scaled in self.iterate_tiles(weight))
        # A matrix times its own transpose takes half the work.
        return sum(scaled.T @ scaled for _, scaled in self.iterate_tiles(np.sqrt(weight)))

    def compute_extrema(self, active: np.ndarray) -> np.ndarray:
        X = self.X if active.all() else self.X[active]
        # Long rows reduce several times faster than short ones.
        fold = math.gcd(len(X), 64) if X.flags.c_contiguous else 1
        X, reductions = X.reshape(-1, fold, X.shape[1]), ((np.min, np.inf), (np.max, -np.inf))
        return np.stack([f(f(X, 0, initial=initial), 0) for f, initial in reductions])


class Store:
    """The operations that dense and sparse stores share."""

    shape: tuple[int, int]
    block_row_count: int
    dtype = np.dtype(float)
    # Columns are dependent if they agree to within this, or the rounding of their values.
    min_precision = 0.0

    def get_block(self, rows: slice) -> Any:
        raise NotImplementedError

    @property
    def block_slices(self) -> list[slice]:
        n = self.shape[0]
        return [
            slice(i, min(i + self.block_row_count, n)) for i in range(0, n, self.block_row_count)
        ]

    def map_blocks(self, function: Callable[..., Any], *per_row: np.ndarray) -> Iterator[Any]:
        def process_block(rows: slice) -> Any:
            with np.errstate(all="ignore"):
                return function(self.get_block(rows), *(values[rows] for values in per_row))

        return parallel_map(process_block, self.block_slices)

    def matvec(self, vector: np.ndarray) -> np.ndarray:
        return np.concatenate(list(self.map_blocks(lambda block: block.matvec(vector))))

    def abs_matvec(self, vector: np.ndarray) -> np.ndarray:
        return np.concatenate(list(self.map_blocks(lambda block: abs(block.X) @ vector)))

    def rmatvec(self, rows: np.ndarray) -> np.ndarray:
        return _sum_parts(self.map_blocks(lambda block, rows: block.rmatvec(rows), rows))

    def compute_column_squares(self, weight: np.ndarray) -> np.ndarray:
        return _sum_parts(self.map_blocks(lambda block, weight: weight @ block.X**2, weight))

    def compute_extrema(self, active: np.ndarray) -> np.ndarray:
        parts = self.map_blocks(lambda block, rows: block.compute_extrema(rows), active)
        return functools.reduce(merge_extrema, parts)

    def sum_over_columns(self, matrix: np.ndarray, *, function: Callable[..., Any]) -> np.ndarray:
        """For each row, the sum of `function(X, panel)` over panels of the matrix's columns."""
        matrix = matrix[:, matrix.any(0)]
        panels = [
            matrix[:, j : j + _PANEL_WIDTH].copy() for j in range(0, matrix.shape[1], _PANEL_WIDTH)
        ]
        if not panels:
            return np.zeros(self.shape[0])
        parts = self.map_blocks(lambda block: sum(function(block.X, panel) for panel in panels))
        return np.concatenate(list(parts))

    def sum_groups(self, weight: np.ndarray, codes: np.ndarray, *, count: int) -> np.ndarray:
        from scipy.sparse import csr_array

        def process_block(block: Any, weight: np.ndarray, codes: np.ndarray) -> tuple[Any, Any]:
            groups, index = np.unique(codes, return_inverse=True)
            indicator = csr_array((weight, (index, np.arange(len(index)))))
            return groups, to_dense_array(indicator @ block.X)

        totals = np.zeros((count, self.shape[1]))
        for groups, sums in self.map_blocks(process_block, weight, codes):
            totals[groups] += sums
        return totals


def _sum_parts(parts: Iterator[np.ndarray]) -> np.ndarray:
    return functools.reduce(np.add, parts)


def merge_extrema(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The column extrema of two blocks together."""
    return np.stack([np.minimum(first[0], second[0]), np.maximum(first[1], second[1])])


class DenseStore(Store):
    """`source` is anything whose rows can be sliced. It is never copied whole."""

    def __init__(self, source: Any) -> None:
        self.source, self.shape = source, tuple(source.shape)
        size = int(np.clip(math.prod(self.shape) // _TARGET_BLOCK_COUNT, *_BLOCK_SIZE_BOUNDS))
        row_count = 1 << (size // self.shape[1]).bit_length() >> 1
        self.block_row_count = min(max(row_count, 2**9), 2**16)
        self._has_nonfinite: dict[int, bool] = {}

    def read_block(self, rows: slice) -> DenseBlock:
        return DenseBlock(np.asarray(to_dense_array(slice_rows(self.source, rows)), float))

    def get_block(self, rows: slice) -> DenseBlock:
        block = self.read_block(rows)
        if rows.start not in self._has_nonfinite:
            row_sums = block.matvec(np.ones(self.shape[1]))
            self._has_nonfinite[rows.start] = not np.isfinite(row_sums).all()
        return block.zero_nonfinite() if self._has_nonfinite[rows.start] else block

    def find_nonfinite_rows(self) -> np.ndarray:
        if len(self._has_nonfinite) < len(self.block_slices):
            list(self.map_blocks(lambda block: None))
        result = np.zeros(self.shape[0])
        for rows in self.block_slices:
            if self._has_nonfinite[rows.start]:
                result[rows] = self.read_block(rows).find_nonfinite_rows()
        return result

    def sample_rows(self, *, count: int) -> np.ndarray:
        rows = self.read_block(slice(None, None, max(self.shape[0] // count, 1))).X
        return DenseBlock(np.resize(rows, (count, self.shape[1]))).zero_nonfinite().X

    def gram(self, weight: np.ndarray, transform: np.ndarray | None) -> np.ndarray:
        return _sum_parts(
            self.map_blocks(lambda block, w: _right_multiply(block, transform).gram(w), weight)
        )

    def compute_gram_factor(self, weight: np.ndarray, transform: np.ndarray | None) -> np.ndarray:
        """R such that R' R is the Gram matrix, by QR of each block and then of their factors."""

        def factor_block(block: DenseBlock, weight: np.ndarray) -> np.ndarray:
            tiles = _right_multiply(block, transform).iterate_tiles(np.sqrt(weight))
            return np.vstack([np.linalg.qr(scaled, mode="r") for _, scaled in tiles])

        width = self.shape[1] if transform is None else transform.shape[1]
        R: Any = np.zeros((width, width))
        for part in self.map_blocks(factor_block, weight):
            R = np.linalg.qr(np.vstack([R, part]), mode="r")
        return R


def _right_multiply(block: DenseBlock, transform: np.ndarray | None) -> DenseBlock:
    return block if transform is None else DenseBlock(block.matvec(transform))
