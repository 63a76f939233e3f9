"""Certificates that no finite maximum exists: directions along which no row's likelihood falls."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxglm.designs.base import AbstractMatrixDesign
from jaxglm.designs.basis import find_basis
from jaxglm.numerics.types import ColumnMatrix, ColumnVector, Flag, RowMask, RowVector, Scalar
from jaxglm.objective.problem import Problem

_PROBE_ETAS = (-1e9, -300, -30, -8, -2, 2, 8, 30, 300, 1e9)


def find_divergence_signs(problem: Problem) -> RowVector:
    """For each row, +1 or -1 if its likelihood rises all the way to that infinite eta, else 0."""
    domain, auxiliary_eta = problem.traits.eta_domain, problem.get_initial_auxiliary_eta()
    grid = jnp.array([domain.reference_eta, *filter(domain.contains, _PROBE_ETAS)], problem.dtype)
    etas = jnp.broadcast_to(grid[:, None], (len(grid), len(problem.y)))
    scores = jax.vmap(lambda eta: problem.compute_score(eta, auxiliary_eta)[0])(etas)
    rises, falls = (scores > 0).any(0), (scores < 0).any(0)
    if problem.traits.rule.has_moving_ends and problem.traits.rule.interval:
        # The likelihood falls to zero on a side where y leaves the support.
        is_outside, is_above = jnp.isnan(scores), etas > domain.reference_eta
        rises, falls = (
            rises | (is_outside & ~is_above).any(0),
            falls | (is_outside & is_above).any(0),
        )
    up, down = rises & ~falls & (domain.high == jnp.inf), falls & ~rises & (domain.low == -jnp.inf)
    if problem.traits.is_exponential:
        # The grid is finite, but here the limit of the mean decides exactly.
        limits = problem.density.link.inverse(jnp.array([domain.low, domain.high], problem.dtype))
        is_within = (problem.y > limits.min()) & (problem.y < limits.max())
        up, down = up & ~is_within, down & ~is_within
    return up.astype(problem.dtype) - down.astype(problem.dtype)


def _compute_max_violation(signs: RowVector, change: RowVector) -> Scalar:
    return jnp.where(signs == 0, jnp.abs(change), -signs * change).max(initial=0)


def looks_separating(signs: RowVector, change: RowVector) -> Flag:
    """Whether a step in eta is close enough to a certificate to be worth checking."""
    return _compute_max_violation(signs, change) < (signs * change).max() / 100


class SeparationCertificate(NamedTuple):
    # Rows that are fitted perfectly in the limit along `direction`.
    rows: RowMask
    direction: ColumnVector

    def merge(
        self, later: "SeparationCertificate", X: AbstractMatrixDesign, signs: RowVector
    ) -> "SeparationCertificate":
        """One direction that separates both sets of rows."""
        old, new = signs * (X @ self.direction), signs * (X @ later.direction)
        factor = 1 + 2 * jnp.where(self.rows, -new / old, 0).max(initial=0)
        direction = later.direction + factor * self.direction
        return SeparationCertificate(self.rows | later.rows, direction)

    def compute_shift(
        self, X: AbstractMatrixDesign, signs: RowVector, eta: RowVector, saturation_eta: float
    ) -> ColumnVector:
        """The change in the coefficients that takes every separated row to `saturation_eta`."""
        lengths = (saturation_eta - signs * eta) / (signs * (X @ self.direction))
        return jnp.where(self.rows, lengths, 0).max(initial=0) * self.direction


def certify_separation(
    X: AbstractMatrixDesign,
    precision: ColumnMatrix,
    signs: RowVector,
    step: ColumnVector,
    change: RowVector,
) -> SeparationCertificate:
    """Make a step exactly zero on the rows that it barely moves, then check every other row."""
    is_moving = signs * change > 10 * _compute_max_violation(signs, change)
    null_space = find_basis(X.mask_rows(~is_moving), precision).null_space
    direction = null_space @ step
    margin = signs * (X @ direction)
    rounding = 8 * X.abs_matvec(jnp.diag(precision) * (jnp.abs(null_space) @ jnp.abs(step)))
    rows = is_moving & (margin > rounding)
    holds = (~is_moving | (margin >= -rounding)).all() & rows.any()
    return SeparationCertificate(rows & holds, jnp.where(holds, direction / margin.max(), 0))
