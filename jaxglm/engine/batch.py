"""The data of a batch of models, and the two things done with it: solving and mapping."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.designs.callback import CallbackDesign
from jaxglm.designs.stores import DenseStore, Store
from jaxglm.engine import programs, schedule, sizes, streaming
from jaxglm.engine.executors import Job, ThreadedExecutor
from jaxglm.engine.routes import Route, select_route
from jaxglm.engine.schedule import Plan
from jaxglm.execution.blocks import BlockSize, Shape, choose_block_size, select_models
from jaxglm.execution.checksums import compute_host_checksum
from jaxglm.execution.task import Task
from jaxglm.execution.threaded import to_host_arrays
from jaxglm.numerics.precision import has_jax_arrays, is_traced, list_jax_arrays
from jaxglm.numerics.types import BatchArray
from jaxglm.objective.model import Model, Settings
from jaxglm.objective.solution import Solution, Status
from jaxglm.runtime import memory
from jaxglm.runtime.devices import get_default_device
from jaxglm.runtime.progress import Progress
from jaxglm.runtime.sliced import SlicedArray
from jaxglm.solvers.local_maxima import needs_check, reject_if_doubtful


def _get_model(model: Model) -> Model:
    return model


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """Each leaf of `model`, and of any `extras` passed in, leads with the batch axes.

    An axis of length one is shared. Extras may lengthen such an axis, but not add one.
    """

    model: Model
    # Set where `model` refers to the caller's NumPy arrays, which could change.
    checksum: BatchArray | None
    # Rows beyond this many are padding, with frequency zero.
    n_rows: int = field(metadata={"static": True})
    dtype: np.dtype = field(metadata={"static": True})
    # Whether X stays on the host, to be multiplied there in blocks of rows.
    is_stored: bool = field(default=False, metadata={"static": True})
    # The checksum of a stored X, and of the other arrays too if `checksum` is not set.
    stored_checksum: BatchArray | None = None

    @functools.cached_property
    def store(self) -> Any:
        X = self.model.X
        X = X.source if isinstance(X, SlicedArray) else np.asarray(X)
        return (
            X
            if isinstance(X, Store)
            else DenseStore(X if len(X.shape) == 2 else _drop_batch_axes(X, 2))
        )

    @property
    def design(self) -> Any:
        """X without its padding."""
        X = self.model.X
        return X if X.shape[-2] == self.n_rows else X[..., : self.n_rows, :]

    @property
    def shape(self) -> Shape:
        return self.model.get_batch_shape()

    def require_memory(self, byte_count: float, what: str, remedy: str) -> None:
        """Raise MemoryError if `byte_count` exceeds the memory of the data's devices."""
        arrays = list_jax_arrays(self.model)
        if is_traced(arrays):
            devices = {get_default_device()}
        else:
            devices = set().union(*(array.sharding.addressable_devices for array in arrays))
        memory.check_available(byte_count, what, remedy, devices)

    def select(self, shape: Shape, key: Any) -> "Batch":
        return select_models(self, shape, key)

    def with_leading_axis(self) -> "Batch":
        """The same data with one more batch axis, shared, for extras to vary along."""
        return jax.tree.map(lambda leaf: leaf[None], self)

    def first_solve(
        self, settings: Settings, takes_checksum: bool, progress: bool | None
    ) -> tuple[Solution, "Batch"]:
        """Fit the models as given. The batch that is returned holds any checksums."""
        is_single = self.is_stored and math.prod(self.shape) == 1
        is_checked = takes_checksum and not is_single
        plan = Plan(settings, Task(_get_model), takes_checksum=is_checked, is_first_solve=True)
        can_stream = (
            is_single and not plan.skips_scoring(self.model) and not is_sparse(self.model.X)
        )
        route = select_route(self.model, can_stream and not self.model.penalty.standardize)
        solution = checksum = None
        if route is Route.STREAMED:
            solution, plan = self._stream(settings, progress), plan._replace(is_known_hard=True)
        if solution is None:
            solution, checksum = self._solve(route, plan, (), progress)
        if not takes_checksum:
            return solution, self
        batch = dataclasses.replace(self, checksum=checksum)
        if self.is_stored:
            batch = dataclasses.replace(batch, stored_checksum=batch._compute_stored_checksum())
        return solution, batch

    def solve(
        self,
        settings: Settings,
        view: Task,
        *extras: Any,
        same_design: bool = True,
        is_screen: bool = False,
        progress: bool | None = False,
    ) -> Solution:
        """Fit `view(model, *extras)`, a Model made block by block, for each model.

        `same_design` promises that models which share X still share it in the view.
        """
        plan = Plan(settings, view, same_design, self._can_verify(extras), is_screen)
        solution, checksum = self._solve(select_route((self.model, extras)), plan, extras, progress)
        self._verify_checksum(checksum)
        return solution

    def map(
        self,
        task: Task | Callable[..., Any],
        *extras: Any,
        common: tuple[Any, ...] = (),
        size: BlockSize | None = None,
    ) -> Any:
        """`task(model, *extras, *common)` for each model. `common` has no batch axes."""
        task = task if isinstance(task, Task) else Task(task)
        if self._can_verify((extras, common)):
            task = Task.of(_add_checksum, task=task)
            result, checksum = self._run(task, extras, size, common=common)
        else:
            result, checksum = self._run(task, extras, size, common=common), None
        self._verify_checksum(checksum)
        return result

    def map_rows(
        self, task: Task | Callable[..., Any], *extras: Any, common: tuple[Any, ...] = ()
    ) -> Any:
        """`map` for results whose last axis runs over the rows: padding is cut off."""
        result = self.map(task, *extras, common=common)
        return jax.tree.map(lambda rows: rows[..., : self.n_rows], result)

    def map_subset(self, task: Task, *extras: Any, where: Any, into: Any, pass_count: int) -> Any:
        """`into`, with `task(model, *extras)` for the models at which `where` is true."""
        size = choose_block_size(where.size, self.n_rows, 16)
        return self._run(task, extras, size, where=where, into=into, pass_count=pass_count)

    def map_hard_subset(self, task: Task, *extras: Any, where: Any, into: Any) -> Any:
        """`map_subset` for a task that runs the safeguarded solver, in blocks that suit it."""
        model = self._build_tree(select_route((self.model, extras)), ())[0]
        size = sizes.choose_safeguarded_block_size(model, where.shape)
        return self._run(task, extras, size, where=where, into=into, pass_count=0)

    def _run(self, task: Task, extras: Any, size: BlockSize | None = None, **options: Any) -> Any:
        shape, arrays = self.model.get_batch_shape(extras), (self.model, extras, options)
        route = select_route(arrays)
        tree = self._build_tree(route, extras)
        job = Job(task, size or sizes.choose_scoring_block_size(tree[0], shape), **options)
        if not route.is_on_host:
            return programs.run_job(job, shape, tree, self.dtype)
        job = job._replace(into=jax.tree.map(np.array, job.into))
        return _match_arrays(ThreadedExecutor(self.dtype).run(job, tree, shape), arrays)

    def _solve(
        self, route: Route, plan: Plan, extras: tuple[Any, ...], show_progress: bool | None
    ) -> tuple[Solution, Any]:
        tree, shape = self._build_tree(route, extras), self.model.get_batch_shape(extras)
        if not route.is_on_host:
            solve = programs.solve_traced if route is Route.TRACED else programs.solve_concrete
            return solve(plan, shape, tree, self.dtype), None
        with Progress(
            math.prod(shape), show_progress if shape else bool(show_progress)
        ) as progress:
            result = schedule.run_both_tiers(
                ThreadedExecutor(self.dtype, progress), plan, shape, tree
            )
        return _match_arrays(result, (self.model, extras))

    def _stream(self, settings: Settings, show_progress: bool | None) -> Solution | None:
        model = to_host_arrays(self.model.replace(X=None))
        model = jax.tree.map(
            lambda leaf: _drop_batch_axes(leaf, leaf.ndim - len(self.shape)), model
        )
        with Progress(1, show_progress) as progress:
            solution = streaming.solve_streaming(model, self.store, settings, self.dtype, progress)
        solution = _match_arrays(
            jax.tree.map(lambda x: x.reshape(self.shape + x.shape), solution), self
        )
        if solution is not None and needs_check(self.model):
            solution = self.map(reject_if_doubtful, solution)
            return None if (solution.status == Status.NOT_CONVERGED).any() else solution
        return solution

    def _build_tree(self, route: Route, extras: tuple[Any, ...]) -> tuple[Any, ...]:
        """The model and the extras, with X in the form that the route reads."""
        if not route.is_on_host:
            return jax.tree.map(_read_whole, (self.model, *extras))
        model = self.model
        if self.is_stored:
            model = model.replace(X=CallbackDesign.from_store(self.store, model.X.ndim - 2))
        return to_host_arrays((model, *extras)) if model.batch_ndim else (model, *extras)

    def _compute_stored_checksum(self) -> np.ndarray:
        arrays = [] if is_sparse(self.model.X) else [self.store.source]
        if self.checksum is None:
            arrays += [_drop_batch_axes(rows, 1) for rows in self.model.get_row_arrays().values()]
        return np.full((1,) * len(self.shape), compute_host_checksum(arrays), np.uint32)

    def _can_verify(self, extras: Any) -> bool:
        return self.checksum is not None and not has_jax_arrays((self, extras))

    def _verify_checksum(self, checksum: Any) -> None:
        has_changed = checksum is not None and np.any(checksum != self.checksum)
        if isinstance(self.stored_checksum, np.ndarray) and not has_changed:
            has_changed = np.any(self.stored_checksum != self._compute_stored_checksum())
        if has_changed:
            raise RuntimeError(
                "an array that this model was fitted on has since been changed in place; "
                "fit again, or pass a copy of any array that you will overwrite"
            )


def is_sparse(X: Any) -> bool:
    return isinstance(X, SlicedArray) and isinstance(X.source, Store)


def _match_arrays(result: Any, inputs: Any) -> Any:
    return jax.tree.map(jnp.asarray, result) if has_jax_arrays(inputs) else result


def _drop_batch_axes(leaf: Any, ndim: int) -> Any:
    return leaf.reshape(leaf.shape[leaf.ndim - ndim :])


def _read_whole(leaf: Any) -> Any:
    if is_sparse(leaf):
        raise TypeError(
            "a sparse X cannot be used under jit, vmap or grad, or with arrays on another "
            "device; pass NumPy arrays outside the transformation, or X.toarray()"
        )
    return np.asarray(leaf) if isinstance(leaf, SlicedArray) else leaf


def _add_checksum(model: Model, *rest: Any, task: Task) -> tuple[Any, jax.Array]:
    return task(model, *rest), schedule.compute_model_checksum(model)
