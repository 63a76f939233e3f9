"""The memory use of this process. Linux only."""

import ctypes
import platform
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def measure_peak_resident_increase(call: Callable[[], object]) -> float:
    """The bytes by which one call raises the resident memory, results included, or NaN."""
    if not HAS_GLIBC:
        return float("nan")
    ctypes.CDLL(None).malloc_trim(0)  # otherwise reuse of freed pages would not be counted
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    initial_bytes = read_proc_bytes("VmRSS")
    call()
    return max(read_proc_bytes("VmHWM") - initial_bytes, 0)


def get_allocated_bytes() -> int:
    """What counts against RLIMIT_DATA: private writable mappings, touched or not."""
    return read_proc_bytes("VmData")


def measure_peak_anonymous_bytes(call: Callable[[], Any]) -> tuple[Any, int]:
    """The result, and the peak memory in bytes during `call`, excluding mapped files.

    Linux keeps no high-water mark for that, so a thread samples it.
    """
    ctypes.CDLL(None).malloc_trim(0)
    samples, done = [], threading.Event()

    def sample_memory() -> None:
        while True:
            is_last = done.wait(0.005)
            samples.append(read_proc_bytes("RssAnon"))
            if is_last:
                return

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        result = call()
    finally:
        done.set()
        sampler.join()
    return result, max(samples)


def read_proc_bytes(name: str, path: str = "/proc/self/status") -> int:
    return 1024 * int(Path(path).read_text().split(f"{name}:")[1].split()[0])
