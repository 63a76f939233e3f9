"""Keys that identify a computation across processes."""

import dataclasses
import enum
import functools
import hashlib
import os
import platform
import sys
import types
from pathlib import Path
from typing import Any

import jax
import jaxlib
import numpy as np

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The key covers the source of these packages, so their names identify their functions.
_KEYED_PACKAGES = ("jaxglm", "jax")
# Settings with these prefixes change no program, apart from the device, which the key has anyway.
_IGNORED_SETTINGS = (
    "jax_compilation_cache", "jax_persistent_cache", "jax_default_device", "jax_dump", "jax_log",
)  # fmt: skip


class NotPortableError(Exception):
    """A value has no description that holds in another process."""


def compute_key(device: Any, *values: Any) -> str | None:
    """A digest of `values` and of all else that a program on `device` depends on, or None."""
    try:
        description = describe_value(values)
    except NotPortableError:
        return None
    settings = sorted(
        x for x in jax.config.values.items() if not x[0].startswith(_IGNORED_SETTINGS)
    )
    hardware = device.id, device.device_kind, device.client.platform_version
    parts = _describe_installation(), os.environ.get("XLA_FLAGS"), settings, hardware, description
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _compute_source_digest() -> str | None:
    """None for an installation without source files."""
    paths, digest = sorted(_PACKAGE_DIRECTORY.rglob("*.py")), hashlib.sha256()
    for path in paths:
        digest.update(f"{path.relative_to(_PACKAGE_DIRECTORY)}\0".encode() + path.read_bytes())
    return digest.hexdigest() if paths else None


# Computed on import, since an upgrade may replace the files while this process runs.
_SOURCE_DIGEST = _compute_source_digest()


def is_source_unchanged() -> bool:
    """Otherwise a lazily imported module may be of another version than the key says."""
    return _SOURCE_DIGEST is not None and _compute_source_digest() == _SOURCE_DIGEST


@functools.cache
def _describe_installation() -> tuple[Any, ...]:
    versions = sys.version, jax.__version__, jaxlib.__version__, np.__version__
    return _SOURCE_DIGEST, *versions, _describe_cpu()


def _describe_cpu() -> str:
    """The model and instruction sets, since machines may share a home directory."""
    if not (path := Path("/proc/cpuinfo")).exists():
        return f"{platform.node()} {platform.machine()} {platform.processor()}"
    first_core = path.read_text().partition("\n\n")[0].splitlines()
    fields = "vendor_id", "model", "flags", "Features", "CPU "
    return "\n".join(line for line in first_core if line.startswith(fields))


def describe_value(value: Any) -> Any:
    """Nested tuples and text that are equal only for values that compute the same thing."""
    if value is None or isinstance(value, bool | int | float | str | enum.Enum | np.dtype):
        return repr(value)
    if isinstance(value, np.generic):
        return repr(value.dtype), value.tobytes()
    if isinstance(value, jax.tree_util.PyTreeDef):
        return describe_value((value.node_data(), value.children()))
    if isinstance(value, tuple | list):
        return type(value).__qualname__, *map(describe_value, value)
    if isinstance(value, type):
        return value.__module__, value.__qualname__
    if type(value).__module__.startswith("jaxglm."):
        if hasattr(value, "get_cache_key"):
            return describe_value(value.get_cache_key())
        if dataclasses.is_dataclass(value):
            fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
            return describe_value((type(value), fields))
    return _describe_function(value)


def _describe_function(function: Any) -> tuple[Any, ...]:
    module, name = getattr(function, "__module__", None), getattr(function, "__qualname__", "")
    if isinstance(module, str) and module.partition(".")[0] in _KEYED_PACKAGES:
        named: Any = sys.modules.get(module)
        for part in name.split("."):
            named = getattr(named, part, None)
        if function in (named, getattr(named, "__wrapped__", None)):
            return module, name, function is named
        is_plain = isinstance(function, types.FunctionType) and "<locals>" not in name
        if is_plain and not function.__closure__ and not hasattr(function, "__wrapped__"):
            # A lambda at the top level of a module.
            return module, name, tuple(function.__code__.co_positions())
    raise NotPortableError(repr(function))
