"""Percentile and BCa intervals from resampled coefficients."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr, ndtri

from jaxglm.numerics.types import ColumnVector, RowCodes, RowVector
from jaxglm.objective.model import Model
from jaxglm.objective.problem import Problem
from jaxglm.objective.solution import Solution
from jaxglm.solvers import implicit


def compute_quantiles(draws: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Quantiles over the first axis, without NaNs. `probabilities` is (..., 2), per entry."""
    ordered = np.moveaxis(np.sort(draws, 0), 0, -1)
    last = np.maximum((~np.isnan(ordered)).sum(-1, keepdims=True) - 1, 0)
    position = np.nan_to_num(probabilities) * last
    indices = np.floor(position).astype(int), np.ceil(position).astype(int)
    below, above = (np.take_along_axis(ordered, index, -1) for index in indices)
    with np.errstate(invalid="ignore"):
        interpolated = below + position % 1 * (above - below)
    # Beside an infinite draw, a confidence limit takes the outer of its two neighbours.
    is_infinite = np.isinf(below) | np.isinf(above)
    interpolated = np.where(is_infinite, np.where([1, 0], below, above), interpolated)
    return np.where(np.isnan(probabilities), np.nan, interpolated)


@np.errstate(all="ignore")
def compute_bca_probabilities(
    draws: np.ndarray, estimate: np.ndarray, acceleration: np.ndarray, probabilities: np.ndarray
) -> np.ndarray:
    """`probabilities` corrected for median bias and skewness. NaN if all draws are on one side."""
    below = ((draws < estimate).sum(0) + (draws == estimate).sum(0) / 2) / (~np.isnan(draws)).sum(0)
    bias = ndtri(below)[..., None]
    z = bias + ndtri(probabilities)
    return ndtr(bias + z / np.maximum(1 - acceleration[..., None] * z, 0))


def compute_acceleration(
    model: Model, solution: Solution, clusters: RowCodes | None
) -> ColumnVector:
    """A sixth of the skewness of the units' influences, which are derivatives in frequency."""
    problem = Problem(model)
    # The influences are as large as a dense X.
    frequency = problem.frequency
    model = model if problem.density.predictors else model.replace(X=model.design.to_dense())

    def compute_coef_tangent(tangent: RowVector) -> ColumnVector:
        path = implicit.ModelTangent(lambda x: model.replace(frequency=x), frequency, tangent)
        return implicit.compute_estimate_tangents(path, solution)[0]

    influence = jax.jacrev(compute_coef_tangent)(frequency).T
    if clusters is not None:
        influence = jax.ops.segment_sum(influence * frequency[:, None], clusters, len(frequency))
        frequency = (jax.ops.segment_sum(frequency, clusters, len(frequency)) > 0).astype(
            problem.dtype
        )
    influence -= frequency @ influence / frequency.sum()
    norm = jnp.sqrt(frequency @ influence**2)
    return frequency @ (influence / jnp.where(norm > 0, norm, 1)) ** 3 / 6
