"""From the values of factors to the blocks of columns that make up a design.

A categorical factor is encoded once per level, not once per row. `matrix.py` puts the blocks
together, when it is known whether the design should be sparse.
"""

import copy
import datetime
import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.materializers import FactorValues, FormulaMaterializer
from formulaic.materializers.types import EvaluatedFactor
from formulaic.parser.types import Factor
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts

from jaxglm.formula.levels import (
    UNSEEN_REMEDY,
    factorize_column,
    match_levels,
    require_levels,
    sort_levels,
)
from jaxglm.formula.matrix import WIDTH_REMEDY, Encoded
from jaxglm.formula.rowdata import RowData
from jaxglm.formula.transforms import Categories
from jaxglm.runtime import memory
from jaxglm.validation.naming import format_values
from jaxglm.validation.table import infer_kind
from jaxglm.validation.text import check_text_levels, warn_on_spelling_variants

# For each factor of a product: its index, and whether it is coded without the intercept.
Block = tuple[tuple[int, bool], ...]


class FactorType(NamedTuple):
    """What the fit learned about a factor's values."""

    # "numerical", "boolean" or "categorical".
    kind: str
    # The levels, or the labels of several numerical columns. None for one numerical column.
    labels: list[Any] | None


class FactorEncoder:
    """One factor's values in the rows of a design. Without `fitted_type`, its type is learned."""

    def __init__(
        self,
        name: str,
        values: RowData,
        fitted_type: FactorType | None = None,
        unseen: str = "raise",
    ) -> None:
        # For each row, whether its level is one of the fit's. If not, its columns are zero.
        self.is_seen: np.ndarray | bool = True
        self._name, self._data, encoding = name, values.data, values.encoding
        kind = _infer_factor_kind(name, values)
        if fitted_type and (fitted_type.kind, kind) == ("numerical", "boolean"):
            kind = "numerical"
        if fitted_type and kind != fitted_type.kind:
            raise ValueError(f"{name} was {fitted_type.kind} in the fit, but is {kind} here")
        self.spans_intercept = encoding.spans_intercept if encoding else kind != "numerical"
        labels: list[Any] | None = [False, True] if kind == "boolean" else None
        if kind == "categorical":
            categories = encoding if isinstance(encoding, Categories) else None
            self._contrasts = _make_contrasts(categories and categories.contrasts)
            labels = self._index_levels(categories, fitted_type, unseen)
        elif self._data.ndim > 1:
            labels = list(getattr(encoding, "labels", range(self._data.shape[1])))
        self.type = FactorType(kind, labels)
        if fitted_type and labels != fitted_type.labels:
            raise ValueError(f"{name} gives other columns here than it gave in the fit")

    def _index_levels(
        self, options: Categories | None, fitted_type: FactorType | None, unseen: str
    ) -> Any:
        """Set each row's index among the levels, and return the levels."""
        codes, values = factorize_column(self._data)
        if fitted_type:
            return self._match_fitted_levels(codes, values, fitted_type.labels or [], unseen)
        if options and options.levels is not None:
            levels = list(options.levels)
        else:
            levels = sort_levels(self._data, values)
            is_implicit = options is None and self._data.dtype != "category"
            if is_implicit and isinstance(values[0], str):
                check_text_levels(self._name, values, np.bincount(codes))
            warn_on_spelling_variants(self._name, levels, "They were fitted as separate levels")
        self._codes = require_levels(self._name, values, levels, "listed in levels=")[codes]
        return levels

    def _match_fitted_levels(
        self, codes: np.ndarray, values: list[Any], levels: list[Any], unseen: str
    ) -> list[Any]:
        if unseen == "raise":
            indices = require_levels(self._name, values, levels, "seen in the fit", UNSEEN_REMEDY)
        elif ((indices := match_levels(values, levels)) < 0).any():
            self.is_seen = indices[codes] >= 0
            new_levels = [x for x, index in zip(values, indices, strict=True) if index < 0]
            consequence = "Those that the fit did not see were treated as new levels"
            warn_on_spelling_variants(self._name, [*levels, *new_levels], consequence)
        self._codes = indices[codes]
        return levels

    def with_values(self, values: np.ndarray) -> "FactorEncoder":
        """A numerical factor with other values, such as its derivatives."""
        result = copy.copy(self)
        result._data = values
        return result

    def get_column_names(self, is_reduced: bool) -> list[str]:
        kind, labels = self.type
        if labels is None or (kind == "boolean" and is_reduced):
            return [self._name]
        if kind != "categorical":
            return [f"{self._name}[{label}]" for label in labels[is_reduced:]]
        try:
            fields = self._contrasts.get_coding_column_names(labels, reduced_rank=is_reduced)
        except ValueError:
            base = getattr(self._contrasts, "base", None)
            raise ValueError(
                f"the reference {base!r} of {self._name} is not among its levels: "
                + format_values(labels)
            ) from None
        template = self._contrasts.get_factor_format(labels, reduced_rank=is_reduced)
        return [template.format(name=self._name, field=field) for field in fields]

    def encode(self, is_reduced: bool) -> Encoded:
        kind, labels = self.type
        names = self.get_column_names(is_reduced)
        if kind == "boolean" and not is_reduced:
            return Encoded(names, np.eye(2), self._data.to_numpy().astype(np.intp))
        if kind != "categorical":
            table = np.asarray(self._data, float).reshape(len(self._data), -1)
            return Encoded(names, table[:, table.shape[1] - len(names) :])
        levels = list(labels or ())
        description = f"encoding the {len(levels):,} levels of {self._name}"
        memory.check_available(16 * len(levels) ** 2, description, WIDTH_REMEDY)
        if not names:
            return Encoded(names, np.empty((len(levels), 0)), self._codes)
        table = np.asarray(self._contrasts._get_coding_matrix(levels, is_reduced), float)
        if len(table) != len(levels):
            raise ValueError(
                f"the contrasts of {self._name} must have a row for each of its {len(levels)} "
                f"levels, not {len(table)} rows"
            )
        if not np.all(self.is_seen):
            # The code of an unseen level is -1.
            table = np.vstack([table, np.zeros(len(names))])
        return Encoded(names, table, self._codes)


def _infer_factor_kind(name: str, values: RowData) -> str:
    data, dtype = values.data, values.data.dtype
    if data.ndim > 1:
        return "numerical"
    if isinstance(values.encoding, Categories) or isinstance(dtype, pd.CategoricalDtype):
        return "categorical"
    if dtype.kind in "mMc" or isinstance(data.array[0], datetime.date | datetime.timedelta):
        content = "complex numbers" if dtype.kind == "c" else "dates or durations"
        raise TypeError(f"{name} holds {content}; convert it to real numbers, or write C({name})")
    kind = infer_kind(data)
    return "categorical" if kind == "temporal" else kind


def _make_contrasts(contrasts: Any) -> Contrasts:
    if contrasts is None:
        return TreatmentContrasts()
    if inspect.isclass(contrasts) and issubclass(contrasts, Contrasts):
        return contrasts()
    if isinstance(contrasts, str):
        raise ValueError(f"to choose a reference level, write C(..., Treatment({contrasts!r}))")
    return contrasts if isinstance(contrasts, Contrasts) else CustomContrasts(contrasts)


@functools.lru_cache(maxsize=256)
def choose_blocks(
    terms: Sequence[tuple[int, ...]], spans_intercept: Sequence[bool]
) -> tuple[tuple[Block, ...], ...]:
    """For each term, given as factor indices, the products that span it at full rank."""
    factors = [
        EvaluatedFactor(Factor(str(index)), FactorValues(None, spans_intercept=flag))
        for index, flag in enumerate(spans_intercept)
    ]
    spanned: set[Any] = set()
    blocks = []
    for term in terms:
        pieces = FormulaMaterializer._get_scoped_terms_spanned_by_evaled_factors(
            factors[index] for index in term
        )
        pieces = [piece for piece in pieces if piece not in spanned]  # type: ignore[assignment]
        spanned.update(pieces)
        products = FormulaMaterializer._simplify_scoped_terms(pieces)
        keys = (tuple((int(x.factor.expr), x.reduced) for x in p.factors) for p in products)
        blocks.append(tuple(keys))
    return tuple(blocks)
