"""The interface between a penalty and the code that fits or tests a penalised model."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, final

import jax
import jax.numpy as jnp

from jaxglm.designs.base import AbstractMatrixDesign
from jaxglm.designs.stacked import StackedDesign
from jaxglm.numerics.types import ColumnMask, ColumnVector, RowVector, Scalar
from jaxglm.objective.shrinkage import Shrinkage


def compute_column_variances(X: AbstractMatrixDesign, weight: RowVector) -> ColumnVector:
    """Weighted, with the total weight as the divisor."""
    if isinstance(X, StackedDesign):
        return compute_column_variances(X.base, weight)[X.base_columns]
    return X.compute_column_squares(weight, weight @ X / weight.sum()) / weight.sum()


class AbstractPenalty:
    """A pytree whose arrays lead with the batch axes. Each default is that of no penalty.

    `problem` is a `Problem`, which holds the penalty and so cannot be imported here.
    """

    # The value of `Fit.penalty_kind`.
    kind: ClassVar[str | None] = None
    # Whether the estimate is a stationary point of the log-likelihood alone.
    is_zero: ClassVar[bool] = False
    # Whether the penalty is a function of the whole design. Columns then cannot be dropped from
    # it, and each row's terms depend on all rows, which only the safeguarded solver allows.
    depends_on_design: ClassVar[bool] = False
    # Whether the shrinkage applies to each coefficient times its column's standard deviation.
    standardize: bool = False

    def get_shrinkage(self, total_weight: Scalar, is_constant: ColumnMask) -> Shrinkage | None:
        """The L1 and L2 terms, which change each step's quadratic subproblem."""
        return None

    def wrap_problem(self, problem: Any) -> Any:
        """The problem with any part of the penalty that is a function of eta added to it."""
        return problem

    def finalize(self, solution: Any, start: ColumnVector | None) -> Any:
        """The solution of the wrapped problem, in terms of the model's own columns."""
        return solution

    def fix_coefficients(self, is_fixed: ColumnMask) -> "AbstractPenalty":
        """Where `depends_on_design`: the penalty with these coefficients at their start values."""
        raise NotImplementedError

    def compute_log_prior(self, problem: Any, coef: ColumnVector) -> Scalar:
        """What the penalty adds to the log-likelihood in a likelihood-ratio test."""
        return jnp.zeros((), coef.dtype)

    def compute_gradient(self, problem: Any, coef: ColumnVector) -> ColumnVector:
        """What the penalty adds to the score of each nonzero coefficient, at unit dispersion."""
        return jnp.zeros_like(coef)


@final
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class NoPenalty(AbstractPenalty):
    is_zero: ClassVar[bool] = True


@final
@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ElasticNet(AbstractPenalty):
    alpha: Any
    # None for ridge, which then needs no search for zeros.
    l1_ratio: Any
    factors: Any
    standardize: bool = field(default=False, metadata={"static": True})
    kind: ClassVar[str] = "shrinkage"

    def get_shrinkage(self, total_weight: Scalar, is_constant: ColumnMask) -> Shrinkage:
        total = total_weight * self.alpha * (~is_constant if self.factors is None else self.factors)
        total = jnp.where(total >= 0, total, jnp.nan)
        if self.l1_ratio is None:
            return Shrinkage(None, total)
        return Shrinkage(total * self.l1_ratio, total * (1 - self.l1_ratio))

    def compute_gradient(self, problem: Any, coef: ColumnVector) -> ColumnVector:
        return problem.shrinkage.compute_gradient(coef)


NO_PENALTY = NoPenalty()
