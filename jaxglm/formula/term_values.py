"""Some terms of a design, evaluated again after variables of the data are given other values."""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxglm.formula.aliases import encode_alias
from jaxglm.formula.columns import ColumnType
from jaxglm.formula.design import (
    Design,
    DesignTerm,
    build_matrix,
    convert_to_numbers,
    get_bare_column,
    list_columns,
)
from jaxglm.formula.encoder import FactorEncoder
from jaxglm.formula.evaluation import Expression
from jaxglm.formula.matrix import HostMatrix
from jaxglm.formula.origin import Origin
from jaxglm.formula.rowdata import RowData
from jaxglm.formula.scope import Scope
from jaxglm.formula.slopes import differentiate_rows
from jaxglm.validation.table import Table, read_numbers


def list_term_variables(design: Design, term: DesignTerm) -> list[str]:
    return list_columns(design.factors[index] for index in term.factor_indices)


def list_term_columns(terms: Sequence[DesignTerm]) -> np.ndarray:
    return np.array([index for term in terms for index in term.columns], np.int32)


def join_designs(origin: Origin, needed: Container[str], uses_offset_column: bool) -> Design:
    """The terms of the `needed` designs, at their columns among those of all designs."""
    joined = Design((), (), (), (), (), Scope((), {}, {}), {}, origin.design.is_sparse)
    for name, design in {"mu": origin.design, **origin.parameter_designs}.items():
        start, first_factor = len(joined.column_names), len(joined.factors)
        joined = dataclasses.replace(joined, column_names=joined.column_names + design.column_names)
        if name not in needed:
            continue
        terms = [
            dataclasses.replace(
                term,
                factor_indices=tuple(first_factor + index for index in term.factor_indices),
                blocks=tuple(
                    tuple((first_factor + i, x) for i, x in block) for block in term.blocks
                ),
                columns=range(start + term.columns.start, start + term.columns.stop),
            )
            for term in design.design_terms
        ]
        scope, other = joined.scope, design.scope
        joined = dataclasses.replace(
            joined,
            factors=joined.factors + design.factors,
            factor_types=joined.factor_types + design.factor_types,
            offsets=joined.offsets + design.offsets,
            design_terms=(*joined.design_terms, *terms),
            scope=Scope((), scope.variables | other.variables, scope.modules | other.modules),
            column_types=joined.column_types | design.column_types,
        )
    if (column := origin.offset_column) is None or not (uses_offset_column and "mu" in needed):
        return joined
    return dataclasses.replace(
        joined,
        offsets=(*joined.offsets, Expression(column, encode_alias("column", column))),
        column_types={column: ColumnType("numerical"), **joined.column_types},
    )


class TermValues:
    """Results have a row for each row of `table`, which is NaN outside `mask`."""

    def __init__(
        self,
        design: Design,
        table: Table,
        mask: np.ndarray | None = None,
        setting: Mapping[str, Any] | None = None,
    ) -> None:
        self._design, self._table = design, table
        self._mask = np.ones(len(table), bool) if mask is None else mask
        first = np.zeros(len(table), np.intp)
        self._columns = {
            name: pd.Series(pd.Series([value]).array.take(first))
            for name, value in (setting or {}).items()
        }

    def _evaluate(self, expressions: Sequence[Expression]) -> tuple[list[RowData], np.ndarray]:
        values, mask = self._design.evaluate(
            expressions, self._table, (), self._columns, self._mask
        )
        if not mask.any():
            names = [
                x.name for x, rows in zip(expressions, values, strict=True) if not rows.mask.any()
            ]
            raise ValueError(f"{' and '.join(names)} is undefined at the values that were given")
        return values, mask

    def encode_factors(self, indices: Sequence[int]) -> tuple[dict[int, FactorEncoder], np.ndarray]:
        factors, types = self._design.factors, self._design.factor_types
        values, mask = self._evaluate([factors[index] for index in indices])
        return {
            index: FactorEncoder(factors[index].name, rows.restrict(mask), types[index])
            for index, rows in zip(indices, values, strict=True)
        }, mask

    def _encode_terms(self, terms: Sequence[DesignTerm]) -> tuple[Any, np.ndarray]:
        return self.encode_factors(sorted({i for term in terms for i in term.factor_indices}))

    def build_columns(self, terms: Sequence[DesignTerm], is_sparse: bool = False) -> HostMatrix:
        return build_matrix(terms, *self._encode_terms(terms), is_sparse)

    def sum_offsets(self, offsets: Sequence[Expression]) -> Any:
        values, _ = self._evaluate(offsets)
        return sum(convert_to_numbers(x, "an offset") for x in values)

    def differentiate_columns(
        self, terms: Sequence[DesignTerm], name: str, is_sparse: bool
    ) -> HostMatrix:
        """By the product rule. Categorical factors are constant between their jumps."""
        encoders, mask = self._encode_terms(terms)
        shape = len(mask), len(list_term_columns(terms))
        result = sparse.csr_array(shape) if is_sparse else np.zeros(shape)
        for index, encoder in encoders.items():
            expression = self._design.factors[index]
            if encoder.type.kind == "numerical" and name in list_columns([expression]):
                slopes = self._differentiate(expression, name, mask)
                # A term is affine in each factor, so this leaves the terms that contain it.
                with_slopes, with_zeros = (
                    build_matrix(terms, encoders | {index: encoder.with_values(x)}, mask, is_sparse)
                    for x in (slopes, 0 * slopes)
                )
                result = result + (with_slopes - with_zeros)
        return result

    def differentiate_offsets(self, offsets: Sequence[Expression], name: str) -> np.ndarray:
        result, mask = np.zeros(len(self._mask)), self._evaluate(offsets)[1]
        result[mask] = sum(self._differentiate(x, name, mask)[:, 0] for x in offsets)  # type: ignore[assignment]
        return result

    def _differentiate(self, expression: Expression, name: str, mask: np.ndarray) -> np.ndarray:
        if get_bare_column(expression) == name:
            return np.ones((np.count_nonzero(mask), 1))
        observed = read_numbers(self._table[name], name)
        x = read_numbers(self._columns[name], name) if name in self._columns else observed
        width = 1

        def evaluate(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
            nonlocal width
            columns = {**self._columns, name: pd.Series(x)}
            (values,), _ = self._design.evaluate([expression], self._table, (), columns, rows)
            if not values.mask.any():
                return np.full((np.count_nonzero(rows), width), np.nan)
            matrix = np.asarray(values.expand(rows), float).reshape(np.count_nonzero(rows), -1)
            width = matrix.shape[1]
            return matrix

        deviation = np.nanstd(observed[mask]) or abs(x[mask]).max() or 1
        slopes = differentiate_rows(evaluate, x, mask, float(np.nan_to_num(deviation, nan=1)))
        if (is_undefined := np.isnan(slopes).any(1)).any():
            raise ValueError(
                f"{expression.name} has no finite slope at {name} = {x[mask][is_undefined][0]:g}; "
                "compare two values of it with values="
            )
        return slopes
