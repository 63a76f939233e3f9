"""One model per group: a `fit` for each size class, joined into one result."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np
import pandas as pd

from jaxglm.api import messages
from jaxglm.api.fitting import fit
from jaxglm.api.new_rows import Target
from jaxglm.api.options import add_aux_hints, check_moderation
from jaxglm.api.remedies import FitContext
from jaxglm.api.result import Fit
from jaxglm.engine.batch import Batch
from jaxglm.engine.rounding import find_unresolved_models
from jaxglm.families import Family
from jaxglm.formula.grouped_data import GroupedData
from jaxglm.formula.groups import GroupLayout, SizeClass, look_up_groups
from jaxglm.formula.result import FormulaFit, recast_fit, reject_designs
from jaxglm.inference.hypotheses import check_choice
from jaxglm.inference.moderation.pooling import fit_moderated
from jaxglm.inference.prediction import UNSEEN
from jaxglm.inference.reports import Interval
from jaxglm.inference.robust import apply_sandwich, read_clusters
from jaxglm.inference.row_output import RowFunction, check_output
from jaxglm.numerics.precision import apply_precision_rule, has_jax_arrays, is_traced
from jaxglm.numerics.types import BatchRows
from jaxglm.objective.model import Model
from jaxglm.penalties import ElasticNet
from jaxglm.validation import arrays as inputs
from jaxglm.validation.labels import NO_LABELS
from jaxglm.validation.locking import hold_pandas_lock
from jaxglm.validation.naming import format_values
from jaxglm.validation.table import Table
from jaxglm.validation.warnings import collect_warnings, warn


def fit_groups(
    X: np.ndarray,
    per_row: Mapping[str, Any],
    family: Family,
    codes: np.ndarray,
    group_count: int,
    options: Mapping[str, Any],
) -> Fit:
    """The models of the groups numbered 0 to `group_count` - 1 by `codes`."""
    _require_one_value_per_row(per_row)
    layout = GroupLayout.from_codes(codes, X.shape[1])
    arrays = {**per_row, "X": X}
    # The size classes are joined as pytrees, so they need one family, probed at all rows' aux.
    family = add_aux_hints(Model(X, family=family, **per_row)).family

    moderate = options.get("moderate", False)
    check_moderation(moderate, family, options.get("penalty"), options.get("solver"), arrays)
    if moderate:
        arrays, family, options = apply_precision_rule(None, (arrays, family, options))

    def fit_class(family: Family, members: SizeClass, arguments: dict[str, Any]) -> Fit:
        given = arguments["frequency"]
        arguments["frequency"] = members.is_valid if given is None else members.is_valid * given
        shared = {**options, "family": family, "keep_data": True, "moderate": False}
        return fit(**arguments, **_select_options(shared, members.groups, group_count))

    def fit_family(family: Family) -> Fit:
        # Gathering is memory-bound, so the next class is gathered while this one is fitted.
        with ThreadPoolExecutor(2) as pool, collect_warnings():
            map_classes = map if has_jax_arrays(arrays) else pool.map
            gathered = map_classes(lambda x: jax.tree.map(x.gather, arrays), layout.classes)
            parts = map(functools.partial(fit_class, family), layout.classes, gathered)
            return _join_classes(list(parts), layout)

    joined = fit_moderated(fit_family, family, (group_count,)) if moderate else fit_family(family)
    if not is_traced(joined):
        data: Any = joined.batch
        has_solver = options.get("solver") is not None
        context = FitContext(
            data.parts[0].model, has_solver, is_moderated=moderate, layout=joined.layout
        )
        is_unresolved = None
        if data.dtype == np.float32:
            is_unresolved = layout.merge([find_unresolved_models(part) for part in data.parts])
        if warning := messages.describe_statuses(
            joined.status, data, frozenset(), context, is_unresolved
        ):
            warn(warning)
    return joined if options.get("keep_data", True) else joined.drop_data()


def _require_one_value_per_row(per_row: Mapping[str, Any]) -> None:
    for name, values in per_row.items():
        if any(leaf.ndim > 1 for leaf in jax.tree.leaves(values)):
            raise ValueError(
                f"with by=, {name} must have one value per row; for many responses, stack them "
                "into one long frame and add their label to by="
            )


def _select_options(
    options: dict[str, Any], groups: np.ndarray, group_count: int
) -> dict[str, Any]:
    """The options for some of the groups. Each holds for all groups, or has a value for each."""

    def select_groups(value: Any, core_ndim: int = 0) -> Any:
        if value is None or np.ndim(value) <= core_ndim:
            return value
        value = inputs.read_numbers("an option", value)
        if value.shape[: value.ndim - core_ndim] != (group_count,):
            raise ValueError(
                f"with by=, fixed parameters, start and penalties must have one value, or one for "
                f"each of the {group_count:,} groups, not shape {value.shape}"
            )
        return value[groups]

    changes = {"family": jax.tree.map(select_groups, options["family"])}
    changes["start"] = select_groups(options.get("start"), 1)
    if isinstance(penalty := options.get("penalty"), ElasticNet):
        parts = map(select_groups, (penalty.alpha, penalty.l1_ratio, penalty.factors), (0, 0, 1))
        changes["penalty"] = ElasticNet(*parts, standardize=penalty.standardize)  # type: ignore[misc]
    return options | changes


def _join_classes(parts: Sequence[Fit], layout: GroupLayout) -> Fit:
    def broadcast_family(part: Fit) -> Fit:
        family = jax.tree.map(lambda x: part.xp.broadcast_to(x, part.shape), part.family)
        return recast_fit(part, Fit, retained_batch=None, family=family)

    data = GroupedData(tuple(part.batch for part in parts), layout)
    return recast_fit(
        layout.merge([broadcast_family(part) for part in parts]), Fit, retained_batch=data
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class GroupedFit(FormulaFit):
    """Per-row members have one value per row of the frame, from the model of that row's group."""

    def predict(
        self,
        X: Any = None,
        offset: Any = None,
        scale: str = "response",
        *,
        aux: Any = None,
        designs: Any = None,
        unseen: str = "raise",
    ) -> BatchRows:
        def compute(part: Fit, X: Any, offset: Any, aux: Any, weights: Any) -> BatchRows:
            return part.predict(X, offset, scale, aux=aux)

        return self._predict_by_class(X, offset, scale, aux, designs, unseen, compute)

    def predict_interval(
        self,
        X: Any = None,
        offset: Any = None,
        scale: str = "response",
        level: float = 0.95,
        kind: str = "mean",
        weights: Any = None,
        *,
        aux: Any = None,
        designs: Any = None,
        unseen: str = "raise",
    ) -> Interval:
        def compute(part: Fit, X: Any, offset: Any, aux: Any, weights: Any) -> Interval:
            return part.predict_interval(X, offset, scale, level, kind, weights, aux=aux)

        return self._predict_by_class(X, offset, scale, aux, designs, unseen, compute, weights)

    def compute_rows(self, compute: RowFunction, out: Any = None) -> BatchRows:
        layout = self._grouped_data.layout
        pairs = zip(self._split_classes(), layout.classes, strict=True)
        result = layout.scatter([compute(part, members.groups) for part, members in pairs])
        if out is None:
            return result
        check_output(out, result.shape)
        out[:] = result
        return out

    def leverage(self) -> BatchRows:
        return self._scatter_rows(Fit.leverage)

    def cooks_distance(self) -> BatchRows:
        return self._scatter_rows(Fit.cooks_distance)

    def robust(self, kind: str | None = None, clusters: Any = None) -> Any:
        if clusters is None:
            return super().robust(kind)
        layout = self._grouped_data.layout
        variables = read_clusters(self, clusters, layout.row_count)
        _require_one_value_per_row({"clusters": variables})
        parts = [
            apply_sandwich(part, kind, [members.gather(codes) for codes in variables])
            for members, part in zip(layout.classes, self._split_classes(), strict=True)
        ]
        joined = _join_classes(parts, layout)
        return recast_fit(joined, GroupedFit, origin=self.origin, axis_labels=self.axis_labels)

    def __getitem__(self, key: Any) -> Any:
        selected = super().__getitem__(key)
        if selected.shape or self.retained_batch is None or isinstance(key, str):
            return selected
        # Arguments for one group's model are still matched to the whole frame's labels.
        rows = self._grouped_data.get_group_rows(np.arange(len(self))[key])
        return selected.attach_labels(dataclasses.replace(selected.axis_labels, row_subset=rows))

    def compute_active_rows(self) -> BatchRows:
        return self._scatter_rows(Fit.compute_active_rows) == 1

    @property
    def _grouped_data(self) -> GroupedData:
        return cast(GroupedData, self.batch)

    def _select_models(self, groups: np.ndarray, data: Batch | None = None) -> Fit:
        selected = recast_fit(self, Fit, retained_batch=None, axis_labels=NO_LABELS)[groups]
        return dataclasses.replace(selected, retained_batch=data)

    def _split_classes(self) -> list[Fit]:
        pairs = zip(self._grouped_data.layout.classes, self._grouped_data.parts, strict=True)
        return [self._select_models(members.groups, data) for members, data in pairs]

    def map_size_classes(self, function: Callable[[Fit, Any], Any], rows: Any, axis: int) -> Any:
        """Internal: `function(fit, its subset of rows)` per size class, joined along `axis`."""
        layout = self._grouped_data.layout
        pairs = zip(layout.classes, self._split_classes(), strict=True)
        results = [function(part, jax.tree.map(members.gather, rows)) for members, part in pairs]
        return layout.merge(results, axis)

    def _scatter_rows(self, compute: Callable[[Fit], Any]) -> Any:
        return self._grouped_data.layout.scatter([compute(part) for part in self._split_classes()])

    def _predict_by_class(
        self,
        data: Any,
        offset: Any,
        scale: str,
        aux: Any,
        designs: Any,
        unseen: str,
        compute: Callable[..., Any],
        weights: Any = None,
    ) -> Any:
        """`compute(fit, X, offset, aux, weights)` for each size class of the new or fitted rows."""
        reject_designs(designs)
        check_choice("unseen", unseen, UNSEEN)
        aux = self.select_aux(scale, aux)
        if data is None:
            if offset is not None or any(values is not None for values in aux.values()):
                raise ValueError("to predict groups with another offset or aux, pass the data too")
            X, layout, parts = None, self._grouped_data.layout, self._split_classes()
        else:
            X, offset, aux, layout = self._encode_groups(Table(data), offset, scale, aux, unseen)
            parts = [self._select_models(members.groups) for members in layout.classes]
        _require_one_value_per_row({"offset": offset, "aux": aux})
        if weights is not None:
            weights = inputs.read_numbers("weights", self.align_rows("weights", weights, data))
            weights = np.broadcast_to(weights, layout.row_count)
        arrays = X, offset, aux, weights
        rows = [jax.tree.map(members.gather, arrays) for members in layout.classes]
        results = [compute(part, *x) for part, x in zip(parts, rows, strict=True)]
        if not Target.choose(self, scale).has_classes:
            return layout.scatter(results)
        # The axis of the classes leads while the rows are put in order.
        results = jax.tree.map(lambda x: x.transpose(2, 0, 1), results)
        return jax.tree.map(lambda x: x.T, layout.scatter(results))

    def _encode_groups(
        self, table: Table, offset: Any, scale: str, aux: Any, unseen: str = "raise"
    ) -> tuple[np.ndarray, Any, Any, GroupLayout]:
        """X, the offset and aux of new rows, and the rows of each group."""
        if not len(table):
            raise ValueError("the data has no rows")
        needed = Target.choose(self, scale).design_names
        X, offset = self.origin.encode_rows(table, offset, unseen, needed)
        aux = self.origin.read_aux(table, aux)
        codes = self._look_up_groups(table, allows_unseen=unseen == "nan")
        # A row without a group goes to any model, as a row of NaN.
        X = np.where(codes[:, None] < 0, np.nan, X)
        return X, offset, aux, GroupLayout.from_codes(np.maximum(codes, 0), self.column_count)

    def attach_rows(self, table: Table, offset: Any, scale: str, aux: Any) -> "GroupedFit":
        """Internal: the fit with these rows, which have no response, in place of its own."""
        *arrays, layout = self._encode_groups(table, offset, scale, self.select_aux(scale, aux))
        if sum(len(members.groups) for members in layout.classes) < len(self):
            raise ValueError("data must have rows of every group; select groups with fit[key]")
        parts = []
        for members in layout.classes:
            X, offset, aux = jax.tree.map(members.gather, arrays)
            X = np.where(members.is_valid[..., None], X, np.nan)
            parts.append(
                self._select_models(members.groups).read_prediction_rows(X, offset, aux)[0]
            )
        return recast_fit(self, GroupedFit, retained_batch=GroupedData(tuple(parts), layout))

    @hold_pandas_lock
    def _look_up_groups(self, table: Table, allows_unseen: bool = False) -> np.ndarray:
        keys = pd.concat([table[name] for name in self.origin.by], axis=1)
        codes = look_up_groups([keys[name] for name in keys], self.origin.get_model_labels())
        if not allows_unseen and len(unseen := keys[codes < 0].dropna().drop_duplicates()):
            keys = [key if len(key) > 1 else key[0] for key in unseen.itertuples(False, None)]
            raise ValueError(
                f"{' and '.join(self.origin.by)} has groups that were not seen in the fit, and so "
                f'have no model: {format_values(keys)}. With unseen="nan" they are predicted as NaN'
            )
        return codes
