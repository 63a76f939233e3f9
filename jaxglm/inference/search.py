"""Find, for many increasing curves at once, the distance at which each reaches one.

The curves are signed roots of likelihood ratios, so they are nearly linear. Newton's method,
with a quadratic correction from the previous point, usually needs two evaluations; bisection of a
bracket is the fallback.
"""

from typing import NamedTuple

import jax
import numpy as np

from jaxglm.numerics.precision import get_namespace
from jaxglm.numerics.types import BatchArray

MAX_ITERATIONS = 100


class Search(NamedTuple):
    # The distance to try next or, once `done`, the result: infinite if the curve stays below one.
    distance: BatchArray
    done: BatchArray
    inner: BatchArray
    outer: BatchArray
    # Whether the curve is really above one at `outer`, rather than unknown.
    outer_is_known: BatchArray
    previous: BatchArray
    previous_height: BatchArray
    slope: BatchArray
    # Steps outward grow with the distance beyond `base`, starting from `unit`.
    base: BatchArray
    unit: BatchArray

    @classmethod
    def initialize(cls, distance: BatchArray, base: BatchArray, unit: BatchArray) -> "Search":
        xp = get_namespace(distance)
        zero, done = xp.zeros_like(distance), ~((distance > 0) & (distance < np.inf))
        return cls(
            distance, done, zero, zero + np.inf, xp.zeros_like(done), zero, zero, zero + 1,
            base + zero, unit + zero,
        )  # fmt: skip

    def advance(
        self,
        iteration: int | jax.Array,
        height: BatchArray,
        slope: BatchArray,
        is_solved: BatchArray,
        is_flat: BatchArray,
    ) -> "Search":
        """Update with the curve at `distance`. Unless `is_solved`, `height` is an upper bound."""
        xp, current = get_namespace(height), self.distance
        eps = float(xp.finfo(height.dtype).eps)
        is_inside = height < 1
        inner = xp.where(is_inside, current, self.inner)
        outer = xp.where(is_inside, self.outer, current)
        outer_is_known = xp.where(is_inside, self.outer_is_known, is_solved & ~xp.isnan(height))

        distance_change, height_change = current - self.previous, height - self.previous_height
        has_slope = xp.isfinite(slope) & is_solved
        slope = xp.where(has_slope, slope, height_change / distance_change)
        step = (1 - height) / slope
        correction = (height_change / slope - distance_change) * ((1 - height) / height_change) ** 2
        candidate = current + step + xp.where(abs(correction) < abs(step) / 2, correction, 0)

        max_distance = current + xp.maximum(4 * (current - self.base), 2 * self.unit)
        is_bracketed = (candidate > inner) & (candidate < outer)
        is_accepted = is_bracketed & ((iteration < 8) | (iteration % 3 > 0))
        fallback = xp.where(outer < np.inf, (inner + outer) / 2, max_distance)
        distance = xp.where(is_accepted, xp.minimum(candidate, max_distance), fallback)

        is_close = abs(1 - height) < xp.where(has_slope, 3 * eps**0.28, 3 * eps**0.5)
        is_converged = is_solved & is_close & (slope > 0)
        is_collapsed = outer - inner < eps**0.6 * (inner + self.unit)
        is_plateau = (
            is_solved & (outer == np.inf) & (height > 0.01) & (abs(height_change) < 10 * eps**0.5)
        )
        is_plateau &= distance_change > (current - self.base) / 2
        distance = xp.where(is_collapsed, xp.where(outer_is_known, inner, np.nan), distance)
        distance = xp.where(is_converged, candidate, distance)
        distance = xp.where(is_flat | is_plateau, np.inf, distance)
        done = is_converged | is_collapsed | is_flat | is_plateau

        is_usable = xp.isfinite(height) & (is_solved | is_inside)
        previous = xp.where(is_usable, current, self.previous)
        previous_height = xp.where(is_usable, height, self.previous_height)
        updated = Search(
            distance, done, inner, outer, outer_is_known, previous, previous_height, slope,
            self.base, self.unit,
        )  # fmt: skip
        return Search(*(xp.where(self.done, a, b) for a, b in zip(self, updated, strict=True)))
