"""The design of several linear predictors, whose rows are stacked one predictor after another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxglm.designs.base import AbstractMatrixDesign
from jaxglm.designs.basis import find_basis
from jaxglm.designs.dense import DenseDesign
from jaxglm.numerics.control import materialize
from jaxglm.numerics.linalg import unpack_symmetric
from jaxglm.numerics.types import (
    ColumnMask,
    ColumnMatrix,
    ColumnVector,
    Count,
    DesignMatrix,
    Flag,
    Matrix,
    RowCodes,
    RowMask,
    RowVector,
)

# With this many rows and Gram matrices, a table of this many products of columns serves them all.
_MIN_TALL_ROWS, _MIN_TALL_GRAMS, _TABLE_SIZE = 2**12, 6, 2**19


def split_evenly(rows: RowVector, count: int) -> list[RowVector]:
    """By slices, which the compiler cancels against a concatenation."""
    length = len(rows) // count
    return [lax.slice_in_dim(rows, j * length, (j + 1) * length) for j in range(count)]


def _compute_tall_grams(X: Matrix, weights: list[RowVector]) -> jax.Array:
    """All Gram matrices from one pass over X, with the products of a block's columns in cache."""
    (n, p), stacked = X.shape, materialize(jnp.stack(weights))
    upper = np.triu_indices(p)

    def sum_block(start: Count | int, size: int) -> Matrix:
        columns = materialize(lax.dynamic_slice_in_dim(X, start, size).T)
        products = materialize(columns[upper[0]] * columns[upper[1]])
        return lax.dynamic_slice_in_dim(stacked, start, size, 1) @ products.T

    size = min(max(_TABLE_SIZE // len(upper[0]) // 64, 1) * 64, _MIN_TALL_ROWS)
    total = lax.fori_loop(
        0, n // size, lambda i, total: total + sum_block(i * size, size),
        sum_block(n - n % size, n % size),
    )  # fmt: skip
    return jax.vmap(lambda row: unpack_symmetric(row, p))(total)


def list_pairs(predictor_count: int) -> list[tuple[int, int]]:
    """The pairs of distinct predictors, in the order of a `coupling`."""
    return [(j, k) for j in range(predictor_count) for k in range(j)]


@final
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StackedDesign(AbstractMatrixDesign):
    """A block-diagonal matrix, times `transform`. Each block is a range of the columns of `base`.

    With m predictors and n rows of data it has m n rows. Only `base` is stored, so a change of
    columns costs no pass over the data.
    """

    # A `DenseDesign`, or any design after `prepare_for_scoring`.
    base: Any
    ranges: tuple[tuple[int, int], ...] = field(metadata={"static": True})
    transform: Matrix | None = None
    is_dense = False

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.ranges) * self.base.shape[0], self.column_count

    @property
    def column_count(self) -> int:
        return len(self._predictors) if self.transform is None else self.transform.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.base.dtype

    @property
    def _predictors(self) -> np.ndarray:
        """The predictor of each column of the block-diagonal matrix."""
        return np.repeat(np.arange(len(self.ranges)), [stop - start for start, stop in self.ranges])

    @property
    def base_columns(self) -> np.ndarray:
        """The column of `base` for each column of the block-diagonal matrix."""
        return np.concatenate([np.arange(*bounds) for bounds in self.ranges])

    def _split_rows(self, rows: RowVector) -> list[RowVector]:
        return split_evenly(rows, len(self.ranges))

    def _split_columns(self, values: jax.Array) -> list[jax.Array]:
        """Coefficients, or a matrix with a row for each, by block."""
        values = values if self.transform is None else self.transform @ values
        return jnp.split(values, np.flatnonzero(np.diff(self._predictors)) + 1)

    def _list_blocks(self) -> list[DenseDesign]:
        """Each predictor's own rows."""
        parts = self._split_columns(jnp.eye(self.column_count, dtype=self.dtype))
        pairs = zip(self.ranges, parts, strict=True)
        return [DenseDesign(self.base.X[:, start:stop] @ part) for (start, stop), part in pairs]

    def _stack(self, function: Callable[[DenseDesign], jax.Array]) -> jax.Array:
        return jnp.concatenate([function(block) for block in self._list_blocks()])

    def _expand(self, matrix: Matrix) -> Matrix:
        """This design's matrix, had `base` been `matrix`."""
        is_member = np.arange(len(self.ranges))[:, None, None] == self._predictors
        blocks = jnp.where(is_member, matrix[:, self.base_columns], 0).reshape(
            -1, len(self.base_columns)
        )
        return blocks if self.transform is None else blocks @ self.transform

    def matvec(self, coef: ColumnVector) -> RowVector:
        width, pairs = self.base.column_count, zip(self.ranges, self._split_columns(coef))  # noqa: B905
        padded = [jnp.pad(part, (start, width - stop)) for (start, stop), part in pairs]
        if self._is_tall:
            return materialize(jnp.stack(padded) @ self.base.X.T).ravel()
        return jnp.concatenate([self.base.matvec(part) for part in padded])

    @property
    def _is_tall(self) -> bool:
        """Whether the products for all predictors should share one pass over `base`."""
        return isinstance(self.base, DenseDesign) and len(self.base.X) >= _MIN_TALL_ROWS

    def rmatvec(self, rows: RowVector) -> ColumnVector:
        if self._is_tall:
            sums = materialize(jnp.stack(self._split_rows(rows))) @ self.base.X
        else:
            sums = jnp.stack([self.base.rmatvec(part) for part in self._split_rows(rows)])
        sums = sums[self._predictors, self.base_columns]
        return sums if self.transform is None else sums @ self.transform

    def gram(self, weight: RowVector, coupling: Sequence[RowVector] = ()) -> ColumnMatrix:
        """`coupling` has the weights between the predictors, for each of `list_pairs`."""
        count = len(self.ranges)
        weights = [*self._split_rows(weight), *coupling]
        if self._is_tall and len(weights) >= _MIN_TALL_GRAMS:
            grams = _compute_tall_grams(self.base.X, weights)
        else:
            grams = jnp.stack([self.base.gram(materialize(part)) for part in weights])
        index = np.diag(np.arange(count) + 1) - 1
        for position, (j, k) in enumerate(list_pairs(count)[: len(coupling)]):
            index[j, k] = index[k, j] = count + position
        return self._assemble(grams, index)

    def compute_common_gram(self, weight: RowVector) -> ColumnMatrix:
        """`gram`, where all predictors have these n weights."""
        return self._assemble(self.base.gram(weight)[None], np.eye(len(self.ranges), dtype=int) - 1)

    def _assemble(self, grams: jax.Array, index: np.ndarray) -> ColumnMatrix:
        """`index` has the entry of `grams` for each pair of predictors, or -1 for none."""
        index, columns = index[np.ix_(self._predictors, self._predictors)], self.base_columns
        width = grams.shape[-1]
        positions = (np.maximum(index, 0) * width + columns[:, None]) * width + columns
        gram = jnp.where(index >= 0, grams.ravel()[positions], 0)
        return gram if self.transform is None else self.transform.T @ gram @ self.transform

    def orthonormalize(self, intercept: RowMask | None = None) -> "StackedDesign":
        """The same matrix from an orthonormal `base`, whose Gram matrices lose no precision.

        With `intercept`, a first column is added, which is one in those rows of mu.
        """
        X = self.base.X
        X = X if intercept is None else jnp.column_stack([intercept.astype(X.dtype), X])
        base = DenseDesign(X).right_multiply(find_basis(DenseDesign(X)).transform, accurately=True)
        # The columns are orthonormal only to their condition number times the precision.
        R = base.X.T @ X
        for _ in range(2):
            R += base.X.T @ (X - base.X @ R)
        transform = self._expand(R[:, X.shape[1] - self.base.column_count :])
        if intercept is not None:
            transform = jnp.column_stack(
                [jnp.pad(R[:, 0], (0, len(transform) - len(R))), transform]
            )
        return StackedDesign(base, ((0, len(R)),) * len(self.ranges), transform)

    def sum_predictors(self, rows: RowVector) -> DenseDesign:
        """For each row of data, the sum of its predictors' rows, each times its entry of `rows`."""
        scaled = (
            jnp.stack(self._split_rows(rows))[self._predictors].T
            * self.base.X[:, self.base_columns]
        )
        return DenseDesign(scaled if self.transform is None else scaled @ self.transform)

    def compute_column_max_abs(self) -> ColumnVector:
        max_abs = self.base.compute_column_max_abs()[self.base_columns]
        return max_abs if self.transform is None else max_abs @ jnp.abs(self.transform)

    def right_multiply(self, matrix: Matrix, accurately: bool = False) -> "StackedDesign":
        if self.transform is not None:
            matrix = DenseDesign(self.transform).right_multiply(matrix, accurately).X
        return replace(self, transform=matrix)

    def _map_transform(self, function: Callable[[DenseDesign], DenseDesign]) -> "StackedDesign":
        identity = jnp.eye(self.column_count, dtype=self.dtype)
        transform = DenseDesign(identity if self.transform is None else self.transform)
        return replace(self, transform=function(transform).X)

    def scale_columns(self, per_column: ColumnVector) -> "StackedDesign":
        return self._map_transform(lambda matrix: matrix * per_column)

    def subtract_column(self, index: Count, multiples: ColumnVector) -> "StackedDesign":
        return self._map_transform(lambda matrix: matrix.subtract_column(index, multiples))

    def mask_rows(self, active: RowMask) -> "StackedDesign":
        """`active` has an entry for each row of data."""
        return replace(self, base=self.base.mask_rows(active))

    def get_column(self, index: Count | int) -> RowVector:
        return self.matvec((jnp.arange(self.column_count) == index).astype(self.dtype))

    def to_dense(self) -> DesignMatrix:
        return self._expand(self.base.X)

    def compute_gram_factor(self, weight: RowVector | None = None) -> Matrix:
        return DenseDesign(self.to_dense()).compute_gram_factor(weight)

    def estimate_precision(self) -> ColumnMatrix:
        return self.base.estimate_precision()[np.ix_(self.base_columns, self.base_columns)]

    def find_nonfinite_rows(self) -> RowVector:
        """An entry for each row of data."""
        return self.base.find_nonfinite_rows()

    def is_finite(self) -> Flag:
        return self.base.is_finite()

    def find_constant_columns(self, active: RowMask) -> ColumnMask:
        is_constant = self.base.find_constant_columns(active)[self.base_columns]
        if self.transform is None:
            return is_constant
        is_used = self.transform != 0
        return is_used.any(0) & (is_constant[:, None] | ~is_used).all(0)

    def compute_column_squares(self, weight: RowVector, centre: ColumnVector) -> ColumnVector:
        """About zero, since no column is constant across the predictors."""
        return jnp.diag(self.gram(weight))

    def abs_matvec(self, vector: ColumnVector) -> RowVector:
        return self._stack(lambda block: block.abs_matvec(vector))

    def compute_row_squares(self) -> RowVector:
        return self._stack(DenseDesign.compute_row_squares)

    def sum_over_columns(self, function: Callable[[Any, Any], Any], matrix: Matrix) -> RowVector:
        if self.transform is not None:
            return self._stack(lambda block: block.sum_over_columns(function, matrix))
        pairs = zip(self.ranges, self._split_columns(matrix), strict=True)
        return jnp.concatenate([function(self.base.X[:, a:b], part) for (a, b), part in pairs])

    def sum_groups(self, weight: RowVector, codes: RowCodes, count: int) -> Matrix:
        """With n weights and codes, each predictor has `count` rows of its own."""
        return self._expand(self.base.sum_groups(weight, codes, count))

    def prepare_for_scoring(self, block_size: int) -> "StackedDesign":
        if self._is_tall:
            return self
        return replace(self, base=self.base.prepare_for_scoring(block_size))
