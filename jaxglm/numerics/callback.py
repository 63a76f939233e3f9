"""A call from compiled code to a NumPy function, on any platform.

`jax.pure_callback` needs a CPU backend, which `JAX_PLATFORMS=cuda` removes, and `buffer_callback`
passes device buffers to the function.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.extend.core import Primitive
from jax.interpreters import mlir


def call_host(
    function: Callable[..., Any], shape: tuple[int, ...], dtype: Any, *args: Any
) -> jax.Array:
    """`function(*args)` on NumPy arrays. It has no derivative, and `vmap` calls it per entry."""
    # The result travels as 32-bit words: JAX would round float64 on a thread without x64.
    word_shape = shape if dtype.itemsize == 4 else (*shape, 2)

    @sequential_vmap
    def call(*args: Any) -> jax.Array:
        leaves, structure = jax.tree.flatten(args)

        def compute_words(*leaves: np.ndarray) -> list[np.ndarray]:
            result = np.ascontiguousarray(function(*jax.tree.unflatten(structure, leaves)), dtype)
            return [result.view(np.uint32).reshape(word_shape)]

        words = _callback_p.bind(*leaves, function=compute_words, shape=word_shape)
        return lax.bitcast_convert_type(words, dtype)

    return call(*lax.stop_gradient(args))


def _lower(context: Any, *operands: Any, function: Callable[..., Any], shape: Any) -> Any:
    return mlir.emit_python_callback(
        context, function, None, operands, context.avals_in, context.avals_out,
        has_side_effect=False, returns_token=False,
    )[0]  # fmt: skip


_callback_p = Primitive("jaxglm_callback")
_callback_p.def_impl(lambda *args, function, shape: function(*map(np.asarray, args))[0])
_callback_p.def_abstract_eval(lambda *_, function, shape: jax.core.ShapedArray(shape, np.uint32))
mlir.register_lowering(_callback_p, _lower, cacheable=False)
