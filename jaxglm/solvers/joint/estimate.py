"""What both tiers need to turn their last point into a `Solution`."""

import jax
import jax.numpy as jnp

from jaxglm.numerics.types import Count, ParameterMatrix, ParameterVector
from jaxglm.objective.model import Settings
from jaxglm.objective.quadratic import sum_information
from jaxglm.objective.solution import AT_BOUNDARY, FREE, Solution
from jaxglm.solvers.joint.trust_region import Evaluation, Objective
from jaxglm.solvers.newton_step import compute_covariance_factor


def compute_factor(
    objective: Objective, at: Evaluation, statuses: jax.Array, settings: Settings
) -> tuple[jax.Array, ParameterMatrix]:
    """`statuses` with the lasso's zeros, and the covariance factor of the FREE parameters."""
    information, shrinkage = at.information, objective.shrinkage
    if not settings.observed:
        rows = objective.problem.compute_information(
            *objective.compute_etas(at.point), observed=False
        )
        information = objective.tie_information(sum_information(objective.design, rows))
    if shrinkage:
        statuses = jnp.where(shrinkage.find_zeros(at.point), AT_BOUNDARY, statuses)
    factor = compute_covariance_factor(information, statuses == FREE, shrinkage)
    return statuses, jnp.where(statuses == FREE, factor, 0)


def build_solution(
    objective: Objective,
    point: ParameterVector,
    statuses: jax.Array,
    factor: ParameterMatrix,
    n_iter: Count,
    status: Count,
) -> Solution:
    p, n_obs = objective.p, objective.problem.frequency.sum()
    return Solution(
        point[:p], point[p:], statuses.astype(jnp.int8), factor, jnp.ones_like(n_obs), n_obs,
        n_iter, status.astype(jnp.int32),
    )  # fmt: skip
