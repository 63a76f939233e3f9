"""`glm`: from a formula and a data frame to a Fit."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic.utils.context import capture_context

from jaxglm import families
from jaxglm.api import predictors
from jaxglm.api.fitting import fit
from jaxglm.api.result import Fit
from jaxglm.families import Family
from jaxglm.formula import absorbed, alignment, arrays, groups
from jaxglm.formula.aliasing import find_collinear_columns
from jaxglm.formula.grouped import GroupedFit, fit_groups
from jaxglm.formula.origin import Origin
from jaxglm.formula.result import FormulaFit, recast_fit
from jaxglm.formula.syntax import split_absorbed
from jaxglm.numerics.precision import apply_precision_rule, has_jax_arrays, is_traced
from jaxglm.validation.annotated import check_layer, is_anndata, read_responses
from jaxglm.validation.locking import PANDAS_LOCK, hold_pandas_lock
from jaxglm.validation.table import Table
from jaxglm.validation.text import warn_on_spelling_variants
from jaxglm.validation.warnings import collect_warnings, warn


def glm(
    formula: str,
    data: Any,
    family: Family | str = "gaussian",
    *,
    weights: Any = None,
    offset: Any = None,
    aux: Mapping[str, Any] | None = None,
    formulas: Mapping[str, str] | None = None,
    by: Any = None,
    y: Any = None,
    layer: str | None = None,
    frequency: Any = None,
    missing: str = "drop",
    sparse: bool | None = None,
    context: Mapping[str, Any] | None = None,
    **options: Any,
) -> FormulaFit:
    """Fit a formula to a data frame: once, per group, or per row of `y`.

    Labelled arguments, and a Series inside the formula, are aligned by their labels or refused.

    Args:
        formula: in formulaic's syntax, with R's `offset()`, `cbind(successes, failures)`, `ns()`
            and `^`. Factors after `|` are [absorbed](panels.md). It is evaluated as Python, so it
            must come from a source that you trust.
        data: a pandas or polars frame, or a dict of columns. Or an AnnData, in memory or backed:
            the formula reads its `obs`, and each variable gets a model, labelled by `var_names`.
        family: a `Family`, or the name of a built-in one.
        weights: prior weights, as a column name or an array.
        offset: a column name or an array, which is added to the formula's offsets.
        aux: a dict of the column names or arrays that the log-likelihood names.
        formulas: a dict with a right side, such as `"~ z"`, for any of the family's parameters,
            each of which then has a linear predictor.
        by: the name of one column, or a list of names, which may be integers. Each group gets a
            model.
        y: `(models, n)` responses, for a formula without a left side. A frame's columns are
            matched to the rows of `data` by label. A sparse or on-disk array is read in blocks.
        layer: the layer of an AnnData that holds the responses; by default its `X`.
        frequency: the repeats of each row, as a column name or an array.
        missing: `"drop"` excludes incomplete rows, with a warning; `"raise"` refuses them.
        sparse: whether the design is a SciPy sparse matrix. By default it is if it is wide and
            mostly zeros, as a factor of many levels makes it, and there is no `by` or JAX array.
        context: variables and functions for the formula; by default the caller's. Their values
            are copied at the fit.
        **options: those of `fit`, such as `moderate`.

    Returns:
        A `Fit` that predicts from a data frame, and also has `formula`, `groups`, `labels` and
        `labelled`.

    Raises:
        ValueError: if the formula cannot be evaluated or has arithmetic outside `I()`, numbers
            are stored as text, labels do not match, or no complete row is left.
        TypeError: if `formula`, `data`, `aux` or `by` has another type, or a term holds dates.

    Examples:
        >>> data = {"arm": ["a", "a", "b", "b"], "count": [2, 4, 5, 7]}
        >>> glm("count ~ arm", data, "poisson").predict({"arm": ["b", "a"]}).round(6)
        array([6., 3.])
    """
    if missing not in ("raise", "drop"):
        raise ValueError(f'missing must be "raise" or "drop", not {missing!r}')
    if not isinstance(aux, Mapping | None):
        raise TypeError(f'aux must be a dict, such as {{"event": "e"}}, not {type(aux).__name__}')
    by = _read_by(by)
    table, family = Table(data), predictors.unbind_family(families.resolve(family))
    if "designs" in options:
        raise TypeError('glm takes formulas={"theta": "~ z"} in place of designs=')
    formulas = predictors.order_designs(family, formulas, "formulas")
    check_layer(layer, data, "data")
    models = None
    if is_anndata(data):
        if y is not None:
            raise ValueError("an AnnData holds the responses; with y=, pass adata.obs as the data")
        y = read_responses(data, layer)
        with PANDAS_LOCK:
            models = data.var_names.to_frame(index=False, name=data.var_names.name or "model")
    caller = capture_context(1 if context is None else context) or {}
    given = {"y": y, "weights": weights, "frequency": frequency, "offset": offset, "aux": aux or {}}
    given, family, options = apply_precision_rule(y, (given, family, options))
    if by and sparse:
        raise ValueError("a fit with by= has dense designs; leave sparse= out")
    regressors, factors = split_absorbed(formula)
    absorbed.check_options(factors, by, sparse, options)
    if factors and formulas:
        raise ValueError("absorbed factors need a model with one predictor; leave formulas= out")
    if formulas or family.density.has_classes:
        if sparse:
            raise ValueError("a fit with several predictors has dense designs; leave sparse= out")
        sparse = False
    if sparse is None and (by or factors or has_jax_arrays((given, family, options))):
        sparse = False
    has_gram = options.get("solver") is None
    with collect_warnings() as data_notes:
        inputs = arrays.build_arrays(
            regressors,
            table,
            family,
            given,
            by,
            caller,
            sparse,
            has_gram,
            models,
            formulas,
            sum(factors, ()),
        )
        if factors:
            inputs = inputs._replace(X=inputs.X[:, 1:], design=inputs.design.drop_intercept())
            options["absorb"] = absorbed.read_absorbed(table, factors)
        labels: Any = inputs.labels
        if by:
            codes, labels = groups.number_groups([table[name] for name in by])
            _warn_of_key_spellings(labels)
    dropped = inputs.missing
    if dropped.format_note() and missing == "raise":
        raise ValueError(f'the data has missing values ({dropped.causes}), and missing="raise"')

    may_drop_in_fit = dropped.has_unscanned_array and missing == "drop"
    names = inputs.design.column_names
    with PANDAS_LOCK:
        axis_labels = alignment.build_labels(table, labels)
        family, options = alignment.align_fit_options(axis_labels, names, family, options)
    designs = {"mu": inputs.design} | inputs.parameter_designs
    if not factors and predictors.needs_layout(
        inputs.X, family, formulas, inputs.per_row["aux"], options
    ):
        columns = {key: (len(x.column_names), x.column_names) for key, x in designs.items()}
        family, layout = predictors.bind_family(family, columns, inputs.classes)
        options = {**options, "designs": layout}
    # The call issues one warning, with the fit's message after the count of dropped rows.
    with collect_warnings() as notes:
        if by:
            result = fit_groups(inputs.X, inputs.per_row, family, codes, len(labels), options)
            n_dropped = np.bincount(codes[dropped.rows & (codes >= 0)], minlength=len(labels))
        else:
            policy = "drop" if dropped.cells.any() or may_drop_in_fit else "raise"
            result = fit(inputs.X, family=family, **inputs.per_row, missing=policy, **options)
            if may_drop_in_fit:
                dropped.add_rows_dropped_by_fit(inputs.per_row, np.asarray(result.n_obs))
            n_dropped = dropped.count_per_model
    note = dropped.format_note()
    if lines := [*filter(None, [note]), *data_notes, *notes]:
        warn("\n".join(lines))

    origin = Origin(
        formula,
        inputs.design,
        table.library,
        by,
        aux_columns={name: value for name, value in (aux or {}).items() if isinstance(value, str)},
        offset_column=offset if isinstance(offset, str) else None,
        has_offset_argument=offset is not None,
        response_note=inputs.response_note,
        missing_note=note,
        data_notes=tuple(data_notes),
        level_columns=_find_level_columns(inputs, result, given, by),
        formulas=formulas,
        parameter_designs=inputs.parameter_designs,
        labels=labels,
        label_rows=np.broadcast_to(0 if labels is None else np.arange(len(labels)), result.shape),
        n_dropped=np.broadcast_to(n_dropped, result.shape),
    )
    result = result.attach_labels(axis_labels)
    fit_class = GroupedFit if by else absorbed.AbsorbedFormulaFit if factors else FormulaFit
    return recast_fit(result, fit_class, names=names, origin=origin)


def _read_by(by: Any) -> tuple[str, ...]:
    names = () if by is None else (by,) if isinstance(by, str | int | np.integer) else tuple(by)
    are_labels = all(isinstance(name, str | int | np.integer) for name in names)
    if not are_labels or len(set(map(str, names))) < len(names):
        raise TypeError("by must be a column name or a list of distinct ones")
    return tuple(map(str, names))


@hold_pandas_lock
def _warn_of_key_spellings(labels: pd.DataFrame) -> None:
    for name, keys in labels.items():
        if keys.dtype.kind == "O":
            warn_on_spelling_variants(
                name, keys.unique().tolist(), "They were fitted as separate groups"
            )


def _find_level_columns(
    inputs: arrays.Arrays, result: Fit, given: Mapping[str, Any], by: tuple[str, ...]
) -> np.ndarray:
    """The columns whose aliasing shows that a model lacks a level.

    A column that is collinear in the whole frame is not among them: it alone is NaN, as in R.
    """
    level_columns = inputs.design.level_columns
    if ranges := [np.arange(*entry[1:]) for entry in result.family.density.predictors]:
        others = [design.level_columns for design in inputs.parameter_designs.values()]
        level_columns = np.concatenate([level_columns, *others])[np.concatenate(ranges)]
    if by or not level_columns.any():
        return level_columns
    if not result.shape and inputs.per_row["weights"] is None and given["frequency"] is None:
        return np.zeros_like(level_columns)
    if not is_traced(result.solution):
        is_aliased_in_all = result.is_aliased.reshape(-1, len(level_columns)).all(0)
        if not (is_aliased_in_all & level_columns).any():
            return level_columns
    designs = [inputs.X[:, entry] for entry in ranges] or [inputs.X]
    is_collinear = [find_collinear_columns(X, ~inputs.missing.rows) for X in designs]
    return level_columns & ~np.concatenate(is_collinear)
