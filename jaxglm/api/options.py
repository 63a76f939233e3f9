"""Check a fit's statistical options against its model."""

import math
import numbers
from typing import Any

import jax
import numpy as np

from jaxglm.families import Family, aux_checks
from jaxglm.families.probing import aux_values
from jaxglm.families.probing.normalisation import Verdict
from jaxglm.families.probing.sampling import AuxRow
from jaxglm.families.probing.traits import Traits
from jaxglm.numerics.precision import is_traced
from jaxglm.objective.firth import supports_firth
from jaxglm.objective.model import Model, Settings
from jaxglm.penalties import ElasticNet, Firth
from jaxglm.validation import arrays


def choose_settings(
    model: Model,
    information: str | None,
    max_iter: int | None,
    tol: float | None,
    solver: Any = None,
) -> Settings:
    if information not in (None, "expected", "observed"):
        raise ValueError(f'information must be "expected" or "observed", not {information!r}')
    if max_iter is None:
        max_iter = Settings.max_iter if solver is None else 10_000
    elif not isinstance(max_iter, numbers.Integral) or max_iter < 1:
        raise ValueError(f"max_iter must be a whole number, at least 1, not {max_iter!r}")
    if tol is not None and not (isinstance(tol, numbers.Real) and 0 < tol < math.inf):
        raise ValueError(f"tol must be a positive number, not {tol!r}")
    if solver is not None:
        _check_solver(solver, model.penalty)
    traits = model.family.get_traits(model.aux)
    density = model.family.density
    if (
        information is None
        and (density.varying_names or density.class_count)
        and not traits.density_error
    ):
        information = "observed"
    is_observed = information == "observed" or _requires_observed(model, traits, information)
    return Settings(
        is_observed, int(max_iter), tol, solver, tuple(sorted(model.aux)), traits.mean_is_mu
    )


def check_moderation(moderate: Any, family: Family, penalty: Any, solver: Any, data: Any) -> None:
    if not isinstance(moderate, bool | np.bool):
        raise TypeError(f"moderate must be True or False, not {moderate!r}")
    if not moderate:
        return
    if is_traced((data, family)):
        raise TypeError("moderate=True cannot be used under jit, vmap or grad")
    if penalty is not None or solver is not None:
        raise ValueError(
            "moderate=True cannot be combined with penalty= or solver=; rank_models gives "
            "shrunken estimates"
        )
    if len(names := family.shapes) > 1:
        raise ValueError(
            f"moderate=True pools one parameter, but {family!r} estimates {' and '.join(names)}; "
            "hold the others with family.fix()"
        )
    if names and not (parameter := family.density.parameters[names[0]]).is_positive:
        raise ValueError(
            f"moderate=True pools a parameter on the log link, but {names[0]} has the "
            f"{parameter.link.name} link; hold it with family.fix(), and leave another free"
        )
    if not names and not family.estimates_dispersion:
        suggestions = {
            "count": '"negative_binomial" or "quasi_poisson"',
            "binary": '"quasi_binomial"',
        }
        remedy = f"use {suggestions.get(family.support, 'a family that has one')}"
        if family.fixed:
            remedy = f"leave {' or '.join(family.fixed)} free"
        raise ValueError(
            f"moderate=True needs a dispersion or another parameter to pool, but {family!r} "
            f"estimates none; {remedy}"
        )


def add_aux_hints(model: Model) -> Model:
    """The model, with a family that is probed at the data's own aux values where that matters."""
    if not model.aux or not aux_checks.needs_data(model.family, tuple(model.aux)):
        return model
    return model.replace(family=aux_checks.add_hints(model.family, _sample_aux(model)))


def _sample_aux(model: Model) -> list[AuxRow]:
    counts = [count for count in (model.weights, model.frequency) if count is not None]
    return aux_values.sample_rows(model.aux, counts)


def _requires_observed(model: Model, traits: Traits, information: str | None) -> bool:
    """Whether aux is known to censor rows. If it is not, `Problem.expected` checks each model."""
    if traits.density_error:
        raise ValueError(
            f"for every value of {' and '.join(model.aux)}, {traits.density_error}. If the "
            'function is not meant to be a density in y, pass information="observed"'
        )
    if traits.is_exponential or not model.aux:
        return False
    if information != "expected":
        # One model's data must not decide for the other models of a batch.
        if not traits.has_expectation or model.y.ndim > 1:
            return not traits.has_expectation
        rows = aux_values.select_code_rows(_sample_aux(model))
        return Verdict.NOT_DENSITY in aux_checks.list_verdicts(traits, rows)
    rows = _sample_aux(model)
    verdicts = aux_checks.list_verdicts(traits, rows)
    if Verdict.NOT_DENSITY not in verdicts and (rows or traits.has_expectation):
        return False
    row = rows[verdicts.index(Verdict.NOT_DENSITY)] if rows else ()
    condition = " and ".join(f"{name} = {value:g}" for name, value in row) or "its aux"
    raise ValueError(
        f"expected information is not defined here: given {condition}, the log-likelihood is not "
        'a density in y, as with censoring; use information="observed"'
    )


def _check_solver(solver: Any, penalty: Any) -> None:
    if not (hasattr(solver, "init") and hasattr(solver, "update")):
        raise TypeError(f"solver must be an optax optimiser, such as optax.lbfgs(), not {solver!r}")
    if not penalty.is_zero and not (isinstance(penalty, ElasticNet) and penalty.l1_ratio is None):
        raise ValueError(
            "of the penalties, an optax solver takes only ridge: it cannot find exact zeros or "
            "Firth's determinant; leave solver= out"
        )


def add_penalty(model: Model, penalty: Any) -> Model:
    """The model with this penalty, whose arrays may add batch axes."""
    if penalty is None:
        return model
    if isinstance(penalty, Firth):
        family = model.family
        if not supports_firth(family, model.aux):
            all_fixed = family.replace_fixed(family.params)
            can_fix = supports_firth(all_fixed, model.aux)
            remedy = "fix those with family.fix()" if can_fix else "use penalties.ridge() instead"
            raise ValueError(
                f"Firth's penalty needs an exponential family with no estimated dispersion or "
                f"shape, which {family!r} is not; {remedy}"
            )
        return model.replace(penalty=penalty)
    if not isinstance(penalty, ElasticNet):
        raise TypeError(f"penalty must come from jaxglm.penalties, not {penalty!r}")
    if penalty.alpha is None:
        raise ValueError("the penalty has no alpha; pass one, or choose it with cross_validate")

    p = model.coefficient_count
    if penalty.factors is not None and penalty.factors.shape[-1:] != (p,):
        raise ValueError(
            f"factors must have shape (..., {p}), one per column, not {penalty.factors.shape}"
        )
    ndim = model.y.ndim - 1
    alpha, l1_ratio = (
        x if x is None else arrays.read_numbers("alpha", x)
        for x in (penalty.alpha, penalty.l1_ratio)
    )
    batch_shapes = {
        "the data": jax.numpy.broadcast_shapes(*(x.shape[:ndim] for x in jax.tree.leaves(model))),
        "alpha": getattr(alpha, "shape", ()),
        "l1_ratio": getattr(l1_ratio, "shape", ()),
        "factors": getattr(penalty.factors, "shape", ())[:-1],
    }
    shape = arrays.broadcast_batch_shapes(batch_shapes)
    if 0 in shape:
        raise ValueError("the penalty is empty: it has no values of alpha")

    def add_batch_axes(tree: Any, name: str) -> Any:
        new_axes = (None,) * (len(shape) - len(batch_shapes[name]))
        return jax.tree.map(lambda x: x[(*new_axes, ...)], tree)

    penalty = ElasticNet(
        add_batch_axes(alpha, "alpha"),
        add_batch_axes(l1_ratio, "l1_ratio"),
        add_batch_axes(penalty.factors, "factors"),
        penalty.standardize,
    )
    return add_batch_axes(model, "the data").replace(penalty=penalty)
