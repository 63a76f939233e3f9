"""The derivative of one model's solution in its data, by the implicit function theorem.

The estimate solves g(estimate, data) = 0, so its tangent is H^-1 dg, where H is the observed
information. A failed model has a zero tangent. Every function here can be differentiated again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg

from jaxglm.designs.columns import ColumnDesign
from jaxglm.designs.stacked import list_pairs
from jaxglm.numerics.linalg import fused_matvec, mask_with_identity
from jaxglm.numerics.reductions import count_in_block
from jaxglm.numerics.types import (
    AuxiliaryVector,
    ColumnVector,
    DesignMatrix,
    ParameterMatrix,
    ParameterVector,
    RowVector,
    Scalar,
    Vector,
)
from jaxglm.objective.model import Model
from jaxglm.objective.problem import RowInformation, estimate_dispersion
from jaxglm.objective.solution import ALIASED, Solution
from jaxglm.solvers.stationary import Stationary


class ModelTangent(NamedTuple):
    """A model as a function of its perturbed inputs, with their values and their tangents."""

    build_model: Callable[[Any], Model]
    inputs: Any
    tangents: Any

    @property
    def model(self) -> Model:
        return self.build_model(self.inputs)

    def compute_jvp(self, function: Callable[[Model], Any]) -> Any:
        return jax.jvp(lambda x: function(self.build_model(x)), (self.inputs,), (self.tangents,))[1]


def compute_estimate_tangents(
    path: ModelTangent, solution: Solution
) -> tuple[ColumnVector, AuxiliaryVector]:
    """The tangents of the coefficients and of `auxiliary_eta`."""
    point = Stationary(path.model, solution)
    traits, p = point.build_problem(path.model).traits, len(solution.coef)
    if not solution.covariance_factor.size:
        step = _solve_matrix_free(path, point)
    elif point.bounds:
        step = _solve_constrained(path, point)
    else:
        # If exact, the factor is that of H. Otherwise it whitens H, which is then safe to invert.
        is_exact = traits.is_canonical and not traits.auxiliary_names and path.model.penalty.is_zero
        factor = point.covariance_factor if is_exact else lax.stop_gradient(point.covariance_factor)
        score = path.compute_jvp(lambda model: point.compute_equations(model, point.estimate))
        step = fused_matvec(factor.T, score)
        if not is_exact:
            hessian = mask_with_identity(_compute_hessian(path.model, point, factor), point.is_free)
            step = fused_matvec(_invert_or_zero(hessian), step)
        step = fused_matvec(factor, step)
    step = jnp.where(point.is_free, step, 0)
    return step[:p], step[p:]


def compute_covariance_tangents(
    path: ModelTangent, solution: Solution, *tangents: Vector, observed: bool
) -> tuple[ParameterMatrix, Scalar, Scalar]:
    """The tangents of the covariance factor, the dispersion and the observation count.

    `tangents` is the result of `compute_estimate_tangents`.
    """
    point, p = Stationary(path.model, solution), len(solution.coef)
    rank, factor = (solution.parameter_status[:p] != ALIASED).sum(), point.covariance_factor

    def compute_statistics(
        inputs: Any, estimate: ParameterVector
    ) -> tuple[ParameterMatrix, Scalar, Scalar]:
        model = path.build_model(inputs)
        problem, etas = (
            point.build_interior_problem(model),
            (point.compute_eta(model, estimate), estimate[p:]),
        )
        information = jnp.zeros((0, 0), factor.dtype)
        if factor.size:
            curvature = problem.compute_information(*etas, observed)
            information = _whiten_information(point.get_design(model), curvature, factor)
        pearson = problem.differentiate(*etas).pearson
        n_obs = point.build_problem(model).frequency.sum()
        return information, estimate_dispersion(problem.model.family, pearson, n_obs - rank), n_obs

    input_tangents = path.tangents, jnp.concatenate(tangents)
    information, dispersion, n_obs = jax.jvp(
        compute_statistics, (path.inputs, point.estimate), input_tangents
    )[1]
    # Of the many valid tangents of a factor R, this one gives d(R R') = -R R' dI R R'.
    result = -factor @ information / 2, dispersion, n_obs
    return jax.tree.map(lambda tangent: jnp.where(point.is_solved, tangent, 0), result)


def _whiten_information(
    X: DesignMatrix, curvature: RowInformation, factor: ParameterMatrix
) -> ParameterMatrix:
    """R' I R, formed from X R so that an ill-conditioned design loses no precision."""
    p = X.shape[1]
    columns, auxiliary = factor[:p].T @ X.T, factor[p:]
    mixed = columns @ curvature.cross.T @ auxiliary
    gram = ColumnDesign(columns).gram(curvature.weight)
    if curvature.coupling:
        blocks = jnp.split(columns, len(X) // len(curvature.coupling[0]), axis=1)
        for (j, k), weight in zip(list_pairs(len(blocks)), curvature.coupling, strict=True):
            product = (blocks[j] * weight) @ blocks[k].T
            gram += product + product.T
    return gram + mixed + mixed.T + auxiliary.T @ curvature.auxiliary @ auxiliary


def _compute_hessian(model: Model, point: Stationary, basis: ParameterMatrix) -> ParameterMatrix:
    """Minus the Jacobian of the estimating equations, in the coordinates of `basis`."""
    _, apply_jacobian = jax.linearize(
        lambda estimate: point.compute_equations(model, estimate), point.estimate
    )
    return -basis.T @ jax.vmap(apply_jacobian, 1, 1)(basis)


def _invert_or_zero(matrix: ParameterMatrix) -> ParameterMatrix:
    """Zero for a singular matrix: that maximum has no derivative, and must not affect others'."""
    inverse = jnp.linalg.inv(matrix)
    return jnp.where(jnp.isfinite(inverse).all(), inverse, 0)


def _solve_constrained(path: ModelTangent, point: Stationary) -> ParameterVector:
    """Rows on the boundary of eta's domain stay on it, and the other directions stay stationary."""
    model, estimate = path.model, point.estimate
    X, p = point.get_design(model), model.X.shape[1]

    def project_constraints() -> tuple[ParameterMatrix, ParameterMatrix, ParameterMatrix]:
        basis = lax.stop_gradient(point.compute_basis(model))
        normals = jnp.where(point.is_on_boundary[:, None], X @ basis[:p], 0)
        gram, rtol = normals.T @ normals, float(jnp.finfo(X.dtype).eps) ** 0.7
        inverse = jnp.linalg.pinv(gram, rtol=rtol, hermitian=True)
        return basis, inverse, inverse @ gram

    def skip_constraints() -> tuple[ParameterMatrix, ParameterMatrix, ParameterMatrix]:
        zeros = jnp.zeros(point.covariance_factor.shape, X.dtype)
        return lax.stop_gradient(point.covariance_factor), zeros, zeros

    any_in_block = count_in_block(point.is_on_boundary.any()) > 0
    basis, inverse, normal_projector = lax.cond(any_in_block, project_constraints, skip_constraints)
    projector = jnp.diag(point.is_free.astype(X.dtype)) - normal_projector

    # The Lagrange multipliers are the scores that the boundary rows need to cancel the others'.
    imbalance = fused_matvec(
        inverse, fused_matvec(basis.T, point.compute_equations(model, estimate))
    )
    multipliers = jnp.where(point.is_on_boundary, -X @ fused_matvec(basis[:p], imbalance), 0)

    def compute_conditions(model: Model) -> tuple[ParameterVector, RowVector]:
        gradient = (
            point.compute_equations(model, estimate)
            .at[:p]
            .add(multipliers @ point.get_design(model))
        )
        return gradient, jnp.where(point.is_on_boundary, point.compute_eta(model, estimate), 0)

    score_tangent, bound_tangent = path.compute_jvp(compute_conditions)
    normal_step = -fused_matvec(inverse, fused_matvec(basis[:p].T, bound_tangent @ X))
    hessian = _compute_hessian(model, point, basis)
    system = projector @ hessian @ projector + jnp.eye(len(projector), dtype=X.dtype) - projector
    remaining = fused_matvec(
        projector, fused_matvec(basis.T, score_tangent) - fused_matvec(hessian, normal_step)
    )
    return fused_matvec(basis, normal_step + fused_matvec(_invert_or_zero(system), remaining))


def _solve_matrix_free(path: ModelTangent, point: Stationary) -> ParameterVector:
    """Conjugate gradients, for a design too wide to have had its information formed."""
    model, is_free = path.model, point.is_free
    _, apply_jacobian = jax.linearize(
        lambda estimate: point.compute_equations(model, estimate), point.estimate
    )
    diagonal = lax.stop_gradient(point.estimate_diagonal(model))
    scale = jnp.where(is_free & (diagonal > 0), lax.rsqrt(diagonal), 0)
    score_tangent = path.compute_jvp(lambda model: point.compute_equations(model, point.estimate))
    tol = float(jnp.finfo(scale.dtype).eps) ** 0.75
    # Not every supported release of JAX can transpose `cg` itself.
    return scale * lax.custom_linear_solve(
        lambda v: -scale * apply_jacobian(scale * v),
        scale * score_tangent,
        lambda product, right: cg(product, right, tol=tol)[0],
        symmetric=True,
    )
