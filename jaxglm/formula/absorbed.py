"""The absorbed factors of a formula, as in `y ~ x | firm + year`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import pandas as pd

from jaxglm.api.absorbed.result import AbsorbedFit
from jaxglm.formula.result import FormulaFit
from jaxglm.validation.annotated import is_anndata
from jaxglm.validation.labels import NO_LABELS, Labels
from jaxglm.validation.locking import hold_pandas_lock
from jaxglm.validation.table import Table, is_frame


def check_options(terms: Sequence[Any], by: Any, sparse: Any, options: Mapping[str, Any]) -> None:
    if options.get("absorb") is not None:
        raise ValueError('glm takes absorbed factors in the formula, as in "y ~ x | firm + year"')
    if terms and (by or sparse):
        name = "by" if by else "sparse"
        raise ValueError(f"{name}= cannot be combined with absorbed effects; leave it out")


@hold_pandas_lock
def read_absorbed(table: Table, terms: Sequence[Sequence[str]]) -> dict[str, Any]:
    """The `absorb` argument of `fit`, for factors given as the names of their columns."""
    return {"^".join(names): pd.DataFrame({x: table[x] for x in names}) for names in terms}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class AbsorbedFormulaFit(AbsorbedFit, FormulaFit):
    """The result of `glm` with absorbed factors. New rows take their levels from the frame."""

    def read_factors(self, X: Any, absorb: Any) -> tuple[Any, Labels]:
        if absorb is None and (is_frame(X) or isinstance(X, dict) or is_anndata(X)):
            return read_absorbed(Table(X), [x.levels.names for x in self.factors]), NO_LABELS
        return super().read_factors(X, absorb)
