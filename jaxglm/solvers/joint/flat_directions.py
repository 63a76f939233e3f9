"""Directions in which the likelihood is constant, or rises for ever: aliasing and divergence."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxglm.designs.basis import find_basis
from jaxglm.designs.dense import DenseDesign
from jaxglm.numerics.lapack import serialize_vmap
from jaxglm.numerics.linalg import compute_inverse_factor, mask_with_identity
from jaxglm.numerics.types import Flag, ParameterMask, ParameterMatrix, ParameterVector
from jaxglm.solvers.joint.trust_region import Evaluation, Objective


class FlatSpace(NamedTuple):
    # The parameters whose removal leaves no flat direction, and for each its direction.
    is_pivot: ParameterMask
    directions: ParameterMatrix

    def merge(self, other: "FlatSpace") -> "FlatSpace":
        return FlatSpace(self.is_pivot | other.is_pivot, self.directions + other.directions)

    def project(self, metric: ParameterMatrix, vector: ParameterVector) -> ParameterVector:
        weighted = self.directions.T @ metric
        factor = compute_inverse_factor(
            mask_with_identity(weighted @ self.directions, self.is_pivot)
        )
        return self.directions @ (factor @ (factor.T @ (weighted @ vector)))

    def convert(self, transform: ParameterMatrix, metric: ParameterMatrix) -> ParameterMatrix:
        """The directions times `transform`, each 1 at its own pivot and 0 at the others."""
        inverse = _invert(mask_with_identity(transform @ self.directions, self.is_pivot))
        coordinates = jnp.where(self.is_pivot, self.directions @ inverse, 0)
        directions, diagonal = transform @ coordinates, jnp.diag(metric)
        # Entries that are only noise would mark unrelated coefficients as undetermined.
        scale = jnp.sqrt(jnp.where(diagonal > 0, diagonal, 1))
        lengths = jnp.linalg.norm(coordinates * scale[:, None], axis=0)
        noise = jnp.finfo(scale.dtype).eps ** 0.35 * jnp.linalg.norm(transform / scale, axis=1)
        directions = jnp.where(jnp.abs(directions) > noise[:, None] * lengths, directions, 0)
        identity = jnp.diag(self.is_pivot.astype(scale.dtype))
        return jnp.where(self.is_pivot[:, None], identity, directions)


_invert = serialize_vmap(jnp.linalg.inv)


def find_flat_space(
    objective: Objective, at: Evaluation, min_curvature: jax.Array | float
) -> FlatSpace:
    """Where the information is below `min_curvature` times the metric, or is rounding.

    The design's columns are orthonormal. Coefficients become pivots before auxiliary parameters.
    """
    diagonal, shift = jnp.diag(at.metric), len(at.point) - objective.p
    is_candidate = objective.is_free & ~objective.is_penalised & (diagonal > 0)
    scale = jnp.where(is_candidate, jax.lax.rsqrt(diagonal), 1)
    matrix = mask_with_identity(at.information * scale[:, None] * scale, is_candidate)
    limit = jnp.maximum(min_curvature, 30 * objective.compute_rounding(at) * scale**2)
    matrix, limit = jnp.roll(matrix, shift, (0, 1)), jnp.roll(limit, shift)
    norms = jnp.linalg.norm(matrix, axis=0)
    precision = jnp.broadcast_to(limit / jnp.where(norms > 0, norms, 1), matrix.shape)
    basis = find_basis(DenseDesign(jnp.where(norms > limit, matrix, 0)), precision)
    directions = jnp.roll(basis.null_space, -shift, (0, 1)) * scale[:, None] / scale
    return FlatSpace(jnp.roll(~basis.is_independent, -shift), directions)


class Certificate(NamedTuple):
    # The likelihood has reached its supremum along the ray, so the point stands for the limit.
    is_limit: Flag
    # No row's likelihood falls along the ray, or along its part in the coefficients of mu.
    is_separated: Flag


def certify_divergence(
    objective: Objective, point: ParameterVector, ray: ParameterVector
) -> Certificate:
    """Check each row's log-likelihood before and beyond `point`, which lies far along `ray`."""
    problem, n = objective.problem, len(objective.problem.y)
    eta, auxiliary_eta = objective.compute_etas(point)
    change, auxiliary_change = jax.jvp(objective.compute_etas, (point,), (ray,))[1]
    mu_count = problem.predictor_count if problem.density.class_count else 1
    mu_change = jnp.where(jnp.arange(len(eta)) < mu_count * n, change, 0)

    def compute_rows(lengths: jax.Array) -> jax.Array:
        moved = eta + lengths[0] * change + lengths[1] * mu_change
        auxiliary_moved = auxiliary_eta + lengths[0] * auxiliary_change
        return problem.map_rows(problem.density.evaluate_at_eta, moved, auxiliary_moved)

    lengths = jnp.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]], problem.dtype)
    rows = jax.lax.map(compute_rows, lengths)
    changes, tolerance = problem.mask_rows(rows[1:] - rows[0]), problem.eps**0.25
    is_limit = problem.effective_weight @ changes[0] > -tolerance * objective.row_weight
    # Where each row gains going forward and none going back, as with a limit of probability one.
    is_monotone = (changes[::2] > -tolerance).all(-1) & ~(changes[1::2] > tolerance).any(-1)
    is_monotone &= (~(changes[1::2] > -tolerance)).any(-1)
    # A parameter that only falls to its lower limit, as without excess zeros, is on a boundary.
    moves_mu = jnp.abs(problem.mask_rows(mu_change)).max() > 1
    rises = problem.mask_rows(change).max() > 1
    is_separated = is_monotone[1] & moves_mu | is_monotone[0] & (moves_mu | rises)
    if problem.has_only_classes:
        # A concave likelihood that does not fall along a ray has no finite maximum.
        is_separated = moves_mu
    return Certificate(is_limit, is_separated)
