"""The store for a SciPy sparse design.

Its Gram matrices treat the columns that are mostly nonzero as dense, and centre them, so that a
column such as a timestamp avoids cancellation.
"""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack

from jaxglm.designs.stores import Block, DenseBlock, Store
from jaxglm.runtime.pool import parallel_map

_MIN_DENSE_FRACTION = 0.25
# A column is dependent if less than this fraction of its sum of squares is unexplained.
_MIN_PIVOT = 1e-11


class SparseBlock(Block):
    def __init__(self, X: sparse.csr_array, is_dense: np.ndarray, centres: np.ndarray) -> None:
        self.nonfinite_rows, is_finite = np.zeros(X.shape[0]), np.isfinite(X.data)
        if not is_finite.all():
            np.add.at(self.nonfinite_rows, X.tocoo().row[~is_finite], np.abs(X.data[~is_finite]))
            X.data[~is_finite] = 0
        super().__init__(X)
        self.sparse_columns = X[:, ~is_dense]
        self.transposed = self.sparse_columns.T.tocsr()
        self.dense = np.column_stack([np.ones(X.shape[0]), X[:, is_dense].toarray() - centres])

    def compute_gram_parts(self, weight: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
        T = self.transposed
        weighted = sparse.csr_array((T.data * weight[T.indices], T.indices, T.indptr), T.shape)
        corner = DenseBlock(self.dense).gram(weight)
        return weighted @ self.sparse_columns, weighted @ self.dense, corner

    def compute_extrema(self, active: np.ndarray) -> np.ndarray:
        X = self.X if active.all() else self.X[active]
        has_zero = np.bincount(X.indices, minlength=X.shape[1]) < X.shape[0]
        low, high = np.where(has_zero, 0, np.inf), np.where(has_zero, 0, -np.inf)
        np.minimum.at(low, X.indices, X.data)
        np.maximum.at(high, X.indices, X.data)
        return np.stack([low, high])


class SparseStore(Store):
    """Holds its own copy of the entries."""

    block_row_count = 2**16
    # Factors come from Gram matrices, which leave this much noise in a dependent column.
    min_precision = 1e-9

    def __init__(self, matrix: Any) -> None:
        X = sparse.csr_array(matrix)
        self.shape = n, p = X.shape
        sample = X[:: max(n // 4096, 1)].astype(float)
        sample.data[~np.isfinite(sample.data)] = 0
        is_dense = np.bincount(sample.indices, minlength=p) > _MIN_DENSE_FRACTION * sample.shape[0]
        centres = np.median(sample[:, is_dense].toarray(), 0) if is_dense.any() else np.zeros(0)

        def build_block(rows: slice) -> SparseBlock:
            block = X[rows].astype(float)
            block.sum_duplicates()
            return SparseBlock(block, is_dense, centres)

        self._blocks = list(parallel_map(build_block, self.block_slices))
        # X is [sparse columns, one, centred columns] times this.
        identity, shift = sparse.eye_array(p, format="csr"), np.zeros((1, p))
        shift[0, is_dense] = centres
        self._mixing = sparse.vstack([identity[~is_dense], shift, identity[is_dense]], format="csr")

    def get_block(self, rows: slice) -> SparseBlock:
        return self._blocks[rows.start // self.block_row_count]

    def find_nonfinite_rows(self) -> np.ndarray:
        return np.concatenate([block.nonfinite_rows for block in self._blocks])

    def sample_rows(self, *, count: int) -> np.ndarray:
        rows = np.linspace(0, self.shape[0] - 1, count).astype(int)
        indices = [rows[(rows >= r.start) & (rows < r.stop)] - r.start for r in self.block_slices]
        return np.vstack([b.X[i].toarray() for b, i in zip(self._blocks, indices, strict=True)])

    def _compute_inner_gram(self, weight: np.ndarray) -> np.ndarray:
        gram = np.zeros((self._mixing.shape[0],) * 2)
        for sparse_gram, cross, corner in self.map_blocks(SparseBlock.compute_gram_parts, weight):
            k, entries = len(cross), sparse_gram.tocoo()
            gram[entries.row, entries.col] += entries.data
            gram[:k, k:] += cross
            gram[k:, :k] += cross.T
            gram[k:, k:] += corner
        return gram

    def _compose_mixing(self, transform: np.ndarray | None) -> Any:
        return self._mixing if transform is None else self._mixing @ transform

    def gram(self, weight: np.ndarray, transform: np.ndarray | None) -> np.ndarray:
        mixing = self._compose_mixing(transform)
        return mixing.T @ (mixing.T @ self._compute_inner_gram(weight)).T

    def compute_gram_factor(self, weight: np.ndarray, transform: np.ndarray | None) -> np.ndarray:
        """R such that R' R is the Gram matrix, by pivoted Cholesky, which allows dependence."""
        gram = self._compute_inner_gram(weight)
        scale = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), 1))
        upper, order, rank, _ = lapack.dpstrf(gram / scale / scale[:, None], tol=_MIN_PIVOT)
        R: Any = np.zeros_like(gram)
        R[:rank, order - 1] = np.triu(upper[:rank])
        R = np.linalg.qr((R * scale) @ self._compose_mixing(transform), mode="r")
        return np.pad(R, ((0, R.shape[1] - len(R)), (0, 0)))
