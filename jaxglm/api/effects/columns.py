"""The variables of a fit from arrays: the columns of its designs, all numerical."""

import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.api.effects.covariates import AbstractCovariates, Setting, check_number, list_settings
from jaxglm.inference.effects.averages import (
    Change,
    ColumnChange,
    InputMeans,
    find_constant_columns,
)
from jaxglm.numerics.precision import get_namespace, is_traced
from jaxglm.numerics.types import BatchArray
from jaxglm.validation.naming import build_unknown_name_error


class ColumnCovariates(AbstractCovariates):
    @property
    def row_count(self) -> int:
        return self.batch.n_rows

    @property
    def column_count(self) -> int:
        return self.batch.model.X.shape[-1]

    @functools.cached_property
    def _variables(self) -> dict[str, list[int]]:
        """Each variable's columns. A column that repeats one of another design is that variable."""
        if not (layout := self.fit.layout):
            return self.fit.get_terms()
        variables: dict[str, list[int]] = {}
        stop = 0
        for key, names in layout.designs:
            stop, earlier = stop + len(names), list(variables)
            for index, name in enumerate(names, stop - len(names)):
                if key in self.target.design_names:
                    twins = [x for x in earlier if self._are_equal(variables[x][0], index)]
                    name = (
                        name
                        if name in twins
                        else next(iter(twins), f"{key}:{name}" if earlier else name)
                    )
                    variables.setdefault(name, []).append(index)
        return variables

    def _are_equal(self, first: int, second: int) -> bool:
        if is_traced(X := self.batch.model.X):
            raise TypeError(
                "effects on several designs compare their columns, so X cannot be traced"
            )
        return np.array_equal(X[..., first], X[..., second], equal_nan=True)

    def list_variables(self) -> list[str]:
        if is_traced(X := self.batch.model.X):
            raise TypeError("X is traced, so its intercept cannot be found; name the variables")
        if is_traced(is_constant := self.batch.map(find_constant_columns)):
            X = np.asarray(X)[..., : self.row_count, :]
            is_constant = (X[..., :1, :] == X).all(-2)
        elif not is_traced(self.fit.n_obs):
            is_constant = np.asarray(is_constant) | np.isnan(self.fit.n_obs)[..., None]
        is_intercept = is_constant.reshape(-1, self.column_count).all(0)
        return [name for name, columns in self._variables.items() if not is_intercept[columns[0]]]

    def resolve_variable(self, name: Any) -> str:
        if str(name) in (names := list(self._variables)):
            return str(name)
        if isinstance(name, numbers.Integral) and 0 <= int(name) < len(names):
            return names[int(name)]
        raise build_unknown_name_error(str(name), "a column of X", names)

    def read_column(self, name: Any) -> pd.Series:
        index = self._variables[self.resolve_variable(name)][0]
        if self.batch.is_stored:
            store, unit = self.batch.store, np.arange(self.column_count) == index
            return pd.Series(store.matvec(unit.astype(float)) + store.find_nonfinite_rows())
        column = self.batch.design[..., index].reshape(-1, self.row_count)
        if is_traced(column) or not np.array_equal(column, column[:1] + 0 * column, equal_nan=True):
            raise ValueError(
                f"the values of {name} are traced or differ between the models; give them "
                "explicitly, in values=, at= or by="
            )
        return pd.Series(np.asarray(column[0]))

    def build_changes(self, settings: Sequence[Setting]) -> Iterator[Change]:
        for setting in settings:
            keep, constant = np.ones(self.column_count), np.zeros(self.column_count)
            for name, value in setting.items():
                columns = self._variables[name]
                keep[columns], constant[columns] = 0, check_number(name, value)
            yield Change(ColumnChange(keep, constant))

    def build_tangent(self, name: str, setting: Setting) -> Change:
        keep, constant = np.zeros((2, self.column_count))
        constant[self._variables[name]] = 1
        return Change(ColumnChange(keep, constant))

    def build_grid(
        self, settings: Sequence[Setting], at: Mapping[str, list[Any]], is_averaged: bool
    ) -> tuple[BatchArray, BatchArray, InputMeans]:
        cells = list_settings(at)
        changes = self.build_changes([{**x, **cell} for x in settings for cell in cells])
        keep, constant = map(np.array, zip(*(x.columns[:2] for x in changes), strict=True))
        means = self.compute_means()
        X = means.X[..., None, :] * keep + constant
        X = X.reshape(*X.shape[:-2], len(settings), len(cells), -1)
        X = X.mean(-2, keepdims=True) if is_averaged else X
        offset = 0 if means.offset is None else means.offset[..., None, None]
        return X, get_namespace(X).zeros_like(X[..., 0]) + offset, means
