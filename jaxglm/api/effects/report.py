"""Effects: marginal effects or means, with the labels of their entries."""

import dataclasses
import functools
import math
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Self

import jax
import narwhals as nw
import numpy as np
import pandas as pd

from jaxglm.api.report import Report
from jaxglm.api.tidy import get_model_labels
from jaxglm.inference.combinations import standardise_difference
from jaxglm.inference.effects.linearization import COMPARISONS, Linearization, compare_entries
from jaxglm.inference.hypotheses import check_choice, compute_signed_p_values, compute_tail_area
from jaxglm.inference.multiplicity import adjust_p
from jaxglm.inference.reports import Contrast, normalize_report
from jaxglm.numerics.distributions import compute_upper_quantile
from jaxglm.numerics.precision import get_namespace, is_traced
from jaxglm.numerics.types import BatchArray
from jaxglm.validation.locking import hold_pandas_lock

_COLUMNS = ("estimate", "se", "statistic", "p_value", "lower", "upper")
_MAX_PRINTED_ROWS = 40


@dataclass(frozen=True, eq=False)
class EffectLabels:
    """The frames are built on first use, since they cost more than a small model's effects."""

    # The entries are the combinations of these parts' rows. Each is a frame or a list of dicts.
    parts: tuple[Any, ...]
    # The columns of `entries` that `pairwise` compares, at each value of the others.
    compared: slice
    # The fit's `shape` and `origin`.
    source: SimpleNamespace
    # What the estimates are, as on the axis of a plot.
    description: str
    level: float
    # The estimate under the null hypothesis, if that is of interest.
    null: float | None = None

    @functools.cached_property
    @hold_pandas_lock
    def entries(self) -> pd.DataFrame:
        return join_labels(*(pd.DataFrame(part, range(len(part))) for part in self.parts))

    @functools.cached_property
    def models(self) -> pd.DataFrame:
        """A row for each model of the flattened batch."""
        return get_model_labels(self.source)  # type: ignore[arg-type]


def format_label(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def format_comparison(first: str, second: str, comparison: str) -> str:
    return f"{first} {'-' if comparison == 'difference' else '/'} {second}"


@hold_pandas_lock
def format_rows(labels: pd.DataFrame) -> list[str]:
    """Each row's values as one text. Numbers and booleans are shown with their column's name."""

    def format_entry(name: Any, value: Any) -> str:
        return value if isinstance(value, str) else f"{name}={format_label(value)}"

    rows = labels.itertuples(index=False) if labels.shape[1] else [()] * len(labels)
    return [", ".join(map(format_entry, labels.columns, row)) for row in rows]


@hold_pandas_lock
def join_labels(*parts: pd.DataFrame) -> pd.DataFrame:
    """A row for each combination of the parts' rows, the last varying fastest."""
    indices = np.indices([len(part) for part in parts]).reshape(len(parts), -1)
    columns: dict[str, Any] = {}
    for part, index in zip(parts, indices, strict=True):
        for name in part:
            key = str(name)
            while key in columns or key in _COLUMNS:
                key += "_"
            columns[key] = part[name].array.take(index)
    return pd.DataFrame(columns, index=pd.RangeIndex(indices.shape[1]))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Effects(Contrast):
    """A `Contrast` of marginal effects or means, whose last axis runs over `names`.

    It prints as a table. A single slope has no such axis.
    """

    linearization: Linearization | None
    # The degrees of freedom of t, with a last axis of length one; None for z.
    df: BatchArray | None
    labels: EffectLabels = field(metadata={"static": True})

    @property
    def names(self) -> tuple[str, ...]:
        """A label for each entry."""
        return tuple(format_rows(self.labels.entries))

    @normalize_report
    def pairwise(self, comparison: str = "difference", adjust: str = "tukey") -> "Effects":
        """Compare each pair of means at each value of `by`, or each pair of groups of an effect.

        Args:
            comparison: `"difference"`, `"ratio"` or `"odds_ratio"`, of the later entry to the
                earlier one. Ratios are tested on the log scale.
            adjust: `"tukey"` or `"bonferroni"` for simultaneous tests and confidence limits;
                `"holm"` or `"bh"`, which adjust the p-values only; or `"none"`. Each model and
                each value of `by` is its own family of tests.

        Returns:
            An `Effects` with an entry for each pair.

        Raises:
            ValueError: if there is no pair, or the entries are ratios or pairwise comparisons.
        """
        check_choice("comparison", comparison, COMPARISONS)
        check_choice("adjust", adjust, ("tukey", "bonferroni", "holm", "bh", "none"))
        if self.linearization is None:
            raise ValueError("pairwise needs means, slopes or differences, not ratios or pairs")
        families, names, shared = _find_families(self.labels)
        if (mean_count := families.shape[1]) < 2:
            raise ValueError(
                "there is no pair to compare: use marginal_means of a variable with several "
                "levels, or marginal_effects with by= or several values in at="
            )
        second, first = np.triu_indices(mean_count, 1)
        indices = families[:, first].ravel(), families[:, second].ravel()
        estimates = compare_entries(self.linearization, *indices, comparison)
        pairs = zip(first, second, strict=True)
        texts = [format_comparison(names[i], names[j], comparison) for i, j in pairs]
        parts = shared, [{"contrast": text} for text in texts]
        description = comparison.replace("_", " ").capitalize()
        labels = dataclasses.replace(self.labels, parts=parts, description=description)
        result = build_effects(estimates, self.df, labels, comparison, adjust, mean_count)
        return dataclasses.replace(result, linearization=None)

    def exp(self) -> Self:
        null = None if self.labels.null is None else math.exp(self.labels.null)
        labels = dataclasses.replace(self.labels, null=null)
        return dataclasses.replace(super().exp(), linearization=None, labels=labels)

    @hold_pandas_lock
    def to_frame(self) -> Any:
        """Tabulate the entries with their labels.

        Returns:
            A data frame with a row per model and entry, of the library that `Fit.to_frame` uses.
        """
        frame, origin = (
            join_labels(self.labels.models, self.labels.entries),
            self.labels.source.origin,
        )
        numbers = {name: np.asarray(getattr(self, name)).flatten() for name in _COLUMNS}
        if origin is None or origin.library.is_pandas():
            return frame.assign(**numbers)
        return nw.from_dict(frame.to_dict("list") | numbers, backend=origin.library).to_native()

    def _summarise(self) -> Report:
        labels, count = self.labels, np.size(self.estimate)
        rows = join_labels(labels.models[:_MAX_PRINTED_ROWS], labels.entries[:_MAX_PRINTED_ROWS])
        columns = (np.ravel(getattr(self, name))[:_MAX_PRINTED_ROWS] for name in _COLUMNS)
        entries = zip(format_rows(rows), *columns, strict=False)
        table = [["", *_COLUMNS], *([name, *(f"{x:.4g}" for x in row)] for name, *row in entries)]
        footer = [f"to_frame() has all {count:,} rows"] * (count > _MAX_PRINTED_ROWS)
        header = f"{labels.description}, with {100 * labels.level:g}% confidence limits"
        return Report.of([header], table, footer)

    def __repr__(self) -> str:
        return "Effects(traced)" if is_traced(self.se) else str(self._summarise())

    def _repr_html_(self) -> str:
        return self._summarise().html


@hold_pandas_lock
def _find_families(labels: EffectLabels) -> tuple[np.ndarray, list[str], pd.DataFrame]:
    """The entries of each family of comparisons, their names, and each family's labels."""
    compared = labels.entries.columns[labels.compared]
    shared = labels.entries.drop(columns=compared)
    codes = np.zeros(len(shared), int)
    if shared.shape[1]:
        codes = shared.groupby(list(shared), sort=False, dropna=False).ngroup().to_numpy()
    families = np.argsort(codes, kind="stable").reshape(codes.max() + 1, -1)
    names = format_rows(labels.entries[compared].take(families[0]))
    names = [f"({name})" if len(compared) > 1 else name for name in names]
    return families, names, shared.take(families[:, 0]).reset_index(drop=True)


def build_effects(
    estimates: Linearization,
    df: BatchArray | None,
    labels: EffectLabels,
    comparison: str | None = None,
    adjust: str = "none",
    mean_count: int = 2,
) -> Effects:
    """Wald tests and limits. For a ratio, `estimates` are its logarithms."""
    estimate, se, xp = estimates.estimate, estimates.se, get_namespace(estimates)
    statistic, tail = standardise_difference(estimate, se), compute_tail_area(labels.level)
    p, log_p = compute_signed_p_values(statistic, df, "two-sided")
    pair_count = math.comb(mean_count, 2)
    quantile = compute_upper_quantile(tail / (pair_count if adjust == "bonferroni" else 1), df)
    if adjust == "tukey" and pair_count > 1:
        quantile, log_p = _apply_tukey(statistic, df, tail, mean_count)
        log_p = xp.asarray(log_p, se.dtype)
    elif adjust not in ("tukey", "none"):
        by_family = log_p.reshape(*log_p.shape[:-1], -1, pair_count)
        log_p = adjust_p(by_family, adjust, axis=-1, log=True).reshape(log_p.shape)
    p, margin = p if adjust == "none" else xp.exp(log_p), quantile * se
    labels = dataclasses.replace(labels, null=None if comparison is None else 0)
    numbers = estimate, se, estimate - margin, estimate + margin, statistic, p, log_p
    result = Effects(*numbers, estimates.estimable, estimates, df, labels)
    return result if comparison in (None, "difference") else result.exp()


def _apply_tukey(statistic: Any, df: Any, tail: float, mean_count: int) -> tuple[Any, Any]:
    from jaxglm.numerics import studentized_range

    if is_traced((statistic, df)):
        raise TypeError('adjust="tukey" cannot be traced; pass "holm", "bonferroni" or "none"')
    statistic, df = jax.tree.map(lambda x: np.asarray(x, float), (statistic, df))
    quantile = studentized_range.compute_tukey_quantile(2 * tail, mean_count, df)
    return quantile, studentized_range.compute_log_tukey_tail(statistic, mean_count, df)
