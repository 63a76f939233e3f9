"""The right side of a formula: what the fit learned, and the matrix for any rows.

Arrays keep one row per row of the table. A row without a value for every factor is NaN.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from jaxglm.formula import matrix
from jaxglm.formula.columns import ColumnType, convert_column
from jaxglm.formula.encoder import Block, FactorEncoder, FactorType, choose_blocks
from jaxglm.formula.evaluation import Evaluator, Expression
from jaxglm.formula.rowdata import RowData
from jaxglm.formula.scope import Scope, find_columns, get_column_name
from jaxglm.formula.syntax import Term
from jaxglm.runtime import memory
from jaxglm.validation.locking import hold_pandas_lock
from jaxglm.validation.table import Table, read_numbers

# A lower bound on the memory for one column's name, with its entries in tuples and dictionaries.
_BYTES_PER_NAME = 200


@dataclass(frozen=True, eq=False)
class DesignTerm:
    name: str
    factor_indices: tuple[int, ...]
    scale: float
    blocks: tuple[Block, ...]
    columns: range


@dataclass(frozen=True, eq=False)
class Design:
    factors: tuple[Expression, ...]
    factor_types: tuple[FactorType, ...]
    offsets: tuple[Expression, ...]
    design_terms: tuple[DesignTerm, ...]
    column_names: tuple[str, ...]
    scope: Scope
    column_types: dict[str, ColumnType]
    is_sparse: bool

    def evaluate(
        self,
        expressions: Sequence[Expression],
        table: Table,
        by: Sequence[str],
        replacements: Mapping[str, Any],
        mask: np.ndarray,
        unseen: str = "raise",
    ) -> tuple[list[RowData], np.ndarray]:
        """Some expressions in the rows of `mask`, and the rows in which they all have a value.

        `replacements` has columns to use in place of the table's.
        """
        columns = {}
        for name in list_columns(expressions):
            column = replacements[name] if name in replacements else table[name]
            # A level that only excluded rows have must not be refused.
            policy = unseen if mask.all() else "nan"
            columns[name] = convert_column(name, column, self.column_types[name], policy)
        evaluator = Evaluator(table, columns, self.scope.build_namespace(), by, is_fitting=False)
        for expression in expressions:
            for name in expression.find_required_columns():
                mask = mask & ~evaluator.null_rows[name]
        values = [evaluator.evaluate(expression, mask) for expression in expressions]
        return values, np.logical_and.reduce([mask, *(result.mask for result in values)])

    def encode(
        self, table: Table, by: Sequence[str], offset: Any, unseen: str = "raise"
    ) -> tuple[matrix.HostMatrix, Any]:
        """X for new rows, and the sum of the formula's offsets and `offset`."""
        expressions, all_rows = (*self.factors, *self.offsets), np.ones(len(table), bool)
        values, mask = self.evaluate(expressions, table, by, {}, all_rows, unseen)
        values, offsets = values[: len(self.factors)], values[len(self.factors) :]
        if not mask.any():
            empty = np.empty((0, len(self.column_names)))
            X = matrix.expand_rows(csr_array(empty) if self.is_sparse else empty, mask)
            return X, np.zeros(len(table))
        encoders = [
            FactorEncoder(factor.name, rows.restrict(mask), fitted_type, unseen)
            for factor, rows, fitted_type in zip(
                self.factors, values, self.factor_types, strict=True
            )
        ]
        X = build_matrix(self.design_terms, encoders, mask, self.is_sparse)
        if unseen == "nan":
            is_seen = np.ones(len(table), bool)
            for encoder in encoders:
                is_seen[mask] &= encoder.is_seen
            X = matrix.expand_rows(X[is_seen], is_seen)
        return X, add_offsets(self.offsets, offsets, offset)

    @hold_pandas_lock
    def encode_columns(self, table: Table, by: Sequence[str], unseen: str) -> matrix.HostMatrix:
        """X alone, for rows that may lack the columns of the offsets."""
        return dataclasses.replace(self, offsets=()).encode(table, by, None, unseen)[0]

    def drop_intercept(self) -> "Design":
        """The design without its first column. Factors keep their reference levels."""
        shifted = [(x, range(x.columns.start - 1, x.columns.stop - 1)) for x in self.design_terms]
        terms = tuple(dataclasses.replace(x, columns=columns) for x, columns in shifted[1:])
        return dataclasses.replace(self, design_terms=terms, column_names=self.column_names[1:])

    @property
    def level_columns(self) -> np.ndarray:
        """Whether each column comes from a term with a categorical or boolean factor."""
        has_levels = [
            any(self.factor_types[index].kind != "numerical" for index in term.factor_indices)
            for term in self.design_terms
        ]
        return np.repeat(np.array(has_levels, bool), [len(x.columns) for x in self.design_terms])

    @property
    def terms(self) -> dict[str, list[int]]:
        return {term.name: list(term.columns) for term in self.design_terms}

    @property
    def droppable_terms(self) -> dict[str, list[int]]:
        """As in R: not the intercept, nor a term that an interaction contains."""
        factor_sets = [set(term.factor_indices) for term in self.design_terms]
        return {
            term.name: list(term.columns)
            for term, factors in zip(self.design_terms, factor_sets, strict=True)
            if term.columns and factors and not any(factors < other for other in factor_sets)
        }


def get_bare_column(expression: Expression) -> str | None:
    """The name of the column that is the whole expression, if there is one."""
    return get_column_name(expression.tree)


def list_columns(expressions: Iterable[Expression]) -> list[str]:
    """The columns of the data that the expressions use, in order."""
    return list(dict.fromkeys(name for x in expressions for name in _find_tree_columns(x.tree)))


_find_tree_columns = functools.lru_cache(maxsize=1024)(find_columns)


def build_terms(
    terms: Sequence[Term], sources: Sequence[str], encoders: Sequence[FactorEncoder], has_gram: bool
) -> tuple[tuple[DesignTerm, ...], tuple[str, ...]]:
    """The terms and the column names. `sources` identify the factors that `encoders` encode."""
    indices = {source: index for index, source in enumerate(sources)}
    factor_indices = tuple(tuple(indices[x.source] for x in term.factors) for term in terms)
    term_blocks = choose_blocks(factor_indices, tuple(x.spans_intercept for x in encoders))
    keys = dict.fromkeys(key for blocks in term_blocks for block in blocks for key in block)
    names = {(index, flag): encoders[index].get_column_names(flag) for index, flag in keys}
    widths = [sum(math.prod(len(names[key]) for key in block) for block in x) for x in term_blocks]
    if not (width := sum(widths)):
        raise ValueError("the formula leaves no columns to fit")
    memory.check_available(
        _BYTES_PER_NAME * width + 8 * width**2 * has_gram,
        f"fitting a design of {width:,} columns, of which {max(widths):,} are for "
        f"{terms[widths.index(max(widths))].name},",
        matrix.WIDTH_REMEDY,
    )
    column_names: list[str] = []
    design_terms = []
    for term, factors, blocks in zip(terms, factor_indices, term_blocks, strict=True):
        start = len(column_names)
        for block in blocks:
            # The first factor varies fastest.
            products = itertools.product(*(names[key] for key in reversed(block)))
            column_names += [":".join(reversed(parts)) or "Intercept" for parts in products]
        columns = range(start, len(column_names))
        design_terms.append(DesignTerm(term.name, factors, term.scale, blocks, columns))
    return tuple(design_terms), tuple(column_names)


def build_matrix(
    terms: Sequence[DesignTerm],
    encoders: Sequence[FactorEncoder] | Mapping[int, FactorEncoder],
    mask: np.ndarray,
    is_sparse: bool | None,
) -> matrix.HostMatrix:
    """`is_sparse=None` leaves the layout to the matrix's width and its zeros."""
    row_count = int(np.count_nonzero(mask))
    keys = {key for term in terms for block in term.blocks for key in block}
    encoded = {key: encoders[key[0]].encode(key[1]) for key in keys}
    intercept = matrix.Encoded(["Intercept"], np.broadcast_to(1.0, (row_count, 1)))
    products = []
    for term in terms:
        for block in term.blocks:
            product = [encoded[key] for key in block] or [intercept]
            if term.scale != 1:
                product[0] = product[0]._replace(table=product[0].table * term.scale)
            if all(factor.names for factor in product):
                products.append(product)
    if is_sparse is None:
        is_sparse = matrix.should_be_sparse(products, row_count)
    X = (matrix.build_sparse if is_sparse else matrix.build_dense)(products, row_count)
    return X if row_count == len(mask) else matrix.expand_rows(X, mask)


def convert_to_numbers(values: RowData, description: str) -> np.ndarray:
    """Floats for all rows of the table, with NaN where there is no value."""
    if values.data.ndim > 1:
        raise ValueError(f"{description} must be one column, not {values.data.shape[1]}")
    numbers = read_numbers(values.data, description)
    return numbers if len(numbers) == len(values.mask) else matrix.expand_rows(numbers, values.mask)


def add_offsets(expressions: Sequence[Expression], values: Sequence[RowData], given: Any) -> Any:
    parts = map(convert_to_numbers, values, (expression.name for expression in expressions))
    return sum(parts, 0 if given is None else given) if values else given
