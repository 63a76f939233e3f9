"""Code that differs between a CPU and an accelerator, chosen by the platform being lowered for.

A trace does not know its platform: a jitted function may be called with arrays on any device, or
exported for another machine. `jax.default_backend()` is therefore only a guess.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import jax
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jaxglm.runtime.devices import get_default_device

type Platform = Literal["cpu", "accelerator"]

# The platform that the current trace is known to be for, or None. JAX's caches are keyed on it.
target_platform: Any = jax.make_user_context(None)


def get_platform(device: Any) -> Platform:
    return "cpu" if device.platform == "cpu" else "accelerator"


def target_arrays(tree: Any) -> AbstractContextManager[Any]:
    """Trace for the platform on which a call with these arrays runs, unless some are tracers."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return nullcontext()
    # JAX moves uncommitted arrays to the committed ones, or else to the default device.
    committed = (device for array in arrays if array.committed for device in array.devices())
    return target_platform(get_platform(next(committed, None) or get_default_device()))


def call_on(platform: Platform, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function` in a trace that will be lowered for `platform` only."""
    with target_platform(platform):
        return function(*args)


def select_branch(*args: Any, cpu: Callable[..., Any], accelerator: Callable[..., Any]) -> Any:
    """`lax.platform_dependent`, which traces only one branch where the platform is known."""
    if platform := target_platform.value:
        return (cpu if platform == "cpu" else accelerator)(*args)
    return lax.platform_dependent(
        *args,
        cpu=functools.partial(call_on, "cpu", cpu),
        default=functools.partial(call_on, "accelerator", accelerator),
    )


def specialize_lazily(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, traced for the default platform, and again if lowered for another.

    This is for functions that are too large to trace for every platform, as `select_branch`
    would. `function` must not close over tracers.
    """
    if target_platform.value:
        return function(*args)
    leaves, structure = jax.tree.flatten(args)
    x64, mesh = jax.config.jax_enable_x64, jax.sharding.get_abstract_mesh()

    def call_flat(platform: Platform, *leaves: Any) -> Any:
        with jax.enable_x64(x64), jax.sharding.use_abstract_mesh(mesh):
            return call_on(platform, function, *jax.tree.unflatten(structure, leaves))

    default = get_platform(get_default_device())
    # With the inner `jit` the jaxpr is one equation, which is cheap to replay at lowering.
    traced = jax.jit(jax.jit(functools.partial(call_flat, default))).trace(*leaves)
    results = _specialize_p.bind(*leaves, jaxpr=traced.jaxpr, platform=default, retrace=call_flat)
    return jax.tree.unflatten(traced.out_tree, results)


def _replay(*leaves: Any, jaxpr: Any, **_: Any) -> Any:
    return jaxpr_as_fun(jaxpr)(*leaves)


def _lower(target: Platform, context: Any, *leaves: Any, **params: Any) -> Any:
    def call(*leaves: Any) -> Any:
        if target == params["platform"]:
            return _replay(*leaves, **params)
        return jax.tree.leaves(params["retrace"](target, *leaves))

    return mlir.lower_fun(call, multiple_results=True)(context, *leaves)


def _batch(leaves: Any, axes: Any, **params: Any) -> tuple[Any, list[int]]:
    results = jax.vmap(functools.partial(_replay, **params), tuple(axes))(*leaves)
    return results, [0] * len(results)


def _differentiate(primals: Any, tangents: Any, **params: Any) -> Any:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_replay, **params), tuple(primals), tangents)


class _SpecializePrimitive(Primitive):
    multiple_results = True

    def is_high(self, *avals: Any, **params: Any) -> bool:
        """False even if the jaxpr holds high-level primitives, which `_lower` expands."""
        return False


# Every branch computes the same values, so a transformation may use the default platform's.
_specialize_p = _SpecializePrimitive("jaxglm_specialize")
_specialize_p.def_impl(_replay)
_specialize_p.def_effectful_abstract_eval(lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_specialize_p, functools.partial(_lower, "accelerator"))
mlir.register_lowering(_specialize_p, functools.partial(_lower, "cpu"), platform="cpu")
batching.primitive_batchers[_specialize_p] = _batch
ad.primitive_jvps[_specialize_p] = _differentiate
