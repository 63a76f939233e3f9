"""Trace a small function once, without the work that nested derivatives repeat.

Each `jvp` computes its primal again, so a matrix of second derivatives holds many copies of the
same operations. XLA would merge them, but only after JAX had batched and lowered every copy.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from jax.extend.core.primitives import jit_p

from jaxglm.runtime.compilation import jit_bounded


def trace_once(static_count: int) -> Callable[..., Callable[..., Any]]:
    """A decorator like `jit_bounded`, which also eliminates common subexpressions."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def simplified(*args: Any) -> Any:
            dynamic = args[static_count:]
            traced = jax.jit(functools.partial(function, *args[:static_count])).trace(*dynamic)
            results = _evaluate(traced.jaxpr, jax.tree.leaves(dynamic), {})
            return jax.tree.unflatten(traced.out_tree, results)

        return jit_bounded(static_count)(simplified)

    return decorate


def _evaluate(closed: Any, args: list[Any], memo: dict[Hashable, Any]) -> list[Any]:
    """Evaluate a jaxpr with nested `jit` calls inlined, reusing the results in `memo`."""
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive, inputs = equation.primitive, list(map(read, equation.invars))
        if primitive is jit_p:
            outputs = _evaluate(equation.params["jaxpr"], inputs, memo)
        else:
            key = object() if equation.effects else _get_key(equation, inputs)
            if key not in memo:
                result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
                # The inputs are kept alive, since the key holds their ids.
                memo[key] = result if primitive.multiple_results else [result], inputs
            outputs = memo[key][0]
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def _get_key(equation: Any, inputs: list[Any]) -> Hashable:
    operands = tuple(
        id(value) if isinstance(value, jax.Array) else (atom.aval, np.asarray(value).tobytes())
        for atom, value in zip(equation.invars, inputs, strict=True)
    )
    params: Hashable = tuple(equation.params.items())
    if equation.primitive.name == "custom_jvp_call":
        # Each call has a jaxpr and a rule object of its own.
        body = equation.params["call_jaxpr"]
        params = body.jaxpr.debug_info.func_src_info, str(body)
    return equation.primitive, params, operands
