"""Detect float32 fits whose response varies too little beside its magnitude to be resolved."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.engine.batch import Batch
from jaxglm.numerics.types import BatchArray, Flag
from jaxglm.objective.model import Model
from jaxglm.objective.problem import Problem
from jaxglm.objective.solution import Solution, Status

# With a standard deviation below this many rounding errors, standard errors are off by percents.
_MIN_DEVIATION_IN_EPS = 100


def find_unresolved_models(batch: Batch) -> BatchArray | None:
    """For each model, whether rounding destroys the variation of y. None where it cannot."""
    family, y = batch.model.family, batch.model.y
    # The noise of a count or a proportion is set by its mean, and far exceeds its rounding.
    has_known_scale = family.support in ("count", "binary") and not family.estimates_dispersion
    if batch.dtype != np.float32 or has_known_scale:
        return None
    # The cast may leave a constant, which then looks like a response that never varied.
    is_rounded_constant = np.zeros(y.shape[:-1], bool)
    if isinstance(y, np.ndarray) and y.dtype == np.float64:
        low, high = np.fmin.reduce(y, -1), np.fmax.reduce(y, -1)
        with np.errstate(all="ignore"):
            is_rounded_constant = np.asarray((low < high) & (np.float32(low) == np.float32(high)))
    return batch.map(_is_unresolved, is_rounded_constant)


def _is_unresolved(model: Model, is_rounded_constant: Flag) -> Flag:
    problem = Problem(jax.lax.stop_gradient(model))
    # Relative differences from one response are exact where it matters, and cannot overflow.
    pivot = problem.y[jnp.argmax(problem.active)]
    difference = problem.mask_rows((problem.y - pivot) / pivot)
    deviation = jnp.sqrt(
        problem.compute_average((difference - problem.compute_average(difference)) ** 2)
    )
    hides_units = jnp.abs(pivot) * problem.eps >= 1
    is_varying = (difference != 0).any() | is_rounded_constant | hides_units
    return is_varying & (deviation < _MIN_DEVIATION_IN_EPS * problem.eps)


def mark_unresolved(solution: Solution, is_unresolved: BatchArray | None) -> Solution:
    """The solution with those models NOT_CONVERGED, and so without a derivative."""
    return solution if is_unresolved is None else _mark_not_converged(solution, is_unresolved)


@jax.jit
def _mark_not_converged(solution: Solution, mask: jax.Array) -> Solution:
    def stop_derivative(leaf: jax.Array) -> jax.Array:
        expanded = mask.reshape(mask.shape + (1,) * (leaf.ndim - mask.ndim))
        return jnp.where(expanded, jax.lax.stop_gradient(leaf), leaf)

    status = jnp.maximum(solution.status, jnp.where(mask, int(Status.NOT_CONVERGED), 0))
    return jax.tree.map(stop_derivative, solution)._replace(status=status)
