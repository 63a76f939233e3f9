"""Penalties on the coefficients, for `fit(..., penalty=)`.

Shrinkage minimises deviance / (2 sum w) + alpha sum_j f_j (r |b_j| + (1 - r) b_j ** 2 / 2), where
r is `l1_ratio` and f is `factors`: by default 0 for a constant column and 1 for the others.
`alpha` broadcasts against the batch axes. A dict or Series is aligned by its labels: `factors` to
the columns, and `alpha` and `l1_ratio` to labelled models.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxglm.numerics.precision import is_traced
from jaxglm.numerics.types import BatchArray
from jaxglm.objective.firth import Firth
from jaxglm.objective.penalty import ElasticNet
from jaxglm.validation.arrays import read_numbers
from jaxglm.validation.labels import convert_mapping

__all__ = ["ElasticNet", "Firth", "elastic_net", "firth", "lasso", "ridge"]


def _read_parameter(name: str, value: Any, maximum: float = np.inf) -> BatchArray:
    value = convert_mapping(value)
    array = read_numbers(name, value)
    if not is_traced(array):
        values = np.asarray(array, float)
        invalid = values[~(np.isfinite(values) & (values >= 0) & (values <= maximum))]
        if invalid.size:
            rule = "finite and not negative" if maximum == np.inf else f"from 0 to {maximum}"
            raise ValueError(f"{name} must be {rule}, not {invalid[0]}")
    if hasattr(value, "iloc"):
        # The fit aligns it.
        return value.copy()
    return array if isinstance(array, jax.Array) else array.astype(float)


def elastic_net(
    alpha: Any = None, l1_ratio: Any = 0.5, factors: Any = None, *, standardize: bool = False
) -> ElasticNet:
    """Build a mixture of the lasso and ridge penalties.

    Args:
        alpha: the strength, which broadcasts against the batch axes. A dict or Series is
            aligned to labelled models. Without it, `cross_validate` builds a grid.
        l1_ratio: the lasso's fraction, from 0 to 1. It broadcasts as `alpha` does.
        factors: a multiplier per column, `(..., p)`, or a dict or Series by column name. By
            default 0 for a constant column and 1 for the others.
        standardize: penalise each coefficient times its column's standard deviation. The
            estimates are reported for the columns as given.

    Returns:
        An `ElasticNet`, for `penalty=`.

    Raises:
        ValueError: if a value is negative or not finite, or `l1_ratio` exceeds 1.
    """
    if not isinstance(standardize, bool | np.bool):
        raise TypeError(f"standardize must be True or False, not {standardize!r}")
    alpha = None if alpha is None else _read_parameter("alpha", alpha)
    factors = None if factors is None else _read_parameter("factors", factors)
    return ElasticNet(alpha, _read_parameter("l1_ratio", l1_ratio, 1), factors, bool(standardize))


def ridge(alpha: Any = None, factors: Any = None, *, standardize: bool = False) -> ElasticNet:
    """Build a penalty on half the squared coefficients.

    Args:
        alpha: the strength, which broadcasts against the batch axes. A dict or Series is
            aligned to labelled models. Without it, `cross_validate` builds a grid.
        factors: a multiplier per column, `(..., p)`, or a dict or Series by column name. By
            default 0 for a constant column and 1 for the others.
        standardize: penalise each coefficient times its column's standard deviation. The
            estimates are reported for the columns as given.

    Returns:
        An `ElasticNet`, for `penalty=`.

    Raises:
        ValueError: if a value is negative or not finite.
    """
    penalty = elastic_net(alpha, 0, factors, standardize=standardize)
    return dataclasses.replace(penalty, l1_ratio=None)


def lasso(alpha: Any = None, factors: Any = None, *, standardize: bool = False) -> ElasticNet:
    """Build a penalty on the absolute coefficients, which sets some to exactly zero.

    Args:
        alpha: the strength, which broadcasts against the batch axes. A dict or Series is
            aligned to labelled models. Without it, `cross_validate` builds a grid.
        factors: a multiplier per column, `(..., p)`, or a dict or Series by column name. By
            default 0 for a constant column and 1 for the others.
        standardize: penalise each coefficient times its column's standard deviation. The
            estimates are reported for the columns as given.

    Returns:
        An `ElasticNet`, for `penalty=`.

    Raises:
        ValueError: if a value is negative or not finite.
    """
    return elastic_net(alpha, 1, factors, standardize=standardize)


def firth() -> Firth:
    """Build Firth's penalty, with which estimates stay finite under separation.

    It is half the log determinant of the information.

    Returns:
        A `Firth`, for `penalty=`.
    """
    return Firth()
