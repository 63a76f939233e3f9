"""Memory: buffers for JAX, and rejecting jobs that cannot fit."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxglm.runtime.limits import get_memory_limit

# JAX reads a NumPy array in place if it is aligned to this many bytes.
_ALIGNMENT = 64


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    byte_count = math.prod(shape) * dtype.itemsize
    raw = np.empty(byte_count + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + byte_count].view(dtype).reshape(shape)


def check_available(
    byte_count: float, description: str, remedy: str, devices: Iterable[Any] = ()
) -> None:
    """Raise MemoryError if `byte_count` exceeds the accelerators' memory, or else the host's."""
    limit, owner = get_memory_limit(), "this process"
    if accelerators := [device for device in devices if device.platform != "cpu"]:
        limit = sum(map(get_device_memory_limit, accelerators))
        owner = f"JAX on {len(accelerators)} {accelerators[0].device_kind}"
    if byte_count > limit:
        raise MemoryError(
            f"{description} would take about {byte_count / 1e9:,.1f} GB of memory, and {owner} "
            f"can use {limit / 1e9:,.1f} GB; {remedy}"
        )


def get_device_memory_limit(device: Any) -> float:
    return (device.memory_stats() or {}).get("bytes_limit", math.inf)
