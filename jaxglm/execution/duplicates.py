"""Models of a batch whose arrays are equal, such as genes whose counts are all zero."""

import math
from typing import Any

import numpy as np

from jaxglm.execution.blocks import Shape, flatten_batch, take_models

# Models are compared within chunks of this size, which bounds the working memory.
_CHUNK_BYTES = 2**23


def find_duplicates(tree: Any, shape: Shape, indices: np.ndarray) -> tuple[np.ndarray, ...]:
    """Of the flat `indices`: those that are distinct, the rest, and the original of each of those.

    The distinct ones are sorted by their bytes, which tends to put similar models in one block.
    """
    leaves, layout = flatten_batch(tree, shape)
    varying = [
        leaf for leaf, is_batched in zip(leaves, layout.is_batched, strict=True) if is_batched
    ]
    if not varying or not all(isinstance(leaf, np.ndarray) for leaf in varying):
        return indices, indices[:0], indices[:0]
    model_bytes = sum(math.prod(leaf.shape[len(shape) :]) * leaf.itemsize for leaf in varying)
    size, distinct, originals = max(_CHUNK_BYTES // model_bytes, 1), [], []
    for chunk in np.split(indices, range(size, len(indices), size)):
        entries = [np.ascontiguousarray(take_models(x, shape, chunk)) for x in varying if x.size]
        keys = np.hstack([x.reshape(len(chunk), -1).view(np.uint8) for x in entries])
        _, first, inverse = np.unique(keys.view(f"V{model_bytes}").ravel(), True, True)
        distinct.append(chunk[first])
        originals.append(chunk[first[inverse]])
    sources = np.concatenate(originals)
    is_copy = sources != indices
    return np.concatenate(distinct), indices[is_copy], sources[is_copy]
