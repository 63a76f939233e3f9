"""Control flow that suits `vmap` and reverse-mode differentiation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxglm.numerics.types import Flag, Vector
from jaxglm.runtime.platforms import select_branch


def select_tree(condition: jax.Array | bool, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), a, b)


def materialize(values: jax.Array) -> jax.Array:
    """Keep the work that computes `values` apart from the work that reads them, on a CPU.

    XLA hands sums and products to a library, with their neighbours, which are then slower.
    """
    return select_branch(values, cpu=lax.optimization_barrier, accelerator=lambda x: x)


def compute_if(condition: Flag, compute: Callable[..., Any], default: Any, *args: Any) -> Any:
    """Unlike `lax.cond`, this skips the work under `vmap` when no model of the block needs it."""

    def compute_once(state: tuple[Flag, Any]) -> tuple[Flag, Any]:
        # Tied to the loop's state, so that the compiler cannot move the work out of the loop.
        return jnp.array(False), compute(*lax.optimization_barrier((state[0], args))[1])

    return lax.while_loop(lambda state: state[0], compute_once, (condition, default))[1]


def share_partials(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Differentiate a function of a few scalars through its partial derivatives, at any order.

    Many tangents then share those, where each would otherwise pass through the whole function.
    """
    wrapped = jax.custom_jvp(lambda *args: materialize(function(*args)))

    def compute_partial(index: int, *args: jax.Array) -> jax.Array:
        def vary(x: jax.Array) -> jax.Array:
            return function(*args[:index], x, *args[index + 1 :])

        return jax.jvp(vary, (args[index],), (jnp.ones_like(args[index]),))[1]

    @functools.partial(wrapped.defjvp, symbolic_zeros=True)
    def compute_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        terms = [
            share_partials(functools.partial(compute_partial, index))(*primals) * tangent
            for index, tangent in enumerate(tangents)
            if not isinstance(tangent, SymbolicZero)
        ]
        value = wrapped(*primals)
        return value, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(value)

    return wrapped


def use_forward_jacobian(function: Callable[[Vector], Any]) -> Callable[[Vector], Any]:
    """Differentiate `function` of a short vector through its forward-mode Jacobian.

    A loop of unknown length then supports reverse-mode derivatives of any order.
    """
    wrapped = jax.custom_jvp(function)

    @functools.cache
    def build_jacobian() -> Callable[[Vector], Any]:
        return use_forward_jacobian(jax.jit(jax.jacfwd(function)))

    @wrapped.defjvp
    def compute_jvp(primals: tuple[Vector], tangents: tuple[Vector]) -> tuple[Any, Any]:
        jacobian = build_jacobian()(*primals)
        return wrapped(*primals), jax.tree.map(lambda j: (j * tangents[0]).sum(-1), jacobian)

    return wrapped
