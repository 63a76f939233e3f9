"""Plots of a fit, with matplotlib (the `plots` extra).

Each draws on `ax`, or on a new figure, and returns the axes; `diagnostics` returns a figure.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from jaxglm.api.effects.report import Effects, format_rows, join_labels
from jaxglm.api.result import Fit
from jaxglm.api.tidy import get_column_names
from jaxglm.inference.multiplicity import adjust_p
from jaxglm.inference.ranking import compute_ranking
from jaxglm.validation.naming import build_unknown_name_error
from jaxglm.validation.table import Table, read_numbers

__all__ = [
    "coefficients", "curve", "diagnostics", "dispersions", "effects", "ma", "p_values", "profile",
    "volcano",
]  # fmt: skip

_MAX_PLOTTED_ENTRIES = 200
_REFERENCE_STYLE: dict[str, Any] = {"color": "0.45", "linestyle": "--", "linewidth": 1}


def _get_axes(ax: Axes | None, height: float = 4) -> Axes:
    return ax or plt.subplots(figsize=(6, height), layout="constrained")[1]


def _require_single_model(fit: Fit) -> None:
    if fit.shape:
        raise ValueError(f"this plot is of one model, not a batch of {fit.shape}; pass fit[i]")


def _escape_text(name: Any) -> str:
    return str(name).replace("$", r"\$")


def _draw_points(ax: Axes, x: Any, y: Any, **style: Any) -> None:
    is_large = np.size(x) > 2000
    ax.scatter(x, y, 5 if is_large else 16, alpha=0.6, linewidths=0, rasterized=is_large, **style)


def diagnostics(fit: Fit) -> Figure:
    """Plot residuals by prediction, their normal quantiles and spread, and influence.

    Args:
        fit: the fit of one model.

    Returns:
        A figure with four panels.

    Raises:
        ValueError: if `fit` is a batch, or its response has classes.
    """
    _require_single_model(fit)
    if fit.classes:
        raise ValueError("classes have no mean to take residuals from; use plots.curve or effects")
    eta, residuals = np.asarray(fit.predict(scale="link")), np.asarray(fit.residuals())
    leverage, cook = np.asarray(fit.leverage()), np.asarray(fit.cooks_distance())
    with np.errstate(all="ignore"):
        standardised = residuals / np.sqrt(float(fit.dispersion) * (1 - leverage))
    standardised[~np.isfinite(standardised)] = np.nan
    ordered = np.sort(standardised[~np.isnan(standardised)])
    normal = ndtri((np.arange(len(ordered)) + 0.5) / len(ordered))

    figure, axes = plt.subplots(2, 2, figsize=(9, 7), layout="constrained")
    scaled = "Standardised residual"
    panels = [
        ("Residuals", eta, "Linear predictor", residuals, "Deviance residual"),
        ("Normal quantiles", normal, "Normal quantile", ordered, scaled),
        ("Spread", eta, "Linear predictor", np.sqrt(abs(standardised)), f"√|{scaled.lower()}|"),
        ("Influence (rows by Cook's distance)", leverage, "Leverage", standardised, scaled),
    ]
    for ax, (title, x, xlabel, y, ylabel) in zip(axes.flat, panels, strict=True):
        _draw_points(ax, x, y)
        ax.set(title=title, xlabel=xlabel, ylabel=ylabel)
    axes[0, 0].axhline(0, **_REFERENCE_STYLE)
    axes[0, 1].axline((0, 0), slope=1, **_REFERENCE_STYLE)
    axes[1, 1].axhline(0, **_REFERENCE_STYLE)
    for row in np.argsort(-cook)[: min(3, np.count_nonzero(~np.isnan(cook)))]:
        position = leverage[row], standardised[row]
        axes[1, 1].annotate(str(row), position, (3, 3), textcoords="offset points", fontsize=8)
    return figure


def coefficients(
    fit: Fit, level: float = 0.95, method: str = "wald", *, ax: Axes | None = None
) -> Axes:
    """Plot each coefficient with its interval. The intercepts of formulas are omitted.

    Args:
        fit: the fit of one model.
        level: the confidence level.
        method: `"wald"` or `"profile"`, as for `Fit.conf_int`.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: if `fit` is a batch.
    """
    _require_single_model(fit)
    fit = fit.joint if fit.predictor == "mu" else fit
    names = get_column_names(fit)
    shown = [j for j, name in enumerate(names) if name.split(":")[-1] != "Intercept"] or [0]
    coef, limits = np.asarray(fit.coef)[shown], np.asarray(fit.conf_int(level, method))[shown]
    ax = _draw_intervals(ax, [names[j] for j in shown], coef, np.asarray(fit.se)[shown], limits, 0)
    ax.set(xlabel=f"Estimate and {100 * level:g}% interval")
    return ax


def _draw_intervals(
    ax: Axes | None, names: Any, estimate: Any, se: Any, limits: Any, null: float | None
) -> Axes:
    ax, positions = _get_axes(ax, 1.2 + 0.35 * len(names)), np.arange(len(names))
    if null is not None:
        ax.axvline(null, **_REFERENCE_STYLE)
    ax.plot(np.where(np.isinf(se), np.nan, estimate), positions, "o")
    ax.update_datalim([(x, 0) for x in limits[np.isfinite(limits)]])
    ax.autoscale_view()
    # An unbounded interval extends to the axis limit.
    x_limits = ax.set_xlim(ax.get_xlim())
    ax.hlines(positions, *np.clip(limits, *x_limits).T)
    flags = np.select([np.isinf(se), np.isnan(estimate)], [" (diverges)", " (aliased)"], "")
    ax.set_yticks(positions, [_escape_text(x) + flag for x, flag in zip(names, flags, strict=True)])
    ax.set(ylim=(len(names) - 0.5, -0.5))
    return ax


def effects(result: Effects, x: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot marginal effects, marginal means or their comparisons, with their intervals.

    Args:
        result: from `Fit.marginal_effects`, `Fit.marginal_means` or `Effects.pairwise`.
        x: a numerical label, such as a variable of `at`, to draw curves with bands along. By
            default each entry has a row.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Raises:
        TypeError: if `result` is not an `Effects`.
        ValueError: if `x` is not a numerical label, or there are more than 200 rows or curves.
    """
    if not isinstance(result, Effects):
        raise TypeError(f"pass the result of marginal_effects or marginal_means, not {result!r}")
    labels = join_labels(result.labels.models, result.labels.entries)
    if x is not None and x not in labels:
        raise build_unknown_name_error(x, "a label of these entries", labels)
    others = labels if x is None else labels.drop(columns=x)
    curve_codes, names = pd.factorize(pd.Series(format_rows(others)))
    if (count := len(labels if x is None else names)) > _MAX_PLOTTED_ENTRIES:
        raise ValueError(
            f"a plot has at most {_MAX_PLOTTED_ENTRIES} rows or curves, not {count:,}; select "
            "models with fit[key], or fewer variables"
        )
    parts = result.estimate, result.se, result.lower, result.upper
    (estimate, se, lower, upper), null = map(np.ravel, parts), result.labels.null
    title = f"{result.labels.description} and {100 * result.labels.level:g}% interval"
    if x is None:
        ax = _draw_intervals(ax, names[curve_codes], estimate, se, np.c_[lower, upper], null)
        ax.set(xlabel=title)
        return ax
    ax, grid = _get_axes(ax), read_numbers(labels[x], x)
    order, lines = np.argsort(grid), []
    for code in range(len(names)):
        rows = order[curve_codes[order] == code]
        lines.append(_draw_band(ax, grid[rows], estimate[rows], lower[rows], upper[rows]))
    if null is not None:
        ax.axhline(null, **_REFERENCE_STYLE)
    if names[0]:
        ax.legend(lines, list(map(_escape_text, names)))
    ax.set(xlabel=_escape_text(x), ylabel=title)
    return ax


def _draw_band(ax: Axes, x: Any, estimate: Any, lower: Any, upper: Any, **style: Any) -> Any:
    (line,) = ax.plot(x, estimate, **style)
    ax.fill_between(x, lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)
    return line


def curve(
    fit: Fit,
    data: Any,
    x: str,
    *,
    y: str | None = None,
    at: dict[str, Any] | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
    label: str | None = None,
) -> Axes:
    """Plot the fitted mean over the range of one column, with its confidence band.

    A response with classes has a curve for the probability of each.

    Args:
        fit: the fit of one model, from `glm`.
        data: a frame with the columns that the model uses.
        x: the column on the horizontal axis.
        y: a column to draw as points.
        at: values for other columns; by default the lower median or the most frequent level.
        level: the confidence level.
        ax: the axes to draw on; by default those of a new figure.
        label: the curve's label in a legend.

    Returns:
        The axes.

    Raises:
        TypeError: if `fit` is not from `glm`.
        ValueError: if `fit` is a batch, or the model does not use `x` or a key of `at`.
    """
    _require_single_model(fit)
    if not (origin := getattr(fit, "origin", None)):
        raise TypeError("curve needs a fit from jaxglm.glm; for arrays, plot predict_interval")
    table, at = Table(data), at or {}
    designs = origin.design, *origin.parameter_designs.values()
    used = [name for design in designs for name in design.scope.columns]
    used += filter(None, [origin.offset_column, *origin.aux_columns.values()])
    for name in [x, *at]:
        if name not in used:
            raise build_unknown_name_error(name, "a column that the model uses", used)
    observed = read_numbers(table[x], x)
    grid = np.linspace(np.nanmin(observed), np.nanmax(observed), 128)
    constants = {name: _get_typical_value(table[name]) for name in used if name in table} | at
    band = fit.predict_interval(pd.DataFrame(constants | {x: grid}), level=level)

    ax = _get_axes(ax)
    curves = (np.atleast_2d(values.T) for values in (band.estimate, band.lower, band.upper))
    classes = fit.classes if band.estimate.ndim > 1 else None
    for name, *values in zip(
        map(_escape_text, classes) if classes else [label], *curves, strict=True
    ):
        line = _draw_band(ax, grid, *values, label=name)
    if classes:
        ax.legend(title=label)
    if y is not None:
        _draw_points(ax, observed, read_numbers(table[y], y), color=line.get_color())
    response = y or origin.formula.rpartition("~")[0].strip() or "Mean"
    ax.set(xlabel=_escape_text(x), ylabel=_escape_text(response))
    return ax


def _get_typical_value(column: pd.Series) -> Any:
    if column.dtype.kind in "iuf":
        return column.quantile(0.5, interpolation="lower")
    return column.mode().iloc[0]


def profile(fit: Fit, a: Any, level: float = 0.95, *, ax: Axes | None = None) -> Axes:
    """Plot the profile log-likelihood of one contrast, with its interval.

    Args:
        fit: the fit of one model.
        a: one contrast, as for `Fit.contrast`.
        level: the confidence level.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: if `fit` is a batch.
    """
    _require_single_model(fit)
    profiled, interval = fit.profile(a), fit.contrast(a, level=level, method="profile")
    ax = _get_axes(ax)
    ax.plot(profiled.values, profiled.loglik)
    x_limits = ax.set_xlim(ax.get_xlim())
    limits = np.clip([float(interval.lower), float(interval.upper)], *x_limits)
    ax.axvspan(*limits, alpha=0.15, linewidth=0, label=f"{100 * level:g}% interval")
    ax.axvline(float(interval.estimate), **_REFERENCE_STYLE)
    ax.set(xlabel=_format_contrast(a), ylabel="Profile log-likelihood")
    ax.legend(loc="lower center")
    return ax


def _format_contrast(a: Any) -> str:
    return _escape_text(a) if isinstance(a, str) else "Contrast"


def _test_contrast(
    fit: Fit, a: Any, is_finite: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The estimate, p-value and log p-value of each model of a batch that has a test."""
    if not fit.shape:
        raise ValueError("this plot is of a batch of models, not of one")
    test = fit.contrast(a)
    if test.p_value.shape != fit.shape:
        raise ValueError("this plot is of one contrast, not several")
    has_test = ~np.isnan(np.asarray(test.p_value))
    estimate, p, log_p = map(np.asarray, (test.estimate, test.p_value, test.log_p_value))
    if (
        is_finite
        and fit.moderation is not None
        and (diverges := np.isinf(np.asarray(test.se))).any()
    ):
        shrunken = compute_ranking(fit, a)[1]["shrunken_estimate"].reshape(fit.shape)
        estimate = np.where(diverges, shrunken, estimate)
    return estimate[has_test], p[has_test], log_p[has_test]


def _format_title(fit: Fit, tested_count: int) -> str:
    untested_count = fit.status.size - tested_count
    return f"{tested_count:,} models" + (
        f"; {untested_count:,} more have no test" if untested_count else ""
    )


def volcano(fit: Fit, a: Any, fdr: float = 0.05, *, ax: Axes | None = None) -> Axes:
    """Plot each model's estimate of a contrast against its p-value, with discoveries marked.

    In a moderated fit, an estimate that diverges is drawn at its shrunken value.

    Args:
        fit: a batch of models.
        a: one contrast, as for `Fit.contrast`.
        fdr: the false discovery rate, controlled by the Benjamini-Hochberg procedure.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: if `fit` is one model, or `a` is several contrasts.
    """
    estimate, p, log_p = _test_contrast(fit, a, is_finite=True)
    ax = _get_axes(ax)
    _draw_discoveries(ax, estimate, -log_p / np.log(10), adjust_p(p), fdr)
    ax.set(xlabel=_format_contrast(a), ylabel=r"$-\log_{10} p$", title=_format_title(fit, len(p)))
    return ax


def _draw_discoveries(ax: Axes, x: np.ndarray, y: np.ndarray, q: Any, fdr: float) -> None:
    is_discovery = q <= fdr
    _draw_points(ax, x[~is_discovery], y[~is_discovery], color="0.6")
    label = f"{is_discovery.sum():,} at a false discovery rate of {100 * fdr:g}%"
    _draw_points(ax, x[is_discovery], y[is_discovery], color="C3", label=label)
    # Room for the legend above the highest point.
    bottom, top = ax.get_ylim()
    ax.set_ylim(top=top + 0.12 * (top - bottom))
    ax.legend(loc="upper center")


def _set_mean_axis(ax: Axes, fit: Fit) -> None:
    is_positive = fit.family.support in ("count", "positive", "nonnegative")
    ax.set(xscale="log" if is_positive else "linear", xlabel="Mean response")


def ma(
    fit: Fit, a: Any, fdr: float = 0.05, *, shrunken: bool = True, ax: Axes | None = None
) -> Axes:
    """Plot each model's estimate of a contrast against its mean response, with discoveries marked.

    Args:
        fit: a batch of models.
        a: one contrast, as for `Fit.contrast`.
        fdr: the false discovery rate, controlled by the Benjamini-Hochberg procedure.
        shrunken: whether to draw the shrunken estimates of `Fit.rank_models`. Otherwise estimates
            that diverge are omitted.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: if `fit` is one model, or `a` is several contrasts.
    """
    columns = compute_ranking(fit, a)[1]
    estimate = np.where(np.isinf(columns["se"]), np.nan, columns["estimate"])
    estimate = columns["shrunken_estimate"] if shrunken else estimate
    has_test, ax = ~np.isnan(columns["p_value"]), _get_axes(ax)
    _set_mean_axis(ax, fit)
    ax.axhline(0, **_REFERENCE_STYLE)
    mean, q = columns["mean"][has_test], columns["q_value"][has_test]
    _draw_discoveries(ax, mean, estimate[has_test], q, fdr)
    ylabel = _format_contrast(a) + ", shrunken" * shrunken
    ax.set(ylabel=ylabel, title=_format_title(fit, len(q)))
    return ax


def dispersions(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Plot each model's raw and moderated dispersion against its mean response, with the trend.

    Args:
        fit: a batch of models, fitted with `moderate=True`.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: if `fit` is not a moderated batch.
    """
    if (moderation := fit.moderation) is None or not fit.shape:
        raise ValueError("this plot is of a batch of models that was fitted with moderate=True")
    is_shown, ax = moderation.raw > 0, _get_axes(ax)
    mean = moderation.mean[is_shown]
    _draw_points(ax, mean, moderation.raw[is_shown], color="0.6", label="Raw")
    _draw_points(ax, mean, moderation.posterior[is_shown], color="C0", label="Moderated")
    ax.plot(np.sort(mean), moderation.trend[is_shown][np.argsort(mean)], "C3", label="Trend")
    _set_mean_axis(ax, fit)
    ax.set(yscale="log", ylabel=_escape_text(moderation.parameter))
    ax.legend(loc="lower right", markerscale=2)
    return ax


def p_values(fit: Fit, a: Any, bins: int = 20, *, ax: Axes | None = None) -> Axes:
    """Plot a histogram of a contrast's p-values, which is flat if no model has an effect.

    Args:
        fit: a batch of models.
        a: one contrast, as for `Fit.contrast`.
        bins: the number of bins.
        ax: the axes to draw on; by default those of a new figure.

    Returns:
        The axes.

    Raises:
        ValueError: if `fit` is one model, or `a` is several contrasts.
    """
    _, p, _ = _test_contrast(fit, a)
    ax = _get_axes(ax)
    ax.hist(p, bins, range=(0, 1), edgecolor="white")
    ax.axhline(len(p) / bins, **_REFERENCE_STYLE, label="If every null hypothesis held")
    title = _format_title(fit, len(p))
    ax.set(xlabel=f"p-value of {_format_contrast(a)}", ylabel="Models", title=title)
    ax.legend()
    return ax
