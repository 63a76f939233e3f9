"""The threads that work on the host's data."""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

from jaxglm.runtime.limits import count_cores


@functools.lru_cache(maxsize=2)
def _find_blas_libraries(module_count: int, per_thread: bool) -> ThreadpoolController:
    """The libraries whose limit is per thread, or the others. An import may have loaded more."""
    loaded = ThreadpoolController().select(user_api="blas")
    paths = [
        library["filepath"]
        for library in loaded.info()
        if per_thread
        == (library["internal_api"] == "mkl" or library.get("threading_layer") == "openmp")
    ]
    return loaded.select(filepath=paths)


@contextmanager
def limit_thread_blas() -> Iterator[None]:
    """Hold this thread's BLAS calls to one thread, under MKL and OpenMP. See `serial_blas`."""
    with _find_blas_libraries(len(sys.modules), True).limit(limits=1):
        yield


class _SerialBlas:
    """Limits BLAS to one thread, since its threads would compete with the pool's for the cores.

    This covers the libraries whose limit is the whole process's, so it lasts until the last caller
    leaves. Only the thread that changed the limit may restore it, so one thread does both.
    """

    def __init__(self) -> None:
        self._callers, self._limit = 0, ExitStack()
        self._owners: dict[int, ThreadPoolExecutor] = {}

    def _get_owner(self) -> ThreadPoolExecutor:
        # A forked process has none of its parent's threads. `setdefault` resolves any race.
        return self._owners.setdefault(os.getpid(), ThreadPoolExecutor(1, "jaxglm-blas"))

    def __enter__(self) -> None:
        self._get_owner().submit(self._update_callers, 1).result()

    def __exit__(self, *error: object) -> None:
        self._get_owner().submit(self._update_callers, -1).result()

    def _update_callers(self, change: int) -> None:
        if not self._callers:
            self._limit.enter_context(_find_blas_libraries(len(sys.modules), False).limit(limits=1))
        self._callers += change
        if not self._callers:
            self._limit.close()


serial_blas = _SerialBlas()


@functools.cache
def _get_pool(process: int, calls_jax: bool) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count_cores(), "jaxglm")


def parallel_map(
    function: Callable[[Any], Any], items: Sequence[Any], calls_jax: bool = False
) -> Iterator[Any]:
    """`map` on every core. Sums of its results are reproducible. `function` may not call it.

    JAX waits for some of this work, so work that waits for JAX has threads of its own.
    """
    if len(items) < 2:
        yield from map(function, items)
        return
    with serial_blas:
        yield from _get_pool(os.getpid(), calls_jax).map(limit_thread_blas()(function), items)
