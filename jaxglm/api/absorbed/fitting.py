"""`fit(absorb=)`: from arrays and factors to an AbsorbedFit."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxglm.api import messages
from jaxglm.api.absorbed.factors import encode_factor, split_factors
from jaxglm.api.absorbed.result import AbsorbedFit, Panel
from jaxglm.api.arguments import prepare_arguments
from jaxglm.api.options import add_aux_hints, choose_settings
from jaxglm.api.remedies import FitContext
from jaxglm.designs.grouped import GroupedDesign
from jaxglm.engine.absorbed.mapping import map_on_host
from jaxglm.engine.absorbed.solver import find_active_rows, solve_absorbed
from jaxglm.engine.batch import Batch
from jaxglm.families import Family
from jaxglm.inference.clusters import MISSING
from jaxglm.numerics.precision import apply_precision_rule, is_traced
from jaxglm.objective.model import Model
from jaxglm.objective.solution import Status
from jaxglm.runtime import memory
from jaxglm.runtime.limits import count_cores
from jaxglm.validation import arrays
from jaxglm.validation.warnings import warn


def fit_absorbed(
    X: Any,
    rows: Mapping[str, Any],
    aux: Any,
    family: Family,
    absorb: Any,
    *,
    missing: str,
    information: str | None,
    small_sample: bool,
    max_iter: int | None,
    tol: float | None,
    keep_data: bool,
    progress: bool | None,
    **unsupported: Any,
) -> AbsorbedFit:
    """`unsupported` holds the options of `fit` that must be None or False."""
    for name, value in unsupported.items():
        if value is not None and value is not False:
            raise ValueError(
                f"{name}= cannot be combined with absorbed effects; leave it out, or give the "
                "factors as columns of X"
            )
    if is_traced((X, rows, aux, family, absorb)):
        raise TypeError("absorb= cannot be used under jit, vmap or grad")
    X, rows, aux, family = apply_precision_rule(None, (X, rows, aux, family))
    rows, aux, family, _, _, labels = prepare_arguments(X, rows, aux, family)
    if hasattr(X, "tocsr"):
        raise TypeError(
            "absorb= needs a dense X, since the effects fill its zeros; pass X.toarray()"
        )
    design = arrays.read_design(X, missing == "drop")
    n, p = design.shape[-2:]
    # The effects alone make a model, though one without columns is otherwise refused.
    design = design if p else np.zeros((*design.shape[:-1], 1))
    model, shared_names = arrays.build_model(design, family, rows, aux, None, missing)
    encoded = [encode_factor(*item, labels, n) for item in split_factors(absorb).items()]
    factors, all_codes = zip(*encoded, strict=True)
    shape, sizes = model.get_batch_shape(), [len(factor.levels) for factor in factors]
    _check_memory(model, math.prod(shape), sum(sizes))
    # The copy keeps later members from depending on changes to the caller's arrays.
    model = jax.tree.map(lambda x: np.array(x, float, order="C"), add_aux_hints(model))
    model, is_unlabelled = _exclude_unlabelled_rows(model.replace(X=model.X[..., :p]), encoded)
    grouped = GroupedDesign([np.maximum(codes, 0) for codes in all_codes], sizes)

    if model.family.get_traits(model.aux).ignores_zeros:
        # A zero would add expected information at an eta that the fit need not determine.
        if information == "expected":
            raise ValueError(f'with absorbed effects, {family.name} needs information="observed"')
        information = information or "observed"
    settings = choose_settings(model, information, max_iter, tol)
    solve = functools.partial(solve_absorbed, design=grouped, settings=settings)
    solution, absorbed, fitted = map_on_host(solve, shape, model, show_progress=progress)
    fitted.eta[..., is_unlabelled] = np.nan
    result = AbsorbedFit(
        solution,
        model.family,
        Batch(model, None, n, np.dtype(float)),
        settings=settings,
        small_sample=bool(small_sample),
        has_offset=rows["offset"] is not None,
        names=arrays.get_column_names(X),
        axis_labels=labels,
        factors=factors,
        absorbed=absorbed,
        panel=Panel(grouped, fitted),
    )
    _report_statuses(result, shared_names)
    return result if keep_data else result.drop_data()


def _check_memory(model: Model, model_count: int, level_count: int) -> None:
    n, p = model.X.shape[-2:]
    input_size = sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(model))
    workspace_size = min(model_count, count_cores()) * (n * (3 * p + 24) + 8 * p * p)
    memory.check_available(
        8 * (input_size + workspace_size + model_count * (1.2 * n + 2 * level_count + p * p)),
        f"fitting {model_count:,} x {n:,} rows with {p:,} columns beside the absorbed effects",
        "absorb every factor that has many levels, or fit a slice of the batch at a time",
    )


def _exclude_unlabelled_rows(model: Model, encoded: list[Any]) -> tuple[Model, np.ndarray]:
    is_unlabelled = np.any([codes == MISSING for _, codes in encoded], 0)
    if not is_unlabelled.any():
        return model, is_unlabelled
    for factor, codes in encoded:
        if not len(factor.levels):
            raise ValueError(f"every label of absorb[{factor.name!r}] is missing")
        is_used = not model.drop_missing and find_active_rows(model) & (codes == MISSING)
        if np.any(is_used):
            raise ValueError(
                f"absorb[{factor.name!r}] has a missing label in row "
                f'{np.argwhere(is_used)[0, -1]}; pass missing="drop" to leave such rows out'
            )
    frequency = np.ones((1,) * model.y.ndim) if model.frequency is None else model.frequency
    return model.replace(frequency=np.where(is_unlabelled, 0, frequency)), is_unlabelled


def _report_statuses(fit: AbsorbedFit, shared_names: frozenset[str]) -> None:
    status, absorbed, data = fit.solution.status, fit.absorbed, fit.retained_batch
    assert data is not None
    context = FitContext(data.model, has_absorbed_effects=True)
    is_invalid = status == Status.INVALID_INPUT
    is_empty = is_invalid & (absorbed.dropped_row_count + absorbed.singleton_count > 0)
    cause = (
        "no rows are left: each is alone in its group of an absorbed factor, or in a group whose "
        "responses are all at one end of their range"
    )
    if is_empty.any() and not fit.shape:
        raise ValueError(cause)
    if is_empty.any():
        # This raises if data that all models share are invalid.
        messages.describe_statuses(status * (is_invalid & ~is_empty), data, shared_names)
        cause = f"in model {', '.join(map(str, np.argwhere(is_empty)[0]))}, {cause}"
        warning = messages.count_statuses(status, cause, context)
    else:
        warning = messages.describe_statuses(status, data, shared_names, context)
    if warning:
        warn(warning)
