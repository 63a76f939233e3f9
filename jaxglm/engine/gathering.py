"""How a caller's arrays are held: copied and padded, borrowed, or left to be read in blocks."""

import math

import jax
import numpy as np

from jaxglm.engine.batch import Batch, is_sparse
from jaxglm.engine.sizes import MIN_SHARING_COUNT
from jaxglm.numerics.precision import has_jax_arrays
from jaxglm.objective.model import Data, Model

# Designs of this many elements are read in blocks: for a few models, and for any number.
_MIN_STORED_SIZE, _MIN_SHARED_STORED_SIZE = 2**20, 2**26


def build_batch(model: Model, dtype: np.dtype) -> tuple[Batch, bool]:
    """Wrap a model's arrays, and return whether they alias the caller's, and so could change.

    A small job is copied and padded to a power of two rows, so that many sizes share compiled code.
    """
    (n, p), count = model.X.shape[-2:], math.prod(model.get_batch_shape())
    is_stored = _is_stored(model.X, count) and not model.family.density.predictors
    if has_jax_arrays(model):
        # NumPy arrays beside JAX ones are copied, which keeps them from changing.
        return Batch(jax.tree.map(_copy_if_mutable, model), None, n, dtype, is_stored), False
    n_padded = max(64, 1 << (n - 1).bit_length())
    if is_stored or n_padded > 8192 or count * n_padded * p > 2**17:
        return Batch(model, None, n, dtype, is_stored), True

    def pad_rows(rows: Data | None, fill: float | None = None) -> np.ndarray | None:
        if rows is None and fill is None:
            return None
        batch_shape = (1,) * model.batch_ndim if rows is None else rows.shape[:-1]
        copy = np.zeros((*batch_shape, n_padded))
        copy[..., :n] = fill if rows is None else rows
        return copy

    X = np.zeros((*model.X.shape[:-2], n_padded, p))
    X[..., :n, :] = model.X
    model = Model(
        X, pad_rows(model.y), model.family, pad_rows(model.weights), pad_rows(model.frequency, 1),
        pad_rows(model.offset), {name: pad_rows(rows) for name, rows in model.aux.items()},
        model.start, model.penalty, model.drop_missing,
    )  # fmt: skip
    return Batch(model, None, n, dtype), False


def _is_stored(X: Data, count: int) -> bool:
    min_size = _MIN_STORED_SIZE if count < MIN_SHARING_COUNT else _MIN_SHARED_STORED_SIZE
    return is_sparse(X) or (math.prod(X.shape[:-2]) == 1 and X.size >= min_size)


def _copy_if_mutable(leaf: Data) -> Data:
    return leaf if isinstance(leaf, jax.Array) or is_sparse(leaf) else np.array(leaf)
