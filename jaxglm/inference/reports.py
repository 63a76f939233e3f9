"""What tests and intervals return. Each is a pytree whose arrays lead with the batch axes."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import jax
import numpy as np

from jaxglm.numerics.precision import get_namespace, numerics_context
from jaxglm.numerics.types import BatchArray


def normalize_report[**P, R](method: Callable[P, R]) -> Callable[P, R]:
    """Run without NumPy's warnings, as NaN and infinity are valid, and unwrap 0-d arrays."""

    @functools.wraps(method)
    def wrapper(*args: P.args, **options: P.kwargs) -> R:
        with np.errstate(all="ignore"), numerics_context():
            result = method(*args, **options)
        return jax.tree.map(lambda x: x[()] if isinstance(x, np.ndarray) else x, result)

    return wrapper


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Interval:
    """Estimates with confidence limits.

    Attributes:
        estimate: the point estimate.
        se: its standard error.
        lower: the lower limit.
        upper: the upper limit.
    """

    estimate: BatchArray
    se: BatchArray
    lower: BatchArray
    upper: BatchArray

    @normalize_report
    def exp(self) -> Self:
        """Convert to odds ratios for a logit link, or rate ratios for a log link.

        Returns:
            A copy with `estimate` and the limits exponentiated, `se` by the delta method, and any
            test unchanged.
        """
        exp = get_namespace(self).exp
        ratio, lower, upper = exp(self.estimate), exp(self.lower), exp(self.upper)
        return dataclasses.replace(
            self, estimate=ratio, se=ratio * self.se, lower=lower, upper=upper
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Contrast(Interval):
    """An `Interval` for a linear combination of coefficients, with a test.

    Attributes:
        statistic: the Wald statistic, or the signed root of the likelihood ratio.
        p_value: the p-value.
        log_p_value: its natural logarithm, finite where `p_value` underflows.
        estimable: False where aliasing leaves the contrast undetermined; all else is then NaN.
    """

    statistic: BatchArray
    p_value: BatchArray
    log_p_value: BatchArray
    estimable: BatchArray


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class JointTest:
    """A test of one or more restrictions.

    Attributes:
        statistic: the chi-squared or F statistic.
        df: the number of restrictions.
        p_value: the p-value.
        log_p_value: its natural logarithm, finite where `p_value` underflows.
        df_resid: the denominator degrees of freedom of an F test, else `None`.
        names: for `drop1`, the term of each entry of the last axis, else `None`.
    """

    statistic: BatchArray
    df: BatchArray
    p_value: BatchArray
    log_p_value: BatchArray
    df_resid: BatchArray | None
    names: tuple[str, ...] | None = field(default=None, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Profile:
    """The profile likelihood of one contrast, as `(..., m)` arrays.

    Attributes:
        values: the values at which the contrast is fixed.
        loglik: the maximum log-likelihood at each.
        statistic: the signed root of the likelihood ratio, on the scale of t or z. It increases
            with `values`.
    """

    values: BatchArray
    loglik: BatchArray
    statistic: BatchArray
