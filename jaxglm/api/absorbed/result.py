"""AbsorbedFit: the result of a fit with absorbed factors."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import jax
import numpy as np

from jaxglm.api.absorbed.conditional import condition_on
from jaxglm.api.absorbed.factors import Factor, match_factors
from jaxglm.api.absorbed.lookup import look_up_effects, tabulate_effects
from jaxglm.api.result import Fit
from jaxglm.api.tidy import get_model_labels
from jaxglm.designs.grouped import GroupedDesign
from jaxglm.designs.grouped_gram import compute_rank
from jaxglm.engine.absorbed.mapping import add_batch_axes, map_on_host
from jaxglm.engine.absorbed.solver import (
    EXCLUDED,
    USED,
    Absorbed,
    FittedRows,
    replace_infinite,
    solve_absorbed,
)
from jaxglm.engine.batch import Batch
from jaxglm.execution.blocks import select_models
from jaxglm.inference import deletion, ratios, robust
from jaxglm.inference.absorbed_covariance import compute_covariance_factor
from jaxglm.inference.clusters import intersect_clusters
from jaxglm.inference.estimates import cached_member, declare_static
from jaxglm.inference.hypotheses import check_choice
from jaxglm.inference.prediction import SCALES
from jaxglm.inference.reports import JointTest, normalize_report
from jaxglm.numerics.precision import apply_precision_rule, is_traced
from jaxglm.numerics.types import BatchArray, BatchMatrix, BatchRows
from jaxglm.objective.model import Model
from jaxglm.objective.solution import ALIASED, Status
from jaxglm.validation.labels import Labels, get_axis_labels


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Panel:
    """The per-row data of a fit with absorbed factors."""

    design: GroupedDesign = field(metadata={"static": True})
    rows: FittedRows
    # Those of a clustered covariance, from `intersect_clusters`.
    clusters: tuple[BatchRows, ...] = ()
    cluster_signs: tuple[int, ...] = field(default=(), metadata={"static": True})

    @property
    def eta(self) -> BatchRows:
        return self.rows.eta


def _delegate_member(name: str) -> Any:
    def compute(fit: "AbsorbedFit") -> BatchArray:
        return getattr(fit.conditional_fit, name)

    compute.__name__ = name
    return cached_member(compute)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class AbsorbedFit(Fit):
    """A `Fit` whose columns leave out the absorbed factors.

    `n_obs` and `df_resid` leave out dropped groups and singletons. The likelihood and the criteria
    that follow from it cover all rows, as in a fit with dummy variables.
    """

    factors: tuple[Factor, ...] = declare_static()
    absorbed: Absorbed = field(kw_only=True)
    panel: Panel | None = field(kw_only=True)

    deviance = _delegate_member("deviance")
    loglik = _delegate_member("loglik")
    dispersion_ml = _delegate_member("dispersion_ml")

    @property
    def batch(self) -> NoReturn:
        """Internal: members that read the data through it would treat the effects as known."""
        raise ValueError(
            "this is not available for a fit with absorbed effects; use Wald results, drop1 or "
            "compare, or fit the factors as ordinary terms"
        )

    @cached_member
    def null_deviance(self) -> BatchArray:
        X = self.get_data().model.X
        one_level = GroupedDesign([np.zeros(X.shape[-2], int)], [1])
        null = self._refit(X[..., :0], one_level, self.solution.auxiliary_eta)[0]
        return np.where(null.status <= Status.SEPARATED, null.deviance, np.nan)

    @cached_member
    def adj_r_squared(self) -> BatchArray:
        n = self.conditional_fit.n_obs
        df_resid = n - self.rank - self.effect_count
        return 1 - (1 - self.r_squared) * (n - 1) / np.where(df_resid > 0, df_resid, np.nan)

    @cached_member
    def bic(self) -> BatchArray:
        return np.log(self.conditional_fit.n_obs) * self.parameter_count - 2 * self.loglik

    @property
    def parameter_count(self) -> BatchArray:
        return super().parameter_count - self.absorbed.rank + self.effect_count

    @property
    def _df_model(self) -> BatchArray:
        return super()._df_model + self.absorbed.rank

    @cached_member
    def effect_count(self) -> BatchArray:
        """Internal: the rank of the absorbed factors, with dropped groups and singletons."""
        absorbed, panel = self.absorbed, self.get_panel()
        if not absorbed.dropped_row_count.any():
            return absorbed.rank + absorbed.singleton_count
        count = functools.partial(compute_rank, panel.design)
        return map_on_host(count, self.shape, panel.rows.roles != EXCLUDED)

    def fixed_effects(self) -> dict[Any, Any]:
        return tabulate_effects(self.factors, self.absorbed.effects, get_model_labels(self))

    def predict(
        self,
        X: Any = None,
        offset: Any = None,
        scale: str = "response",
        *,
        aux: Mapping[str, Any] | None = None,
        designs: Mapping[str, Any] | None = None,
        unseen: str = "raise",
        absorb: Any = None,
    ) -> BatchRows:
        check_choice("scale", scale, SCALES)
        if is_traced((self.solution, X, offset, aux)):
            raise TypeError("a fit with absorbed effects cannot predict under jit, vmap or grad")
        X, offset, aux = apply_precision_rule(None, (X, offset, aux))
        if X is None:
            if offset is not None or absorb is not None:
                raise ValueError("with absorbed effects, offset= and absorb= need the rows X too")
            return self.conditional_fit.predict(scale=scale, aux=aux, designs=designs)
        data, solution = self.prepare_prediction(X, offset, scale, aux, designs, unseen)
        model, n = jax.tree.map(np.asarray, data.model), data.n_rows
        design = np.where(np.isfinite(model.X), model.X, np.nan)[..., :n, :]
        codes = match_factors(self.factors, *self.read_factors(X, absorb), n, unseen)
        eta = look_up_effects(self.factors, self.absorbed, codes, design, unseen)
        eta = eta + np.matvec(design, solution.coef)
        eta = eta if model.offset is None else eta + model.offset[..., :n]
        eta = replace_infinite(eta, self.family.get_traits(self.settings.aux_names))
        rows = Model(None, None, model.family, aux={k: x[..., :n] for k, x in model.aux.items()})
        conditional = condition_on(self, rows, solution, FittedRows(eta, np.array(USED)))
        return conditional.predict(scale=scale)

    def predict_interval(self, *args: Any, **options: Any) -> NoReturn:
        raise ValueError(
            "predict_interval needs the covariance of the absorbed effects, which is not computed; "
            "fit the factors as ordinary terms"
        )

    def residuals(self, kind: str = "deviance", *, seed: Any = 0, out: Any = None) -> BatchRows:
        return self.conditional_fit.residuals(kind, seed=seed, out=out)

    def simulate(self, seed: Any = 0, size: int | None = None) -> BatchRows:
        return self.conditional_fit.simulate(seed, size)

    def robust(self, kind: str | None = None, clusters: Any = None) -> Self:
        if kind in ("HC2", "HC3"):
            raise ValueError(
                f"{kind} needs leverages, which a fit with absorbed effects does not have; use "
                '"HC1", or fit the factors as ordinary terms'
            )
        check_choice("kind", kind := kind or "HC1", ("HC0", "HC1"))
        n = self.get_data().n_rows
        variables = [] if clusters is None else robust.read_clusters(self, clusters, n)
        all_codes, signs = intersect_clusters(variables)
        codes = tuple(add_batch_axes(x, len(self.shape) + 1 - x.ndim) for x in all_codes)
        panel = dataclasses.replace(self.get_panel(), clusters=codes, cluster_signs=signs)
        name = f"clustered {kind}" if variables else kind
        result = dataclasses.replace(self, panel=panel, robust_kind=name)
        factor, count = result._compute_factor(np.zeros((0, n)))
        cluster_count = count if variables else None
        return dataclasses.replace(result, robust_factor=factor, cluster_count=cluster_count)

    @normalize_report
    def drop1(self, test: str | None = None) -> JointTest:
        return deletion.compute_drop1(self, self.get_terms(), test, AbsorbedFit._test_deletions)

    def __getitem__(self, key: Any) -> Any:
        selected = super().__getitem__(key)
        if isinstance(key, str):
            return selected
        values = {x.name: getattr(selected, x.name) for x in dataclasses.fields(selected)}
        parts = {"absorbed": self.absorbed, "panel": self.panel}
        return dataclasses.replace(self, **values | select_models(parts, self.shape, key))

    def drop_data(self) -> Self:
        return dataclasses.replace(super().drop_data(), panel=None)

    def compute_active_rows(self) -> BatchRows:
        return self.get_panel().rows.roles != EXCLUDED

    def get_data(self) -> Batch:
        """Internal: the data as given, or a ValueError if they were dropped."""
        return super().batch

    def get_panel(self) -> Panel:
        """Internal: `panel`, or a ValueError if the data were dropped."""
        self.get_data()
        assert self.panel is not None
        return self.panel

    def build_active_model(self) -> Model:
        """Internal: the model, with frequency zero in each row that it does not use."""
        model = self.get_data().model
        frequency = 1.0 if model.frequency is None else model.frequency
        return model.replace(frequency=np.where(self.compute_active_rows(), frequency, 0))

    def read_factors(self, X: Any, absorb: Any) -> tuple[Any, Labels]:
        """Internal: the factors of new rows, and the labels to align them to."""
        if absorb is None:
            raise ValueError("the model has absorbed effects, so new rows need absorb= too")
        return absorb, Labels(get_axis_labels(X, -2))

    def compute_joint_factor(self, row_gradients: BatchMatrix) -> BatchMatrix:
        """Internal: `covariance_factor`, with rows added for `row_gradients` @ row effects."""
        return self._compute_factor(np.asarray(row_gradients, float))[0]

    def describe_effects(self) -> list[str]:
        """Internal: the notes of a summary."""
        absorbed = self.absorbed
        sizes = ", ".join(f"{x.name} ({len(x.levels):,} levels)" for x in self.factors)
        notes, total = [f"absorbed effects: {sizes}"], " in all models" * bool(self.shape)
        if row_count := absorbed.dropped_row_count.sum():
            group_count = absorbed.dropped_group_count.sum()
            notes.append(
                f"uninformative groups dropped{total}: {group_count:,} ({row_count:,} rows)"
            )
        if singleton_count := absorbed.singleton_count.sum():
            notes.append(f"singletons dropped{total}: {singleton_count:,}")
        return notes

    @functools.cached_property
    def conditional_fit(self) -> Fit:
        """Internal: a fit of all rows with no coefficients, whose offset is this one's eta."""
        return condition_on(self, self.build_active_model(), self.solution, self.get_panel().rows)

    def _refit(self, X: BatchMatrix, design: GroupedDesign, auxiliary_eta: Any = None) -> Any:
        """The conditional fit of another model of the same rows, and the rank of its X."""
        settings, model = self.settings.reset_solver_options(), self.build_active_model()
        solve = functools.partial(solve_absorbed, design=design, settings=settings)
        solution, _, rows = map_on_host(solve, self.shape, model.replace(X=X), auxiliary_eta)
        rank = (solution.parameter_status[..., : X.shape[-1]] != ALIASED).sum(-1)
        return condition_on(self, model, solution, rows), rank

    def _test_deletions(self, dropped: np.ndarray, test: str) -> JointTest:
        def measure_fit(fit: Fit, rank: BatchArray) -> tuple[BatchArray, BatchArray]:
            return fit.batch.map(ratios.compute_negative_twice_loglik, fit.solution), rank

        X, design = self.get_data().model.X, self.get_panel().design
        measures = [measure_fit(*self._refit(X.compress(~mask, -1), design)) for mask in dropped]
        reduced, rank = map(np.stack, zip(*measures, strict=True))
        ratios.warn_on_refit_failures(self, np.isnan(reduced), "likelihood-ratio tests are")
        lr_statistic = reduced - measure_fit(self.conditional_fit, rank)[0]
        return ratios.compute_ratio_test(self, lr_statistic, np.maximum(self.rank - rank, 0), test)

    def _compute_factor(self, row_gradients: BatchMatrix) -> tuple[BatchMatrix, BatchArray]:
        panel = self.get_panel()
        compute = functools.partial(
            compute_covariance_factor, design=panel.design, observed=self.settings.observed,
            kind=self.robust_kind and self.robust_kind[-3:], signs=panel.cluster_signs,
        )  # fmt: skip
        gradients = add_batch_axes(row_gradients, len(self.shape) + 2 - row_gradients.ndim)
        estimates = self.solution, panel.rows, self.df_resid, self.variance_factor
        model = self.get_data().model
        return map_on_host(compute, self.shape, model, *estimates, panel.clusters, gradients)
