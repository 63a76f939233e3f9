"""Programs for host data, whose executables are kept on disk and found without tracing."""

import functools
import pickle
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from jaxglm.runtime import compilation, disk_cache
from jaxglm.runtime.cache_keys import compute_key
from jaxglm.runtime.devices import get_default_device

type _Executable = tuple[Callable[..., Any], Any]


class HostProgram:
    """`jit(partial(function, *static))` for concrete arguments, outside any trace."""

    def __init__(self, function: Callable[..., Any], static: tuple[Any, ...], options: Any) -> None:
        self._definition = function, static, options
        self._executables: dict[Any, _Executable] = {}
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        executable, result_structure = self._get_executable(leaves, structure)
        return jax.tree.unflatten(result_structure, executable(*leaves))

    def _get_executable(self, leaves: list[Any], structure: Any) -> _Executable:
        """The executable for these arguments, and the structure of its results."""
        types = tuple([(x.shape, x.dtype) if hasattr(x, "shape") else type(x) for x in leaves])
        signature = structure, types, jax.config.jax_enable_x64, jax.config.jax_default_device
        if signature not in self._executables:
            with self._lock:
                if signature not in self._executables:
                    self._executables[signature] = self._load_or_compile(leaves, structure, types)
        return self._executables[signature]

    def _load_or_compile(self, leaves: list[Any], structure: Any, types: Any) -> _Executable:
        compilation.evict_if_needed()
        (function, static, options), device = self._definition, get_default_device()
        key = None
        if disk_cache.get_directory():
            key = compute_key(device, self._definition, structure, types)
        if key and (payload := disk_cache.read_entry(key)) and (loaded := _load(payload, device)):
            return loaded
        result_structures = []

        def call_flat(*leaves: Any) -> list[Any]:
            result = function(*static, *jax.tree.unflatten(structure, leaves))
            results, result_structure = jax.tree.flatten(result)
            result_structures.append(result_structure)
            return results

        call_flat.__name__ = function.__name__
        compiled = jax.jit(call_flat).lower(*leaves).compile(dict(options) or None)
        payload = _serialize(compiled, result_structures[0]) if key else None
        if key and payload and _can_run(payload, device, leaves):
            disk_cache.write_entry(key, payload)
        return compiled, result_structures[0]


def _serialize(compiled: Any, result_structure: Any) -> bytes | None:
    try:
        return pickle.dumps((serialize_executable.serialize(compiled), result_structure))
    except (
        pickle.PicklingError,
        AttributeError,
        TypeError,
        ValueError,
        jax.errors.JaxRuntimeError,
    ):
        # A program with a host callback refers to this process.
        return None


def _load(payload: bytes, device: Any) -> _Executable | None:
    (code, inputs, outputs), result_structure = pickle.loads(payload)
    if b"lapack_" in payload:
        # JAX binds LAPACK's symbols when it first lowers a call to it, which a hit never does.
        jax.jit(jax.lax.linalg.cholesky).lower(np.ones((1, 1), np.float32))
    try:
        loaded = serialize_executable.deserialize_and_load(
            code, inputs, outputs, device.client, [device]
        )
    except jax.errors.JaxRuntimeError:
        return None
    return loaded, result_structure


def _can_run(payload: bytes, device: Any, leaves: list[Any]) -> bool:
    """An executable from JAX's own cache serialises without its kernels, and then fails to run."""
    if not jax.config.jax_compilation_cache_dir:
        return True
    try:
        loaded = _load(payload, device)
        return bool(loaded and jax.block_until_ready(loaded[0](*leaves)))
    except jax.errors.JaxRuntimeError:
        return False


@compilation.register_cache
@functools.lru_cache(maxsize=512)
def get_host_program(
    function: Callable[..., Any], *static: Any, compiler_options: tuple[Any, ...] = ()
) -> HostProgram:
    """Cached on the hashable `static`. `compiler_options` is a tuple of pairs."""
    return HostProgram(function, static, compiler_options)


def jit_on_host(static_count: int) -> Callable[..., Callable[..., Any]]:
    """A decorator like `jit_bounded`, for a function that is called on concrete arrays only."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any) -> Any:
            return get_host_program(function, *args[:static_count])(*args[static_count:])

        return call

    return decorate
