"""Run a task over a batch inside one JAX program, block by block."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxglm.execution.blocks import (
    BlockSize,
    Shape,
    flatten_batch,
    flatten_batch_axes,
    map_block,
    restore_batch_axes,
    take_models,
)
from jaxglm.execution.task import Task
from jaxglm.runtime.platforms import select_branch


def run(
    task: Task | Callable[..., Any],
    tree: tuple[Any, ...],
    shape: Shape,
    common: tuple[Any, ...],
    *,
    size: BlockSize,
    is_linear: bool = False,
) -> Any:
    """`task(*tree, *common)` for every model, with the batch axes leading. Can be differentiated.

    Blocks are read in place, unless the task `is_linear` in some of them, so that
    a backward pass may transpose it. Then a batch that does not fill its blocks is copied.
    """
    flat = _call_with_block_size(
        functools.partial(_run, task, shape, is_linear), size, tree, common
    )
    return restore_batch_axes(flat, shape)


def _call_with_block_size(function: Callable[..., Any], size: BlockSize, *args: Any) -> Any:
    if size.cpu == size.accelerator:
        return function(size.cpu, *args)
    cpu, accelerator = (functools.partial(function, count) for count in size)
    return select_branch(cpu=lambda: cpu(*args), accelerator=lambda: accelerator(*args))


def _run(task: Any, shape: Shape, is_linear: bool, size: int, tree: Any, common: Any) -> Any:
    count = math.prod(shape)
    leaves, layout = flatten_batch(tree, shape)
    block_count = -(-count // size)
    # Blocks that divide the batch are sliced from it, where others would be gathered.
    block_count = next(
        (k for k in range(block_count, block_count * 3 // 2 + 1) if count % k == 0), block_count
    )
    size = -(-count // block_count)

    def split_blocks(leaf: jax.Array) -> jax.Array:
        core = leaf.shape[len(shape) :]
        flat = jnp.broadcast_to(leaf, shape + core).reshape(count, *core)
        padding = jnp.broadcast_to(flat[-1], (block_count * size - count, *core))
        return jnp.concatenate([flat, padding]).reshape(block_count, size, *core)

    def read(leaf: jax.Array, part: jax.Array | None, first: jax.Array) -> jax.Array:
        if part is None:
            return leaf
        if is_linear or (leaf.shape[: len(shape)] == shape and block_count * size == count):
            return part
        index = jnp.minimum(first + jnp.arange(size), count - 1)
        return _attach_tangent(take_models(leaf, shape, index, jnp), part)

    def run_block(_: None, block: tuple[list[jax.Array | None], jax.Array]) -> tuple[None, Any]:
        entries = [read(*pair, block[1]) for pair in zip(leaves, block[0], strict=True)]
        return None, map_block(task, layout, size, entries, *common)

    parts = [
        split_blocks(x) if is_batched else None
        for x, is_batched in zip(leaves, layout.is_batched, strict=True)
    ]
    if block_count == 1:
        entries = [x if part is None else part[0] for x, part in zip(leaves, parts, strict=True)]
        return map_block(task, layout, size, entries, *common)
    _, result = lax.scan(run_block, None, (parts, jnp.arange(block_count) * size))
    return jax.tree.map(lambda x: x.reshape(block_count * size, *x.shape[2:])[:count], result)


@jax.custom_jvp
def _attach_tangent(value: jax.Array, copy: jax.Array) -> jax.Array:
    """`value`, with the derivative of its `copy`, which the compiler therefore never makes.

    The gradient of an indexed read would cost as much as the whole batch for every block. That
    read must stay differentiable, since JAX may drop this rule when it takes a second derivative.
    """
    return value


_attach_tangent.defjvp(lambda primals, tangents: (_attach_tangent(*primals), tangents[1]))


def rerun(
    task: Task, tree: tuple[Any, ...], shape: Shape, size: BlockSize, mask: jax.Array, previous: Any
) -> Any:
    """Overwrite the results of the models where `mask` is true, at no cost if there are none."""
    return _call_with_block_size(functools.partial(_rerun, task, shape), size, tree, mask, previous)


def _rerun(task: Task, shape: Shape, size: int, tree: Any, mask: jax.Array, previous: Any) -> Any:
    leaves, layout = flatten_batch(tree, shape)
    (selected,), total = jnp.nonzero(mask.ravel(), size=mask.size), mask.sum()
    flat = flatten_batch_axes(previous, shape)

    def run_block(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        first, results = state
        index = selected[jnp.minimum(first + jnp.arange(size), total - 1)]
        block = [
            take_models(leaf, shape, index, jnp) if is_batched else leaf
            for leaf, is_batched in zip(leaves, layout.is_batched, strict=True)
        ]
        # Tied to the loop, or the compiler would do the work on shared arrays ahead of it.
        result = map_block(task, layout, size, lax.optimization_barrier((first, block))[1])
        return first + size, jax.tree.map(lambda old, new: old.at[index].set(new), results, result)

    _, flat = lax.while_loop(lambda state: state[0] < total, run_block, (0 * total, flat))
    return restore_batch_axes(flat, shape)
