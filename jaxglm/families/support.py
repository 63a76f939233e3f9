"""The sets in which a response can lie."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.numerics.types import RowVector

Average = Callable[[RowVector], RowVector]


@dataclass(frozen=True)
class Support:
    low: float
    high: float
    is_closed: bool
    rule: str
    # Responses at which a log-likelihood is probed.
    examples: tuple[float, ...]
    # A mean to start from, strictly inside the range, given y and a way to average.
    compute_initial_mu: Callable[[RowVector, Average], RowVector]

    def contains[Values: (jax.Array, np.ndarray)](self, y: Values) -> Values:
        if self.is_closed:
            return (y >= self.low) & (y <= self.high) & (y < math.inf)
        return (y > self.low) & (y < self.high)


def _shrink_counts(y: RowVector, average: Average) -> RowVector:
    # Counts vary by at least their mean, so only the excess variance distinguishes the rows.
    centre = average(y)
    noise = jnp.minimum(centre / average((y - centre) ** 2), 1)
    return jnp.where(centre > 0, (1 - noise) * y + noise * centre, 0.1)


def _shrink_to_average(y: RowVector, average: Average) -> RowVector:
    return 0.9 * y + 0.1 * jnp.where(average(y) > 0, average(y), 1)


def _clip_average(y: RowVector, average: Average) -> RowVector:
    # One trial says little about its own probability.
    return jnp.clip(average(y), 1e-3, 1 - 1e-3)


def _get_response(y: RowVector, average: Average) -> RowVector:
    return y


_INF = math.inf
SUPPORTS = {
    "real": Support(-_INF, _INF, False, "finite", (0.7, -1.3, 0.1, 2.9), _get_response),
    "positive": Support(0, _INF, False, "positive", (0.7, 0.1, 1.3, 2.9), _get_response),
    "nonnegative": Support(0, _INF, True, "zero or more", (0.7, 0, 1.3, 2.9), _shrink_to_average),
    "count": Support(0, _INF, True, "zero or more", (1, 0, 2, 3), _shrink_counts),
    "binary": Support(0, 1, True, "from 0 to 1", (1, 0, 1, 0), _clip_average),
    "unit": Support(0, 1, False, "strictly between 0 and 1", (0.7, 0.1, 0.4, 0.9), _get_response),
}
# With these, y is the index of a class. There are K - 1 predictors, or K if exchangeable.
CLASS_SUPPORTS = ("categorical", "ordered", "exchangeable")
SUPPORTS |= dict.fromkeys(
    CLASS_SUPPORTS, Support(0, _INF, True, "the index of a class", (0, 1), _get_response)
)
