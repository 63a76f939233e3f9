"""Where and how a batch's work runs, which follows from its arrays."""

import enum
from typing import Any

from jaxglm.numerics.precision import is_traced, list_jax_arrays
from jaxglm.runtime.devices import get_default_device


class Route(enum.Enum):
    # Concrete arrays in the host's memory or on disk: blocks from a pool of threads.
    THREADED = enum.auto()
    # The same, but Fisher scoring on its one tall model sums over blocks of rows.
    STREAMED = enum.auto()
    # Concrete arrays on an accelerator or on a mesh: a compiled program per tier.
    DEVICE = enum.auto()
    # Under a JAX transformation: one program, with the implicit derivative.
    TRACED = enum.auto()

    @property
    def is_on_host(self) -> bool:
        return self in (Route.THREADED, Route.STREAMED)


def select_route(arrays: Any, can_stream: bool = False) -> Route:
    """`can_stream` says that the work is the first fit of one model with a stored dense design."""
    default_device, jax_arrays = get_default_device(), list_jax_arrays(arrays)
    if is_traced(jax_arrays):
        return Route.TRACED
    # Blocks go to the default device, so arrays that the caller put elsewhere are left there.
    if any(default_device.platform != "cpu" or x.devices() != {default_device} for x in jax_arrays):
        return Route.DEVICE
    return Route.STREAMED if can_stream else Route.THREADED
