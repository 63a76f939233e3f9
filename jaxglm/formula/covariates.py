"""The variables of a formula, for marginal effects: the columns of the data that it uses."""

import ast
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import sparse

from jaxglm.api.effects.arguments import find_two_values
from jaxglm.api.effects.covariates import (
    AbstractCovariates,
    Setting,
    check_number,
    list_settings,
)
from jaxglm.execution.task import Task
from jaxglm.formula.alignment import build_labels
from jaxglm.formula.design import DesignTerm, get_bare_column, list_columns
from jaxglm.formula.evaluation import Expression
from jaxglm.formula.levels import factorize_column, require_levels, sort_levels
from jaxglm.formula.reference_grid import ReferenceGrid
from jaxglm.formula.rowdata import RowData, find_null_rows
from jaxglm.formula.scope import get_column_name, get_transform_name
from jaxglm.formula.term_values import (
    TermValues,
    join_designs,
    list_term_columns,
    list_term_variables,
)
from jaxglm.inference.effects.averages import Change, ColumnChange, InputMeans, RowChange
from jaxglm.numerics.precision import is_traced
from jaxglm.numerics.types import BatchArray
from jaxglm.validation.locking import PANDAS_LOCK, hold_pandas_lock
from jaxglm.validation.naming import build_unknown_name_error
from jaxglm.validation.table import Table, read_numbers


def _uses_other_rows(expression: Expression) -> bool:
    dependences = {state.get("dependence") for state in expression.state.values()}
    transforms = set(map(get_transform_name, ast.walk(expression.tree)))
    return bool(dependences & {"window", "global"} or transforms & {"lag", "diff"})


def _pad_columns(columns: np.ndarray, X: Any) -> tuple[np.ndarray, Any]:
    """To a power of two, so that most variables share compiled code."""
    if sparse.issparse(X):
        return columns, X
    padding = 0, max(4, 1 << (len(columns) - 1).bit_length()) - len(columns)
    return np.pad(columns, padding), np.pad(X, [(0, 0), padding])


class FormulaCovariates(AbstractCovariates):
    """Arrays have a row for each row of the table, whichever of them the models use."""

    def __init__(self, fit: Any, scale: str, data: Any, offset: Any, aux: Any) -> None:
        table = None if data is None else Table(data)
        super().__init__(fit, scale, data, offset, aux)
        self.labels = self.labels if table is None else build_labels(table)
        self._table: Any = self.labels.table
        self._design = join_designs(fit.origin, self.target.design_names, offset is None)
        terms = self._design.design_terms
        self._term_variables = {x: set(list_term_variables(self._design, x)) for x in terms}
        # By variable: the factors that use it, by their index, and then the offsets.
        self._expressions: dict[str, dict[int, Expression]] = {}
        for index, expression in enumerate((*self._design.factors, *self._design.offsets)):
            for name in list_columns([expression]):
                self._expressions.setdefault(name, {})[index] = expression
        # Setting one of these would leave its absorbed effect as it was.
        self._absorbed_names = {
            x for factor in getattr(fit, "factors", ()) for x in factor.levels.names
        }

    def _read_rows(self, data: Any, offset: Any, aux: Any) -> Any:
        if data is None or not hasattr(self.fit, "map_size_classes"):
            return super()._read_rows(data, offset, aux)
        self.fit = self.fit.attach_rows(Table(data), offset, self.scale, aux)
        return self.fit.batch

    @property
    def row_count(self) -> int:
        return len(self._table)

    @property
    def column_count(self) -> int:
        return len(self._design.column_names)

    @functools.cached_property
    def _mask(self) -> np.ndarray:
        """The rows that some model may use."""
        mask, design = np.ones(self.row_count, bool), self._design
        if not self.is_fitted:
            with PANDAS_LOCK:
                expressions = *design.factors, *design.offsets
                return design.evaluate(expressions, self._table, self.fit.origin.by, {}, mask)[1]
        if hasattr(self.fit, "map_size_classes"):
            return np.asarray(self.fit.compute_active_rows())
        is_used, subset = np.ones(self.batch.n_rows, bool), self.labels.row_subset
        for counts in (self.batch.model.frequency, self.batch.model.weights):
            if counts is not None and not is_traced(counts):
                counts = np.asarray(counts)[..., : len(is_used)].reshape(-1, len(is_used))
                is_used &= (counts != 0).any(0)
        return is_used if subset is None else np.isin(np.arange(len(mask)), subset[is_used])

    def map_rows(self, task: Task, rows: Any, *common: Any) -> Any:
        if hasattr(self.fit, "map_size_classes"):
            return self.fit.map_size_classes(
                lambda part, rows: part.batch.map(task, part.solution, rows, common=common), rows, 0
            )
        if (subset := self.labels.row_subset) is not None:
            rows = jax.tree.map(lambda values: values[subset], rows)
        return super().map_rows(task, rows, *common)

    def list_variables(self) -> list[str]:
        names = [x for x in list_columns(self._design.factors) if x not in self._absorbed_names]
        names = list(map(self.resolve_variable, names))
        return [name for name in names if len(self.list_levels(name) or ()) != 1]

    def resolve_variable(self, name: Any) -> str:
        name = str(name)
        if name in self._absorbed_names:
            raise ValueError(
                f"{name} is absorbed, so it cannot be set; by= averages within its levels"
            )
        if name not in self._expressions:
            raise build_unknown_name_error(name, "a column that the model uses", self._expressions)
        if name not in self._table:
            raise ValueError(
                f"{name} is not a column of the data, so it cannot be set; add it to the data"
            )
        for expression in self._expressions[name].values():
            if _uses_other_rows(expression):
                raise ValueError(
                    f"{name} cannot be set in one row alone, since {expression.name} also depends "
                    "on other rows; compute that as a column of the data"
                )
        return name

    @hold_pandas_lock
    def read_column(self, name: Any) -> pd.Series:
        column = self._table[name]
        all_rows = np.ones(len(column), bool)
        return RowData(column, all_rows).restrict(self._mask).expand(all_rows)

    def _find_factor(self, name: str) -> int | None:
        """The index of a factor whose levels are the variable's values."""
        types = self._design.factor_types
        for index, expression in self._expressions[name].items():
            node: Any = expression.tree
            node = node.args[0] if get_transform_name(node) == "C" and node.args else node
            if index < len(types) and types[index].kind != "numerical" and get_column_name(node):
                return index
        return None

    @hold_pandas_lock
    def list_levels(self, name: str) -> list[Any] | None:
        if (index := self._find_factor(name)) is not None:
            return list(self._design.factor_types[index].labels or ())
        column_type = self._design.column_types[name]
        if column_type.kind in ("numerical", "temporal") and column_type.categories is None:
            return None
        column = self._table[name]
        column = RowData.drop_nulls(column[self._mask & ~find_null_rows(column)], self._mask).data
        return sort_levels(column, factorize_column(column)[1])

    @hold_pandas_lock
    def find_reference(self, name: str, levels: Sequence[Any]) -> int:
        """The level that treatment coding omits, or else the first."""
        if (index := self._find_factor(name)) is None or len(levels) < 2:
            return 0
        encoders, _ = TermValues(self._design, Table({name: levels})).encode_factors([index])
        is_coded = encoders[index].encode(is_reduced=True).select_dense(slice(None)).any(1)
        return int(is_coded.argmin())

    def _check_values(self, settings: Sequence[Setting]) -> None:
        for name in settings[0]:
            values = list(dict.fromkeys(setting[name] for setting in settings))
            if (levels := self.list_levels(name)) is not None:
                require_levels(name, values, levels, "seen in the fit")
            elif self._design.column_types[name].kind == "numerical":
                for value in values:
                    check_number(name, value)

    def _select(self, names: Any) -> tuple[list[DesignTerm], list[Expression]]:
        """The terms and the offsets that use any of these variables."""
        terms = [
            x
            for x, used in self._term_variables.items()
            if x.columns and not used.isdisjoint(names)
        ]
        return terms, [x for x in self._design.offsets if {*names} & {*list_columns([x])}]

    def _evaluate(self, setting: Setting) -> TermValues:
        return TermValues(self._design, self._table, self._mask, setting)

    def build_changes(self, settings: Sequence[Setting]) -> Iterator[Change]:
        terms, offsets = self._select(settings[0])
        keep, constants = np.ones(self.column_count), np.zeros((len(settings), self.column_count))
        keep[list_term_columns(terms)] = 0
        # A term of set variables alone is the same in every row.
        fixed_terms = [x for x in terms if self._term_variables[x] <= settings[0].keys()]
        terms = [term for term in terms if term not in fixed_terms]
        with PANDAS_LOCK:
            self._check_values(settings)
            if fixed_terms:
                values = TermValues(self._design, Table(pd.DataFrame(list(settings))))
                constants[:, list_term_columns(fixed_terms)] = values.build_columns(fixed_terms)
            old_offset = self._evaluate({}).sum_offsets(offsets) if offsets else None
        for setting, constant in zip(settings, constants, strict=True):
            index = X = offset = None
            with PANDAS_LOCK:
                if terms:
                    X = self._evaluate(setting).build_columns(terms, self._design.is_sparse)
                    index, X = _pad_columns(list_term_columns(terms), X)
                if offsets:
                    offset = self._evaluate(setting).sum_offsets(offsets) - old_offset
            yield Change(ColumnChange(keep, constant, index), RowChange(X, offset))

    @hold_pandas_lock
    def build_tangent(self, name: str, setting: Setting) -> Change:
        (terms, offsets), factors = self._select([name]), self._design.factors
        if self._design.column_types[name].kind != "numerical":
            raise ValueError(f"{name} holds dates or durations; compare two of them with values=")
        keep, constant = np.zeros((2, self.column_count))
        for term in terms:
            if [get_bare_column(factors[index]) for index in term.factor_indices] == [name]:
                constant[term.columns] = term.scale
        terms = [term for term in terms if not constant[term.columns].any()]
        index = X = offset = None
        if terms:
            X = self._evaluate(setting).differentiate_columns(terms, name, self._design.is_sparse)
            index, X = _pad_columns(list_term_columns(terms), X)
        if offsets:
            offset = self._evaluate(setting).differentiate_offsets(offsets, name)
        if not (constant.any() or offsets or (X is not None and (abs(X) > 0).sum())):
            raise ValueError(
                f"the model is a step function of {name}, which has no slope; compare two values "
                "of it with values="
            )
        return Change(ColumnChange(keep, constant, index), RowChange(X, offset))

    def build_grid(
        self, settings: Sequence[Setting], at: Mapping[str, list[Any]], is_averaged: bool
    ) -> tuple[BatchArray, BatchArray, InputMeans]:
        design = self._design
        names = map(self.resolve_variable, self._expressions)
        others = [name for name in names if name not in settings[0]]
        factor_columns = list_columns(design.factors)
        with PANDAS_LOCK:
            self._check_values(settings)
            for name, values in at.items():
                self._check_values(list_settings({name: values}))
            listed = {
                x: at.get(x)
                or self.list_levels(x)
                or (x in factor_columns and find_two_values(self, x))
                for x in others
            }
            numerical = [name for name in others if not listed[name]]
            if dates := [x for x in numerical if design.column_types[x].kind == "temporal"]:
                raise ValueError(f"{dates[0]} holds dates or durations; give its value in at=")
            columns = [read_numbers(self._table[name], name) for name in numerical]
            offset = self._evaluate({}).sum_offsets(design.offsets) + np.zeros(self.row_count)
        means = self.compute_means(np.column_stack([*columns, offset]))
        if is_traced(means):
            raise TypeError('the grid of a formula cannot be traced; pass over="data"')
        means = jax.tree.map(np.asarray, means)
        # An invalid model has no means. Most batches have only one set of them.
        points = means.extra[..., :-1].reshape(math.prod(self.fit.shape), -1).astype(float)
        points = np.where(np.isnan(points), [np.nanmean(x[self._mask]) for x in columns], points)
        points = points[:1] if (points == points[0]).all() else points
        by_name = dict(zip(numerical, points.T, strict=True))
        levels = {name: values for name, values in listed.items() if values}
        X, offset = ReferenceGrid(
            design, by_name, len(points), settings, levels, is_averaged
        ).encode()
        shape = self.fit.shape if len(points) > 1 else (1,) * len(self.fit.shape)
        X, offset = X.reshape(*shape, *X.shape[1:]), offset.reshape(*shape, *offset.shape[1:])
        if means.offset is not None:
            offset = offset + (means.offset - means.extra[..., -1])[..., None, None]
        return X, offset, means
