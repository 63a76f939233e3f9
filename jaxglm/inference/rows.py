"""Per-row data that callers give after the fit."""

import jax.numpy as jnp

from jaxglm.numerics.types import RowVector


def resize_rows(rows: RowVector, row_count: int) -> RowVector:
    """Pad or cut to the rows of a model, whose own padding does not count."""
    return jnp.pad(rows[:row_count], (0, max(row_count - len(rows), 0)))
