"""Values that would destroy the precision of other groups through a shared mean or shared knots."""

import numpy as np

# A value is an outlier if it is this many times farther from the median than all regular values.
_MIN_DISTANCE_RATIO = 1e5
_SAMPLE_SIZE = 1000


def find_outliers(values: np.ndarray) -> np.ndarray:
    """A mask of the finite values beyond a jump in magnitude, which a heavy tail does not have."""
    is_outlier, is_finite = np.zeros(len(values), bool), np.isfinite(values)
    if not len(finite := values[is_finite]):
        return is_outlier
    step = len(finite) // _SAMPLE_SIZE + 1
    distances = np.abs(finite - np.quantile(finite[::step], 0.5, method="lower"))
    median_distance = np.quantile(distances[::step], 0.5, method="lower")
    if distances.max() > _MIN_DISTANCE_RATIO * median_distance:
        ordered = np.sort(distances[(distances >= median_distance) & (distances > 0)])
        if len(jumps := np.flatnonzero(ordered[1:] > _MIN_DISTANCE_RATIO * ordered[:-1])):
            is_outlier[is_finite] = distances > ordered[jumps[0]]
    return is_outlier
