"""The arguments of `fit`, from those of `glm`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy.sparse import issparse

from jaxglm.families import Family
from jaxglm.formula import alignment
from jaxglm.formula.columns import infer_column_type
from jaxglm.formula.design import Design, add_offsets, build_matrix, build_terms
from jaxglm.formula.encoder import FactorEncoder
from jaxglm.formula.evaluation import Evaluator, Expression, SequentialCallFound
from jaxglm.formula.matrix import HostMatrix
from jaxglm.formula.missing import MissingValues
from jaxglm.formula.response import read_response
from jaxglm.formula.rowdata import RowData, find_null_rows
from jaxglm.formula.scope import Resolver
from jaxglm.formula.syntax import ParsedFormula, parse_formula
from jaxglm.validation.classes import read_classes
from jaxglm.validation.locking import hold_pandas_lock
from jaxglm.validation.naming import build_unknown_name_error
from jaxglm.validation.table import Table, is_frame


class Arrays(NamedTuple):
    X: HostMatrix
    # y, weights, frequency, offset and aux.
    per_row: dict[str, Any]
    design: Design
    labels: pd.DataFrame | None
    response_note: str | None
    missing: MissingValues
    # The design of each parameter that has a formula. Their columns follow those of mu in X.
    parameter_designs: dict[str, Design]
    classes: tuple[Any, ...] | None


class _RightSide:
    """A formula's terms, and the expressions to evaluate for them."""

    def __init__(self, parsed: ParsedFormula, table: Table, caller: Mapping[str, Any]) -> None:
        for name in parsed.removed_names:
            if name not in table and name not in caller:
                raise build_unknown_name_error(name, "a column of the data", table.names)
        self.terms, resolver = parsed.terms, Resolver(table, caller)
        unique_factors = dict.fromkeys(factor for term in parsed.terms for factor in term.factors)
        self.sources = [factor.source for factor in unique_factors]
        self.factors = tuple(Expression(*resolver.resolve(factor)) for factor in unique_factors)
        self.offsets = tuple(Expression(*resolver.resolve(factor)) for factor in parsed.offsets)
        self.scope, self.columns = resolver.build_scope(), resolver.columns

    def build_design(
        self,
        values: Mapping[Expression, RowData],
        evaluator: Evaluator,
        mask: np.ndarray,
        sparse: bool | None,
        has_gram: bool = True,
        has_thresholds: bool = False,
    ) -> tuple[HostMatrix, Design]:
        encoders = [FactorEncoder(x.name, values[x].restrict(mask)) for x in self.factors]
        terms, names = build_terms(self.terms, self.sources, encoders, has_gram)
        X = build_matrix(terms, encoders, mask, sparse)
        column_types = {
            name: infer_column_type(column, mask & ~evaluator.null_rows[name])
            for name, column in self.columns.items()
        }
        factor_types = tuple(encoder.type for encoder in encoders)
        design = Design(
            self.factors, factor_types, self.offsets, terms, names, self.scope, column_types,
            issparse(X),
        )  # fmt: skip
        if has_thresholds and len(names) > 1 and not terms[0].factor_indices:
            # The thresholds replace the intercept.
            return X[:, 1:], design.drop_intercept()
        return X, design


def _parse_parameter_formula(name: str, formula: Any, available: tuple[str, ...]) -> ParsedFormula:
    if not isinstance(formula, str):
        raise TypeError(
            f'formulas[{name!r}] must be text, such as "~ z", not {type(formula).__name__}'
        )
    parsed = parse_formula(formula, available)
    if parsed.responses or parsed.offsets:
        raise ValueError(
            f'formulas[{name!r}] takes no left side and no offset: write it as "~ z", not '
            f"{formula!r}"
        )
    return parsed


@hold_pandas_lock
def build_arrays(
    formula: str,
    table: Table,
    family: Family,
    given: Mapping[str, Any],
    by: tuple[str, ...],
    caller: Mapping[str, Any],
    sparse: bool | None,
    has_gram: bool = True,
    models: pd.DataFrame | None = None,
    formulas: Mapping[str, Any] | None = None,
    absorbed_columns: Sequence[str] = (),
) -> Arrays:
    """Rows with a missing value keep their index, with frequency zero.

    `has_gram` is whether the solver needs a matrix of size p by p. `models` labels an array `y`.
    """
    if not isinstance(formula, str):
        raise TypeError(f'formula must be text, such as "y ~ x", not {type(formula).__name__}')
    references = [*given.values(), *given["aux"].values(), *by, *absorbed_columns]
    reserved_names = {value for value in references if isinstance(value, str)}
    available = tuple(x for x in map(str, table.names) if x not in reserved_names)
    parsed = parse_formula(formula, available)
    if bool(parsed.responses) == (given["y"] is not None):
        if models is not None:
            raise ValueError(
                "an AnnData's variables are the responses, so the formula takes no left side; to "
                "model one column of its obs, pass adata.obs as the data"
            )
        raise ValueError("give the response once: either left of ~ in the formula, or as y=")
    if not len(table):
        raise ValueError("the data has no rows")
    left, right = Resolver(table, caller), _RightSide(parsed, table, caller)
    responses = [Expression(*left.resolve(factor)) for factor in parsed.responses]
    unused = tuple(x for x in available if x not in left.columns)
    others = {
        name: _RightSide(_parse_parameter_formula(name, text, unused), table, caller)
        for name, text in (formulas or {}).items()
    }
    classes = None
    if family.density.has_classes and not responses:
        codes, classes = read_classes(given["y"], family.density)
        given = {**given, "y": codes}
    per_row, labels = _read_row_arguments(given, table, models)
    columns, namespace = dict(left.columns), left.build_scope().build_namespace()
    expressions, offsets = [*responses], right.offsets
    for side in (right, *others.values()):
        columns, namespace = columns | side.columns, namespace | side.scope.build_namespace()
        expressions += [*side.factors, *side.offsets]
    evaluator = Evaluator(table, columns, namespace, by, is_fitting=True)
    keys = {name: find_null_rows(table[name]) for name in (*by, *absorbed_columns)}
    values, missing = _evaluate_expressions(expressions, evaluator, keys, per_row)

    mask, has_thresholds = ~missing.rows, family.support == "ordered"
    X, design = right.build_design(values, evaluator, mask, sparse, has_gram, has_thresholds)
    built = {name: x.build_design(values, evaluator, mask, False) for name, x in others.items()}
    X = np.hstack([X, *(matrix for matrix, _ in built.values())]) if built else X

    per_row["offset"] = add_offsets(offsets, [values[x] for x in offsets], per_row["offset"])
    note = None
    if responses:
        parts = [values[response].restrict(mask) for response in responses]
        per_row["y"], trials, note, classes = read_response(
            responses[0].name, parts, family, bool(by)
        )
        if trials is not None:
            per_row["weights"] = trials * (1 if per_row["weights"] is None else per_row["weights"])
    if missing.rows.any():
        frequency = 1.0 if per_row["frequency"] is None else per_row["frequency"]
        xp = jax.numpy if isinstance(frequency, jax.Array) else np
        per_row["frequency"] = xp.where(missing.rows, 0, frequency)
    parameter_designs = {name: entry for name, (_, entry) in built.items()}
    return Arrays(X, per_row, design, labels, note, missing, parameter_designs, classes)


def _evaluate_expressions(
    expressions: Sequence[Expression],
    evaluator: Evaluator,
    null_keys: dict[str, np.ndarray],
    per_row: Mapping[str, Any],
) -> tuple[dict[Expression, RowData], MissingValues]:
    """Each expression's values, learned from the complete rows, and the rows that are dropped."""
    while True:
        missing = MissingValues(evaluator.row_count)
        required = [name for x in expressions for name in x.find_required_columns()]
        for name, is_null in ({x: evaluator.null_rows[x] for x in required} | null_keys).items():
            missing.add(name, is_null)
        for name, argument in {**per_row, **per_row["aux"]}.items():
            missing.add_nans(name, argument)
        missing.require_complete_row()
        mask = ~missing.rows
        try:
            values = {x: evaluator.evaluate(x, mask) for x in expressions}
        except SequentialCallFound:
            for expression in expressions:
                expression.clear_state()
            continue
        for expression, result in values.items():
            if result.mask is not mask:
                missing.add(expression.name, mask & ~result.mask)
        missing.require_complete_row()
        return values, missing


def _read_row_arguments(
    given: Mapping[str, Any], table: Table, labels: Any
) -> tuple[dict[str, Any], Any]:
    given = dict(given)
    if is_frame(given["y"]):
        given["y"], labels = alignment.read_labelled_matrix("y", given["y"], table)

    def read_argument(name: str, value: Any) -> Any:
        return None if value is None else alignment.read_row_numbers(name, value, table, labels)

    aux = {key: read_argument(f"aux[{key!r}]", value) for key, value in given.pop("aux").items()}
    return {name: read_argument(name, value) for name, value in given.items()} | {
        "aux": aux
    }, labels
