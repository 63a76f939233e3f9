"""Marginal effects and means: the averages that each needs, and their labels."""

import dataclasses
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from jaxglm.api.effects import arguments
from jaxglm.api.effects.averager import (
    Averager,
    check_memory,
    choose_quantity,
    compute_divergence,
    linearize_averages,
)
from jaxglm.api.effects.covariates import AbstractCovariates, Setting, list_settings
from jaxglm.api.effects.report import (
    EffectLabels,
    Effects,
    build_effects,
    format_comparison,
    format_label,
)
from jaxglm.execution.task import Task
from jaxglm.inference import bands
from jaxglm.inference.coefficient_index import locate_coefficients
from jaxglm.inference.effects.averages import ColumnChange, RowChange, average_rows
from jaxglm.inference.effects.linearization import compare_entries, linearize
from jaxglm.inference.hypotheses import compute_tail_area
from jaxglm.inference.reports import Contrast
from jaxglm.numerics.precision import get_namespace


def _build_labels(
    covariates: AbstractCovariates,
    parts: Sequence[Any],
    compared: slice,
    description: str,
    level: float,
) -> EffectLabels:
    """`compared` selects the columns for `pairwise`, among those of all the parts."""
    fit, target = covariates.fit, covariates.target
    if target.has_classes:
        classes = fit.classes if target.traits else fit.layout.predictor_classes
        parts = *parts, [{"class": label} for label in classes]
    if covariates.scale != "response":
        description += f" on the {covariates.scale} scale"
    source = SimpleNamespace(shape=fit.shape, origin=getattr(fit, "origin", None))
    return EffectLabels(tuple(parts), compared, source, description, level)


def _count_columns(groups: Any) -> int:
    return len(getattr(groups, "columns", ()))


def _choose_levels(
    covariates: AbstractCovariates, name: str, values: Any, comparison: str
) -> list[Any] | None:
    """The values to compare, with the reference first; None for a slope."""
    if values is not None:
        levels = arguments.read_values("values", values)
    elif levels := covariates.list_levels(name) or []:
        levels.insert(0, levels.pop(covariates.find_reference(name, levels)))
    elif comparison == "difference":
        return None
    elif not (levels := arguments.find_two_values(covariates, name) or []):
        raise ValueError(
            f'{name} is numerical, so comparison="{comparison}" needs the values to compare, such '
            "as values=[0, 1]"
        )
    if len(levels) < 2:
        raise ValueError(f"the effect of {name} needs two values to compare, not only {levels}")
    return levels


def compute_effects(
    covariates: AbstractCovariates,
    variables: Any,
    by: Any,
    at: Any,
    values: Any,
    comparison: str,
    level: float,
) -> Effects:
    fit, at = covariates.fit, arguments.read_at(covariates, at)
    names = arguments.read_variables(covariates, variables)
    if values is not None and len(names) != 1:
        raise ValueError("values= applies to one variable, which must be named")
    if variables is None:
        fixed_factors = [name for name in at if covariates.list_levels(name)]
        names = [name for name in covariates.list_variables() if name not in fixed_factors]
    if not names:
        raise ValueError("there is no variable whose effect could be averaged")
    levels = {name: _choose_levels(covariates, name, values, comparison) for name in names}
    if conflicts := [name for name in at if levels.get(name)]:
        raise ValueError(f"the levels of {conflicts[0]} are compared; select them with values=")
    arguments.check_setting_count(at)
    settings, (codes, groups) = list_settings(at), arguments.read_groups(covariates, by)
    block_count = sum(len(x or [0]) for x in levels.values())
    check_memory(covariates, block_count * len(settings) * len(groups))

    averager, averages = Averager(covariates, codes, len(groups)), []
    for name, compared_values in levels.items():
        if compared_values is None:
            averages += [averager.average_slope(name, setting) for setting in settings]
        else:
            averages += averager.average_means(list_settings({name: compared_values, **at}))
    estimates = linearize_averages(covariates, averages)
    terms, first, second = _pair_blocks(levels, comparison)
    blocks = np.arange(estimates.value.shape[-1]).reshape(block_count, -1)
    second = np.where(second[:, None] < 0, -1, blocks[second])
    estimates = compare_entries(estimates, blocks[first].ravel(), second.ravel(), comparison)
    description = "Average marginal effect"
    if comparison != "difference":
        description = f"{comparison.replace('_', ' ').capitalize()} of average predictions"
    parts = terms, settings, groups
    compared = slice(2, 2 + len(at) + _count_columns(groups))
    labels = _build_labels(covariates, parts, compared, description, level)
    result = build_effects(estimates, fit.t_df, labels, comparison)
    is_single = variables is not None and not np.ndim(variables) and levels[names[0]] is None
    if not is_single or by is not None or estimates.value.shape[-1] > 1:
        return result
    numbers = [entry.name for entry in dataclasses.fields(Contrast)]
    return dataclasses.replace(result, **{x: getattr(result, x)[..., 0] for x in numbers})


def _pair_blocks(
    levels: dict[str, list[Any] | None], comparison: str
) -> tuple[list[dict[str, str]], np.ndarray, np.ndarray]:
    """Each effect's label, its block of averages, and the block of its reference or -1."""
    terms, pairs, start = [], [], 0
    for name, values in levels.items():
        reference, *others = map(format_label, values or [None])
        texts = [format_comparison(other, reference, comparison) for other in others]
        terms += [{"term": name, "contrast": text} for text in texts or ["slope"]]
        pairs += [(start + 1 + i, start) for i in range(len(others))] or [(start, -1)]
        start += 1 + len(others)
    return terms, *np.array(pairs).T  # type: ignore[return-value]


def compute_means(
    covariates: AbstractCovariates,
    variables: Any,
    at: Any,
    by: Any,
    over: str,
    level: float,
) -> Effects:
    fit, at = covariates.fit, arguments.read_at(covariates, at)
    names = arguments.read_variables(covariates, variables)
    compared_count = len(names)
    if covariates.is_absorbed:
        _check_absorbed_means(fit, covariates.scale, over)
    if over == "grid":
        names += [name for name in arguments.read_variables(covariates, by) if name not in names]
    elif listed := [name for name in at if name not in names and len(at[name]) > 1]:
        raise ValueError(f'with over="data", add {listed[0]} to the variables, or give one value')
    values = {name: at.pop(name, None) or _list_values(covariates, name) for name in names}
    arguments.check_setting_count(values | at)
    settings = list_settings(values)
    codes, groups = arguments.read_groups(covariates, by if over == "data" else None)
    check_memory(covariates, len(settings) * len(groups))
    description = "Marginal mean" if over == "grid" else "Average prediction"
    compared = slice(compared_count or len(names) + _count_columns(groups))
    labels = _build_labels(covariates, (settings, groups), compared, description, level)
    if over == "grid":
        return _average_grid(covariates, settings, at, labels)
    averages = Averager(covariates, codes, len(groups)).average_means(list_settings(values | at))
    return build_effects(linearize_averages(covariates, averages), fit.t_df, labels)


def _check_absorbed_means(fit: Any, scale: str, over: str) -> None:
    if over == "grid":
        raise ValueError(
            'a grid has no levels of the absorbed factors; pass over="data", which keeps each '
            "row's own"
        )
    if scale == "link" and fit.absorbed.dropped_row_count.any():
        raise ValueError(
            'with scale="link" the mean is infinite, since dropped groups have infinite effects'
        )


def _list_values(covariates: AbstractCovariates, name: str) -> list[Any]:
    if not (values := covariates.list_levels(name) or arguments.find_two_values(covariates, name)):
        raise ValueError(
            f"{name} is numerical, so its means need the values at which to take them, such as "
            f"at={{{name!r}: [1, 2]}}"
        )
    return values


def _average_grid(
    covariates: AbstractCovariates,
    settings: Sequence[Setting],
    at: dict[str, list[Any]],
    labels: EffectLabels,
) -> Effects:
    fit, target, count = covariates.fit, covariates.target, len(settings)
    # With several predictors there is no one link scale, so the predictions are averaged.
    is_on_link = not target.has_classes and len(target.design_names) == 1
    X, offset, means = covariates.build_grid(settings, at, is_averaged=is_on_link)
    codes = np.arange(count, dtype=np.int32).repeat(X.shape[-2])[(None,) * len(fit.shape)]
    X, offset = X.reshape(*X.shape[:-3], -1, X.shape[-1]), offset.reshape(*offset.shape[:-2], -1)
    names, ones = fit.select_aux(covariates.scale, {}), np.ones(X.shape[-2])
    aux = {name: means.aux[name][..., None] * ones for name in names}
    batch, solution = fit.read_prediction_rows(X, offset if fit.has_offset else None, aux)
    unchanged = ColumnChange(np.ones(X.shape[-1]), np.zeros(X.shape[-1]))
    task = Task.of(average_rows, quantity=choose_quantity(covariates), group_count=count)
    averages = batch.map(task, solution, (codes, RowChange(), None), common=(unchanged, None))
    estimates = linearize_averages(covariates, [averages])
    if not is_on_link:
        return build_effects(estimates, fit.t_df, labels)
    predictors, columns = locate_coefficients(fit.family, X.shape[-1])
    xp, width = get_namespace(estimates), solution.parameter_status.shape[-1]
    rows = (X[..., columns] * (predictors == target.index)).astype(solution.coef.dtype)
    eta = (rows * xp.nan_to_num(solution.coef)[..., None, :]).sum(-1) + offset * (not target.index)
    rows = xp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, width - len(columns))])
    rows = xp.broadcast_to(rows, (*eta.shape, width))
    on_link = linearize(fit, eta.astype(rows.dtype), rows, compute_divergence(covariates, rows))
    tail = compute_tail_area(labels.level)
    limits = bands.compute_mean_intervals(fit, batch, solution, target.interval_task, tail)
    return dataclasses.replace(
        build_effects(on_link, fit.t_df, labels),
        estimate=estimates.estimate,
        se=estimates.se,
        lower=limits.lower,
        upper=limits.upper,
        linearization=estimates,
    )
