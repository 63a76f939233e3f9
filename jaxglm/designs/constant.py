"""The design of a parameter that is the same in every row."""

from typing import final

import jax.numpy as jnp

from jaxglm.designs.base import AbstractDesign
from jaxglm.numerics.types import ColumnMatrix, ColumnVector, RowVector, Scalar


@final
class ConstantDesign(AbstractDesign):
    """A column of ones. Its eta stays a scalar, so functions of it are not computed per row."""

    column_count = 1

    def matvec(self, coef: ColumnVector) -> Scalar:
        return coef[0]

    def rmatvec(self, rows: RowVector) -> ColumnVector:
        return rows.sum(keepdims=True)

    def gram(self, weight: RowVector) -> ColumnMatrix:
        return self.rmatvec(weight)[None]

    def compute_column_max_abs(self) -> ColumnVector:
        return jnp.ones(1)


CONSTANT = ConstantDesign()
