"""The delta method for functions of the parameters, and comparisons between them."""

from typing import Any, NamedTuple

import numpy as np

from jaxglm.inference.combinations import compute_row_norms, get_directions
from jaxglm.inference.estimates import Estimates
from jaxglm.numerics.precision import get_namespace, is_traced
from jaxglm.numerics.types import BatchArray, BatchMatrix
from jaxglm.objective.solution import ALIASED, Status
from jaxglm.runtime import memory

COMPARISONS = ("difference", "ratio", "odds_ratio")


class Linearization(NamedTuple):
    """k estimates to first order. `value` is (..., k), and the others have one more axis."""

    value: BatchArray
    # Times its transpose, the covariance. NaN in a row that has no standard error.
    factor: BatchMatrix
    # The components along the directions that the data do not determine.
    aliased: BatchMatrix
    diverging: BatchMatrix

    @property
    def estimable(self) -> BatchArray:
        return ~(self.aliased != 0).any(-1) & ~get_namespace(self).isnan(self.value)

    @property
    def estimate(self) -> BatchArray:
        return get_namespace(self).where(self.estimable, self.value, np.nan)

    @property
    def se(self) -> BatchArray:
        xp = get_namespace(self)
        se = xp.where((self.diverging != 0).any(-1), np.inf, compute_row_norms(self.factor))
        return xp.where(self.estimable, se, np.nan)


def remove_rounding(components: Any, magnitudes: Any) -> BatchArray:
    tolerance = 1e-6 if components.dtype == np.float64 else 1e-4
    return get_namespace(components).where(abs(components) > tolerance * magnitudes, components, 0)


def may_have_status(fit: Estimates, parameter_status: int) -> bool:
    statuses = fit.solution.parameter_status
    return is_traced(statuses) or bool((statuses == parameter_status).any())


def project_jacobian(fit: Estimates, jacobian: Any, parameter_status: int) -> Any:
    """Its components along the directions that are ALIASED, or DIVERGING."""
    if not may_have_status(fit, parameter_status):
        return jacobian[..., :0]
    directions = get_directions(fit.solution, parameter_status)
    rows = jacobian[..., : directions.shape[-2]]
    return remove_rounding(rows @ directions, abs(rows) @ abs(directions))


def linearize(
    fit: Estimates,
    value: BatchArray,
    jacobian: BatchMatrix,
    diverging: Any,
    aliased: BatchMatrix | None = None,
    factor: BatchMatrix | None = None,
) -> Linearization:
    """Estimates with this Jacobian in the coefficients and the auxiliary predictors.

    `diverging` has their derivatives along each diverging direction, per unit of eta. `aliased`
    and `factor` replace those that follow from the Jacobian.
    """
    xp, fitted_factor = get_namespace(value, fit.solution), fit.covariance_factor
    has_se, status = fit.has_standard_error[..., None, :], fit.solution.status[..., None]
    lacks_se = ((jacobian[..., : has_se.shape[-1]] != 0) & ~has_se).any(-1) | ~has_se.any(-1)
    if factor is None:
        # A parameter at its limit has no variance, and may have no finite derivative.
        is_free = (fitted_factor != 0).any(-1)[..., None, :]
        factor = xp.where(is_free, jacobian, 0) @ fitted_factor
    factor = factor if factor.shape[-1] else xp.zeros_like(value[..., None])
    if diverging.shape[-1]:
        # Rows that have reached their limit change an average only if it has no others.
        se = compute_row_norms(factor)[..., None]
        is_material = abs(diverging) > (1e-5 if se.dtype == np.float64 else 1e-3) * se
        is_saturated = (jacobian == 0).all(-1) & (status == Status.SEPARATED)
        diverging = xp.where(is_material, diverging, is_saturated[..., None])
        diverging = xp.where(has_se.any(-1, keepdims=True), diverging, 0)
    return Linearization(
        xp.where(status == Status.INVALID_INPUT, np.nan, value),
        xp.where(lacks_se[..., None], np.nan, factor),
        project_jacobian(fit, jacobian, ALIASED) if aliased is None else aliased,
        diverging,
    )


def _transform(estimates: Linearization, comparison: str) -> Linearization:
    """To the scale on which the comparison is a difference."""
    if comparison == "difference":
        return estimates
    xp, (value, *derivatives) = get_namespace(estimates), estimates
    is_odds = comparison == "odds_ratio"
    known = np.zeros(0) if is_traced(value) else value[estimates.estimable]
    if known.size and not ((known >= 0) & (known <= (1 if is_odds else np.inf))).any():
        rule = "between 0 and 1" if is_odds else "positive"
        raise ValueError(f'comparison="{comparison}" needs means that are {rule}, not {known[0]:g}')
    complement = 1 - value if is_odds else 1
    derivative = (1 / (value * complement))[..., None]
    return Linearization(xp.log(value / complement), *(derivative * x for x in derivatives))


def compare_entries(
    estimates: Linearization, first: np.ndarray, second: np.ndarray, comparison: str
) -> Linearization:
    """The differences, log ratios or log odds ratios of the entries `first` to those `second`.

    Where `second` is -1, the entry of `first` is left as it is.
    """
    xp, estimates = get_namespace(estimates), _transform(estimates, comparison)
    byte_count = 3 * len(first) * sum(x.size for x in estimates) * 8 / estimates.value.shape[-1]
    memory.check_available(byte_count, f"{len(first):,} comparisons", "compare fewer levels")

    def select_pairs(values: Any) -> tuple[Any, Any]:
        return values[..., first, :], xp.where(second[:, None] < 0, 0, values[..., second, :])

    value, factor, *directions = map(select_pairs, (estimates.value[..., None], *estimates[1:]))
    return Linearization(
        xp.subtract(*value)[..., 0],
        xp.subtract(*factor),
        *(remove_rounding(a - b, abs(a) + abs(b)) for a, b in directions),
    )
