"""The two-tier schedule: Fisher scoring on every model, then safeguarded Newton on its failures."""

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxglm.designs.augmented import AugmentedDesign
from jaxglm.designs.shared import SharedDesign
from jaxglm.designs.stacked import StackedDesign
from jaxglm.engine import sizes
from jaxglm.engine.executors import AbstractExecutor, Job, ThreadedExecutor
from jaxglm.execution.blocks import Shape
from jaxglm.execution.checksums import compute_checksum
from jaxglm.execution.task import Task
from jaxglm.numerics.precision import eager_context
from jaxglm.objective.model import Model, Settings
from jaxglm.objective.solution import DEFERRED, Solution, Status
from jaxglm.solvers.first_order import solve_with_optax
from jaxglm.solvers.fisher_scoring import solve_fisher_scoring
from jaxglm.solvers.joint.first_tier import solve_first_tier
from jaxglm.solvers.joint.second_tier import solve_second_tier
from jaxglm.solvers.safeguarded_newton import solve_safeguarded_newton

_TYPICAL_ITERATIONS = 6


class Plan(NamedTuple):
    """The hashable description of a solve, on which compiled code is keyed."""

    settings: Settings
    # Makes the Model to fit from a batch's entries for one model.
    view: Task
    # Whether models that share X still share it in the view.
    same_design: bool = True
    takes_checksum: bool = False
    # A screen: the last column is each model's own, and the offset holds the fit without it.
    is_screen: bool = False
    # Set where Fisher scoring has already failed.
    is_known_hard: bool = False
    # Whether the view is the model itself.
    is_first_solve: bool = False

    def skips_scoring(self, model: Model) -> bool:
        return self.is_known_hard or bool(self.settings.solver) or model.penalty.depends_on_design


def compute_model_checksum(model: Model) -> jax.Array:
    return compute_checksum((None if sizes.is_on_host(model) else model.X, model.get_row_arrays()))


def _prepare_design(*entries: Any, view: Task | None, many_models: bool) -> SharedDesign:
    model = view(*entries) if view else entries[0]
    if isinstance(design := model.design, StackedDesign):
        return SharedDesign.prepare(design.base.X, False, many_models)
    return SharedDesign.prepare(design.to_dense(), model.penalty.is_zero, many_models)


def _solve_second_tier(*entries: Any, settings: Settings, view: Task) -> Solution:
    """The last entry is the first tier's point, or None if that tier was skipped."""
    model = view(*entries[:-1])
    if settings.solver:
        return solve_with_optax(model, settings)
    if model.family.density.predictors:
        return solve_second_tier(model, settings)
    return solve_safeguarded_newton(model, settings, entries[-1])


def _solve_first_tier(model: Model, *rest: Any, plan: Plan) -> tuple[Solution, jax.Array | None]:
    *extras, design, disable_early_exit = rest
    checksum = compute_model_checksum(model) if plan.takes_checksum else None
    if plan.skips_scoring(model):
        solution = _solve_second_tier(model, *extras, None, settings=plan.settings, view=plan.view)
        return solution, checksum
    model = plan.view(model, *extras)
    if model.family.density.predictors:
        return solve_first_tier(model, design, disable_early_exit, plan.settings), checksum
    if plan.is_screen and design:
        design = AugmentedDesign.join(design, model.design.get_column(-1))
    solution = solve_fisher_scoring(
        model, design, disable_early_exit, plan.settings, plan.is_screen
    )
    return solution, checksum


def _count_scored(results: tuple[Solution, Any]) -> Any:
    return ((results[0].status != DEFERRED) & (results[0].status != Status.NOT_CONVERGED)).sum()


def run_first_tier(
    executor: AbstractExecutor, plan: Plan, shape: Shape, tree: tuple[Any, ...]
) -> tuple[Solution, Any]:
    """The solutions, and each model's checksum if the plan takes one."""
    model, task, design = tree[0], Task.of(_solve_first_tier, plan=plan), None
    if plan.skips_scoring(model):
        size = sizes.choose_safeguarded_block_size(model, shape)
        job = Job(task, size, (None, None), 0, count_finished=lambda x: x[0].status.size)
        return executor.run(job, tree, shape)
    if plan.same_design and sizes.shares_design(model, shape):
        view = None if plan.is_screen else plan.view
        # Where the models share their information, a block has one Gram matrix.
        many = math.prod(shape) >= sizes.MIN_TABLE_COUNT and not (
            plan.is_first_solve and sizes.has_shared_information(model)
        )
        first = jax.tree.map(lambda leaf: leaf[(0,) * len(shape)], tree)
        design = executor.call(Task.of(_prepare_design, view=view, many_models=many), first)
        if executor.is_on_host and sizes.should_merge_rows(model, shape):
            with eager_context(design.columns.dtype):
                design = design.merge_repeated_rows()
    size = sizes.choose_scoring_block_size(model, shape, design)
    # Deferring a slow model helps only if it can then share a block with others.
    common = design, np.bool(not executor.is_on_host or math.prod(shape) <= size.cpu)
    job = Job(task, size, common, _TYPICAL_ITERATIONS, count_finished=_count_scored)
    job = job._replace(shares_results=design is not None)
    results = executor.run(job, tree, shape)
    if executor.is_on_host and shape:
        job = job._replace(common=(design, np.True_), where=results[0].status == DEFERRED)
        results = executor.run(job._replace(into=results), tree, shape)
    return results


def find_hard_models(plan: Plan, model: Model, solution: Solution) -> Any:
    return (solution.status == Status.NOT_CONVERGED) & (not plan.skips_scoring(model))


def _build_second_job(plan: Plan, model: Model, shape: Shape, where: Any) -> Job:
    # With no pass count, host data stays on the CPU: on a GPU these short loops are latency-bound.
    return Job(
        Task.of(_solve_second_tier, settings=plan.settings, view=plan.view),
        sizes.choose_safeguarded_block_size(model, shape), pass_count=0, where=where,
        count_finished=lambda solution: solution.status.size,
    )  # fmt: skip


def run_second_tier(
    executor: AbstractExecutor, plan: Plan, shape: Shape, tree: tuple[Any, ...], solution: Solution
) -> Solution:
    is_hard = find_hard_models(plan, tree[0], solution)
    if plan.skips_scoring(tree[0]) or (executor.is_on_host and not is_hard.any()):
        return solution
    job = _build_second_job(plan, tree[0], shape, is_hard)
    job = job._replace(into=solution, skips_duplicates=True)
    return executor.run(job, (*tree, (solution.coef, solution.auxiliary_eta)), shape)


def _load_second_tier(plan: Plan, model: Model, shape: Shape, dtype: np.dtype, device: Any) -> None:
    """Compile or load the second tier, by running it on the first model."""
    where = np.arange(math.prod(shape)) == 0
    widths = model.coefficient_count, len(model.family.shapes)
    start = tuple(np.broadcast_to(np.array(np.nan, dtype), (*shape, k)) for k in widths)
    with jax.default_device(device):
        job = _build_second_job(plan, model, shape, where)
        ThreadedExecutor(dtype).run(job, (model, start), shape)


def run_both_tiers(
    executor: AbstractExecutor, plan: Plan, shape: Shape, tree: tuple[Any, ...]
) -> tuple[Solution, Any]:
    model = tree[0]
    with ExitStack() as stack:
        is_direct = plan.is_first_solve and not plan.skips_scoring(model)
        if (
            isinstance(executor, ThreadedExecutor)
            and is_direct
            and sizes.is_likely_hard(model, shape)
        ):
            # The two tiers then compile side by side. Any error recurs in the call that follows.
            pool, device = stack.enter_context(ThreadPoolExecutor(1)), jax.config.jax_default_device
            pool.submit(_load_second_tier, plan, model, shape, executor.dtype, device)
        solution, checksum = run_first_tier(executor, plan, shape, tree)
    return run_second_tier(executor, plan, shape, tree, solution), checksum
