"""The interfaces through which all code reads one model's design matrix X."""

import abc
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.numerics.precision import get_namespace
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


class AbstractDesign(abc.ABC):
    """The products with X that Fisher scoring needs."""

    @property
    @abc.abstractmethod
    def column_count(self) -> int: ...

    @abc.abstractmethod
    def matvec(self, coef: ColumnVector) -> RowVector:
        """X coef."""

    @abc.abstractmethod
    def rmatvec(self, rows: RowVector) -> ColumnVector:
        """X' rows."""

    @abc.abstractmethod
    def gram(self, weight: RowVector) -> ColumnMatrix:
        """X' diag(weight) X."""

    @abc.abstractmethod
    def compute_column_max_abs(self) -> ColumnVector:
        """A bound on each column's magnitudes, which is zero only for an aliased column."""

    def cross_gram(self, other: "AbstractDesign", weight: RowVector) -> Matrix:
        """X' diag(weight) Z, for a design Z with few columns."""
        units: Any = np.eye(other.column_count, dtype=weight.dtype)
        columns = [self.rmatvec(weight * other.matvec(unit)) for unit in units]
        return get_namespace(columns).stack(columns, -1)

    def is_valid_on(self, active: RowMask) -> Flag:
        """False if the products would be wrong for a model that uses these rows."""
        return jnp.array(True)

    def to_original(self, coef: jax.Array) -> jax.Array:
        """Coefficients, or a matrix with a row for each, for the columns that the user gave."""
        return coef

    def get_null_space(self) -> ColumnMatrix:
        """Column j shows how an aliased column j depends on the user's other columns."""
        max_abs = self.compute_column_max_abs()
        return jnp.diag((max_abs == 0).astype(max_abs.dtype))


class AbstractMatrixDesign(AbstractDesign):
    """A design in the user's own columns, with what the other solvers and inference need.

    `X @ coef`, `X @ matrix`, `rows @ X` and `X * per_column` have their meanings for arrays.
    """

    # NumPy then leaves `rows @ X` to `__rmatmul__`.
    __array_ufunc__ = None
    # Whether X is an array inside the compiled program, whose rows can be indexed.
    is_dense: bool

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    @abc.abstractmethod
    def dtype(self) -> np.dtype: ...

    @property
    def column_count(self) -> int:
        return self.shape[-1]

    def __matmul__(self, other: Any) -> Any:
        return self.matvec(other) if other.ndim == 1 else self.right_multiply(other)

    def __rmatmul__(self, rows: RowVector) -> ColumnVector:
        return self.rmatvec(rows)

    def __mul__(self, per_column: ColumnVector) -> Self:
        return self.scale_columns(per_column)

    @abc.abstractmethod
    def right_multiply(self, matrix: Matrix, accurately: bool = False) -> Self:
        """The design X matrix; `accurately` in extended precision, for sums that cancel."""

    @abc.abstractmethod
    def scale_columns(self, per_column: ColumnVector) -> Self: ...

    @abc.abstractmethod
    def mask_rows(self, active: RowMask) -> Self:
        """The design with zeros in the other rows."""

    @abc.abstractmethod
    def subtract_column(self, index: Count, multiples: ColumnVector) -> Self:
        """Each column less its multiple of column `index`."""

    @abc.abstractmethod
    def get_column(self, index: Count | int) -> RowVector: ...

    @abc.abstractmethod
    def to_dense(self) -> DesignMatrix: ...

    @abc.abstractmethod
    def compute_gram_factor(self, weight: RowVector | None = None) -> Matrix:
        """A dense F with F'F equal to the Gram matrix."""

    @abc.abstractmethod
    def estimate_precision(self) -> ColumnMatrix:
        """Row j holds each column's relative rounding, for judging whether j depends on it."""

    @abc.abstractmethod
    def find_nonfinite_rows(self) -> RowVector:
        """For each row: zero if it is finite, else NaN if it has one, else an infinity."""

    @abc.abstractmethod
    def find_constant_columns(self, active: RowMask) -> ColumnMask:
        """The columns that are an intercept on the active rows."""

    @abc.abstractmethod
    def compute_column_squares(self, weight: RowVector, centre: ColumnVector) -> ColumnVector:
        """Weighted sums of squares about `centre`, which for each column is zero or its mean."""

    @abc.abstractmethod
    def abs_matvec(self, vector: ColumnVector) -> RowVector:
        """|X| vector."""

    @abc.abstractmethod
    def compute_row_squares(self) -> RowVector: ...

    @abc.abstractmethod
    def sum_over_columns(self, function: Callable[[Any, Any], Any], matrix: Matrix) -> RowVector:
        """`function(X, matrix)`, which has a value per row and adds over `matrix`'s columns."""

    @abc.abstractmethod
    def sum_groups(self, weight: RowVector, codes: RowCodes, count: int) -> Matrix:
        """The weighted sum of the rows with each of `count` codes."""

    def prepare_for_scoring(self, block_size: int) -> AbstractDesign:
        """The fastest layout for the products of a block of this many models."""
        return self

    def find_missing_rows(self) -> RowMask:
        return jnp.isnan(self.find_nonfinite_rows())

    def is_finite(self) -> Flag:
        return (self.find_nonfinite_rows() == 0).all()
