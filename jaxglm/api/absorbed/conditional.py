"""An ordinary Fit that holds a linear predictor fixed, for the members that need no more."""

import dataclasses
from typing import Any

import numpy as np

from jaxglm.api.result import Fit
from jaxglm.engine.absorbed.solver import DROPPED, SEPARATED, FittedRows
from jaxglm.engine.gathering import build_batch
from jaxglm.objective.model import Model
from jaxglm.objective.solution import DIVERGING


def condition_on(fit: Fit, model: Model, solution: Any, rows: FittedRows) -> Fit:
    """The offset is `rows.eta`. The one column diverges, and marks the rows at their limit."""
    shape, k = solution.status.shape, solution.auxiliary_eta.shape[-1]
    statuses = solution.parameter_status[..., solution.coef.shape[-1] :]
    solution = solution._replace(
        coef=np.zeros((*shape, 1)),
        parameter_status=np.insert(statuses, 0, DIVERGING, -1),
        covariance_factor=np.tile(np.eye(1 + k), (*shape, 1, 1)),
        n_obs=solution.n_obs if model.frequency is None else np.asarray(model.frequency.sum(-1)),
    )
    X = np.broadcast_to((rows.roles == DROPPED) | (rows.roles == SEPARATED), rows.eta.shape)
    model = model.replace(X=X[..., None].astype(float), offset=rows.eta, drop_missing=False)
    data = dataclasses.replace(build_batch(model, np.dtype(float))[0], is_stored=False)
    return Fit(
        solution, model.family, data, settings=fit.settings, small_sample=fit.small_sample,
        has_offset=True, axis_labels=fit.axis_labels,
    )  # fmt: skip
