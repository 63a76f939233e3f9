"""Check that a fit is a special case of one with absorbed effects."""

from typing import Any

import numpy as np

from jaxglm.api.result import Fit
from jaxglm.engine.absorbed.mapping import add_batch_axes, map_on_host
from jaxglm.engine.absorbed.solver import mask_design
from jaxglm.engine.absorbed.subspace import Subspace
from jaxglm.inference.nesting import suggest_aic
from jaxglm.numerics.types import BatchArray, RowVector
from jaxglm.objective.model import Model
from jaxglm.objective.problem import Problem
from jaxglm.objective.solution import Status


def _get_responses(model: Model) -> tuple[RowVector, RowVector]:
    problem = Problem(model)
    return problem.mask_rows(problem.y), problem.effective_weight


def count_extra_effects(reduced: Any, full: Any, shape: tuple[int, ...], test: str) -> BatchArray:
    """How many more effects `full` has than `reduced`, or a ValueError if they are not nested."""
    if not hasattr(full, "absorbed"):
        raise ValueError("reduced has absorbed effects, so full must absorb them too")
    if test == "score":
        raise ValueError('fits with absorbed effects can be compared by test="lr" or "F"')
    if getattr(reduced, "groups", None) is not None or reduced.family.density.varying_names:
        raise ValueError("a fit with by= or several predictors is not nested in absorbed effects")
    inner, outer = (_get_conditional_fit(x).batch.map_rows(_get_responses) for x in (reduced, full))
    is_solved = (reduced.status <= Status.SEPARATED) & (full.status <= Status.SEPARATED)
    if inner[0].shape[-1] != outer[0].shape[-1] or not all(
        (np.isclose(a, b, 1e-6, 0).all(-1) | ~is_solved).all()
        for a, b in zip(inner, outer, strict=True)
    ):
        raise ValueError(
            "the models must have the same y, weights and rows, in the same order; if a column has "
            "missing values, leave those rows out of both"
        )
    panel = full.get_panel()

    def is_in_span(eta: np.ndarray, model: Model, mask: np.ndarray, is_solved: bool) -> bool:
        if not (is_solved and mask.any()):
            return True
        # The reduced estimate is a generic point of its model.
        rows = np.where(mask, eta - (0 if model.offset is None else model.offset), 0)
        space = Subspace(mask_design(model.X, mask), panel.design, mask.astype(float))
        residuals = (rows - space.matvec(space.project(rows)))[mask]
        return bool(
            np.abs(residuals).max() <= 1e-6 * np.ptp(rows[mask]) + 1e-9 * np.abs(eta[mask]).max()
        )

    eta = add_batch_axes(reduced.predict(scale="link"), len(shape) - len(reduced.shape))
    rows = add_batch_axes(
        (full.get_data().model, panel.rows.is_fitted), len(shape) - len(full.shape)
    )
    if not map_on_host(is_in_span, shape, eta, *rows, is_solved).all():
        raise ValueError(
            "the reduced model is not nested in the full one, which cannot express its linear "
            f"predictor; the order is (reduced, full){suggest_aic(reduced, full)}"
        )
    return full.effect_count - getattr(reduced, "effect_count", 0)


def _get_conditional_fit(fit: Fit) -> Fit:
    """A fit with the same likelihood, whose `batch` can be read."""
    return getattr(fit, "conditional_fit", fit)
