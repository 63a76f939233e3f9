"""The step to the maximum of a quadratic model: information step = score."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxglm.families import Family
from jaxglm.numerics.linalg import compute_inverse_factor, fused_matvec, mask_with_identity
from jaxglm.numerics.types import (
    AuxiliaryMask,
    AuxiliaryVector,
    ColumnMask,
    ColumnVector,
    Flag,
    Matrix,
    ParameterMask,
    ParameterMatrix,
    Scalar,
)
from jaxglm.objective.quadratic import QuadraticModel
from jaxglm.objective.shrinkage import Shrinkage

# The most that an auxiliary predictor moves in one step.
MAX_AUXILIARY_STEP = 1.5


class Step(NamedTuple):
    coef: ColumnVector
    auxiliary_eta: AuxiliaryVector
    # The squared Newton decrement is score times step, or twice the predicted gain. These are the
    # part that the coefficients gain alone, and what each auxiliary parameter adds.
    coef_decrement: Scalar
    auxiliary_decrement: AuxiliaryVector

    @property
    def decrement(self) -> Scalar:
        return self.coef_decrement + self.auxiliary_decrement.sum()

    def apply_shrinkage(
        self, shrinkage: Shrinkage, model: QuadraticModel, coef: ColumnVector, is_free: ColumnMask
    ) -> "Step":
        """The step with its coefficients from the penalised subproblem."""
        p = len(coef)
        step = shrinkage.compute_step(model.information[:p, :p], model.score[:p], coef, is_free)
        return self._replace(coef=step[0], coef_decrement=step[1])


def compute_newton_step(
    model: QuadraticModel,
    factor: Matrix,
    *,
    is_exponential: bool,
    is_moving: AuxiliaryMask | Flag,
    is_near: Flag,
) -> Step:
    """Solve for the coefficients, given F with F F' their inverse information, then for the rest.

    The auxiliary predictors that are `is_moving` are coupled to the coefficients where that is
    safe. With a factor of no columns, only they move.
    """
    p = len(factor)
    whitened, auxiliary_score = fused_matvec(factor.T, model.score[:p]), model.score[p:]
    coef_decrement = (whitened**2).sum()
    if not len(auxiliary_score):
        return Step(
            fused_matvec(factor, whitened), auxiliary_score, coef_decrement, auxiliary_score
        )

    information = model.information[p:, p:]
    cross = fused_matvec(factor.T, model.information[p:, None, :p])
    explained = (cross[:, None] * cross).sum(-1)
    is_coupled = (jnp.diag(explained) < jnp.where(is_near, 1, 0.7) * jnp.diag(information)).all()
    cross, explained = jnp.where(is_coupled, cross, 0), jnp.where(is_coupled, explained, 0)

    is_moving = jnp.broadcast_to(is_moving, auxiliary_score.shape)
    gradient = jnp.where(is_moving, auxiliary_score - fused_matvec(cross, whitened), 0)
    schur = mask_with_identity(information - explained, is_moving)
    schur_factor = compute_inverse_factor(schur)
    newton = fused_matvec(schur_factor, fused_matvec(schur_factor.T, gradient))
    diagonal = gradient / jnp.maximum(jnp.diag(schur), jnp.abs(gradient) / MAX_AUXILIARY_STEP)
    auxiliary_step = jnp.where(jnp.isfinite(newton).all(), newton, jnp.nan_to_num(diagonal))
    max_abs_step = jnp.abs(auxiliary_step).max()
    auxiliary_step *= jnp.minimum(1, MAX_AUXILIARY_STEP / max_abs_step)

    coef_step = fused_matvec(factor, whitened - fused_matvec(cross.T, auxiliary_step))
    if not is_exponential:
        # A scale that is far off would steer the coefficients to a poor local maximum.
        is_far = (max_abs_step >= MAX_AUXILIARY_STEP * 0.99) & ~is_coupled
        coef_step = jnp.where(is_far, 0, coef_step)
    return Step(coef_step, auxiliary_step, coef_decrement, gradient * auxiliary_step)


def compute_covariance_factor(
    information: ParameterMatrix, is_free: ParameterMask, shrinkage: Shrinkage | None
) -> ParameterMatrix:
    """F such that F F' is the inverse of the free parameters' penalised information."""
    if shrinkage:
        p = len(shrinkage.l2)
        penalised = shrinkage.add_curvature(information[:p, :p], is_free[:p])
        information = information.at[:p, :p].set(penalised)
    return compute_inverse_factor(mask_with_identity(information, is_free))


def compute_decrement_threshold(
    family: Family, pearson: Scalar, total_weight: Scalar, tolerance: float
) -> Scalar:
    """The squared decrement of a step that moves each mean by `tolerance` standard deviations."""
    return tolerance**2 * (pearson if family.estimates_dispersion else total_weight)
