"""The absorbed effects by level: as tables, and summed for new rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.api.absorbed.factors import Factor
from jaxglm.designs.grouped import GroupedDesign
from jaxglm.engine.absorbed.mapping import add_batch_axes, map_on_host
from jaxglm.engine.absorbed.solver import Absorbed, sum_effects
from jaxglm.validation.locking import hold_pandas_lock


@hold_pandas_lock
def tabulate_effects(
    factors: Sequence[Factor], effects: np.ndarray, labels: pd.DataFrame
) -> dict[Any, Any]:
    """`labels` has a row for each model of a batch."""
    ends = np.cumsum([len(factor.levels) for factor in factors])
    pairs = zip(factors, np.split(effects, ends[:-1], -1), strict=True)
    if effects.ndim == 1:
        return {x.name: pd.Series(values, x.levels, name=x.name) for x, values in pairs}
    models = labels.set_index(list(labels)).index
    return {
        x.name: pd.DataFrame(values.reshape(len(models), -1), models, x.levels)
        for x, values in pairs
    }


def look_up_effects(
    factors: Sequence[Factor], absorbed: Absorbed, codes: Any, X: np.ndarray, unseen: str
) -> np.ndarray:
    """The sum of each row's effects, for `codes` from `match_factors`. X has every batch axis."""
    sizes = [len(factor.levels) for factor in factors]
    design, ends = GroupedDesign(codes, [size + 2 for size in sizes]), np.cumsum(sizes).repeat(2)
    extra_effects = [np.nan, 0 if unseen == "zero" else np.nan] * len(sizes)

    def sum_model_effects(absorbed: Absorbed, X: np.ndarray) -> np.ndarray:
        effects = np.insert(absorbed.effects, ends, extra_effects)
        null_effects = np.insert(absorbed.null_effects, ends, np.nan)
        return sum_effects(design, absorbed._replace(effects=effects, null_effects=null_effects), X)

    shape = np.broadcast_shapes(absorbed.rank.shape, X.shape[:-2])
    absorbed = add_batch_axes(absorbed, len(shape) - absorbed.rank.ndim)
    return map_on_host(sum_model_effects, shape, absorbed, X)
