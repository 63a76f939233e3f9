"""A design that stays on the host, sparse or on disk, and is multiplied by callbacks."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, final

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.designs.base import AbstractMatrixDesign
from jaxglm.designs.dense import DenseDesign
from jaxglm.designs.stores import Store
from jaxglm.numerics.callback import call_host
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
    Scalar,
    Vector,
)

# Compiled code refers to a store by a number, so that it serves every store of one shape.
_STORES: weakref.WeakValueDictionary[int, Store] = weakref.WeakValueDictionary()
_STORE_IDS: weakref.WeakKeyDictionary[Store, int] = weakref.WeakKeyDictionary()
_COUNTER = itertools.count()
_SAMPLE_ROW_COUNT = 512


def _call_store(
    store_id: Scalar, method: str, shape: tuple[int, ...], *args: Any, **options: Any
) -> jax.Array:
    def call(store_id: np.ndarray, *args: Any) -> np.ndarray:
        return getattr(_STORES[int(store_id)], method)(*args, **options)

    return call_host(call, shape, store_id.dtype, store_id, *args)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _multiply(method: str, length: int, store_id: Scalar, vector: Vector) -> Vector:
    return _call_store(store_id, method, (length,), vector)


def _transpose(method: str, length: int, saved: tuple[Scalar, Vector], cotangent: Vector) -> Any:
    transposed = "rmatvec" if method == "matvec" else "matvec"
    return None, _multiply(transposed, len(saved[1]), saved[0], cotangent)


_multiply.defvjp(lambda *args: (_multiply(*args), args[2:]), _transpose)


@final
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class CallbackDesign(AbstractMatrixDesign):
    """The store's matrix times `transform`, with zeros in the rows that are not `active`."""

    store_id: Any
    stored_shape: tuple[int, int] = field(metadata={"static": True})
    min_precision: float = field(metadata={"static": True})
    transform: Matrix | None = None
    active: RowMask | None = None
    is_dense = False

    @classmethod
    def from_store(cls, store: Store, batch_ndim: int) -> "CallbackDesign":
        """Valid for as long as the store is referred to elsewhere."""
        # Small enough to be exact in float32.
        store_id = _STORE_IDS.setdefault(store, next(_COUNTER) % 2**24)
        _STORES[store_id] = store
        return cls(np.full((1,) * batch_ndim, float(store_id)), store.shape, store.min_precision)

    @property
    def shape(self) -> tuple[int, ...]:
        n, p = self.stored_shape
        return *self.store_id.shape, n, p if self.transform is None else self.transform.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.store_id.dtype

    @property
    def _identity(self) -> ColumnMatrix:
        return jnp.eye(self.column_count, dtype=self.dtype)

    def _mask(self, values: jax.Array) -> jax.Array:
        return values if self.active is None else jnp.where(self.active, values, 0)

    def _to_stored(self, coef: jax.Array) -> jax.Array:
        return coef if self.transform is None else self.transform @ coef

    def _from_stored(self, rows: jax.Array) -> jax.Array:
        return rows if self.transform is None else rows @ self.transform

    def _call_per_row(self, method: str, *args: Any, **options: Any) -> RowVector:
        shape = self.stored_shape[:1]
        return self._mask(_call_store(self.store_id, method, shape, *args, **options))

    def _call_weighted(self, method: str, weight: RowVector) -> ColumnMatrix:
        shape = (self.column_count,) * 2
        return _call_store(self.store_id, method, shape, self._mask(weight), self.transform)

    def _compute_extrema(self) -> Matrix:
        active = self._mask(jnp.ones(self.shape[0], bool)).astype(bool)
        return _call_store(self.store_id, "compute_extrema", (2, self.stored_shape[1]), active)

    def matvec(self, coef: ColumnVector) -> RowVector:
        return self._mask(_multiply("matvec", self.shape[0], self.store_id, self._to_stored(coef)))

    def rmatvec(self, rows: RowVector) -> ColumnVector:
        stored = _multiply("rmatvec", self.stored_shape[1], self.store_id, self._mask(rows))
        return self._from_stored(stored)

    def gram(self, weight: RowVector) -> ColumnMatrix:
        return self._call_weighted("gram", weight)

    def compute_column_max_abs(self) -> ColumnVector:
        stored = jnp.abs(jnp.nan_to_num(self._compute_extrema(), posinf=0, neginf=0)).max(0)
        return stored if self.transform is None else stored @ jnp.abs(self.transform)

    def is_valid_on(self, active: RowMask) -> Flag:
        return self.is_finite()

    def right_multiply(self, matrix: Matrix, accurately: bool = False) -> "CallbackDesign":
        return dataclasses.replace(self, transform=self._to_stored(matrix))

    def scale_columns(self, per_column: ColumnVector) -> "CallbackDesign":
        transform = self._identity if self.transform is None else self.transform
        return dataclasses.replace(self, transform=transform * per_column)

    def mask_rows(self, active: RowMask) -> "CallbackDesign":
        return dataclasses.replace(self, active=self._mask(active).astype(bool))

    def subtract_column(self, index: Count, multiples: ColumnVector) -> "CallbackDesign":
        return self.right_multiply(self._identity.at[index].add(-multiples))

    def get_column(self, index: Count | int) -> RowVector:
        return self.matvec(self._identity[index])

    def to_dense(self) -> DesignMatrix:
        return jax.vmap(self.matvec, out_axes=1)(self._identity)

    def compute_gram_factor(self, weight: RowVector | None = None) -> Matrix:
        weight = jnp.ones(self.shape[0], self.dtype) if weight is None else weight
        return self._call_weighted("compute_gram_factor", weight)

    def estimate_precision(self) -> ColumnMatrix:
        shape = _SAMPLE_ROW_COUNT, self.stored_shape[1]
        sample = _call_store(self.store_id, "sample_rows", shape, count=_SAMPLE_ROW_COUNT)
        precision = DenseDesign(self._from_stored(sample)).estimate_precision()
        return jnp.maximum(precision, self.min_precision)

    def find_nonfinite_rows(self) -> RowVector:
        return self._call_per_row("find_nonfinite_rows")

    def find_constant_columns(self, active: RowMask) -> ColumnMask:
        low, high = self.mask_rows(active)._compute_extrema()
        is_constant = low == high
        if self.transform is not None:
            is_constant = ((self.transform == 0) | is_constant[:, None]).all(0)
        return is_constant & (self._from_stored(low) != 0)

    def compute_column_squares(self, weight: RowVector, centre: ColumnVector) -> ColumnVector:
        shape = (self.column_count,)
        squares = _call_store(self.store_id, "compute_column_squares", shape, self._mask(weight))
        return jnp.maximum(squares - centre**2 * weight.sum(), squares * 1e-12)

    def abs_matvec(self, vector: ColumnVector) -> RowVector:
        stored = vector if self.transform is None else jnp.abs(self.transform) @ vector
        return self._call_per_row("abs_matvec", stored)

    def compute_row_squares(self) -> RowVector:
        return self.sum_over_columns(lambda X, panel: ((X @ panel) ** 2).sum(1), self._identity)

    def sum_over_columns(self, function: Callable[[Any, Any], Any], matrix: Matrix) -> RowVector:
        return self._call_per_row("sum_over_columns", self._to_stored(matrix), function=function)

    def sum_groups(self, weight: RowVector, codes: RowCodes, count: int) -> Matrix:
        shape, weight = (count, self.stored_shape[1]), self._mask(weight)
        sums = _call_store(self.store_id, "sum_groups", shape, weight, codes, count=count)
        return self._from_stored(sums)
