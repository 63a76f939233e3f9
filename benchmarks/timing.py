"""The timer of every benchmark: the first call, and the median of the warm calls."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax

# Named arrays. A call that is timed externally, as R is, adds the key "seconds": its duration,
# or a list of the durations of a complete series of calls.
Result = dict[str, Any]
Call = Callable[[], Result]

SPAWN_CONTEXT = multiprocessing.get_context("spawn")
# BLAS and OpenMP threads busy-wait after a job, which would slow the next one that is timed.
COOLDOWN_SECONDS = 0.15


class Timer:
    """Makes the first call on construction. `setup` runs, untimed, before every call."""

    def __init__(self, call: Call, setup: Callable[[], object] = lambda: None) -> None:
        self._call, self._setup = call, setup
        self.durations: list[float] = []
        time.sleep(COOLDOWN_SECONDS)
        self.result = self.time_call()

    @property
    def first_seconds(self) -> float:
        return self.durations[0]

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.durations[1:] or self.durations)

    def time_call(self) -> Result:
        self._setup()
        started = time.perf_counter()
        result = jax.block_until_ready(self._call())
        seconds = result.get("seconds", time.perf_counter() - started)
        self.durations += seconds if isinstance(seconds, list) else [seconds]
        return result

    def time_warm_calls(
        self, min_calls: int = 5, min_seconds: float = 0.3, max_seconds: float = 3
    ) -> "Timer":
        """Calls until `min_calls` and `min_seconds` are both reached, or `max_seconds` is."""
        if isinstance(self.result.get("seconds"), list):
            return self
        started, call_count, elapsed = time.perf_counter(), 0, 0.0
        while elapsed < (max_seconds if call_count < min_calls else min_seconds):
            self.time_call()
            call_count, elapsed = call_count + 1, time.perf_counter() - started
        return self


def run_in_new_process(function: Callable, *args: Any) -> Any:
    """The result of a call in a new interpreter, with nothing compiled or allocated."""
    with ProcessPoolExecutor(1, SPAWN_CONTEXT) as pool:
        return pool.submit(function, *args).result()
