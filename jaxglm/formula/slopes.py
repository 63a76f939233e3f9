"""The derivative of a formula's expression in one column. It may call any Python function."""

from collections.abc import Callable

import numpy as np

# In standard deviations of the column. Each further round divides the step by `_STEP_RATIO`.
_FIRST_STEP, _STEP_RATIO, _MAX_ROUNDS = 1e-5, 32, 12
# A central difference is accepted if the one-sided ones agree to this. Its error is the square.
_TOLERANCE = 1e-3


@np.errstate(all="ignore")
def differentiate_rows(
    evaluate: Callable[[np.ndarray, np.ndarray], np.ndarray],
    x: np.ndarray,
    mask: np.ndarray,
    deviation: float,
) -> np.ndarray:
    """Finite differences in the rows of `mask`, which are NaN where no finite slope exists.

    `evaluate(x, mask)` gives a matrix for those rows. The step shrinks for a row near a pole, as
    for log(x) at a small x. At a kink the slope is the mean of both sides; at a jump or at the
    boundary of the domain, that of the side which has one.
    """
    base, rows = evaluate(x, mask), np.flatnonzero(mask)
    result, pending = np.full(base.shape, np.nan), np.arange(len(rows))
    step, typical = _FIRST_STEP * deviation, np.nanstd(base, 0) / deviation
    previous = np.full((2, *base.shape), np.nan)

    def are_close(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        bound = _TOLERANCE * (np.minimum(abs(first), abs(second)) + typical)
        return (abs(first - second) <= bound).all(-1)

    for _ in range(_MAX_ROUNDS):
        selection = np.zeros(len(x), bool)
        selection[rows[pending]] = True
        sides = np.stack(
            [
                (evaluate(moved, selection) - base[pending]) / (moved - x)[selection, None]
                for moved in (x + step, x - step)
            ]
        )
        is_stable = are_close(sides, previous) | are_close(*sides)
        total = np.where(is_stable[..., None], sides, 0).sum(0)
        result[pending] = total / is_stable.sum(0)[:, None]
        is_pending = ~is_stable.any(0)
        pending, previous, step = pending[is_pending], sides[:, is_pending], step / _STEP_RATIO
        if not len(pending):
            break
    return result
