"""`fit`: from arrays to a Fit."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax

from jaxglm import families
from jaxglm.api import messages, predictors
from jaxglm.api.arguments import prepare_arguments
from jaxglm.api.options import add_aux_hints, add_penalty, check_moderation, choose_settings
from jaxglm.api.remedies import FitContext
from jaxglm.api.result import Fit
from jaxglm.engine.batch import Batch
from jaxglm.engine.gathering import build_batch
from jaxglm.engine.rounding import find_unresolved_models, mark_unresolved
from jaxglm.families import Family
from jaxglm.inference.layout import Layout
from jaxglm.inference.moderation.pooling import fit_moderated
from jaxglm.numerics.precision import apply_precision_rule, get_working_dtype, is_traced
from jaxglm.numerics.types import BatchArray
from jaxglm.objective.model import Model
from jaxglm.objective.penalty import ElasticNet
from jaxglm.validation import arrays
from jaxglm.validation.classes import read_classes
from jaxglm.validation.warnings import warn


def fit(
    X: Any,
    y: Any,
    family: Family | str = "gaussian",
    *,
    weights: Any = None,
    frequency: Any = None,
    offset: Any = None,
    aux: Mapping[str, Any] | None = None,
    designs: Mapping[str, Any] | None = None,
    absorb: Any = None,
    missing: str = "raise",
    penalty: Any = None,
    information: str | None = None,
    small_sample: bool = True,
    moderate: bool = False,
    start: Any = None,
    solver: Any = None,
    max_iter: int | None = None,
    tol: float | None = None,
    keep_data: bool = True,
    progress: bool | None = None,
) -> Fit:
    """Fit one generalized linear model, or a batch of them, by maximum likelihood.

    The leading axes of all arguments broadcast. A Series or frame is aligned by its labels to the
    rows and columns of a frame X, and to the models of a frame y.

    Args:
        X: the design, `(..., n, p)`, or a sparse `(n, p)`. No intercept is added.
        y: the response, `(..., n)`: numbers, or the labels of classes.
        family: a `Family`, or the name of a built-in one.
        weights: `(..., n)` prior weights, such as binomial trials. Weight zero excludes a row.
        frequency: `(..., n)` repeat counts of the rows.
        offset: `(..., n)`, added to the linear predictor of mu, or to that of each class.
        aux: a dict of `(..., n)` arrays that the log-likelihood names.
        designs: a dict with a design, `(..., n, q)`, for any of the family's parameters, each of
            which then has a linear predictor. No intercept is added.
        absorb: a list, dict or frame of factors, each a label per row, whose levels get
            [fixed effects](panels.md) without columns in X. X then needs no intercept.
        missing: `"raise"`, or `"drop"` to exclude rows with a NaN, for each model separately.
        penalty: one of `jaxglm.penalties`.
        information: "expected" or "observed", for the covariance. The default is expected
            wherever that is defined, but observed with `designs` or classes.
        small_sample: where an auxiliary parameter is estimated, scale the covariance by
            n / (n - p) and use t and F.
        moderate: treat the models of the batch as exchangeable, and shrink the family's dispersion,
            or its one estimated parameter, towards a trend in the mean response. Standard errors
            and tests then use the moderated value, with t and F. The results are NumPy arrays.
        start: initial coefficients, `(..., p)`, or a dict or Series by column name.
        solver: an optax optimiser, for designs too wide for a Gram matrix. It gives no
            standard errors.
        max_iter: the iteration limit per model: 200 by default, or 10,000 for a `solver`.
        tol: stop once a step moves the means by less than this many standard deviations.
            The default is 1e-8, or 3e-5 in float32.
        keep_data: False keeps the estimates only, without the members computed on demand.
        progress: force the progress bar on or off.

    Returns:
        A `Fit`. One `FitWarning` reports the models whose status is not `CONVERGED`.

    Raises:
        ValueError: if an option is invalid, shapes or labels do not match, or the data of a single
            model, or data that all models share, are invalid for the family.
        TypeError: if an array does not hold real numbers, or an option has the wrong type.
        MemoryError: if the fit would exceed the memory of its devices.

    >>> result = fit([[1, 0], [1, 0], [1, 1], [1, 1]], [2, 4, 5, 7], "poisson")
    >>> result.predict().round(6)
    array([3., 3., 6., 6.])
    """
    rows = {"y": y, "weights": weights, "frequency": frequency, "offset": offset}
    family = families.resolve(family)
    if absorb is not None:
        from jaxglm.api.absorbed.fitting import fit_absorbed

        if family.density.has_classes:
            raise ValueError(f"absorb= needs a family with one predictor, not {family.name}")
        return fit_absorbed(
            X, rows, aux, family, absorb, missing=missing, information=information,
            small_sample=small_sample, max_iter=max_iter, tol=tol, keep_data=keep_data,
            progress=progress, penalty=penalty, moderate=moderate, start=start, solver=solver,
            designs=designs,
        )  # fmt: skip
    # From `glm`, `designs` is the layout of a design and a family that are prepared already.
    layout, classes = designs if isinstance(designs, Layout) else None, None
    if layout is None and (density := family.density).has_classes:
        rows["y"], classes = read_classes(y, density)
    if layout is None:
        family = predictors.unbind_family(family)
        designs = predictors.order_designs(family, designs, "designs")
    options = {"moderate": moderate, "solver": solver}
    is_joint = bool(layout) or predictors.needs_layout(X, family, designs, aux, options)
    check_moderation(moderate, family, penalty, solver, (X, rows, aux, start))
    if moderate:
        X, rows, aux, family, start = apply_precision_rule(None, (X, rows, aux, family, start))
    arguments = prepare_arguments(X, rows, aux, family, start, penalty)
    rows, aux, family, start, penalty, labels = arguments
    names = arrays.get_column_names(X)
    if is_joint and layout is None:
        X, given = predictors.join_designs(X, designs, labels, missing == "drop"), X
        X = apply_precision_rule((given, y), X)
        family, layout = predictors.bind_family(
            family, predictors.describe_designs(given, designs), classes
        )
    if layout:
        start, penalty = predictors.expand_options(start, penalty, layout)
    model, shared_names = arrays.build_model(X, family, rows, aux, start, missing)
    model = add_penalty(add_aux_hints(model), penalty)
    settings = choose_settings(model, information, max_iter, tol, solver)
    context = FitContext(model, has_solver=solver is not None, is_moderated=moderate, layout=layout)

    def fit_model(model: Model) -> tuple[Fit, BatchArray | None]:
        data, is_borrowed = build_batch(model, get_working_dtype(model, (model.X, model.y)))
        _check_memory(data, has_gram=solver is None)
        solution, data = data.first_solve(settings, is_borrowed and keep_data, progress)
        is_unresolved = find_unresolved_models(data)
        return Fit(
            mark_unresolved(solution, is_unresolved),
            model.family,
            data,
            settings=settings if solver is None else dataclasses.replace(settings, solver=None),
            penalty_kind="optimiser" if solver else getattr(penalty, "kind", None),
            small_sample=bool(small_sample),
            has_offset=offset is not None,
            names=names,
            layout=layout,
            predictor="mu" if layout else None,
            is_shrunk=isinstance(penalty, ElasticNet),
            axis_labels=labels,
        ), is_unresolved

    def fit_family(family: Family) -> Fit:
        result = fit_model(model.replace(family=family))[0]
        # Invalid shared data is reported by its cause, and not as a batch without information.
        messages.describe_statuses(result.status, result.batch, shared_names)
        return result

    if moderate:
        result = fit_moderated(fit_family, model.family, model.get_batch_shape())
        is_unresolved = None
    else:
        result, is_unresolved = fit_model(model)
    if not is_traced(result.solution):
        status, data = result.solution.status, result.batch
        if warning := messages.describe_statuses(
            status, data, shared_names, context, is_unresolved
        ):
            warn(warning)
    return result if keep_data else result.drop_data()


def _check_memory(data: Batch, has_gram: bool) -> None:
    (n, p), model_count = data.model.X.shape[-2:], math.prod(data.shape)
    # A stored design is never in memory at once.
    n *= not data.is_stored
    if model_count * (n + p) * p < 2**16:
        return
    width = data.model.coefficient_count + len(data.model.family.shapes)
    # With several predictors, each row has a weight for each pair of them.
    pair_count = len(data.model.family.density.predictors) ** 2
    penalty = data.model.penalty
    remedy = "merge repeated rows with frequency=, or use fewer columns"
    if has_gram and (penalty.is_zero or getattr(penalty, "l1_ratio", 1) is None):
        remedy = "for many columns use solver=optax.lbfgs(); merge repeated rows with frequency="
    data.require_memory(
        data.dtype.itemsize
        * (6 * n * (p + 4 + pair_count) + 12 * width**2 if has_gram else 3 * n * (p + 8)),
        f"fitting a design of {data.n_rows:,} rows and {p:,} columns",
        remedy,
    )
    data.require_memory(
        data.dtype.itemsize
        * model_count
        / jax.process_count()
        * (has_gram * width**2 + 2 * width + 4),
        f"the results for {model_count:,} models of {p:,} columns",
        "fit a slice of the batch at a time, and keep what you need of each",
    )
