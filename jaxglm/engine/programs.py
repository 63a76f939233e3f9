"""Solving and mapping inside a JAX program: for tracers, and for arrays on other devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from jaxglm.engine import derivatives, schedule
from jaxglm.engine.executors import Job, StagedExecutor
from jaxglm.engine.schedule import Plan
from jaxglm.execution import sharded
from jaxglm.execution.blocks import BlockSize, Shape
from jaxglm.execution.sharded import Placement
from jaxglm.execution.task import Task
from jaxglm.numerics.precision import is_traced
from jaxglm.objective.solution import Solution
from jaxglm.runtime.compilation import jit_bounded
from jaxglm.runtime.platforms import specialize_lazily, target_arrays

_EXECUTOR = StagedExecutor()


def solve_traced(plan: Plan, shape: Shape, tree: tuple[Any, ...], dtype: np.dtype) -> Solution:
    placement, (view, tree) = _find_placement(tree, shape), _cast(plan.view, tree, dtype)
    return _solve_differentiably(plan._replace(view=view), placement, shape, tree)


def solve_concrete(plan: Plan, shape: Shape, tree: tuple[Any, ...], dtype: np.dtype) -> Solution:
    """With the statuses at hand, the second tier is compiled only if some model needs it."""
    placement, (view, tree) = _find_placement(tree, shape), _cast(plan.view, tree, dtype)
    key = plan._replace(view=view), placement, shape
    with target_arrays(tree):
        solution, any_hard = _run_first_tier(*key, tree)
        if is_traced(any_hard) or any_hard:
            return _run_second_tier(*key, tree, solution)
    return solution


def run_job(job: Job, shape: Shape, tree: tuple[Any, ...], dtype: np.dtype) -> Any:
    placement, (task, tree) = _find_placement(tree, shape), _cast(job.task, tree, dtype)
    batch = tree, job.where, job.into
    with target_arrays((batch, job.common)):
        return _run_job((task, job.size), placement, shape, batch, job.common)


def _find_placement(tree: Any, shape: Shape, inner: Placement | None = None) -> Placement:
    return sharded.find_placement(tree, shape, tree[0].X.shape[-2], inner)


def _cast(task: Task, tree: tuple[Any, ...], dtype: np.dtype) -> tuple[Task, tuple[Any, ...]]:
    """Narrow arrays that are already on a device, such as counts, are cast block by block."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)

    def cast_unless_narrow(leaf: Any) -> jax.Array:
        is_narrow = isinstance(leaf, jax.Array) and leaf.dtype.itemsize < dtype.itemsize
        return leaf if is_narrow else jnp.asarray(leaf, dtype)

    model = jax.tree.map(cast_unless_narrow, tree[0])
    if any(leaf.dtype != dtype for leaf in jax.tree.leaves(model)):
        task = Task.of(_call_widened, task=task, dtype=dtype)
    return task, (model, *tree[1:])


def _call_widened(model: Any, *rest: Any, task: Task, dtype: np.dtype) -> Any:
    return task(jax.tree.map(lambda leaf: leaf.astype(dtype), model), *rest)


def _run_on_shards(
    function: Callable[..., Any], placement: Placement, shape: Shape, batch: Any
) -> Any:
    """`function(shape, batch)` on each device, traced only for the platform that runs it."""
    run = functools.partial(sharded.run_on_mesh, function, placement, shape)
    return specialize_lazily(run, batch)


# Each function from here on starts with three arguments on which its compiled code is keyed.
# An array that a task ignores may be the only one that tells JAX the devices of the mesh.
_jit = jit_bounded(3, keep_unused=True)


@_jit
def _run_job(
    key: tuple[Task, BlockSize], placement: Placement, shape: Shape, batch: Any, common: Any
) -> Any:
    def run(shape: Shape, batch: Any, common: Any = ()) -> Any:
        return _EXECUTOR.run(Job(*key, common, where=batch[1], into=batch[2]), batch[0], shape)

    if batch[1] is not None:
        return _run_on_shards(run, placement, shape, batch)
    # This may be differentiated, which would discard a lazy specialisation.
    return sharded.run_on_mesh(run, placement, shape, batch, common)


@_jit
def _run_first_tier(plan: Plan, placement: Placement, shape: Shape, tree: Any) -> Any:
    run = functools.partial(schedule.run_first_tier, _EXECUTOR, plan)
    solution, _ = _run_on_shards(run, placement, shape, tree)
    return solution, schedule.find_hard_models(plan, tree[0], solution).any()


@_jit
def _run_second_tier(plan: Plan, placement: Placement, shape: Shape, *batch: Any) -> Solution:
    def run(shape: Shape, batch: Any) -> Solution:
        return schedule.run_second_tier(_EXECUTOR, plan, shape, *batch)

    return _run_on_shards(run, placement, shape, batch)


# Jitted so that the derivative rule, which solves too, reuses the trace.
@_jit
def _run_both_tiers(plan: Plan, placement: Placement, shape: Shape, tree: Any) -> Solution:
    """A caller's `vmap` becomes one more batch axis."""
    run = functools.partial(schedule.run_both_tiers, _EXECUTOR, plan)
    solve = custom_vmap(lambda tree: _run_on_shards(run, placement, shape, tree)[0])

    @solve.def_vmap
    def add_batch_axis(size: int, is_batched: Any, tree: Any) -> tuple[Solution, Solution]:
        tree = jax.tree.map(lambda x, batched: x if batched else x[None], tree, is_batched[0])
        extended = (size, *shape)
        solution = _run_both_tiers(plan, _find_placement(tree, extended, placement), extended, tree)
        return solution, jax.tree.map(lambda _: True, solution)

    return solve(tree)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _solve(plan: Plan, placement: Placement, shape: Shape, tree: Any) -> Solution:
    return _run_both_tiers(plan, placement, shape, tree)


@functools.partial(_solve.defjvp, symbolic_zeros=True)
def _solve_jvp(
    plan: Plan, placement: Placement, shape: Shape, primals: Any, tangents: Any
) -> tuple[Solution, Solution]:
    # Through the rule again, which gives derivatives of any order.
    arguments = plan, placement, shape, primals[0]
    solution = _solve(*arguments)
    return solution, derivatives.compute_solution_tangent(*arguments, tangents, solution)


_solve_differentiably = _jit(_solve)
