"""`Fit.robust`: argument validation around the sandwich covariance."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxglm.execution.task import Task
from jaxglm.inference import sandwich
from jaxglm.inference.clusters import intersect_clusters, read_codes, require_labels
from jaxglm.inference.estimates import Estimates
from jaxglm.inference.hypotheses import check_choice
from jaxglm.numerics.precision import get_namespace, is_traced
from jaxglm.numerics.types import BatchRows
from jaxglm.validation import arrays

# Multi-way clustering takes a pass over the data for each subset of the variables.
_MAX_CLUSTER_VARIABLES = 4


def with_robust_covariance[FitT: Estimates](fit: FitT, kind: str | None, clusters: Any) -> FitT:
    if clusters is None:
        return apply_sandwich(fit, kind, [])
    return apply_sandwich(fit, kind, read_clusters(fit, clusters, fit.batch.n_rows))


def read_clusters(fit: Estimates, clusters: Any, row_count: int) -> list[BatchRows]:
    """The codes, (..., n), of each variable to cluster by."""
    variables = _split_variables(fit, clusters, row_count)
    if len(variables) > _MAX_CLUSTER_VARIABLES:
        raise ValueError(
            f"clusters has {len(variables)} variables; at most {_MAX_CLUSTER_VARIABLES} are allowed"
        )
    all_codes = [read_codes("clusters", x, fit.axis_labels, row_count) for x in variables]
    for codes in all_codes:
        shapes = {"the fit": fit.shape, "clusters": codes.shape[:-1]}
        if arrays.broadcast_batch_shapes(shapes) != fit.shape:
            shape = (*fit.shape, row_count)
            raise ValueError(f"clusters must broadcast to the shape {shape}, not {codes.shape}")
        if not is_traced((codes, fit.solution)):
            require_labels("clusters", codes, fit.compute_active_rows)
        if not is_traced(codes) and not ((codes != codes.max(-1)[..., None]) & (codes >= 0)).any():
            raise ValueError("clusters has only one label; at least two are needed")
    return all_codes


def _split_variables(fit: Estimates, clusters: Any, row_count: int) -> Sequence[Any]:
    """Several variables are a list of names or Series, or a frame with a column for each."""

    def is_variable(entry: Any) -> bool:
        if isinstance(entry, str):
            return fit.axis_labels.table is not None
        # For a batch, a list of arrays has one for each model.
        return hasattr(entry, "name") if fit.shape else np.ndim(entry) == 1

    if isinstance(clusters, list | tuple) and 0 < len(clusters) != row_count:
        return clusters if all(map(is_variable, clusters)) else [clusters]
    # A wider frame has a row per model and a column per row.
    names = getattr(clusters, "columns", ())
    if 0 < len(names) <= min(row_count - 1, _MAX_CLUSTER_VARIABLES):
        return [clusters[name] for name in names]
    return [clusters]


def apply_sandwich[FitT: Estimates](
    fit: FitT, kind: str | None, variables: Sequence[BatchRows]
) -> FitT:
    """The fit with a sandwich covariance, clustered by each array of codes in `variables`."""
    kind = kind if kind is not None else "HC1" if variables else "HC3"
    check_choice("kind", kind, sandwich.KINDS)
    fit.require_covariance("a robust covariance")
    if fit.moderation is not None:
        raise ValueError(
            "a robust covariance comes from each model's own residuals, and would discard the "
            "moderated dispersion; fit without moderate=True"
        )
    data, (all_codes, signs) = fit.batch, intersect_clusters(variables)
    code_bound = 0
    if variables:
        all_codes = [x[(None,) * (len(fit.shape) + 1 - x.ndim)] for x in all_codes]
        code_bound = data.n_rows
        if get_namespace(all_codes) is np:
            # Rounded up, so that similar jobs share compiled code.
            code_bound = 1 << max(int(codes.max(initial=0)) for codes in all_codes).bit_length()
        if kind in ("HC2", "HC3") and fit.family.density.varying_names:
            raise ValueError(f'{kind} with clusters needs a model with one predictor; use "HC1"')
        if kind in ("HC2", "HC3"):
            byte_count = 8 * (data.n_rows + 3 * code_bound) * fit.column_count**2
            data.require_memory(byte_count, f"{kind} with clusters", 'use kind="HC1"')
    task = Task.of(sandwich.compute_robust_factor, kind=kind, code_bound=code_bound, signs=signs)
    factor, cluster_count = data.map(task, fit.solution, all_codes)
    name = f"clustered {kind}" if variables else kind
    return dataclasses.replace(
        fit, robust_factor=factor, robust_kind=name, cluster_count=cluster_count
    )
