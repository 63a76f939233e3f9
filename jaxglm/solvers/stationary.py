"""The equations that one model's estimate solves, in a form that is safe to differentiate.

Zero times NaN is NaN, so a failed model's inputs are replaced before anything is computed from
them. X is the exception: it may be shared, and is masked through eta and the scores instead.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jaxglm.families.calculus import Matrix
from jaxglm.families.density import Values
from jaxglm.numerics.control import use_forward_jacobian
from jaxglm.numerics.qr import compute_inverse_r_factor
from jaxglm.numerics.types import (
    ColumnVector,
    DesignMatrix,
    ParameterMatrix,
    ParameterVector,
    RowMask,
    RowVector,
    Scalar,
)
from jaxglm.objective.model import Model
from jaxglm.objective.problem import Problem
from jaxglm.objective.solution import FREE, Solution, Status


class Stationary:
    """An estimate is the coefficients followed by `auxiliary_eta`."""

    def __init__(self, model: Model, solution: Solution) -> None:
        self.is_solved, self.p = solution.status <= Status.BOUNDARY, len(solution.coef)
        self.is_free = (solution.parameter_status == FREE) & self.is_solved
        self.estimate = self._mask_unsolved(
            jnp.concatenate([solution.coef, solution.auxiliary_eta]), 0
        )
        # An optax solver leaves a covariance factor with no columns.
        factor = solution.covariance_factor
        mask = self.is_free[: factor.shape[1]]
        if not model.family.density.predictors:
            mask = self.is_free[:, None] & mask
        self.covariance_factor = jnp.where(mask & jnp.isfinite(factor), factor, 0)

        problem, self.is_on_boundary = self.build_problem(model), jnp.zeros(len(model.y), bool)
        eta = problem.mask_rows(self.compute_eta(model, self.estimate))
        scale = problem.traits.eta_domain.unit + jnp.abs(eta).max() + jnp.abs(problem.offset).max()
        # Only a model with one predictor can end with a row on the boundary.
        self.bounds = [] if problem.density.predictors else problem.traits.eta_domain.bounds
        for bound, inward in self.bounds:
            is_near_bound = inward * (eta - bound) < 8 * problem.eps**0.5 * scale
            self.is_on_boundary |= (
                is_near_bound & problem.active & (solution.status == Status.BOUNDARY)
            )

    def build_problem(self, model: Model, rows: RowMask | bool = True) -> Problem:
        """The model's problem, which has no rows if the model failed."""
        starts = model.family.params
        fixed = {key: self._mask_unsolved(x, starts[key]) for key, x in model.family.fixed.items()}
        penalty = self._mask_unsolved(model.penalty, 1)
        model = model.replace(family=model.family.replace_fixed(fixed), penalty=penalty)
        return _ReversibleProblem(
            model, only=jnp.broadcast_to(self.is_solved & rows, model.y.shape)
        )

    def build_interior_problem(self, model: Model) -> Problem:
        """The problem without the rows on the boundary, which act as constraints."""
        return self.build_problem(model, ~self.is_on_boundary)

    def get_design(self, model: Model) -> DesignMatrix:
        X = model.design.to_dense()
        return jnp.where(jnp.isfinite(X), X, 0)

    def compute_eta(self, model: Model, estimate: ParameterVector) -> RowVector:
        return estimate[: self.p] @ self.get_design(model).T + self.build_problem(model).offset

    def compute_equations(self, model: Model, estimate: ParameterVector) -> ParameterVector:
        problem = self.build_interior_problem(model)
        rows, auxiliary = problem.compute_score(
            self.compute_eta(model, estimate), estimate[self.p :]
        )
        score = rows @ self.get_design(model) + self._differentiate_penalty(model, estimate)
        return jnp.concatenate([score, auxiliary])

    def estimate_diagonal(self, model: Model) -> ParameterVector:
        """The diagonal of the information, for scaling."""
        curvature = self.build_interior_problem(model).compute_information(
            self.compute_eta(model, self.estimate), self.estimate[self.p :], observed=True
        )
        ones = jnp.ones_like(self.estimate)
        penalty_curvature = jax.jvp(
            lambda x: self._differentiate_penalty(model, x), (self.estimate,), (ones,)
        )[1]
        squares = jnp.abs(curvature.weight) @ self.build_problem(model).design.to_dense() ** 2
        columns = squares + jnp.abs(penalty_curvature)
        return jnp.concatenate([columns, jnp.abs(jnp.diag(curvature.auxiliary))])

    def compute_basis(self, model: Model) -> ParameterMatrix:
        """The covariance factor; unweighted if a row is on the boundary, with infinite weight."""
        problem = self.build_problem(model)
        X = jnp.where(self.is_free[: self.p], problem.design.to_dense(), 0)
        X = jnp.pad(X, ((0, 0), (0, len(problem.auxiliary_names))))
        norms = jnp.linalg.norm(X, axis=0)
        floor = jnp.diag(jnp.where(norms > 0, problem.eps**0.5 * norms, 1))
        basis = compute_inverse_r_factor(X, floor)
        return jnp.where(
            self.is_on_boundary.any(), jnp.where(self.is_free, basis, 0), self.covariance_factor
        )

    def _differentiate_penalty(self, model: Model, estimate: ParameterVector) -> ColumnVector:
        """The penalty's part of the coefficients' equations."""
        if model.penalty.is_zero:
            return jnp.zeros(self.p, estimate.dtype)
        problem, estimate = self.build_problem(model), self._mask_unsolved(estimate, 0)
        gradient = problem.model.penalty.compute_gradient(problem, estimate[: self.p])
        return self._mask_unsolved(gradient, 0)

    def _mask_unsolved(self, tree: Any, fill: float) -> Any:
        return jax.tree.map(lambda leaf: jnp.where(self.is_solved, leaf, fill), tree)


class _ReversibleProblem(Problem):
    """Expectations are loops of unknown length, which only forward mode can differentiate."""

    def compute_row_expectation(self, y: Scalar, eta: Scalar, values: Values) -> Matrix:
        expected = super().compute_row_expectation
        if self.traits.is_exponential:
            return expected(y, eta, values)
        flat, unravel = ravel_pytree((y, eta, values))
        return use_forward_jacobian(lambda flat: expected(*unravel(flat)))(flat)
