"""Turn a caller's arguments into one Model whose arrays lead with the same batch axes."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.families import Family
from jaxglm.numerics.precision import has_jax_arrays
from jaxglm.objective.model import Data, Model
from jaxglm.runtime.sliced import SlicedArray, to_dense_array
from jaxglm.validation.annotated import is_anndata

# Arrays on disk and sparse arrays with at most this many elements are read into memory.
_MAX_IN_MEMORY_SIZE = 2**20


def read_numbers(name: str, value: Any, allow_masked: bool | None = None) -> Data:
    """A real array, not copied or cast if it already is one. Missing entries become NaN.

    `allow_masked` is None for an argument that `missing=` does not govern.
    """
    if isinstance(value, SlicedArray) or (type(value) is np.ndarray and value.dtype.kind in "biuf"):
        return value
    if is_anndata(value):
        raise TypeError(
            f"{name} cannot be an AnnData; pass that as the data of jaxglm.glm, or pass its X.T, "
            "which has a row per variable"
        )
    if isinstance(value, list | tuple) and has_jax_arrays(value):
        value = jnp.asarray(value)
    elif isinstance(value, list | tuple) and any(map(np.ma.isMaskedArray, value)):
        value = np.ma.array(value)
    if np.ma.is_masked(value):
        if not allow_masked:
            remedy = (
                'pass missing="drop" to leave them out' if allow_masked is False else "fill them"
            )
            raise ValueError(f"{name} has masked entries; {remedy}")
        value = value.astype(float).filled(np.nan)
    try:
        array = value if isinstance(value, jax.Array) else _read_if_small(value)
    except ValueError as error:
        raise ValueError(
            f"{name} is ragged; give every model the same number of rows, padding with frequency 0"
        ) from error
    if array.dtype == object:
        array = _convert_objects(name, value)
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        description = {"c": "complex numbers", "U": "text", "S": "text"}.get(array.dtype.kind)
        raise TypeError(f"{name} must hold real numbers, not {description or array.dtype}")
    return array


def _read_if_small(value: Any) -> Data:
    """Large arrays on disk, and large sparse ones, are left to be read a slice at a time."""
    is_array = isinstance(getattr(value, "dtype", None), np.dtype) and hasattr(value, "shape")
    if not is_array or isinstance(value, np.ndarray) or hasattr(value, "iloc"):
        return np.asarray(value)
    is_sparse = hasattr(value, "tocsr")
    if not len(value.shape) or (is_sparse and value.ndim == 1):
        return to_dense_array(value)
    if not (is_sparse or hasattr(value, "__getitem__")):
        return np.asarray(value)
    source = SlicedArray(value.tocsr() if is_sparse else value)
    return np.asarray(source) if source.size <= _MAX_IN_MEMORY_SIZE else source


def _convert_objects(name: str, value: Any) -> np.ndarray:
    is_pandas = hasattr(value, "iloc")
    objects = value.to_numpy(object, na_value=np.nan) if is_pandas else np.asarray(value)
    if any(isinstance(entry, str | bytes) for entry in objects.flat):
        raise TypeError(f"{name} must hold real numbers, not text; encode categories as columns")
    try:
        return objects.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold real numbers: {error}") from error


def read_design(X: Any, allow_masked: bool = False, name: str = "X") -> Data:
    if hasattr(X, "tocsr") and X.ndim == 2 and 0 not in X.shape:
        from jaxglm.designs.sparse_store import SparseStore

        read_numbers(name, np.zeros(0, X.dtype))
        return SlicedArray(SparseStore(X))
    column = f"{name}.to_frame()" if hasattr(X, "to_frame") else f"np.reshape({name}, (-1, 1))"
    column = f"{name}[:, None]" if isinstance(X, np.ndarray | jax.Array) else column
    X = read_numbers(name, X, allow_masked)
    if X.ndim < 2:
        raise ValueError(
            f"{name} must have shape (..., rows, columns), not {X.shape}; for one column use "
            f"{column}"
        )
    return X


def read_rows(name: str, value: Any, n: int, allow_masked: bool = False) -> Data:
    rows = read_numbers(name, value, allow_masked)
    if rows.shape[-1:] == (n,):
        return rows
    hint = ""
    if rows.shape == (n, 1):
        # The first keeps a frame's index.
        flat = f"{name}.squeeze(axis=1)" if hasattr(value, "iloc") else f"np.ravel({name})"
        hint = f"; reshape it with {flat}"
    elif rows.ndim == 2 and len(rows) == n:
        transposed = f"{name}.T" if hasattr(value, "T") else f"np.transpose({name})"
        hint = f"; for one model per column, transpose it: {transposed}"
    elif rows.size == 1:
        hint = f"; the last axis never broadcasts, so use np.full({n}, value)"
    raise ValueError(
        f"{name} must have shape (..., {n}) to match the {n} rows of X, not {rows.shape}{hint}"
    )


def get_column_names(X: Any) -> tuple[str, ...] | None:
    if not hasattr(X, "columns"):
        return None
    # An Arrow table's `columns` are the arrays themselves.
    return tuple(map(str, X.column_names if hasattr(type(X), "column_names") else X.columns))


def broadcast_batch_shapes(shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    if not any(shapes.values()):
        return ()
    try:
        return np.broadcast_shapes(*set(shapes.values()))
    except ValueError:
        description = ", ".join(f"{name} has {shape}" for name, shape in shapes.items() if shape)
        raise ValueError(f"the batch axes do not broadcast: {description}") from None


def check_aux_type(aux: Any) -> None:
    if not isinstance(aux, Mapping | None):
        raise TypeError(f'aux must be a dict, such as {{"event": e}}, not {type(aux).__name__}')


def build_model(
    X: Any,
    family: Family,
    rows: Mapping[str, Any],
    aux: Any,
    start: Any,
    missing: str,
    min_batch_ndim: int = 0,
) -> tuple[Model, frozenset[str]]:
    """The model, and the names of the arguments that have no batch axes.

    Rows to predict have no key "y". The model has at least `min_batch_ndim` batch axes.
    """
    if missing not in ("raise", "drop"):
        raise ValueError(f'missing must be "raise" or "drop", not {missing!r}')
    if aux is not None:
        check_aux_type(aux)
    drop_missing = missing == "drop"
    X = read_design(X, drop_missing)
    n, p = X.shape[-2:]
    if "y" in rows and rows["y"] is None:
        raise TypeError("y must hold real numbers, not None")
    aux = {key: read_rows(f"aux[{key!r}]", x, n, drop_missing) for key, x in (aux or {}).items()}
    start = None if start is None else _read_start(start, family.density.coefficient_count or p)
    data = {key: read_rows(key, x, n, drop_missing) for key, x in rows.items() if x is not None}
    y = data.pop("y", None)
    model = Model(X, y, family, aux=aux, start=start, drop_missing=drop_missing, **data)

    batch_shapes = {"X": X.shape[:-2]} | {
        key: x.shape[:-1] for key, x in model.get_row_arrays().items()
    }
    batch_shapes |= {key: np.shape(value) for key, value in family.fixed.items()}
    if model.start is not None:
        batch_shapes["start"] = model.start.shape[:-1]
    shape = broadcast_batch_shapes(batch_shapes)
    shape = (1,) * (min_batch_ndim - len(shape)) + shape
    # With absorbed effects, rows to predict may have no columns.
    if 0 in (n, *shape) or (p == 0 and y is not None):
        empty_axis = "rows" if n == 0 else "columns" if p == 0 else "models"
        raise ValueError(f"the input is empty: X and y have no {empty_axis}")

    def add_batch_axes(tree: Any, core_ndim: int) -> Any:
        return jax.tree.map(lambda x: x[(None,) * (len(shape) + core_ndim - x.ndim)], tree)

    if shape:
        vectors = add_batch_axes(model.replace(X=None, family=None), 1)
        model = vectors.replace(X=add_batch_axes(X, 2), family=add_batch_axes(family, 0))
    return model, frozenset([name for name, axes in batch_shapes.items() if not axes])


def _read_start(start: Any, p: int) -> Data:
    start = read_numbers("start", start)
    if start.shape[-1:] != (p,):
        raise ValueError(f"start must have shape (..., {p}), one per column, not {start.shape}")
    return start if isinstance(start, jax.Array) else start.astype(float)
