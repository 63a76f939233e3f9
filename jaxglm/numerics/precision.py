"""The precision rule: float64 and NumPy results, unless X or y is a JAX array or any is traced."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.runtime.devices import to_host, use_device


def list_jax_arrays(tree: Any) -> list[jax.Array]:
    # Testing for NumPy first is many times faster, which matters to small fits.
    leaves = jax.tree_util.tree_leaves(tree)
    return [x for x in leaves if type(x) is not np.ndarray and isinstance(x, jax.Array)]


def has_jax_arrays(tree: Any) -> bool:
    return bool(list_jax_arrays(tree))


def is_traced(tree: Any) -> bool:
    return any(isinstance(array, jax.core.Tracer) for array in list_jax_arrays(tree))


def apply_precision_rule(data: Any, arguments: Any) -> Any:
    """`arguments` with NumPy in place of JAX arrays, unless one is traced or `data` holds one.

    `data` is what selects the precision: X and y, or the solution of a fit.
    """
    arrays = list_jax_arrays(arguments)
    if not arrays or is_traced(arrays) or has_jax_arrays(data):
        return arguments
    return jax.tree.map(lambda x: to_host(x) if isinstance(x, jax.Array) else x, arguments)


def get_namespace(*arrays: Any) -> ModuleType:
    return jnp if has_jax_arrays(arrays) else np


def get_working_dtype(tree: Any, data: tuple[Any, ...] = ()) -> np.dtype:
    """Float64, unless the caller's JAX arrays or settings ask for float32.

    Where JAX allows float64, such an array in `data`, which is X and y, is never rounded.
    """
    arrays = list_jax_arrays(tree)
    if not arrays:
        return np.dtype(np.float64)
    widths = [
        array.dtype.itemsize
        for array in arrays
        if jnp.issubdtype(array.dtype, jnp.floating) and not array.weak_type
    ]
    widths += [8 for array in data if array.dtype == np.float64 and not has_jax_arrays(array)]
    dtype = np.float64 if max(widths, default=8) == 8 else np.float32
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def cast_floats(tree: Any, dtype: Any) -> Any:
    """Cast the floating-point leaves, and leave flags and counts as they are."""
    return jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, tree)


@contextmanager
def numerics_context() -> Iterator[None]:
    """The JAX settings that this package requires, regardless of the caller's."""
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
    ):
        yield


@contextmanager
def eager_context(dtype: Any = np.float64) -> Iterator[None]:
    """Compute now, in `dtype`, outside any trace of the caller's. Holds for this thread only."""
    with (
        use_device(),
        jax.core.eval_context(),
        jax.enable_x64(dtype == np.float64),
        jax.debug_nans(False),
        jax.debug_infs(False),
        numerics_context(),
    ):
        yield


def call_with_precision_rule(function: Callable[..., Any], *args: Any) -> Any:
    """Call a JAX function on arrays under the precision rule that they select."""
    dtype = get_working_dtype(args)
    if has_jax_arrays(args):
        with numerics_context():
            return function(*jax.tree.map(lambda x: jnp.asarray(x, dtype), args))
    with eager_context():
        result = function(*jax.tree.map(lambda x: np.asarray(x, dtype), args))
        return jax.tree.map(lambda x: np.array(x)[()], result)
