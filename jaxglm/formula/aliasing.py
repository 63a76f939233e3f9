"""Coefficients that would change their meaning in a model whose rows lack a level.

If a model has no row of the reference level, its solver drops the last level's column, and the
remaining coefficients become comparisons with that level under the wrong names.
"""

import numpy as np
from scipy import sparse

from jaxglm.formula.matrix import HostMatrix
from jaxglm.inference.combinations import get_directions
from jaxglm.numerics.types import BatchColumns
from jaxglm.objective.solution import ALIASED, Solution

# On the Gram matrix of unit columns, where rounding errors are near 1e-16.
_COLLINEARITY_TOLERANCE = 1e-10


def find_collinear_columns(X: HostMatrix, mask: np.ndarray) -> np.ndarray:
    """The columns that are combinations of earlier ones in the rows of `mask`."""
    rows = X if mask.all() else X[mask]
    with np.errstate(all="ignore"):
        gram = rows.T @ rows
        gram = gram.toarray() if sparse.issparse(gram) else gram
        norms = np.sqrt(np.diag(gram))
        gram = np.nan_to_num(gram / np.outer(norms, norms))
    # A Cholesky factorization that skips each collinear column.
    factor, is_collinear = np.zeros_like(gram), np.zeros(len(gram), bool)
    for index in range(len(gram)):
        remainder = gram[index:, index] - factor[index:, :index] @ factor[index, :index]
        is_collinear[index] = remainder[0] < _COLLINEARITY_TOLERANCE
        if not is_collinear[index]:
            factor[index:, index] = remainder / np.sqrt(remainder[0])
    return is_collinear


def find_redefined_coefficients(solution: Solution, level_columns: np.ndarray) -> BatchColumns:
    """The coefficients that are confounded with an aliased column among `level_columns`."""
    column_count = len(level_columns)
    is_aliased = (solution.parameter_status[..., :column_count] == ALIASED) & level_columns
    if isinstance(is_aliased, np.ndarray) and not is_aliased.any():
        return is_aliased
    is_confounded = get_directions(solution, ALIASED)[..., :column_count] != 0
    return (is_confounded & is_aliased[..., None, :]).any(-1) if is_confounded.size else is_aliased
