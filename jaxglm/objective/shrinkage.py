"""The quadratic subproblem of a step under ridge, the lasso or the elastic net."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import cho_solve

from jaxglm.numerics.lapack import serialize_vmap
from jaxglm.numerics.linalg import mask_with_identity
from jaxglm.numerics.types import ColumnMask, ColumnMatrix, ColumnVector, Count, Scalar

_SWEEPS_PER_SOLVE, _MAX_SOLVES = 3, 300


class Shrinkage(NamedTuple):
    """The log-likelihood loses sum(l1 |b| + l2 b ** 2 / 2)."""

    l1: ColumnVector | None
    l2: ColumnVector

    @property
    def is_penalised(self) -> ColumnMask:
        return self.l2 != 0 if self.l1 is None else self.l1 + self.l2 != 0

    def scale_columns(self, variances: ColumnVector) -> "Shrinkage":
        """The penalty on each coefficient times the square root of its entry of `variances`."""
        l1 = None if self.l1 is None else self.l1 * jnp.sqrt(variances)
        return Shrinkage(l1, self.l2 * variances)

    def compute_cost(self, coef: ColumnVector) -> Scalar:
        return self.l2 @ coef**2 / 2 + (0 if self.l1 is None else self.l1 @ jnp.abs(coef))

    def compute_saving(self, coef: ColumnVector, step: ColumnVector) -> Scalar:
        """The fall of the cost over `step`, without cancellation."""
        moved = coef + step
        growth = jnp.where(moved * coef > 0, jnp.sign(coef) * step, jnp.abs(moved) - jnp.abs(coef))
        return -self.l2 @ (step * (coef + step / 2)) - (0 if self.l1 is None else self.l1 @ growth)

    def compute_gradient(self, coef: ColumnVector) -> ColumnVector:
        return -self.l2 * coef - (0 if self.l1 is None else self.l1 * jnp.sign(coef))

    def find_zeros(self, coef: ColumnVector) -> ColumnMask:
        return jnp.zeros(len(coef), bool) if self.l1 is None else (coef == 0) & (self.l1 > 0)

    def add_curvature(self, gram: ColumnMatrix, is_free: ColumnMask) -> ColumnMatrix:
        """The penalised Gram matrix, damped at the level of rounding in case columns repeat."""
        damping = 64 * jnp.finfo(gram.dtype).eps * jnp.diag(gram)
        return mask_with_identity(gram + jnp.diag(self.l2 + damping), is_free)

    def compute_step(
        self, gram: ColumnMatrix, score: ColumnVector, coef: ColumnVector, is_free: ColumnMask
    ) -> tuple[ColumnVector, Scalar]:
        """The step to the maximum of the penalised quadratic model, and its squared decrement."""
        hessian = self.add_curvature(gram, is_free)
        hessian = mask_with_identity(hessian, jnp.diag(hessian) != 0)
        gradient = jnp.where(is_free, score - self.l2 * coef, 0)
        if self.l1 is None:
            step = _solve_cholesky(hessian, gradient)
        else:
            step = _solve_lasso(hessian, gradient, coef, self.l1) - coef
        return step, step @ hessian @ step


@serialize_vmap
def _solve_cholesky(matrix: ColumnMatrix, vector: ColumnVector) -> ColumnVector:
    return cho_solve((lax.linalg.cholesky(matrix, symmetrize_input=False), True), vector)


def _solve_lasso(
    hessian: ColumnMatrix, gradient: ColumnVector, origin: ColumnVector, l1: ColumnVector
) -> ColumnVector:
    """Coordinate descent finds which coefficients are zero; exact solves finish the others."""
    diagonal, threshold = jnp.diag(hessian), l1 * (1 + jnp.finfo(gradient.dtype).eps ** 0.6)

    def update_coordinate(i: Count, state: tuple[ColumnVector, ...]) -> tuple[ColumnVector, ...]:
        (coef, residual), j = state, i % len(origin)
        partial = residual[j] + diagonal[j] * coef[j]
        new = jnp.where(jnp.abs(partial) > threshold[j], partial - jnp.sign(partial) * l1[j], 0)
        new /= diagonal[j]
        return coef.at[j].set(new), residual - (new - coef[j]) * hessian[j]

    def update_active_set(state: tuple[jax.Array, ...]) -> tuple[ColumnVector, ...]:
        coef, count, _ = state
        start = coef, gradient - hessian @ (coef - origin)
        coef, residual = lax.fori_loop(0, _SWEEPS_PER_SOLVE * len(origin), update_coordinate, start)
        is_free = (coef != 0) | (l1 == 0)
        free_gradient = jnp.where(is_free, residual - l1 * jnp.sign(coef), 0)
        step = _solve_cholesky(mask_with_identity(hessian, is_free), free_gradient)
        crosses = (coef * (coef + step) < 0) & (l1 > 0)
        crossing = jnp.where(crosses, -coef / step, jnp.inf)
        # Either stop at the first zero, which always gains, or go on and clip every crossing.
        lengths = jnp.stack([jnp.minimum(crossing.min(), 1), jnp.ones_like(crossing[0])])[:, None]
        options = jnp.where(crossing <= lengths, 0, coef + lengths * step)
        moves = options - coef
        gains = moves @ residual - ((moves @ hessian) * moves).sum(1) / 2 - jnp.abs(options) @ l1
        coef = options[jnp.argmax(gains)]
        enters = ~is_free & (jnp.abs(gradient - hessian @ (coef - origin)) > threshold)
        return coef, count + 1, crosses.any() | enters.any()

    start: tuple[ColumnVector, ...] = origin, jnp.int32(0), jnp.array(True)
    return lax.while_loop(lambda s: s[2] & (s[1] < _MAX_SOLVES), update_active_set, start)[0]
