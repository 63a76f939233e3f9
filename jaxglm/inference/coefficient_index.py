"""The predictor and the column of X that each coefficient belongs to."""

import numpy as np

from jaxglm.families import Family


def locate_coefficients(family: Family, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each coefficient's predictor, and its column of X, which holds all designs side by side."""
    ranges = [entry[1:] for entry in family.density.predictors] or [(0, column_count)]
    pairs = [(index, j) for index, bounds in enumerate(ranges) for j in range(*bounds)]
    predictors, columns = np.array(pairs).T
    return predictors, columns
