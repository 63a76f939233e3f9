"""One model at its estimate: the starting point of everything computed on demand."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxglm.inference.combinations import is_undetermined
from jaxglm.numerics.types import RowVector
from jaxglm.objective.model import Model
from jaxglm.objective.problem import Problem
from jaxglm.objective.solution import DIVERGING, Solution, Status


def stop_gradient_if_failed(solution: Solution, tree: Any) -> Any:
    """Failed models have no derivative. Selecting, unlike multiplying by zero, also stops NaN."""
    is_solved = solution.status <= Status.BOUNDARY
    return jax.tree.map(lambda x: jnp.where(is_solved, x, jax.lax.stop_gradient(x)), tree)


class Fitted:
    def __init__(
        self, model: Model, solution: Solution, predictor: RowVector | None = None
    ) -> None:
        """With a `predictor` in place of X coef, X is not read and no row counts as separated."""
        # X is left out so that a shared one stays shared.
        model = stop_gradient_if_failed(solution, model.replace(X=None)).replace(X=model.X)
        self.model, self.solution = model, solution
        self.all_rows = Problem(model)
        # Separated rows are fitted perfectly in the limit, so they add no deviance or information.
        if model.family.density.predictors:
            # The estimate is itself within rounding of any limit.
            self.separated = jnp.zeros(len(model.y), bool)
            predictor = self.all_rows.design @ jnp.nan_to_num(solution.coef)
        elif predictor is None:
            self.separated = jnp.asarray(is_undetermined(self.all_rows.design, solution, DIVERGING))
            predictor = self.all_rows.design @ jnp.nan_to_num(solution.coef)
        else:
            self.separated = jnp.zeros(len(predictor), bool)
        self.problem = Problem(model, only=~self.separated)

        eta = self.all_rows.mask_rows(predictor) + self.all_rows.offset
        self.eta = stop_gradient_if_failed(solution, eta)
        # Rounding can put a row that is on the boundary of eta's domain just beyond it.
        rounding = 64 * self.problem.eps * jnp.abs(self.eta).max()
        for bound, sign in self.problem.traits.eta_domain.bounds:
            margin = sign * (self.eta - bound)
            is_rounded_out = (margin <= 0) & (margin > -1e6 * rounding)
            self.eta = jnp.where(is_rounded_out, bound + sign * rounding, self.eta)
        self.auxiliary_eta = solution.auxiliary_eta
