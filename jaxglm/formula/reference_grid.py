"""The design of the grid of rows over which marginal means are averaged."""

import functools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.api.effects.arguments import check_setting_count
from jaxglm.api.effects.covariates import Setting, list_settings
from jaxglm.formula.design import Design, DesignTerm, list_columns
from jaxglm.formula.term_values import TermValues, list_term_columns, list_term_variables
from jaxglm.runtime import memory
from jaxglm.validation.locking import hold_pandas_lock
from jaxglm.validation.table import Table


@dataclass(frozen=True)
class ReferenceGrid:
    """Each model's means of the covariates, each setting, and each cell of the other levels."""

    design: Design
    means: dict[str, np.ndarray]
    model_count: int
    settings: Sequence[Setting]
    levels: dict[str, Any]
    # Whether one cell stands for the mean of all.
    is_averaged: bool

    @hold_pandas_lock
    def encode(self) -> tuple[np.ndarray, np.ndarray]:
        """X, (models, settings, cells, p), and the offset."""
        groups: dict[frozenset[str], list[DesignTerm]] = {}
        for term in (term for term in self.design.design_terms if term.columns):
            groups.setdefault(frozenset(list_term_variables(self.design, term)), []).append(term)
        if not self.is_averaged:
            check_setting_count(self.levels)
        cell_count = 1 if self.is_averaged else math.prod(map(len, self.levels.values()))
        shape = self.model_count, len(self.settings), cell_count
        row_count, width = math.prod(shape), len(self.design.column_names)
        remedy = 'give fewer values in at=, or pass over="data"'
        memory.check_available(32 * row_count * width, f"a grid of {row_count:,} rows", remedy)
        X, offset = np.zeros((*shape, width)), np.zeros((*shape, 1))
        for names, terms in groups.items():
            build_columns = functools.partial(TermValues.build_columns, terms=terms)
            X[..., list_term_columns(terms)] = self._evaluate(names, build_columns)
        if offsets := self.design.offsets:
            offset += self._evaluate(list_columns(offsets), lambda x: x.sum_offsets(offsets))
        return X, offset[..., 0]

    def _evaluate(self, names: Container[str], compute: Callable[[TermValues], Any]) -> np.ndarray:
        """A function of the variables `names`, with length one along any axis that it ignores.

        Its mean needs only their levels, so that of a grid of many factors stays cheap.
        """
        levels = {x: y for x, y in self.levels.items() if x in names or not self.is_averaged}
        check_setting_count(levels)
        parts = [pd.DataFrame(self.means, range(self.model_count))]
        for rows in (self.settings, list_settings(levels)):
            parts.append(pd.DataFrame(list(rows), range(len(rows))))
        parts = [part if any(name in names for name in part) else part[:1] for part in parts]
        shape = list(map(len, parts))
        pairs = zip(parts, np.indices(shape).reshape(3, -1), strict=True)
        frame = pd.concat([x.take(index).reset_index(drop=True) for x, index in pairs], axis=1)
        values = compute(TermValues(self.design, Table(frame))).reshape(*shape, -1)
        return values.mean(2, keepdims=True) if self.is_averaged else values
