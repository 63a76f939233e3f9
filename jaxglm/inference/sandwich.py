"""Sandwich covariances of one model, with the conventions of R's sandwich package.

The basis makes the information the identity, so the bread loses no precision.
"""

import functools
from collections.abc import Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax import lax

from jaxglm.designs.base import AbstractMatrixDesign
from jaxglm.designs.dense import DenseDesign
from jaxglm.designs.stacked import StackedDesign
from jaxglm.inference import diagnostics
from jaxglm.inference.combinations import get_directions
from jaxglm.inference.fitted import Fitted
from jaxglm.inference.rows import resize_rows
from jaxglm.numerics.lapack import serialize_vmap
from jaxglm.numerics.types import (
    Count,
    Matrix,
    ParameterMatrix,
    ParameterVector,
    RowCodes,
    RowVector,
    Scalar,
)
from jaxglm.objective.model import Model
from jaxglm.objective.solution import ALIASED, FREE, Solution

KINDS = ("HC0", "HC1", "HC2", "HC3")


def compute_robust_factor(
    model: Model,
    solution: Solution,
    clusters: Sequence[RowCodes],
    *,
    kind: str,
    code_bound: int,
    signs: tuple[int, ...],
) -> tuple[ParameterMatrix, Scalar | None]:
    """A factor of the covariance, and the smallest number of clusters, if there are any.

    The factor has rows of NaN where the residuals cannot estimate it. The meat is a sum over the
    groupings in `clusters`, with `signs`. Their codes are below `code_bound`.
    """
    fitted, p = Fitted(model, solution), len(solution.coef)
    problem, names = fitted.problem, fitted.problem.auxiliary_names
    bread = jnp.where(solution.parameter_status == FREE, solution.covariance_factor, 0)
    Z = fitted.all_rows.design @ bread[:p]
    predictor_count = problem.predictor_count
    parts = problem.compute_row_gradients(fitted.eta, fitted.auxiliary_eta)
    parts = [problem.mask_rows(problem.weights * part) for part in parts]
    score, auxiliary_rows, mu_width = (
        jnp.concatenate(parts[:predictor_count]),
        parts[predictor_count:],
        p,
    )
    if predictor_count > 1:
        Z, score = cast(StackedDesign, Z).sum_predictors(score), jnp.ones_like(problem.y)
        mu_width = sum(stop for _, start, stop in problem.density.predictors if start == 0)
    # A row's scores are score * Z + auxiliary_scores.T @ bread[p:].
    auxiliary_scores = jnp.array(auxiliary_rows, Z.dtype).reshape(len(names), len(score))
    n = solution.n_obs
    df_resid = n - (solution.parameter_status[:mu_width] != ALIASED).sum()
    df_resid -= problem.density.threshold_count
    df_resid = jnp.where(df_resid > 0, df_resid, jnp.nan)
    degenerate, scale = jnp.zeros_like(bread[0]), 1 + 0 * df_resid
    cluster_count = None
    if not clusters:
        row_weights = problem.frequency
        if kind in ("HC2", "HC3"):
            remaining, degenerate = _compute_leverage_complement(fitted, Z)
            row_weights /= remaining if kind == "HC2" else remaining**2
        meat = Z.gram(row_weights * score**2)
        if names:
            weighted = row_weights * score
            cross = bread[p:].T @ jax.vmap(lambda part: (weighted * part) @ Z)(auxiliary_scores)
            auxiliary_gram = DenseDesign(auxiliary_scores.T).gram(row_weights)
            meat += cross + cross.T + bread[p:].T @ auxiliary_gram @ bread[p:]
        scale *= n / df_resid if kind == "HC1" else 1
    else:
        meat, counts = 0, []
        for sign, codes in zip(signs, clusters, strict=True):
            codes = resize_rows(codes, len(score))
            # A traced call cannot raise for a missing label.
            scale = jnp.where(((codes < 0) & fitted.all_rows.active).any(), jnp.nan, scale)
            codes = jnp.maximum(codes, 0)
            sum_clusters = functools.partial(
                jax.ops.segment_sum, segment_ids=codes, num_segments=code_bound
            )
            sums = Z.sum_groups(problem.frequency * score, codes, code_bound)
            sums += sum_clusters((problem.frequency * auxiliary_scores).T) @ bread[p:]
            count = (sum_clusters(fitted.all_rows.frequency) > 0).sum().astype(Z.dtype)
            counts.append(count)
            if kind in ("HC2", "HC3"):
                correction, direction = _compute_cluster_correction(
                    fitted, Z, score, sum_clusters, kind
                )
                sums, degenerate = sums + correction, degenerate + direction
            else:
                sums *= jnp.sqrt(count / jnp.maximum(count - 1, 1))
            meat += sign * (sums.T @ sums)
        cluster_count = jnp.stack(counts).min()
        scale = jnp.where(cluster_count > 1, scale, jnp.nan)
        scale *= (n - 1) / df_resid if kind == "HC1" else 1
        meat = _clip_eigenvalues(meat) if len(clusters) > 1 else meat
    factor = bread @ _factor_semidefinite(meat) * jnp.sqrt(jnp.nan_to_num(scale, nan=1))
    tolerance = jnp.finfo(Z.dtype).eps ** 0.4 * (jnp.abs(bread).sum(-1) * jnp.abs(degenerate).max())
    is_unknown = (jnp.abs(bread @ degenerate) > tolerance) | jnp.isnan(scale)
    return jnp.where(is_unknown[:, None], jnp.nan, factor), cluster_count


def _decompose_symmetric(matrix: Matrix) -> tuple[jax.Array, Matrix]:
    return serialize_vmap(lambda x: tuple(jnp.linalg.eigh(x)))(matrix)


def _clip_eigenvalues(meat: ParameterMatrix) -> ParameterMatrix:
    """The nearest positive semidefinite matrix, which a multi-way sum need not be."""
    values, vectors = _decompose_symmetric(lax.stop_gradient(meat))
    return meat - (vectors * jnp.minimum(values, 0)) @ vectors.T


def _build_generic_multipliers(shape: tuple[int, ...], like: jax.Array) -> jax.Array:
    """Multipliers with which directions do not cancel."""
    return 2 + jnp.cos(jnp.arange(jnp.empty(shape).size, dtype=like.dtype)).reshape(shape)


def _compute_leverage_complement(
    fitted: Fitted, Z: AbstractMatrixDesign
) -> tuple[RowVector, ParameterVector]:
    """One minus each leverage, and a direction that the rows of leverage one determine alone."""
    if fitted.problem.predictor_count > 1:
        leverage = diagnostics.compute_influence(fitted).leverage
        is_mu = jnp.arange(len(fitted.eta)) < len(leverage)
        weight, design = jnp.ones_like(leverage), cast(StackedDesign, fitted.all_rows.design)
        Z = design.sum_predictors(is_mu.astype(Z.dtype)) @ get_directions(fitted.solution, FREE)
    else:
        weight = diagnostics.compute_fisher_weight(fitted)
        whitened = Z if fitted.problem.is_concave else diagnostics.whiten_design(fitted, weight)
        leverage = diagnostics.compute_hat_values(fitted, whitened, weight)
    is_exact = diagnostics.has_unit_leverage(leverage)
    multipliers = _build_generic_multipliers(leverage.shape, leverage)
    influence = lax.stop_gradient(jnp.where(is_exact, jnp.sqrt(weight) * multipliers, 0))
    return jnp.where(is_exact, 1, 1 - leverage), influence @ Z


def _compute_cluster_correction(
    fitted: Fitted,
    Z: AbstractMatrixDesign,
    score: RowVector,
    sum_clusters: functools.partial,
    kind: str,
) -> tuple[Matrix, ParameterVector]:
    """What a power of (I - H) for its rows adds to each cluster's score, by p x p algebra."""
    weight, frequency = diagnostics.compute_fisher_weight(fitted), fitted.problem.frequency
    whitened, dense = (x.to_dense() for x in (diagnostics.whiten_design(fitted, weight), Z))
    grams = sum_clusters(weight[:, None, None] * whitened[:, :, None] * whitened[:, None])
    eigenvalues, eigenvectors = jax.vmap(_decompose_symmetric)(grams)
    is_exact = diagnostics.has_unit_leverage(eigenvalues)
    remaining = jnp.where(is_exact, 1, 1 - eigenvalues)
    multiplier = 1 / (remaining if kind == "HC3" else remaining + jnp.sqrt(remaining))
    sums = sum_clusters((weight * score)[:, None] * whitened)
    rotated = multiplier * jnp.einsum("gij,gi->gj", eigenvectors, sums)
    influence = jnp.einsum("gij,gj->gi", eigenvectors, jnp.where(is_exact, 0, rotated))
    extra = frequency * (whitened * influence[sum_clusters.keywords["segment_ids"]]).sum(-1)
    multipliers = is_exact * _build_generic_multipliers(is_exact.shape, dense)
    degenerate = weight * (whitened @ jnp.einsum("gij,gj->i", eigenvectors, multipliers))
    return sum_clusters(extra[:, None] * dense), lax.stop_gradient(degenerate @ dense)


def _factor_semidefinite(matrix: ParameterMatrix) -> ParameterMatrix:
    """Cholesky's factor, with a column of zeros wherever the pivot vanishes."""
    index, min_pivot = jnp.arange(len(matrix)), 64 * jnp.finfo(matrix.dtype).eps * jnp.diag(matrix)

    def eliminate_column(
        remainder: ParameterMatrix, j: Count
    ) -> tuple[ParameterMatrix, ParameterVector]:
        is_zero = remainder[j, j] <= min_pivot[j]
        column = remainder[j] * lax.rsqrt(jnp.where(is_zero, 1, remainder[j, j]))
        column = jnp.where(is_zero | (index < j), 0, column)
        return remainder - column[:, None] * column, column

    return lax.scan(eliminate_column, matrix, index)[1].T
