"""P-values adjusted for the number of tests."""

from typing import Any

import jax
import numpy as np

from jaxglm.inference.hypotheses import check_choice
from jaxglm.inference.reports import normalize_report
from jaxglm.numerics.precision import get_namespace, get_working_dtype, is_traced
from jaxglm.numerics.types import BatchArray
from jaxglm.validation.arrays import read_numbers


@normalize_report
def adjust_p(
    p: Any, method: str = "bh", *, axis: int | None = None, log: bool = False
) -> BatchArray:
    """Adjust p-values, leaving NaN as it is and not counting it as a test.

    Args:
        p: p-values of any shape.
        method: "bh" (Benjamini and Hochberg) or "by" (Benjamini and Yekutieli) for the false
            discovery rate; "holm" or "bonferroni" for the family-wise error rate.
        axis: the axis along which tests form a family. By default all of `p` is one family.
        log: take and return natural logarithms of p-values.

    Returns:
        The adjusted p-values, in the shape of `p`.

    Raises:
        ValueError: if `method` is unknown or a p-value is out of range.

    >>> adjust_p([0.01, 0.04, float("nan"), 0.03], "holm").round(6)
    array([0.03, 0.06,  nan, 0.06])
    """
    method = method.lower() if isinstance(method, str) else method
    check_choice("method", method, ("bh", "by", "holm", "bonferroni"))
    p = read_numbers("p", p, allow_masked=True)
    xp, p, maximum = get_namespace(p), p.astype(get_working_dtype(p)), 0 if log else 1
    if not is_traced(p) and (invalid := p[(p > maximum) | ((p < 0) & (not log))]).size:
        rule = "log p-values cannot be positive" if log else "p-values must be from 0 to 1"
        raise ValueError(f"{rule}, but one is {invalid[0]:g}")
    rows = p.reshape(-1) if axis is None else xp.moveaxis(p, axis, -1)
    # NaN sorts last, so the tests that count come first.
    order = xp.argsort(rows, axis=-1)
    ascending = xp.take_along_axis(rows, order, -1)
    is_present = ~xp.isnan(ascending)
    count = is_present.sum(-1, keepdims=True).astype(p.dtype)
    rank = xp.arange(1, rows.shape[-1] + 1, dtype=p.dtype)
    factor = {"holm": count - rank + 1, "bonferroni": count}.get(method, count / rank)
    if method == "by":
        factor = factor * (is_present / rank).sum(-1, keepdims=True)
    scaled = ascending + xp.log(factor) if log else ascending * factor
    scaled = xp.where(is_present, xp.minimum(scaled, maximum), maximum)
    if method in ("bh", "by"):
        scaled = -_compute_running_maximum(-scaled[..., ::-1])[..., ::-1]
    else:
        scaled = _compute_running_maximum(scaled)
    adjusted = xp.take_along_axis(
        xp.where(is_present, scaled, np.nan), xp.argsort(order, axis=-1), -1
    )
    return adjusted.reshape(p.shape) if axis is None else xp.moveaxis(adjusted, -1, axis)


def _compute_running_maximum(rows: BatchArray) -> BatchArray:
    if isinstance(rows, np.ndarray):
        return np.maximum.accumulate(rows, -1)
    return jax.lax.cummax(rows, rows.ndim - 1)
