"""Linear predictors and means."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxglm.families.density import DISPERSION, Values
from jaxglm.families.mean import compute_mean
from jaxglm.families.probing.traits import Traits
from jaxglm.inference.combinations import is_undetermined
from jaxglm.inference.fitted import stop_gradient_if_failed
from jaxglm.links import Link
from jaxglm.numerics.types import Matrix, RowVector, Scalar, Vector
from jaxglm.objective.model import Model
from jaxglm.objective.problem import compute_auxiliary_values, split_predictors, stack_offset
from jaxglm.objective.solution import ALIASED, Solution, Status

SCALES = ("response", "mu", "link")
UNSEEN = ("raise", "nan", "zero")
type MeanFunction = Callable[[Vector], Scalar]


def predict_etas(model: Model, solution: Solution) -> Matrix:
    """A row for each predictor; NaN where an input is missing or a row is not estimable."""
    is_complete = model.design.find_nonfinite_rows() == 0
    X, shape = model.design.mask_rows(is_complete), (-1, len(is_complete))
    offset: Any = (
        0 if model.offset is None else stack_offset(model.family.density, model.offset, X.shape[0])
    )
    eta = X @ jnp.nan_to_num(solution.coef)
    is_known = ~(jnp.isnan(offset) | is_undetermined(X, solution, ALIASED)).reshape(shape)
    is_known &= is_complete & (solution.status != Status.INVALID_INPUT)
    eta = stop_gradient_if_failed(solution, (eta + offset).reshape(shape))
    return jnp.where(is_known, eta, jnp.nan)


def apply_link(link: Link | None, eta: RowVector) -> RowVector:
    """The inverse link, whose derivative ignores the rows that are NaN."""
    if link is None:
        return eta
    is_known = ~jnp.isnan(eta)
    return jnp.where(is_known, jax.vmap(link.inverse)(jnp.where(is_known, eta, 0.5)), jnp.nan)


def predict_rows(
    model: Model, solution: Solution, link: Link | None, index: int | None = 0
) -> RowVector:
    """Eta, or its inverse link: of one predictor, or with no `index` a row for each."""
    etas = predict_etas(model, solution)
    return etas if index is None else apply_link(link, etas[index])


def predict_means(model: Model, solution: Solution, traits: Traits) -> RowVector:
    """E[y] for each row, or (K, n) probabilities of classes; NaN also where aux is missing."""
    return map_mean(lambda mean: mean, model, solution, traits, predict_etas(model, solution))


def map_mean(
    transform: Callable[[MeanFunction], Callable[..., Any]],
    model: Model,
    solution: Solution,
    traits: Traits,
    etas: Matrix,
    *per_row: jax.Array,
) -> Any:
    """`transform(mean)(point, *per_row)` for each row. `point` is its etas, then `auxiliary_eta`.

    For classes, `mean` is the probability of each in turn, and the results lead with their axis.
    """
    family, density, etas = model.family, traits.density, jnp.atleast_2d(etas)
    aux = {name: model.aux[name] for name in traits.mean_aux}
    is_known = functools.reduce(jnp.logical_and, [~jnp.isnan(x) for x in (*etas, *aux.values())])
    fixed = dict(family.fixed)
    if family.has_unit_dispersion:
        fixed[DISPERSION] = solution.dispersion
    # An auxiliary parameter at its limit is evaluated where the solver left it.
    auxiliary_eta, count = stop_gradient_if_failed(solution, solution.auxiliary_eta), len(etas)

    def map_row(label: Scalar | None, eta: Vector, aux: Values, *extras: jax.Array) -> Any:
        def compute_row_mean(point: Vector) -> Scalar:
            varying = split_predictors(family, point[:count])[1]
            values = fixed | aux | compute_auxiliary_values(family, point[count:])
            values |= {name: value[0] for name, value in varying.items()}
            if label is None:
                return compute_mean(traits, point[0], values)
            return jnp.exp(density.evaluate_at_eta(label, point[0], values))

        return transform(compute_row_mean)(jnp.concatenate([eta, auxiliary_eta]), *extras)

    reference = dict(traits.reference_aux)
    aux = {name: jnp.where(is_known, values, reference[name]) for name, values in aux.items()}
    etas = jnp.where(is_known, etas, traits.eta_domain.reference_eta)

    def map_rows(label: Scalar | None) -> Any:
        return jax.vmap(functools.partial(map_row, label))(etas.T, aux, *per_row)

    labels = jnp.arange(density.class_count, dtype=etas.dtype)
    results = jax.vmap(map_rows)(labels) if density.class_count else map_rows(None)
    return jax.tree.map(lambda values: jnp.where(is_known, values, jnp.nan), results)
