"""The rows that effects are averaged over, and the variables that can be set in them."""

import abc
import dataclasses
import itertools
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxglm.api.new_rows import Target
from jaxglm.designs.callback import CallbackDesign
from jaxglm.engine.absorbed.solver import SEPARATED
from jaxglm.engine.batch import Batch
from jaxglm.engine.gathering import build_batch
from jaxglm.execution.task import Task
from jaxglm.inference.effects.averages import Change, InputMeans, average_inputs
from jaxglm.numerics.types import BatchArray
from jaxglm.validation.labels import Labels, get_axis_labels

# A value for each of some variables.
type Setting = Mapping[str, Any]


class AbstractCovariates(abc.ABC):
    """The fitted rows, or new ones if `data` is given."""

    def __init__(self, fit: Any, scale: str, data: Any, offset: Any, aux: Any) -> None:
        self.fit, self.scale, self.target = fit, scale, Target.choose(fit, scale)
        self.is_fitted, self.is_absorbed = data is None, hasattr(fit, "absorbed")
        if self.is_absorbed and (data is not None or fit.retained_batch is None):
            raise ValueError(
                "with absorbed factors, averages are over the fitted rows, which the fit must keep"
            )
        if data is None and fit.retained_batch is None:
            raise ValueError(
                "this averages over rows, and the fit has none, as after keep_data=False or "
                "load; pass them as data="
            )
        if data is None and (offset is not None or aux):
            raise ValueError("offset= and aux= describe the rows of data=, so pass that too")
        self.labels = fit.axis_labels if data is None else Labels(get_axis_labels(data, -2))
        self.batch = (
            _hold_absorbed_effects(fit) if self.is_absorbed else self._read_rows(data, offset, aux)
        )
        shape = self.batch.shape
        if len(shape) > len(fit.shape) or np.broadcast_shapes(shape, fit.shape) != fit.shape:
            raise ValueError(f"data must not add batch axes to the fit's, {fit.shape}")

    def _read_rows(self, data: Any, offset: Any, aux: Any) -> Any:
        return self.fit.prepare_prediction(data, offset, self.scale, aux)[0]

    @property
    @abc.abstractmethod
    def row_count(self) -> int: ...

    @property
    @abc.abstractmethod
    def column_count(self) -> int: ...

    @abc.abstractmethod
    def list_variables(self) -> list[str]:
        """Those that have an effect."""

    @abc.abstractmethod
    def resolve_variable(self, name: Any) -> str:
        """The name of a variable that can be set, or a ValueError."""

    @abc.abstractmethod
    def read_column(self, name: Any) -> pd.Series:
        """A value for each row, which is missing in a row that no model uses."""

    def list_levels(self, name: str) -> list[Any] | None:
        """The levels of a categorical variable; None for a numerical one."""
        return None

    def find_reference(self, name: str, levels: Sequence[Any]) -> int:
        return 0

    @abc.abstractmethod
    def build_changes(self, settings: Sequence[Setting]) -> Iterator[Change]:
        """The rows under each setting. All settings have the same variables."""

    @abc.abstractmethod
    def build_tangent(self, name: str, setting: Setting) -> Change:
        """The derivative of the rows in a numerical variable."""

    @abc.abstractmethod
    def build_grid(
        self, settings: Sequence[Setting], at: Mapping[str, list[Any]], is_averaged: bool
    ) -> tuple[BatchArray, BatchArray, InputMeans]:
        """The reference grid's X, (..., settings, cells, p), its offset, and the inputs' means.

        With `is_averaged` there is one cell, the mean of the others.
        """

    def map_rows(self, task: Task, rows: Any, *common: Any) -> Any:
        """`task(model, solution, rows, *common)`, where `rows` has arrays that all models share."""
        new_axes = (None,) * len(self.fit.shape)
        # A store must outlive the design that refers to it.
        stores = []

        def add_batch_axes(values: Any) -> Any:
            if not hasattr(values, "tocsr"):
                return values[new_axes]
            from jaxglm.designs.sparse_store import SparseStore

            stores.append(SparseStore(values))
            return CallbackDesign.from_store(stores[-1], len(new_axes))

        return self.batch.map(
            task, self.fit.solution, jax.tree.map(add_batch_axes, rows), common=common
        )

    def compute_means(self, extra: np.ndarray | None = None) -> InputMeans:
        return self.map_rows(Task(average_inputs), extra)

    def read_labels(self, name: str, values: Any) -> pd.Series:
        """A label for each row, from an array or from a Series that is aligned by its index."""
        if np.shape(values) != (self.row_count,):
            raise ValueError(
                f"{name} must be column names, or have a label for each of the "
                f"{self.row_count:,} rows, not shape {np.shape(values)}"
            )
        positions = dataclasses.replace(self.labels, row_subset=None).find_rows(name, values)
        column = pd.Series(values.array if isinstance(values, pd.Series) else np.asarray(values))
        return column if positions is None else column.take(positions).reset_index(drop=True)


def _hold_absorbed_effects(fit: Any) -> Batch:
    """The fitted rows, with their absorbed effects in the offset."""
    model = fit.build_active_model()
    offset = fit.panel.eta - np.matvec(np.asarray(model.X), np.nan_to_num(fit.solution.coef))
    if (is_separated := fit.panel.rows.roles == SEPARATED).any():
        # Such a row's eta is its limit, which would not follow a change of its columns.
        effects = np.apply_along_axis(fit.panel.design.matvec, -1, fit.absorbed.effects)
        effects = effects + (0 if model.offset is None else model.offset)
        offset = np.where(is_separated & np.isfinite(effects), effects, offset)
    return build_batch(model.replace(offset=offset), np.dtype(float))[0]


def check_number(name: str, value: Any) -> Any:
    if not isinstance(value, numbers.Real | np.bool) or not np.isfinite(float(value)):
        raise ValueError(f"{name} is numerical, so it needs finite numbers, not {value!r}")
    return value


def list_settings(values: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Each combination of the variables' values, the last varying fastest."""
    return [dict(zip(values, x, strict=True)) for x in itertools.product(*values.values())]
