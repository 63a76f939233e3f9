"""A primal-dual barrier that keeps eta in its domain and lets a maximum reach the boundary.

Arrays have a leading axis for the domain's finite bounds, so with none all of this compiles away.
"""

from typing import NamedTuple

import jax.numpy as jnp

from jaxglm.numerics.types import Flag, Matrix, RowVector, Scalar
from jaxglm.objective.problem import Problem


class Barrier(NamedTuple):
    inward: Matrix
    slack: Matrix
    dual: Matrix
    # The barrier is the sum of strength * log(slack).
    strength: Matrix
    level: Scalar

    @classmethod
    def build(
        cls,
        problem: Problem,
        eta: RowVector,
        score: RowVector,
        dual: Matrix,
        level: Scalar,
        scale: Scalar,
    ) -> "Barrier":
        """The barrier at this level. A negative level requests an initial one; zero disables it."""
        bounds = jnp.array(problem.traits.eta_domain.bounds, problem.dtype).reshape(-1, 2)
        inward = bounds[:, 1:]
        slack = problem.mask_rows(inward * (eta - bounds[:, :1]), 1)
        count = jnp.maximum(problem.active.sum() * len(bounds), 1).astype(problem.dtype)
        first_level = (jnp.abs(score) * slack).sum() / count
        is_first, level = level < 0, jnp.where(level < 0, first_level, level)
        dual = problem.mask_rows(jnp.where(is_first, level / slack, dual))
        # A row on the boundary stays a few rounding errors inside it.
        min_strength = dual * 64 * problem.eps * scale
        return cls(inward, slack, dual, problem.mask_rows(jnp.maximum(level, min_strength)), level)

    def update_level(self, length: Scalar, is_feasible: Flag) -> Scalar:
        """Lowering the level faster than the steps progress would stall them at the boundary."""
        return self.level * jnp.where(is_feasible & (length > 0.9), 0.03, 1 - length / 2)

    @property
    def weight(self) -> RowVector:
        return (self.dual / self.slack).sum(0)

    def compute_score(self, change: RowVector | float = 0) -> RowVector:
        return (self.inward * self.strength / (self.slack + self.inward * change)).sum(0)

    def compute_change(self, change: RowVector) -> Scalar:
        return (self.strength * jnp.log1p(self.inward * change / self.slack)).sum()

    def compute_max_length(self, change: RowVector) -> Scalar:
        approach = (-self.inward * change / self.slack).max(initial=0)
        return jnp.where(approach > 0, jnp.where(approach < 1.1, 0.99, 0.8) / approach, jnp.inf)

    def update_dual(self, change: RowVector) -> Matrix:
        newton = (self.strength - self.dual * self.inward * change) / self.slack
        return jnp.maximum(newton, self.dual / 100)

    def has_active_bound(self, problem: Problem, observed_weight: RowVector, scale: Scalar) -> Flag:
        """Whether some row is on the boundary, and only the barrier keeps it there."""
        is_near_bound = self.slack < 8 * problem.eps**0.5 * scale
        return (is_near_bound & (self.dual / self.slack > jnp.abs(observed_weight) / 100)).any()
