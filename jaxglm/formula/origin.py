"""The formula and the frame metadata that a fit from `glm` stores."""

import dataclasses
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from jaxglm.formula.alignment import read_row_numbers
from jaxglm.formula.design import Design
from jaxglm.validation.locking import hold_pandas_lock
from jaxglm.validation.table import Table


@dataclass(frozen=True, eq=False)
class Origin:
    formula: str
    design: Design
    library: nw.Implementation
    by: tuple[str, ...]
    # The column that `offset=` named, and whether it was given at all.
    offset_column: str | None
    has_offset_argument: bool
    # The columns that `aux=` named, by key.
    aux_columns: dict[str, str]
    response_note: str | None
    missing_note: str | None
    # Warnings about the values in the data.
    data_notes: tuple[str, ...]
    # The columns that are aliased only in a model whose rows lack a level.
    level_columns: np.ndarray
    # Group keys or the labels of `y=`, if any.
    labels: pd.DataFrame | None
    # For each model: its row of `labels`, and how many rows it dropped for missing values.
    label_rows: np.ndarray
    n_dropped: np.ndarray
    # For each parameter that has a formula.
    formulas: dict[str, str]
    parameter_designs: dict[str, Design]

    def get_design(self, name: str) -> Design:
        return self.design if name == "mu" else self.parameter_designs[name]

    def select(self, key: Any) -> "Origin":
        rows, n_dropped = np.asarray(self.label_rows[key]), np.asarray(self.n_dropped[key])
        note = self.missing_note
        if not n_dropped.ndim:
            note = f"rows left out for missing values: {n_dropped:,}" if n_dropped else None
        return dataclasses.replace(self, label_rows=rows, n_dropped=n_dropped, missing_note=note)

    @hold_pandas_lock
    def get_model_labels(self) -> pd.DataFrame | None:
        """A row per model of the flattened batch."""
        if self.labels is None:
            return None
        return self.labels.iloc[self.label_rows.ravel()].reset_index(drop=True)

    @hold_pandas_lock
    def encode_rows(
        self, table: Table, offset: Any, unseen: str = "raise", needed: Container[str] | None = None
    ) -> tuple[Any, Any]:
        """X and the total offset for new rows. `offset` replaces the fit's `offset=`.

        With several designs they are side by side, and those that are not `needed` are zero.
        """
        if not self.parameter_designs:
            return self._encode_mu_rows(table, offset, unseen)
        parts, total = [], None
        for name, design in {"mu": self.design, **self.parameter_designs}.items():
            if needed is not None and name not in needed:
                X = np.zeros((len(table), len(design.column_names)))
                total = np.zeros(len(table)) if name == "mu" else total
            elif name == "mu":
                X, total = self._encode_mu_rows(table, offset, unseen)
            else:
                X, _ = design.encode(table, self.by, None, unseen)
            parts.append(X)
        return np.hstack(parts), total

    def _encode_mu_rows(self, table: Table, offset: Any, unseen: str) -> tuple[Any, Any]:
        if offset is None and self.has_offset_argument:
            if self.offset_column is None or self.offset_column not in table:
                column = f"a column {self.offset_column!r} or " if self.offset_column else ""
                raise ValueError(
                    f"the model was fitted with an offset, so new rows need {column}offset= too"
                )
            offset = self.offset_column
        offset = None if offset is None else read_row_numbers("offset", offset, table)
        return self.design.encode(table, self.by, offset, unseen)

    @hold_pandas_lock
    def read_aux(self, table: Table, aux: Mapping[str, Any]) -> dict[str, Any]:
        """The values of `aux` for new rows. None stands for the fit's column, or else the key's."""
        result = {}
        for name, value in aux.items():
            column = self.aux_columns.get(name, name)
            if value is None and column not in table:
                raise ValueError(
                    f"the mean of y depends on {name}, so new rows need a column {column!r} or "
                    f'aux={{"{name}": ...}} too; scale="mu" gives the inverse link without it'
                )
            value = column if value is None else value
            result[name] = read_row_numbers(f"aux[{name!r}]", value, table)
        return result
