"""Running inside a caller's `shard_map`.

There an array's type says whether it differs between devices, and a loop's state may not change
its type, as it does when it starts from zeros. The solver uses no collectives, so it can
run as if nothing varied, which is `check_vma=False` for this one call.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# The identity, but for the mesh axes along which its result is said to differ.
_retype_p = Primitive("jaxglm_retype")


def _get_varying_axes(x: jax.Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def _retype(x: jax.Array, varying: frozenset[str]) -> jax.Array:
    return _retype_p.bind(x, old=_get_varying_axes(x), new=varying)


_retype_p.def_abstract_eval(
    lambda x, old, new: x.update(manual_axis_type=x.manual_axis_type.update(varying=new))
)
mlir.register_lowering(_retype_p, lambda context, x, old, new: [x])
ad.deflinear2(_retype_p, lambda cotangent, x, old, new: [_retype(cotangent, old)])
batching.defvectorized(_retype_p)


def disable_varying_checks(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, whose results are taken to differ wherever any of its arguments does."""

    def call(*args: Any) -> Any:
        axes = frozenset().union(*map(_get_varying_axes, jax.tree.leaves(args)))
        if not axes:
            return function(*args)

        # Recomputed in a backward pass, so that no array with a cast type is saved for it.
        @jax.checkpoint
        def call_unchecked(args: Any) -> Any:
            result = function(*jax.tree.map(lambda x: _retype(x, frozenset()), args))
            return jax.tree.map(lambda x: _retype(x, axes), result)

        def cast_to_varying(x: jax.Array) -> jax.Array:
            """This is what sums the gradient of a shared argument over the devices."""
            return jax.lax.pcast(x, tuple(sorted(axes - _get_varying_axes(x))), to="varying")

        return call_unchecked(jax.tree.map(cast_to_varying, args))

    return call
