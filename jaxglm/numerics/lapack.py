"""Calls to LAPACK that are safe under `vmap`.

Given a batch on a CPU, jaxlib shares it among its pool of threads and waits, on one of those same
threads. With a block running on every core, they would all wait for ever.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import sequential_vmap

from jaxglm.runtime.platforms import select_branch


def serialize_vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """On a CPU, a `vmap` of the result takes one entry at a time."""
    sequential = jax.custom_jvp(sequential_vmap(function))
    # A custom `vmap` cannot be transposed. A derivative is one program, with threads to spare.
    sequential.defjvp(functools.partial(jax.jvp, function))

    @functools.wraps(function)
    def call(*arrays: jax.Array) -> Any:
        return select_branch(*arrays, cpu=sequential, accelerator=function)

    return call
