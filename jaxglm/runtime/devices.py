"""The device on which host data is processed."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax._src.xla_bridge import backends_are_initialized
from jax.sharding import NamedSharding, PartitionSpec

from jaxglm.runtime.limits import count_cores

# An accelerator's fixed cost per job, and the transfer rate from pageable host memory.
_LATENCY_SECONDS, _BYTES_PER_SECOND = 0.004, 8e9

_parent_has_backends = _inherited_backends = False


def _record_backends() -> None:
    global _parent_has_backends
    _parent_has_backends = backends_are_initialized()


def _record_fork() -> None:
    global _inherited_backends
    _inherited_backends = _parent_has_backends


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_record_backends, after_in_child=_record_fork)


def check_not_forked() -> None:
    """A forked child has its parent's JAX runtime without that runtime's threads, and hangs."""
    if _inherited_backends:
        raise RuntimeError(
            "JAX cannot run in a process that was forked after JAX had started; create worker "
            'processes with multiprocessing.get_context("spawn"), or pass all models to one call'
        )


def get_default_device() -> Any:
    """The device that `jax.default_device` selects in this thread, or else JAX's first."""
    check_not_forked()
    selected = jax.config.jax_default_device
    if selected is None or isinstance(selected, str):
        return jax.local_devices(backend=selected)[0]
    return selected


def get_cpu_device() -> Any:
    """A CPU device, or the default device where `JAX_PLATFORMS` excludes the CPU."""
    default = get_default_device()
    if default.platform == "cpu":
        return default
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return default


def select_device(core_seconds: float = 0, byte_count: float = 0) -> Any:
    """The faster device for a job on host data, unless the caller has set `jax.default_device`.

    The job takes about `core_seconds` on one CPU core, and moves `byte_count` bytes.
    """
    default = get_default_device()
    if default.platform == "cpu" or jax.config.jax_default_device is not None:
        return default
    # Threads scale sublinearly, since they share the interpreter and the memory bus.
    cpu_seconds = core_seconds / count_cores() ** 0.75
    transfer_seconds = _LATENCY_SECONDS + byte_count / _BYTES_PER_SECOND
    return default if cpu_seconds > 1.5 * transfer_seconds else get_cpu_device()


def use_device(device: Any = None) -> AbstractContextManager[Any]:
    """Run this thread's computations on `device`: by default, the one for small jobs."""
    default = get_default_device()
    device = device or (default if default.platform == "cpu" else select_device())
    # JAX's caches are keyed on this setting, so it is changed only where that has an effect.
    return nullcontext() if device == default else jax.default_device(device)


def is_readable(array: Any) -> bool:
    """Whether this process can see all of a concrete array without asking the others."""
    return not isinstance(array, jax.Array) or (
        array.is_fully_addressable or array.is_fully_replicated
    )


def to_host(array: Any) -> np.ndarray:
    """The whole array, even if other processes hold parts of it. They must all make the call."""
    if not is_readable(array):
        array = jax.device_put(array, NamedSharding(array.sharding.mesh, PartitionSpec()))
    return np.asarray(array)
