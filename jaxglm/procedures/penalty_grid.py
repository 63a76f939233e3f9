"""A grid of penalty strengths, from the score and the information of the null model."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxglm.api.result import Fit
from jaxglm.inference.coefficient_index import locate_coefficients
from jaxglm.inference.fitted import Fitted
from jaxglm.numerics.types import ColumnVector
from jaxglm.objective.model import Model
from jaxglm.objective.penalty import compute_column_variances
from jaxglm.objective.problem import Problem
from jaxglm.objective.solution import Solution, Status

# At this alpha only the unpenalised columns are fitted. Times the total weight, it fits float32.
NULL_ALPHA = 1e25
_ALPHA_COUNT = 100
# Ridge sets nothing to zero, so its grid starts where the penalty is this times the information.
_MAX_RIDGE_RATIO = 1e3


def build_alpha_grid(null: Fit) -> np.ndarray:
    """Decreasing alphas, equally spaced in their logarithm, given the fit at `NULL_ALPHA`.

    With an L1 term, the first is the smallest at which all penalised coefficients are zero. The
    last is set by the most heavily penalised column, so that any column can enter.
    """
    if null.status > Status.SEPARATED:
        raise ValueError(
            "a grid of alphas needs the fit of the unpenalised columns alone, which did not "
            "converge; pass the alphas"
        )
    terms = null.batch.map(_compute_column_terms, null.solution)
    score, information, deviation, l1, l2 = terms = np.asarray(terms, float)
    if not (is_used := (l1 + l2 > 0) & (deviation > 0) & (information > 0)).any():
        raise ValueError("there is no alpha to choose: no column that varies is penalised")
    score, information, deviation, l1, l2 = terms[:, is_used]
    lowest = np.inf
    if l2.all():
        highest, lowest = _MAX_RIDGE_RATIO * (information / l2).max(), (information / l2).min()
    if l1.all():
        # The margin covers the tolerance of the null fit.
        highest = (abs(score) / l1).max() * (1 + 1e-7)
        lowest = min(lowest, (abs(score) / deviation).max() * (deviation / l1).min())
    if not highest > 0:
        raise ValueError("there is no alpha to choose: the unpenalised columns fit y exactly")
    ratio = 1e-4 if null.n_obs > len(score) else 1e-2
    return np.geomspace(highest, ratio * min(lowest, highest), _ALPHA_COUNT)


def _compute_column_terms(model: Model, solution: Solution) -> tuple[ColumnVector, ...]:
    """Each column's score, centred information, standard deviation, and L1 and L2 at alpha 1."""
    fitted = Fitted(model, solution)
    problem, X = fitted.all_rows, fitted.all_rows.design
    rows = problem.differentiate(fitted.eta, fitted.auxiliary_eta)
    deviation = jnp.sqrt(compute_column_variances(X, problem.effective_weight))
    deviation = jnp.where(problem.find_constant_columns(), 0, deviation)
    predictors, _ = locate_coefficients(model.family, model.X.shape[-1])
    information = deviation**2 * rows.scoring_weight.reshape(-1, len(model.y)).sum(1)[predictors]
    unit_penalty: Any = dataclasses.replace(model.penalty, alpha=1)  # type: ignore[type-var]
    l1, l2 = Problem(model.replace(penalty=unit_penalty)).shrinkage  # type: ignore[misc]
    return rows.score @ X, information, deviation, 0 * l2 if l1 is None else l1, l2
