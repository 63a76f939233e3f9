"""The block sizes and the cost of each kind of work on a batch."""

import math

import jax
import numpy as np

from jaxglm.designs.callback import CallbackDesign
from jaxglm.designs.shared import SharedDesign
from jaxglm.execution.blocks import BlockSize, Shape, choose_block_size, take_models
from jaxglm.objective.model import Model

# Preparing a shared design pays from about this many models, and a large table of pairs from this.
MIN_SHARING_COUNT, MIN_TABLE_COUNT = 8, 64


def is_on_host(model: Model) -> bool:
    """Whether the products with X are computed by callbacks."""
    return isinstance(model.X, CallbackDesign)


def shares_design(model: Model, shape: Shape) -> bool:
    is_single = math.prod(model.X.shape[:-2]) == 1 and not is_on_host(model)
    return is_single and math.prod(shape) >= MIN_SHARING_COUNT


def is_likely_hard(model: Model, shape: Shape) -> bool:
    """Whether a large batch on the host is likely to have models that need the second tier.

    It is if some of a sample of discrete responses have few non-zero values for each column.
    """
    count, y = math.prod(shape), model.y
    is_discrete = count >= 1024 and model.family.support in ("count", "binary")
    if not (is_discrete and isinstance(y, np.ndarray) and y.shape[:-1] == shape):
        return False
    sample = take_models(y, shape, np.arange(0, count, count // 64))
    is_sparse = np.count_nonzero(sample, axis=-1).min() < 3 * model.X.shape[-1]
    return bool(is_sparse) and not is_on_host(model)


def has_shared_information(model: Model) -> bool:
    """Whether a shared design gives all models one information matrix, as in linear regression."""
    rows = jax.tree.leaves((model.weights, model.frequency, model.family))
    is_shared = all(math.prod(x.shape[: model.batch_ndim]) == 1 for x in rows)
    is_plain = model.penalty.is_zero and not (model.drop_missing or model.aux)
    return is_shared and is_plain and model.family.get_traits().has_constant_weight


def should_merge_rows(model: Model, shape: Shape) -> bool:
    """Whether a search for repeated rows of the shared design costs little beside the fit."""
    return math.prod(shape) >= MIN_TABLE_COUNT and model.X.shape[-2] >= 256


def choose_scoring_block_size(
    model: Model, shape: Shape, design: SharedDesign | None = None
) -> BlockSize:
    (n, p), count = model.X.shape[-2:], math.prod(shape)
    if is_on_host(model):
        return BlockSize(1, 1)
    if not shares_design(model, shape):
        return choose_block_size(count, n * (p + 2) // 4 + p * p // 8 + 1)
    # Each block reads the whole table of column pairs, so a large table needs large blocks.
    minimum = min(max(8, p * p), 64 if n <= 2048 or p > 16 else 32, 2**23 // n + 1)
    if design and design.row_indicators is not None:
        # The table then has only the distinct rows.
        minimum = min(minimum, len(design.row_indicators) // 2)
    # A few large models are better shared among the cores.
    minimum = minimum if count >= MIN_TABLE_COUNT else min(minimum, 4)
    size = choose_block_size(count, n + p * p // 8, minimum)
    # Small matrices are transposed to put the models last, which is slow at a larger stride.
    return size._replace(cpu=min(size.cpu, 256))


def choose_safeguarded_block_size(model: Model, shape: Shape) -> BlockSize:
    n, p = model.X.shape[-2:]
    size = choose_block_size(1 if is_on_host(model) else math.prod(shape), 4 * (n + p) * (p + 2))
    # A block waits for its slowest model, and hard models differ widely.
    return size._replace(cpu=min(size.cpu, 64))


def estimate_row_seconds(model: Model) -> float:
    """About the time that one CPU core takes to evaluate one row's derivatives and Gram terms."""
    is_plain = model.family.get_traits(model.aux).is_exponential and not model.family.shapes
    p, is_shared = model.X.shape[-1], math.prod(model.X.shape[:-2]) == 1
    return 1e-9 * ((3 if is_plain else 25) + p * p * (0.02 if is_shared else 0.25))
