"""A key for the Python state that a function reads, so that an unchanged one is not retraced."""

import builtins
import dis
import functools
import sys
from collections.abc import Hashable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

# Packages whose functions depend on their arguments alone, except for these attributes.
_PURE_PACKAGES = frozenset({"jax", "jaxglm", "math", "numpy", "scipy"})
_IMPURE_ATTRIBUTES = frozenset({"fromfile", "genfromtxt", "load", "loadtxt", "random", "rvs"})
_PURE_BUILTINS = frozenset(
    {"abs", "enumerate", "float", "int", "len", "max", "min", "pow", "range", "sum", "zip"}
)
_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes)
_MAX_DEPTH, _MAX_ARRAY_SIZE = 12, 4096


class _OpaqueStateError(Exception):
    """The function reads an object whose state cannot be enumerated."""


def is_library_function(function: Any) -> bool:
    """Whether `function` is defined at the top level of JAX or of jaxglm."""
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return package in ("jax", "jaxglm") and _is_pure_function(function)


def _is_pure_function(function: Any) -> bool:
    if isinstance(function, FunctionType) and not function.__closure__:
        return _is_pure_module(function.__globals__.get("__name__"))
    module_name, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    return _is_pure_module(module_name) and (
        getattr(sys.modules.get(str(module_name)), name, None) is function
    )


def compute_state_key(function: Any) -> Hashable | None:
    """Equal keys imply equal behaviour. None if only tracing can establish that."""
    try:
        return _compute_key(function, 0)
    except _OpaqueStateError:
        return None


def _is_pure_module(name: Any) -> bool:
    return (
        isinstance(name, str)
        and name.partition(".")[0] in _PURE_PACKAGES
        and not (_IMPURE_ATTRIBUTES & set(name.split(".")))
    )


def _compute_key(value: Any, depth: int) -> Hashable:
    def compute_keys(*values: Any) -> Hashable:
        return tuple(_compute_key(entry, depth + 1) for entry in values)

    if type(value) in _SCALAR_TYPES:
        return repr(value)
    if depth > _MAX_DEPTH or isinstance(value, jax.core.Tracer):
        raise _OpaqueStateError
    if type(value) in (tuple, list):
        return type(value).__name__, compute_keys(*value)
    if type(value) is dict:
        return dict, compute_keys(*value.items())
    if type(value) is np.ndarray or isinstance(value, np.generic | jax.Array):
        if value.size > _MAX_ARRAY_SIZE or getattr(value.dtype, "kind", "O") not in "biuf":
            raise _OpaqueStateError
        is_weak = getattr(value, "weak_type", None)
        return value.dtype, is_weak, value.shape, np.asarray(value).tobytes()
    if isinstance(value, ModuleType) and _is_pure_module(value.__name__):
        return value
    if type(value) is functools.partial:
        return compute_keys(value.func, value.args, value.keywords)
    if _is_pure_function(value) and getattr(value, "__name__", "") not in _IMPURE_ATTRIBUTES:
        return value
    if isinstance(value, jax.stages.Wrapped) and hasattr(value, "__wrapped__"):
        return compute_keys(value.__wrapped__)
    if isinstance(value, FunctionType):
        captured = _get_captured_values(value)
        defaults = value.__defaults__, value.__kwdefaults__
        return value.__code__, compute_keys(*captured, *defaults, value.__dict__)
    raise _OpaqueStateError


def _get_captured_values(function: FunctionType) -> list[Any]:
    """The contents of the closure's cells, and the globals that the code names."""
    names = _get_global_names(function.__code__)
    if names is None:
        raise _OpaqueStateError
    try:
        values = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        raise _OpaqueStateError from None
    for name in names:
        if name in function.__globals__:
            values.append(function.__globals__[name])
        elif name not in _PURE_BUILTINS or not hasattr(builtins, name):
            raise _OpaqueStateError
    return values


@functools.lru_cache(maxsize=512)
def _get_global_names(code: CodeType) -> tuple[str, ...] | None:
    """None if the code imports a module or names one of `_IMPURE_ATTRIBUTES`."""
    instructions = list(dis.get_instructions(code))
    has_import = any(entry.opname == "IMPORT_NAME" for entry in instructions)
    if has_import or _IMPURE_ATTRIBUTES.intersection(code.co_names):
        return None
    names = {entry.argval for entry in instructions if entry.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            if (nested_names := _get_global_names(constant)) is None:
                return None
            names.update(nested_names)
    return tuple(sorted(names))
