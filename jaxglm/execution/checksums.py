"""Checksums of the caller's arrays, to detect later changes without keeping a copy."""

import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxglm.runtime.pool import parallel_map
from jaxglm.runtime.sliced import slice_rows, to_dense_array

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def compute_checksum(tree: Any) -> jax.Array:
    """Integer arithmetic wraps exactly, so the sum does not depend on how it is compiled."""
    total = jnp.uint64(0)
    for leaf in jax.tree.leaves(tree):
        bits = lax.bitcast_convert_type(leaf.ravel(), jnp.uint64)
        mixed = bits + lax.iota(jnp.uint64, len(bits)) * _MULTIPLIER
        total = total * _MULTIPLIER + (mixed * ((mixed >> 32) | 1)).sum()
    return total


def compute_host_checksum(arrays: list[Any]) -> int:
    """The same for whole arrays, read in slices on the host."""
    return zlib.crc32(np.array([_compute_digest(array) for array in arrays], np.int64).tobytes())


def _compute_digest(array: Any) -> int:
    # Rows are summed in lanes, a prime number of them so that few reorderings collide.
    width = math.prod(array.shape[1:])
    lanes = 509 if width < 2**10 else 1
    step = lanes * max(2**20 // (lanes * width), 1)

    def digest_slice(start: int) -> int:
        part = to_dense_array(slice_rows(array, slice(start, start + step)))
        part = part if part.itemsize <= 8 else part.astype(float)
        bits = part.view(f"u{part.itemsize}")
        stop = len(bits) - len(bits) % lanes
        sums = bits[:stop].reshape(-1, lanes, *bits.shape[1:]).sum(0, np.uint64)
        return zlib.crc32(sums.tobytes() + bits[stop:].tobytes())

    digests = parallel_map(digest_slice, range(0, array.shape[0], step))
    return zlib.crc32(np.fromiter(digests, np.int64).tobytes())
