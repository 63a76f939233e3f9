"""A host function of one model, applied to each model of a batch on every core."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxglm.execution.blocks import Shape
from jaxglm.numerics.precision import eager_context
from jaxglm.runtime.pool import parallel_map, serial_blas
from jaxglm.runtime.progress import Progress


def add_batch_axes(tree: Any, count: int) -> Any:
    """`tree` with this many more leading axes, which the models share."""
    return jax.tree.map(lambda leaf: np.asarray(leaf)[(None,) * count], tree)


def map_on_host(
    function: Callable[..., Any], shape: Shape, *arguments: Any, show_progress: bool | None = False
) -> Any:
    """The leaves of `arguments` and of the result lead with the batch axes, which broadcast."""
    leaves, structure = jax.tree.flatten(arguments)

    def call_model(index: tuple[int, ...]) -> Any:
        selected = [x[tuple(map(int.__mod__, index, np.shape(x)))] if index else x for x in leaves]
        with eager_context(), np.errstate(all="ignore"):
            return function(*jax.tree.unflatten(structure, selected))

    def allocate_output(value: Any) -> np.ndarray:
        return np.empty((*shape, *np.shape(value)), np.result_type(value))

    if not shape:
        # The matrix products are too narrow to gain from threads.
        with serial_blas:
            return jax.tree.map(np.asarray, call_model(()))
    indices, outputs = list(np.ndindex(shape)), None
    with Progress(math.prod(shape), show_progress) as progress:
        for index, result in zip(indices, parallel_map(call_model, indices, True), strict=True):
            outputs = outputs or jax.tree.map(allocate_output, (result,))
            for output, value in zip(*map(jax.tree.leaves, (outputs, result)), strict=True):
                output[index] = value
            progress.advance(1)
    return outputs[0]  # type: ignore[index]
