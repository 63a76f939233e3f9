"""What `Fit.summary` shows: the coefficients of one model, or their quantiles over a batch."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxglm.api.report import Report
from jaxglm.api.tidy import get_column_names, get_model_labels
from jaxglm.inference.estimates import Estimates
from jaxglm.objective.solution import Status
from jaxglm.validation.locking import hold_pandas_lock

LIKELIHOOD_MEASURES = ("deviance", "null_deviance", "loglik", "aic", "bic")
# A summary suggests moderate=True for this many models, if most have no more residual df than this.
_MIN_MODERATED_COUNT, _MAX_MODERATED_DF = 100, 20
_STARS = {"***": 0.001, "**": 0.01, "*": 0.05, ".": 0.1}
_STATUS_DESCRIPTIONS = {
    Status.RANK_DEFICIENT: "coefficients shown as NA cannot be estimated from these rows",
    Status.BOUNDARY: "the maximum is on a boundary, where Wald tests are unreliable",
    Status.SEPARATED: "coefficients with infinite standard errors diverge; test them by drop1()",
    Status.NOT_CONVERGED: "the estimates are the last iterate, not a maximum",
    Status.INVALID_INPUT: "the data are not valid for this family",
}


def _format_number(value: Any, digits: int = 5) -> str:
    value = float(value)
    if math.isnan(value):
        return "NA"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e12 else f"{value:.{digits}g}"


def _format_column(values: Any, digits: int = 4) -> list[str]:
    """With the same decimals, unless the values' magnitudes are too far apart for that."""
    values = np.asarray(values, float)
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    smallest, largest = np.floor(
        np.log10([magnitudes.min(), magnitudes.max()] if len(magnitudes) else [1, 1])
    )
    decimals = max(int(digits - 1 - smallest), 0)
    format_spec = f".{decimals}f" if decimals + max(largest, 0) <= 9 else f".{digits - 1}e"
    return ["NA" if math.isnan(value) else format(value, format_spec) for value in values]


def _format_p_value(p: float) -> str:
    return "<1e-300" if p < 1e-300 else _format_number(p, 3)


@hold_pandas_lock
def _format_heading(fit: Estimates) -> list[str]:
    origin = getattr(fit, "origin", None)
    lines = [f"Formula: {origin.formula}"] if origin else []
    lines.append(f"Family:  {fit.family.name}, {fit.family.link.name} link")
    if fit.layout:
        parameters, formulas = fit.family.density.parameters, getattr(origin, "formulas", {})
        for name, _ in fit.layout.designs[1:]:
            formula = f" {formulas[name].strip()}" if name in formulas else ""
            lines.append(f"         {name}{formula}, {parameters[name].link.name} link")
        lines += [f"Classes: {', '.join(map(str, fit.classes))}"] if fit.classes else []
    if not fit.shape and (labels := get_model_labels(fit)).size:
        lines.append("Model:   " + ", ".join(f"{key} = {x[0]}" for key, x in labels.items()))
    return lines


def _would_gain_from_moderation(fit: Estimates) -> bool:
    has_one_parameter = len(fit.family.shapes) + fit.family.estimates_dispersion == 1
    if (
        not has_one_parameter
        or fit.layout
        or fit.penalty_kind
        or fit.status.size < _MIN_MODERATED_COUNT
    ):
        return False
    return np.mean(np.asarray(fit.df_resid) <= _MAX_MODERATED_DF) >= 0.5


def _format_notes(fit: Estimates) -> list[str]:
    notes = []
    if origin := getattr(fit, "origin", None):
        notes += [origin.response_note, origin.missing_note, *origin.data_notes]
        terms = origin.design.terms
        notes += [f"{term} has one level, so no column" for term in terms if not terms[term]]
    if hasattr(fit, "describe_effects"):
        notes += fit.describe_effects()
    if fit.robust_kind:
        notes.append(f"standard errors are robust ({fit.robust_kind})")
    if fit.cluster_count is not None and not fit.shape:
        count = int(fit.cluster_count)
        notes.append(f"tests use t on {count - 1:,} degrees of freedom, for {count:,} clusters")
    if fit.moderation is not None:
        prior_df = np.ravel(fit.moderation.prior_df)[np.ravel(fit.status) <= Status.SEPARATED]
        notes.append(
            f"{fit.moderation.parameter} is moderated across the batch, with "
            f"{'a median of ' * bool(fit.shape)}"
            f"{_format_number(np.median(prior_df) if len(prior_df) else np.nan, 3)} prior degrees "
            "of freedom"
        )
    elif _would_gain_from_moderation(fit):
        notes.append(
            "each model has few residual degrees of freedom for its own dispersion, so tests have "
            "little power; if the models are exchangeable, as genes are, pass moderate=True"
        )
    penalties = {
        "firth": "estimates are bias-reduced by Firth's penalty",
        "shrinkage": "estimates are shrunk by a penalty, and have no standard errors",
        "optimiser": "estimates are from an optax solver, and have no standard errors",
    }
    notes.append(penalties.get(fit.penalty_kind or ""))
    return [f"Note: {note}." for note in notes if note]


def summarise_model(fit: Estimates, measures: Mapping[str, Any]) -> Report:
    """`measures` holds the `LIKELIHOOD_MEASURES`, or is empty for a fit without its data."""
    letter, status = "t" if fit.uses_t else "z", Status(int(fit.status))
    p_values = np.asarray(fit.p_value, float)
    stars = [
        next((star for star, threshold in _STARS.items() if p < threshold), "") for p in p_values
    ]
    columns = {
        "": get_column_names(fit),
        "Estimate": _format_column(fit.coef),
        "Std. Error": _format_column(fit.se),
        f"{letter} value": [
            _format_number(x) if not abs(x) < 1e6 else f"{x:.3f}" for x in fit.statistic
        ],
        f"Pr(>|{letter}|)": [_format_p_value(p) for p in p_values],
        " ": [star.ljust(3) for star in stars],
    }
    key = ", ".join(f"{star} p < {threshold}" for star, threshold in _STARS.items())
    lines = [key, ""] if any(stars) else []
    lines += _format_parameters(fit)
    if measures:
        text = {name: _format_number(value) for name, value in measures.items()}
        lines.append(
            f"Deviance: {text['deviance']} on {_format_number(fit.df_resid, 9)} degrees of freedom "
            f"(null model: {text['null_deviance']})"
        )
        if not np.isnan(measures["loglik"]):
            criteria = [
                f", {name.upper()}: {text[name]}" for name in ("aic", "bic") if name in text
            ]
            lines.append(f"Log-likelihood: {text['loglik']}{''.join(criteria)}")
    lines.append(f"Observations: {_format_number(fit.n_obs, 9)}, iterations: {fit.n_iter}")
    lines.append(f"Status: {status.name}" + (f"; {_STATUS_DESCRIPTIONS[status]}" if status else ""))
    table = [list(columns), *zip(*columns.values(), strict=True)]
    return Report.of(_format_heading(fit), table, lines + _format_notes(fit))


def _format_parameters(fit: Estimates) -> list[str]:
    lines, moderated = [], fit.moderation and fit.moderation.parameter
    if fit.family.has_unit_dispersion:
        source = "estimated" if fit.family.estimates_dispersion else "fixed"
        source = "moderated" if moderated == "dispersion" else source
        lines.append(f"Dispersion: {_format_number(fit.dispersion)} ({source})")
    errors = _split_thresholds(fit, fit.params_se)
    for name, value in _split_thresholds(fit, fit.params).items():
        source = f"std. error {_format_number(errors[name], 3)}" if name in errors else "fixed"
        source = "moderated" if name == moderated else source
        title = name[0].upper() + name[1:].replace("_", " " if name in fit.params else "_")
        lines.append(f"{title}: {_format_number(value)} ({source})")
    return lines


def _split_thresholds(fit: Estimates, values: Mapping[str, Any]) -> dict[str, Any]:
    """With an entry per threshold, named by the classes on its two sides."""
    if fit.family.support != "ordered":
        return dict(values)
    values, pairs = dict(values), itertools.pairwise(fit.classes or ())
    thresholds = values.pop("thresholds")
    return {f"threshold {a}|{b}": thresholds[..., i] for i, (a, b) in enumerate(pairs)} | values


def _format_quantiles(name: str, values: Any, is_usable: np.ndarray) -> list[str]:
    values = np.asarray(values, float)[is_usable]
    probabilities = [0, 0.25, 0.5, 0.75, 1]
    # An infinite auxiliary parameter is a valid estimate, but cannot be interpolated.
    method: Any = "linear" if np.isfinite(values).all() else "nearest"
    quantiles = np.quantile(values, probabilities, method=method) if len(values) else [np.nan] * 5
    return [name, f"{len(values):,}", *(_format_number(x, 4) for x in quantiles)]


def summarise_batch(fit: Estimates) -> Report:
    status, p_value = np.asarray(fit.status), np.asarray(fit.p_value)
    coef, converged = np.asarray(fit.coef), np.asarray(fit.converged)
    is_usable = (status <= Status.SEPARATED)[..., None] & ~np.isnan(coef) & ~np.isinf(fit.se)
    table = [["", "Models", "Min", "25%", "Median", "75%", "Max", "p < 0.05"]]
    for j, name in enumerate(get_column_names(fit)):
        tested = p_value[..., j][~np.isnan(p_value[..., j])]
        significant_fraction = f"{np.mean(tested < 0.05):.1%}" if len(tested) else "NA"
        table.append(
            [*_format_quantiles(name, coef[..., j], is_usable[..., j]), significant_fraction]
        )
    others = _split_thresholds(fit, {name: fit.params[name] for name in fit.params_se})
    others |= {"dispersion": fit.dispersion} if fit.family.estimates_dispersion else {}
    others |= {fit.moderation.parameter: fit.moderation.posterior} if fit.moderation else {}
    for name, values in (others | {"observations": fit.n_obs}).items():
        table.append([*_format_quantiles(f"({name})", values, converged & ~np.isnan(values)), ""])

    by = fit.origin.by if hasattr(fit, "origin") else ()
    layout = f", by {' and '.join(by)}" if by else f", shape {fit.shape}" * (len(fit.shape) > 1)
    counts = np.bincount(status.ravel(), minlength=len(Status))
    header_lines = [
        *_format_heading(fit),
        f"Models:  {status.size:,}{layout}",
        "Status:  " + ", ".join(f"{counts[key]:,} {key.name}" for key in Status if counts[key]),
    ]
    legend = "Each row gives quantiles over the models that have an estimate for it."
    return Report.of(header_lines, table, [legend, *_format_notes(fit)])
