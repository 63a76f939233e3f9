"""The span of the regressors and the absorbed factors, on the rows that have weight.

Products with small results use `dot`, which unlike `@` lets other threads run meanwhile.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.designs.basis import Basis, find_basis
from jaxglm.designs.dense import DenseDesign
from jaxglm.designs.grouped import GroupedDesign
from jaxglm.designs.grouped_gram import GroupedGram
from jaxglm.numerics.types import ColumnVector, Matrix
from jaxglm.runtime.executables import jit_on_host

# A column is collinear if the effects and the earlier columns leave less than this fraction of it.
_COLLINEARITY_TOLERANCE = 1e-7
_BLOCK_ENTRIES, _SAMPLE_ROW_COUNT = 2**18, 512
_PROJECTION_TOLERANCE = 1e-11


class Point(NamedTuple):
    coef: np.ndarray
    effects: np.ndarray

    def add(self, other: "Point", multiple: float = 1) -> "Point":
        return Point(self.coef + multiple * other.coef, self.effects + multiple * other.effects)


def list_blocks(matrix: np.ndarray) -> Iterator[slice]:
    """Slices of rows, which bound the size of temporary arrays."""
    height = max(_BLOCK_ENTRIES // max(matrix.shape[1], 1), 256)
    return (slice(start, start + height) for start in range(0, len(matrix), height))


def compute_gram(columns: np.ndarray, weight: np.ndarray) -> Any:
    """For the transpose of a matrix, which is fastest if it is contiguous."""
    return sum(np.dot(columns[:, x] * weight[x], columns[:, x].T) for x in list_blocks(columns.T))


@jit_on_host(0)
def _find_basis(R: Matrix, sample: Matrix, norms: ColumnVector, centred: ColumnVector) -> Basis:
    """`R` factors the residuals, but their rounding is relative to the original columns."""
    noise = DenseDesign(sample).estimate_precision() * norms + _COLLINEARITY_TOLERANCE * centred
    residual_norms = jnp.linalg.norm(R, axis=0)
    return find_basis(DenseDesign(R), noise / jnp.where(residual_norms > 0, residual_norms, 1))


class Subspace:
    """`Z` = (X - D `column_effects`) `basis.transform` is orthonormal, and orthogonal to D.

    It has only the independent columns. X must be finite.
    """

    def __init__(
        self,
        X: np.ndarray,
        design: GroupedDesign,
        weight: np.ndarray,
        is_poorly_connected: bool = False,
    ) -> None:
        self.X, self.design, self.weight = X, design, weight
        self.gram = GroupedGram(design, weight, None, is_poorly_connected)
        centre = weight.dot(X) / max(weight.sum(), 1e-300)
        Z = X - centre
        squares = weight.dot(np.square(Z))
        rhs = design.cross_gram(Z, weight)
        effects = self.gram.solve(rhs, _PROJECTION_TOLERANCE, 1e-24 * squares)[0]
        self.column_effects = np.ascontiguousarray(effects)
        for rows in list_blocks(Z):
            Z[rows] -= design.matvec(self.column_effects, rows)
        self.column_effects[design.slices[0]] += centre
        self.column_norms = np.sqrt(squares + weight.sum() * centre**2)
        self.basis = self._orthogonalise(Z, np.sqrt(squares))
        self.transform = np.asarray(self.basis.transform[:, self.basis.is_independent])
        # Sums over groups are fastest by rows, and all else by columns.
        self.Z_transposed = self.transform.T @ Z.T
        self.Z = np.matmul(Z, self.transform, out=Z if self.basis.is_independent.all() else None)

    def _orthogonalise(self, residuals: np.ndarray, centred_norms: np.ndarray) -> Basis:
        p = residuals.shape[1]
        try:
            R = np.linalg.cholesky(compute_gram(residuals.T, self.weight), upper=True)
            transform = np.linalg.inv(R)
            if (self.column_norms @ np.abs(transform) < 1e4).all():
                return Basis._make([transform, np.zeros((p, p)), np.ones(p, bool)])
        except np.linalg.LinAlgError:
            pass
        R = np.linalg.qr(residuals * np.sqrt(self.weight)[:, None], "r")
        used = np.flatnonzero(self.weight > 0) if self.weight.any() else np.zeros(1, int)
        sample = self.X[used[np.linspace(0, len(used) - 1, _SAMPLE_ROW_COUNT, dtype=int)]]
        return jax.device_get(_find_basis(R, sample, self.column_norms, centred_norms))

    def matvec(self, point: Point) -> np.ndarray:
        """For coefficients of Z."""
        return point.coef @ self.Z_transposed + self.design.matvec(point.effects)

    def to_original(self, point: Point) -> Point:
        """From coefficients of Z to those of X."""
        coef = self.transform @ point.coef
        return Point(coef, point.effects - self.column_effects @ coef)

    def project(self, rows: np.ndarray, tolerance: float = _PROJECTION_TOLERANCE) -> Point:
        """The weighted least-squares fit of `rows`, with coefficients of Z."""
        weighted = self.weight * rows
        rhs = self.design.rmatvec(weighted)[:, None]
        effects = self.gram.solve(rhs, tolerance, 1e-24 * (weighted @ rows))[0]
        return Point(self.Z_transposed.dot(weighted), effects[:, 0])

    def draw_null_coef(self, rng: np.random.Generator) -> np.ndarray:
        """A generic combination of the columns of X that is in the span of D."""
        scales = self.column_norms / np.sqrt(self.weight.sum())
        multiples = rng.uniform(1, 2, len(scales)) / np.where(scales > 0, scales, 1)
        return self.basis.null_space @ multiples
