"""`jax.jit` with a bound on the compiled code that the process keeps.

Each CPU executable holds up to several hundred memory mappings, and a process that exceeds
Linux's limit of about 65,000 crashes in the compiler.
"""

import functools
import gc
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

_MAPPINGS, _MAPPING_LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
# Many systems raise the limit. Compiled code is still held to this one, which bounds its memory.
_DEFAULT_MAPPING_LIMIT = 65_530
# Between two evictions at least this many programs are traced, so one fit never evicts its own.
_MIN_TRACES_PER_EVICTION = 8

_lock = threading.Lock()
_trace_count = 0
_caches: list[Any] = []


def register_cache[Cached](cached: Cached) -> Cached:
    """A decorator for an `lru_cache` of programs, which eviction then clears."""
    _caches.append(cached)
    return cached


@register_cache
@functools.lru_cache(maxsize=512)
def get_program(function: Callable[..., Any], *static: Any, **options: Any) -> Any:
    """`jax.jit(partial(function, *static), **options)`, cached on the hashable `static`.

    `compiler_options` is given as a tuple of pairs.
    """

    @functools.wraps(function, assigned=("__name__",), updated=())
    def program(*args: Any) -> Any:
        # This body runs only when JAX traces it, which is when the compiled code grows.
        evict_if_needed()
        return function(*static, *args)

    del program.__wrapped__
    options["compiler_options"] = dict(options.get("compiler_options", ())) or None
    return jax.jit(program, **options)


def jit_bounded(static_count: int, **options: Any) -> Callable[..., Callable[..., Any]]:
    """A decorator like `jax.jit`, for a function whose first arguments are static."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any) -> Any:
            return get_program(function, *args[:static_count], **options)(*args[static_count:])

        return call

    return decorate


def _get_mapping_usage() -> float:
    """The fraction of the limit on memory mappings that is in use; zero where there is no limit."""
    if not (_MAPPINGS.exists() and _MAPPING_LIMIT.exists()):
        return 0
    limit = min(int(_MAPPING_LIMIT.read_text()), _DEFAULT_MAPPING_LIMIT)
    return _MAPPINGS.read_bytes().count(b"\n") / limit


def evict_if_needed() -> None:
    """Call before a program is compiled or loaded."""
    global _trace_count
    with _lock:
        _trace_count += 1
        if _trace_count < _MIN_TRACES_PER_EVICTION or _get_mapping_usage() < 0.6:
            return
        _trace_count = 0
    for cache in _caches:
        cache.cache_clear()
    gc.collect()
    # What remains is in JAX's own caches: eager operations, and callers' functions that fit.
    if _get_mapping_usage() > 0.5:
        jax.clear_caches()
        gc.collect()
