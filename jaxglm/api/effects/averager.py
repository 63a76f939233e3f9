"""The averages that effects are made of, for a fit of any kind, and their delta method."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxglm.api.effects.covariates import AbstractCovariates, Setting
from jaxglm.engine.absorbed.solver import DROPPED
from jaxglm.execution.task import Task
from jaxglm.inference.coefficient_index import locate_coefficients
from jaxglm.inference.combinations import get_directions
from jaxglm.inference.effects.averages import (
    Averages,
    Change,
    Quantity,
    average_rows,
)
from jaxglm.inference.effects.linearization import (
    Linearization,
    linearize,
    may_have_status,
    project_jacobian,
    remove_rounding,
)
from jaxglm.numerics.precision import get_namespace
from jaxglm.objective.solution import ALIASED, DIVERGING
from jaxglm.runtime import memory


def choose_quantity(covariates: AbstractCovariates) -> Quantity:
    target, layout = covariates.target, covariates.fit.layout
    indices = range(len(layout.predictor_classes)) if target.index is None else [target.index]
    return Quantity(target.traits, tuple(indices), target.link)


class Averager:
    """Averages over the groups of rows."""

    def __init__(self, covariates: AbstractCovariates, codes: Any, group_count: int) -> None:
        self.covariates, self.codes = covariates, codes
        self._options = {"quantity": choose_quantity(covariates), "group_count": group_count}
        self._options["has_row_gradients"] = covariates.is_absorbed
        # By setting: the average derivative in each eta, which all linear variables share.
        self._gradients: dict[Any, Averages] = {}

    def _average(
        self, change: Change, tangent: Change | None = None, is_gradient: bool = False
    ) -> Averages:
        task = Task.of(average_rows, is_gradient=is_gradient, **self._options)
        rows = self.codes, change.rows, tangent and tangent.rows
        return self.covariates.map_rows(task, rows, change.columns, tangent and tangent.columns)

    def average_means(self, settings: Sequence[Setting]) -> list[Averages]:
        return [self._average(change) for change in self.covariates.build_changes(settings)]

    def average_slope(self, name: str, setting: Setting) -> Averages:
        covariates, key = self.covariates, tuple(setting.values())
        tangent = covariates.build_tangent(name, setting)
        if jax.tree.leaves(tangent.rows):
            return self._average(next(covariates.build_changes([setting])), tangent)
        if key not in self._gradients:
            change = next(covariates.build_changes([setting]))
            self._gradients[key] = self._average(change, is_gradient=True)
        (gradient, jacobian), fit = self._gradients[key], covariates.fit
        # The product rule for gradient @ (directions @ coef), with a direction per predictor.
        predictors, columns = locate_coefficients(fit.family, covariates.column_count)
        directions = np.zeros((predictors[-1] + 1, jacobian.shape[-1]), gradient.dtype)
        directions[predictors, np.arange(len(columns))] = tangent.columns.constant[columns]
        coef = get_namespace(fit.solution).nan_to_num(fit.solution.coef)
        slopes = (coef @ directions[:, : len(columns)].T)[..., None, None, :]
        gradient = gradient.reshape(*gradient.shape[:-1], -1, len(directions))
        jacobian = jacobian.reshape(*gradient.shape, -1)
        return Averages(
            (slopes * gradient).sum(-1),
            (slopes[..., None] * jacobian).sum(-2) + gradient @ directions,
        )


def check_memory(covariates: AbstractCovariates, entry_count: int) -> None:
    fit = covariates.fit
    width = fit.solution.parameter_status.shape[-1] + covariates.row_count * covariates.is_absorbed
    memory.check_available(
        32 * entry_count * len(fit.classes or [0]) * math.prod(fit.shape) * width,
        f"the standard errors of {entry_count:,} averages per model",
        "ask for fewer levels or groups, or work on a slice of the batch",
    )


def compute_divergence(covariates: AbstractCovariates, jacobian: Any) -> Any:
    """The derivatives along the diverging directions, each scaled to move eta by at most one."""
    fit, xp = covariates.fit, get_namespace(jacobian)
    if not may_have_status(fit, DIVERGING):
        return jacobian[..., :0]
    _, columns = locate_coefficients(fit.family, covariates.column_count)
    max_abs = covariates.compute_means().max_abs[..., None, columns]
    lengths = max_abs @ xp.abs(get_directions(fit.solution, DIVERGING))
    return project_jacobian(fit, jacobian, DIVERGING) / xp.where(lengths > 0, lengths, 1)


def linearize_averages(covariates: AbstractCovariates, parts: Sequence[Averages]) -> Linearization:
    """The entries of the parts, one after another, by group and then by class."""
    fit, xp = covariates.fit, get_namespace(parts)
    value = xp.stack([part.value for part in parts], -3).reshape(*fit.shape, -1)
    jacobian = xp.stack([part.jacobian for part in parts], -4).reshape(*value.shape, -1)
    diverging = compute_divergence(covariates, jacobian)
    if not covariates.is_absorbed:
        return linearize(fit, value, jacobian, diverging)
    width, X = fit.solution.parameter_status.shape[-1], np.nan_to_num(covariates.batch.design)
    jacobian, rows, _ = np.split(np.nan_to_num(jacobian), [width, width + X.shape[-2]], -1)
    joint = fit.compute_joint_factor(rows)
    factor = jacobian @ joint[..., :width, :] + joint[..., width:, :]
    # Along an aliased direction the effects cancel the columns, so only changes to those count.
    change = remove_rounding(jacobian[..., : X.shape[-1]] - rows @ X, 1e-3 * abs(rows) @ abs(X))
    in_dropped_groups = rows @ (fit.panel.rows.roles == DROPPED)[..., None]
    diverging = np.concatenate([diverging, in_dropped_groups], -1)
    return linearize(
        fit, value, jacobian, diverging, project_jacobian(fit, change, ALIASED), factor
    )
