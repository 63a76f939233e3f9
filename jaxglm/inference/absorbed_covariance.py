"""Covariances of one model with absorbed factors, from each row's influence on the estimates."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy.linalg

from jaxglm.designs.grouped import GroupedDesign, build_indicator
from jaxglm.designs.grouped_gram import GroupedGram
from jaxglm.engine.absorbed.rows import RowBlocks
from jaxglm.engine.absorbed.solver import (
    AUXILIARY,
    SEPARATED,
    FittedRows,
    mask_design,
    reorder_rows,
)
from jaxglm.engine.absorbed.subspace import compute_gram
from jaxglm.objective.model import Model
from jaxglm.objective.solution import ALIASED, FREE, Solution, Status


def compute_covariance_factor(
    model: Model,
    solution: Solution,
    fitted: FittedRows,
    df_resid: Any,
    variance_factor: float,
    clusters: Sequence[np.ndarray],
    row_gradients: np.ndarray,
    *,
    design: GroupedDesign,
    observed: bool,
    kind: str | None,
    signs: tuple[int, ...],
) -> tuple[np.ndarray, float]:
    """A covariance factor, and the smallest number of clusters.

    It is for the coefficients, the auxiliary predictors, and the m sums of the rows' effects with
    the weights `row_gradients`, (m, n). `kind` is None for the model's own covariance. `clusters`
    and `signs` are from `intersect_clusters`.
    """
    if design.sorting:
        order, design = design.sorting
        model, per_row = reorder_rows(model, order), (fitted, clusters, row_gradients)
        fitted, clusters, row_gradients = jax.tree.map(lambda x: x.take(order, -1), per_row)
    p, size, m = len(solution.coef), len(solution.parameter_status), len(row_gradients)
    mask = fitted.is_fitted
    if solution.status > Status.SEPARATED or not mask.any():
        return np.full((size + m,) * 2, np.nan), np.nan
    rows = RowBlocks(model, mask, fitted.roles == AUXILIARY)
    point = np.nan_to_num(fitted.eta), solution.auxiliary_eta
    terms = rows.compute_terms(*point, False)
    information = (
        terms.information if rows.is_concave else rows.compute_information(*point, observed)
    )
    score, weight, cross = (np.asarray(x) for x in (terms.score, *information[:2]))
    # In these coordinates the information is the identity, so the bread loses no precision.
    bread = np.where(solution.parameter_status == FREE, solution.covariance_factor, 0)
    Z, gram = mask_design(model.X, mask) @ bread[:p], GroupedGram(design, weight)
    sums = design.cross_gram(Z, weight)
    for row, direction in zip(cross, bread[p:], strict=True):
        sums += design.rmatvec(row)[:, None] * direction
    # A separated row with other columns has a gradient too, if fitted rows determine its effects.
    has_effects = design.matvec((design.rmatvec(mask.astype(float)) == 0).astype(float)) == 0
    is_averaged = mask | (has_effects & (fitted.roles == SEPARATED))
    gradient_sums = [design.rmatvec(np.where(is_averaged, x, 0)) for x in row_gradients]
    effects, explained = gram.solve(np.column_stack([sums, *gradient_sums]), 1e-9)
    scales = np.sqrt(np.diag(explained)[size:])
    scales = np.where(scales > 0, scales, 1)
    outer = np.block([[bread, np.zeros((size, m))], [-explained[size:, :size], np.diag(scales)]])
    if kind is None:
        meat = scipy.linalg.block_diag(
            np.eye(size), explained[size:, size:] / np.outer(scales, scales)
        )
        return outer @ _factor_semidefinite(meat) * np.sqrt(variance_factor), np.nan

    # A row's influence is its score times `influence`, plus that through its auxiliary scores.
    influence = design.matvec(
        np.multiply(effects, np.append(-np.ones(size), 1 / scales), order="C")
    )
    influence[:, :size] += Z
    if size > p:
        influence *= score[:, None]
        influence[:, :size] += rows.compute_auxiliary_scores(*point).T @ bread[p:]
        score = np.ones(len(score))
    n, cluster_count = solution.n_obs, np.nan
    if not clusters:
        # `score` includes the frequency.
        squares = score**2 / np.where(rows.frequency > 0, rows.frequency, 1)
        meat, scale = compute_gram(influence.T, squares), n / df_resid
    else:
        is_counted = fitted.roles >= SEPARATED
        meat, cluster_count = _sum_clusters(influence, score, is_counted, clusters, signs)
        # The v variables come first among their 2 ** v - 1 intersections.
        variables = clusters[: (len(clusters) + 1).bit_length() - 1]
        rank = (solution.parameter_status[:p] != ALIASED).sum()
        df_resid = n - rank - _count_unnested_effects(design, is_counted, variables)
        scale = (n - 1) / df_resid
    if not (df_resid > 0 and np.isfinite(meat).all()):
        return np.full((size + m,) * 2, np.nan), cluster_count
    return outer @ _factor_semidefinite(meat * (scale if kind == "HC1" else 1)), cluster_count


def _sum_clusters(
    influence: np.ndarray,
    weight: np.ndarray,
    is_counted: np.ndarray,
    clusters: Sequence[np.ndarray],
    signs: tuple[int, ...],
) -> tuple[Any, float]:
    """The meat, and the smallest number of clusters."""
    meat, counts = 0, []
    for sign, codes in zip(signs, clusters, strict=True):
        codes = np.maximum(codes, 0)
        sums = build_indicator(codes, codes.max() + 1, weight) @ influence
        counts.append(np.float64(np.count_nonzero(np.bincount(codes[is_counted]))))
        meat += sign * counts[-1] / (counts[-1] - 1) * (sums.T @ sums)
    return meat, min(counts)


def _count_unnested_effects(
    design: GroupedDesign, mask: np.ndarray, variables: Sequence[np.ndarray]
) -> int:
    """As fixest counts: an intercept, and the other levels of factors not nested in clusters."""
    count, variables = 1, [x[mask] for x in variables]
    for codes, size in zip(design.codes, design.sizes, strict=True):
        codes, is_nested = codes[mask], False
        for clusters in variables:
            cluster_of_level = np.full(size, -1)
            cluster_of_level[codes] = clusters
            is_nested |= np.array_equal(cluster_of_level[codes], clusters)
        count += 0 if is_nested else int(np.count_nonzero(cluster_of_level >= 0)) - 1
    return count


def _factor_semidefinite(matrix: np.ndarray) -> np.ndarray:
    """A factor of the nearest positive semidefinite matrix, whose rank is not rounding."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(np.where(values > 1e-14 * values.max(initial=0), values, 0))
