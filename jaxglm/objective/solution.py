"""The solver's result for one model."""

import enum
from typing import NamedTuple

import jax

from jaxglm.numerics.types import AuxiliaryVector, ColumnVector, Count, ParameterMatrix, Scalar


class Status(enum.IntEnum):
    """How a model's fit ended. Where several statuses apply, the highest is reported.

    `FitWarning` reports any status but `CONVERGED`.

    Attributes:
        CONVERGED: The estimate is a maximum of the likelihood.
        RANK_DEFICIENT: Some columns of X are linearly dependent on others.
        BOUNDARY: The maximum is on the boundary of the parameter space.
        SEPARATED: The likelihood increases as some coefficients diverge.
        NOT_CONVERGED: The solver stopped without meeting its tolerance.
        INVALID_INPUT: The model's data or fixed parameters are invalid.
    """

    CONVERGED = 0
    RANK_DEFICIENT = 1
    BOUNDARY = 2
    SEPARATED = 3
    NOT_CONVERGED = 4
    INVALID_INPUT = 5


# Fisher scoring's status for a slow model that it stopped so as not to delay its block.
DEFERRED = -1

# The values of `Solution.parameter_status`.
FREE, ALIASED, DIVERGING, AT_BOUNDARY = range(4)


class Solution(NamedTuple):
    # Zero where aliased.
    coef: ColumnVector
    # The linear predictors of the estimated auxiliary parameters.
    auxiliary_eta: AuxiliaryVector
    # (p + k,), one of FREE ... AT_BOUNDARY.
    parameter_status: jax.Array
    # Its FREE columns F give the inverse information at unit dispersion, F F'.
    # Its ALIASED and DIVERGING columns are the directions that the data do not determine.
    covariance_factor: ParameterMatrix
    dispersion: Scalar
    n_obs: Scalar
    n_iter: Count
    status: Count
