"""The derivative of a batch of fits, which never enters the loop."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from jaxglm.engine.schedule import Plan
from jaxglm.engine.sizes import choose_scoring_block_size
from jaxglm.execution import sharded, staged
from jaxglm.execution.blocks import Shape
from jaxglm.execution.sharded import Placement
from jaxglm.numerics.precision import numerics_context
from jaxglm.objective.model import Model
from jaxglm.objective.solution import Solution
from jaxglm.solvers import implicit

_DIFFERENTIABLE_FIELDS = ("coef", "auxiliary_eta", "covariance_factor", "dispersion", "n_obs")


def compute_solution_tangent(
    plan: Plan, placement: Placement, shape: Shape, tree: Any, tangents: Any, solution: Solution
) -> Solution:
    # The nonzero tangents, by their index in the flattened tree.
    leaves = enumerate(jax.tree.leaves(tangents))
    nonzero = {index: leaf for index, leaf in leaves if not isinstance(leaf, SymbolicZero)}
    compute = functools.partial(_compute_tangents, plan)
    results = sharded.run_on_mesh(compute, placement, shape, (tree, nonzero, solution))
    fields = zip(_DIFFERENTIABLE_FIELDS, results, strict=True)
    return zero_from_primal(solution, symbolic_zeros=True)._replace(**dict(fields))


def _compute_tangents(plan: Plan, shape: Shape, batch: tuple[Any, ...]) -> tuple[jax.Array, ...]:
    size = choose_scoring_block_size(batch[0][0], shape)

    def map_models(rule: Callable[..., Any], *extras: Any) -> Any:
        # The backward pass recomputes each block, so nothing is stored per model and row.
        task = jax.checkpoint(functools.partial(_apply_rule, rule, plan), prevent_cse=False)
        return staged.run(task, (*batch, *extras), shape, (), size=size, is_linear=True)

    # Two passes, so that a program which needs no standard errors drops the second.
    with numerics_context():
        estimate = map_models(implicit.compute_estimate_tangents)
        observed = plan.settings.observed
        covariance_rule = functools.partial(implicit.compute_covariance_tangents, observed=observed)
        return *estimate, *map_models(covariance_rule, *estimate)


def _apply_rule(
    rule: Callable[..., Any], plan: Plan, entries: Any, nonzero: dict[int, jax.Array], *rest: Any
) -> Any:
    leaves, structure = jax.tree.flatten(entries)

    def build_model(inputs: dict[int, jax.Array]) -> Model:
        current = [inputs.get(index, leaf) for index, leaf in enumerate(leaves)]
        return plan.view(*jax.tree.unflatten(structure, current))

    return rule(implicit.ModelTangent(build_model, {i: leaves[i] for i in nonzero}, nonzero), *rest)
