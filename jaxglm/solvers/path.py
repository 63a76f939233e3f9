"""One model along a path of penalty strengths.

Neighbouring solutions are close, so each starts from the last two, and a Gram matrix is reused for
as long as steps with it shrink quickly. Anything doubtful is left for the general solvers.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxglm.numerics.types import ColumnMatrix, ColumnVector, Count, Flag, Matrix, Scalar
from jaxglm.objective.model import Model
from jaxglm.objective.penalty import ElasticNet
from jaxglm.objective.problem import Problem
from jaxglm.objective.quadratic import compute_row_terms, evaluate
from jaxglm.solvers.driver import run_iterations
from jaxglm.solvers.newton_step import compute_decrement_threshold

# The name of the `vmap` axis over models that share each pass over X.
FOLD_AXIS = "fold"
_MAX_ITERATIONS = 30


class _State(NamedTuple):
    coef: ColumnVector
    gram: ColumnMatrix
    # The last step's squared decrement, and whether that calls for a new Gram matrix.
    decrement: Scalar
    is_stale: Flag
    converged: Flag


def follow_path(model: Model, penalty: ElasticNet) -> tuple[Matrix, Flag]:
    """The coefficients at each of `penalty.alpha`, and whether all of them can be trusted.

    For an exponential family with no auxiliary parameter, under a `vmap` named FOLD_AXIS.
    """
    problem = Problem(model)
    design, total_weight = model.design.prepare_for_scoring(1), problem.effective_weight.sum()
    unit: Any = Problem(model.replace(penalty=dataclasses.replace(penalty, alpha=1))).shrinkage
    tolerance, max_abs = max(1e-5, problem.eps**0.65), design.compute_column_max_abs()
    is_independent = (max_abs != 0) | unit.is_penalised
    order, false = jnp.argsort(-penalty.alpha), jnp.array(False)
    alphas = penalty.alpha[order].astype(problem.dtype)

    def solve_subproblem(alpha: Scalar, *args: jax.Array) -> tuple[ColumnVector, Scalar]:
        shrinkage = jax.tree.map(lambda x: alpha * x.astype(problem.dtype), unit)
        return shrinkage.compute_step(*args, is_independent)

    def step(alpha: Scalar, _: Count, state: _State) -> _State:
        eta = design.matvec(state.coef) + problem.offset
        terms = compute_row_terms(problem, eta, eta[:0], false, false)
        # Summed over the folds, so that the branch is a real one.
        is_stale = lax.psum(state.is_stale.astype(jnp.int32), FOLD_AXIS) > 0
        gram = lax.cond(is_stale, lambda: design.gram(terms.information.weight), lambda: state.gram)
        change, decrement = solve_subproblem(alpha, gram, terms.score @ model.design, state.coef)
        coef = state.coef + change
        is_slow = decrement > state.decrement / jnp.where(is_stale, 10, 100)
        scale = jnp.abs(coef) @ max_abs + problem.traits.eta_domain.unit
        threshold = compute_decrement_threshold(
            model.family, terms.pearson, total_weight, tolerance
        )
        # The decrement alone would pass a separated model, whose steps stay long.
        converged = (decrement <= threshold) & (jnp.abs(change) @ max_abs <= 30 * tolerance * scale)
        return _State(coef, gram, decrement, is_slow & ~converged, converged)

    def solve_next(carry: tuple[_State, ColumnVector], entry: tuple[Scalar, Scalar]) -> Any:
        (last, previous_coef), (alpha, stride) = carry, entry
        guess = last.coef + stride * (last.coef - previous_coef)
        guess = jnp.where(guess * last.coef > 0, guess, 0)
        state, _ = run_iterations(
            "path", functools.partial(step, alpha), lambda state: last.converged & ~state.converged,
            last._replace(coef=guess, decrement=jnp.inf + 0 * alpha, converged=false),
            _MAX_ITERATIONS,
        )  # fmt: skip
        return (state, last.coef), state.coef

    eta = problem.compute_default_eta()
    first = evaluate(problem, design, eta, eta[:0], false, ~false)
    coef, decrement = solve_subproblem(alphas[0], first.information, first.score, 0 * max_abs)
    # With two unpenalised columns there could be aliasing, which needs its own status.
    is_regular = is_independent.all() & ((~unit.is_penalised).sum() <= 1) & (alphas[-1] > 0)
    state = _State(coef, first.information, decrement, ~false, problem.is_valid() & is_regular)
    spacings = jnp.diff(jnp.log(alphas), prepend=jnp.full(2, jnp.nan, problem.dtype))
    strides = jnp.clip(jnp.nan_to_num(spacings[1:] / spacings[:-1]), 0, 1)
    (last, _), coefs = lax.scan(solve_next, (state, coef), (alphas, strides))
    return coefs[jnp.argsort(order)], last.converged
