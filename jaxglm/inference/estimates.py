"""The members of a Fit that need no data: estimates, standard errors and counts."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Self, cast

import numpy as np

from jaxglm.engine.batch import Batch
from jaxglm.execution.blocks import Shape, select_models
from jaxglm.families import Family
from jaxglm.inference.clusters import get_active_rows
from jaxglm.inference.combinations import compute_row_norms, get_directions, standardise_difference
from jaxglm.inference.dispersions import Moderation
from jaxglm.inference.effective_df import EffectiveDf, compute_effective_df
from jaxglm.inference.layout import Layout, Selection
from jaxglm.numerics.distributions import compute_log_two_sided_p, compute_two_sided_p
from jaxglm.numerics.precision import (
    apply_precision_rule,
    get_namespace,
    is_traced,
    numerics_context,
)
from jaxglm.numerics.types import BatchArray, BatchColumns, BatchMatrix, BatchRows
from jaxglm.objective.model import Settings
from jaxglm.objective.solution import ALIASED, AT_BOUNDARY, DIVERGING, FREE, Solution, Status
from jaxglm.validation.annotated import is_anndata
from jaxglm.validation.labels import NO_LABELS, Labels, align_columns, get_axis_labels


def declare_static(default: Any = dataclasses.MISSING) -> Any:
    return field(default=default, kw_only=True, metadata={"static": True})


def _select_solutions(solution: Solution, models: BatchArray) -> Solution:
    return Solution(*(part[models] for part in solution))


class cached_member:
    """A property that is computed once and cannot be changed, even through its array."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, fit: Any, owner: type) -> Any:
        if fit is None:
            return self
        with np.errstate(all="ignore"), nullcontext() if fit.xp is np else numerics_context():
            value = self.compute(fit)
        if isinstance(value, np.ndarray):
            value.flags.writeable = False
            value = value[()]
        # A tracer must not outlive its trace.
        if not isinstance(value, dict) and (isinstance(value, np.ndarray) or not is_traced(value)):
            fit.__dict__[self.compute.__name__] = value
        return value


def coefficient_member(compute: Callable[[Any], Any]) -> cached_member:
    """A `cached_member` with an entry per coefficient, of which a fit shows its predictor's."""

    @functools.wraps(compute)
    def compute_selected(fit: Any) -> Any:
        if fit.predictor is None:
            return compute(fit)
        return fit.selection.take(getattr(fit.joint, compute.__name__))

    return cached_member(compute_selected)


@dataclass(frozen=True, eq=False, repr=False)
class Estimates:
    solution: Solution
    # Any fixed parameters lead with the batch axes.
    family: Family
    retained_batch: Batch | None
    settings: Settings = declare_static()  # noqa: RUF009
    small_sample: bool = declare_static()
    has_offset: bool = declare_static()
    names: tuple[str, ...] | None = declare_static(None)
    # None, "firth", "shrinkage" or "optimiser". The last two have no covariance.
    penalty_kind: str | None = declare_static(None)
    # A sandwich estimate of `covariance_factor`, with NaN in rows that it cannot estimate.
    robust_factor: BatchMatrix | None = field(default=None, kw_only=True)
    robust_kind: str | None = declare_static(None)
    # For a clustered covariance, the number of clusters among each model's rows.
    cluster_count: BatchArray | None = field(default=None, kw_only=True)
    # Whether there is a ridge, lasso or elastic-net penalty, with either solver.
    is_shrunk: bool = declare_static(False)
    # Saved for such a fit when its data are dropped.
    saved_effective_df: EffectiveDf | None = field(default=None, kw_only=True)
    # With it, `solution.dispersion` is moderated, or the family's parameter is fixed per model.
    moderation: Moderation | None = field(default=None, kw_only=True)
    # Each coefficient's statistic and finite estimate, saved when such a fit's data are dropped.
    saved_divergence: tuple[BatchColumns, BatchColumns] | None = field(default=None, kw_only=True)
    axis_labels: Labels = declare_static(NO_LABELS)  # noqa: RUF009
    # With several predictors, `solution.coef` has the coefficients of all. The public members show
    # those of `predictor`, or all if that is None.
    layout: Layout | None = declare_static(None)  # noqa: RUF009
    predictor: str | None = declare_static(None)

    @property
    def shape(self) -> Shape:
        """The batch axes; empty for a single model."""
        return self.solution.status.shape

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a single model has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: Any) -> Self:
        if not self.shape:
            raise TypeError("a single model cannot be indexed")
        names = ["solution", "family", "robust_factor", "cluster_count", "moderation"]
        names += ["saved_effective_df", "saved_divergence"]
        parts = select_models({name: getattr(self, name) for name in names}, self.shape, key)
        data = None if self.retained_batch is None else self.retained_batch.select(self.shape, key)
        labels = self.axis_labels.select_models(self.shape, key)
        return dataclasses.replace(self, retained_batch=data, axis_labels=labels, **parts)

    @cached_member
    def status(self) -> BatchArray:
        """A `Status` for each model."""
        return self.solution.status

    @cached_member
    def converged(self) -> BatchArray:
        return self.solution.status <= Status.BOUNDARY

    @cached_member
    def n_iter(self) -> BatchArray:
        return self.solution.n_iter

    @cached_member
    def rank(self) -> BatchArray:
        count = self.layout.select("mu").indices.size if self.layout else None
        return (~self.is_aliased[..., :count]).sum(-1)

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The labels of the classes, in the order of their predictions; or None."""
        return self.layout.classes if self.layout else None

    @property
    def predictors(self) -> dict[Any, Self]:
        """A `Fit` that shows the coefficients of each linear predictor, by its name or class."""
        if self.layout is None:
            return {"mu": self}
        labels = {str(label): label for label in self.layout.predictor_classes}
        keys = dict.fromkeys(["mu", *(entry[0] for entry in self.layout.entries)])
        return {labels.get(key, key): self.select_predictor(key) for key in keys}

    def select_predictor(self, predictor: str) -> Self:
        """Internal: the fit that shows this predictor."""
        layout = cast(Layout, self.layout)
        names = layout.get_column_names(layout.get_design_name(predictor))
        return dataclasses.replace(self, predictor=predictor, names=names)

    @property
    def joint(self) -> Self:
        """The `Fit` that shows the coefficients of all predictors, along one axis."""
        if self.layout is None or self.predictor is None:
            return self
        if "_joint" not in self.__dict__:
            joint = dataclasses.replace(self, predictor=None, names=self.layout.names)
            if is_traced(self.solution):
                return joint
            self.__dict__["_joint"] = joint
        return self.__dict__["_joint"]

    @property
    def selection(self) -> Selection:
        """Internal: the coefficients that the public members show."""
        if self.layout is None or self.predictor is None:
            return Selection(0, (self.column_count,))
        return self.layout.select(self.predictor)

    @cached_member
    def n_obs(self) -> BatchArray:
        """The sum of the frequencies of the rows that were used."""
        return self.mask_invalid(self.solution.n_obs)

    @cached_member
    def df_resid(self) -> BatchArray:
        """`n_obs` less `rank` or, under a shrinkage penalty, the effective degrees of freedom."""
        return self.n_obs - self._df_model - self.family.density.threshold_count

    @cached_member
    def dispersion(self) -> BatchArray:
        """The estimate of phi, or its fixed value, or 1 for a family without one."""
        if "dispersion" not in self.family.params or self.family.has_unit_dispersion:
            return self.likelihood_scale
        value = self.params.get("dispersion", self.family.fixed.get("dispersion", np.nan))
        return self.mask_invalid(value)

    @cached_member
    def likelihood_scale(self) -> BatchArray:
        """Internal: the dispersion by which to divide the solver's log-likelihood."""
        is_adjusted = self.is_shrunk and self.family.estimates_dispersion
        return self.mask_invalid((self._effective_df if is_adjusted else self.solution).dispersion)

    @coefficient_member
    def coef(self) -> BatchColumns:
        return self.xp.where(self.is_aliased, np.nan, self.solution.coef)

    @coefficient_member
    def se(self) -> BatchColumns:
        solution, p = self.solution, self.column_count
        if self.xp is not np or self.robust_factor is not None or not self._has_covariance:
            se = compute_row_norms(self.covariance_factor[..., :p, :])
            return self.mask_standard_errors(se, self._is_diverging)
        # The same without copies of the factors, which would cost a tenth of the fit.
        factor, scale = solution.covariance_factor[..., :p, :], self.variance_factor[..., None]
        squares = np.einsum("...j,...j->...", factor, factor)
        if not solution.status.any():
            return np.sqrt(squares * scale)
        is_irregular = (solution.parameter_status != FREE).any(-1)
        directions = get_directions(_select_solutions(solution, is_irregular), FREE)
        squares[is_irregular] = (directions**2).sum(-1)
        return self.mask_standard_errors(np.sqrt(squares * scale), self._is_diverging)

    @cached_member
    def cov(self) -> BatchMatrix:
        if self.predictor is not None:
            indices = self.selection.indices.ravel()
            return self.joint.cov[..., indices[:, None], indices]
        xp, factor = self.xp, self.covariance_factor[..., : self.column_count, :]
        is_finite = xp.isfinite(self.se)
        cov = xp.where(is_finite[..., None] & is_finite[..., None, :], factor @ factor.mT, np.nan)
        is_diagonal = np.eye(self.column_count, dtype=bool)
        return xp.where(is_diagonal & xp.isinf(self.se)[..., None], np.inf, cov)

    @coefficient_member
    def statistic(self) -> BatchColumns:
        return standardise_difference(self.coef, self.se)

    @coefficient_member
    def p_value(self) -> BatchColumns:
        """Two-sided: t with clusters or an estimated dispersion or auxiliary parameter, else z."""
        return compute_two_sided_p(self.statistic, self.t_df)

    @coefficient_member
    def log_p_value(self) -> BatchColumns:
        """The natural logarithm of `p_value`, which stays finite where that underflows."""
        return compute_log_two_sided_p(self.statistic, self.t_df, self.p_value)

    @cached_member
    def params(self) -> dict[str, BatchArray]:
        """Each auxiliary parameter, estimated or fixed."""
        xp, solution = self.xp, self.solution
        result = {}
        for i, name in enumerate(self.family.shapes):
            parameter_status = solution.parameter_status[..., self.column_count + i]
            auxiliary_eta = solution.auxiliary_eta[..., i]
            convert_eta = self.family.density.parameters[name].convert_eta
            value, _ = convert_eta(xp.where(parameter_status == FREE, auxiliary_eta, 0))
            limit, _ = convert_eta(xp.where(auxiliary_eta > 0, np.inf, -np.inf).astype(value.dtype))
            value = xp.where(parameter_status == AT_BOUNDARY, limit, value)
            result[name] = xp.where(parameter_status == ALIASED, np.nan, value)
        if count := self.family.density.threshold_count:
            p, eta = self.column_count, solution.auxiliary_eta[..., :count]
            # Beside an empty class, a threshold is infinite or equals the one before.
            is_tied = xp.diff(eta, prepend=np.inf) == 0
            is_limit = (solution.parameter_status[..., p : p + count] == AT_BOUNDARY) & ~is_tied
            eta = xp.where(is_limit, xp.where(eta > 0, np.inf, -np.inf), eta)
            result = {"thresholds": xp.moveaxis(eta, -1, 0)} | dict(list(result.items())[count:])
        result |= {name: x for name, x in self.family.fixed.items() if name != "dispersion"}
        return self._move_thresholds({name: self.mask_invalid(x)[()] for name, x in result.items()})

    def _move_thresholds(self, values: dict[str, BatchArray]) -> dict[str, BatchArray]:
        if self.family.density.threshold_count:
            values["thresholds"] = self.xp.moveaxis(values["thresholds"], 0, -1)
        return values

    @cached_member
    def params_se(self) -> dict[str, BatchArray]:
        """The standard error of each estimated auxiliary parameter; NaN on a boundary."""
        if not self.family.shapes:
            return {}
        xp, solution, p = self.xp, self.solution, self.column_count
        is_known = (solution.parameter_status[..., p:] == FREE) & ~self._lacks_robust_error[..., p:]
        is_known &= self._has_standard_errors[..., None]
        if self.layout:
            is_flat = solution.parameter_status[..., None, :] >= DIVERGING
            is_known &= ~(is_flat & (solution.covariance_factor[..., p:, :] != 0)).any(-1)
        eta_se = compute_row_norms(self.covariance_factor[..., p:, :])
        eta, result = xp.where(is_known, solution.auxiliary_eta, 0), {}
        for i, name in enumerate(self.family.shapes):
            _, derivative = self.family.density.parameters[name].convert_eta(eta[..., i])
            se = eta_se[..., i] * xp.abs(derivative)
            result[name] = xp.where(is_known[..., i], se, np.nan)[()]
        if count := self.family.density.threshold_count:
            entries = list(result.items())
            result = {"thresholds": xp.stack([x for _, x in entries[:count]])} | dict(
                entries[count:]
            )
        return self._move_thresholds(result)

    @property
    def batch(self) -> Batch:
        """Internal: the data, or a ValueError if they were dropped."""
        if self.retained_batch is None:
            raise ValueError(
                "this needs the data, which keep_data=False and a saved file leave out"
            )
        return self.retained_batch

    @property
    def xp(self) -> Any:
        """Internal: NumPy or jax.numpy, by the precision rule."""
        return np if isinstance(self.solution.coef, np.ndarray) else get_namespace(self.solution)

    @property
    def column_count(self) -> int:
        """Internal: the number of columns of X."""
        return self.solution.coef.shape[-1]

    @property
    def parameter_count(self) -> BatchArray:
        """Internal: the degrees of freedom that `aic` and `bic` charge."""
        if self.has_moderated_parameter:
            raise ValueError(
                "aic and bic need a maximum-likelihood fit, and moderate=True shrinks "
                f"{self.moderation.parameter}; use compare, or fit without it"  # type: ignore[union-attr]
            )
        other_count = len(self.family.shapes) + self.family.estimates_dispersion
        if self.layout and not self.is_shrunk:
            return (~self.is_aliased).sum(-1) + other_count + 0 * self.n_obs
        return self._df_model + other_count

    @property
    def has_moderated_parameter(self) -> bool:
        """Internal: whether an auxiliary parameter, and not a dispersion, was moderated."""
        return self.moderation is not None and not self.family.estimates_dispersion

    @property
    def has_constant_response(self) -> BatchArray:
        """Internal: whether a moderated model's responses are all at one end of the support."""
        support, mean = self.family.density.support, cast(Moderation, self.moderation).mean
        return np.asarray((mean == support.low) | (mean == support.high))

    @property
    def _df_model(self) -> BatchArray:
        if self.is_shrunk:
            return self._effective_df.df_model
        return self.rank.astype(self.n_obs.dtype)

    @cached_member
    def _effective_df(self) -> EffectiveDf:
        if self.retained_batch is None:
            return cast(EffectiveDf, self.saved_effective_df)
        return self.retained_batch.map(compute_effective_df, self.solution)

    def compute_active_rows(self) -> BatchRows:
        """Internal: whether each model uses each row."""
        return self.batch.map_rows(get_active_rows)

    def attach_labels(self, labels: Labels) -> Self:
        """Internal: a copy with `labels`. Without the data, only the models keep theirs."""
        labels = Labels(models=labels.models) if self.retained_batch is None else labels
        return dataclasses.replace(self, axis_labels=labels)

    def drop_data(self) -> Self:
        """Internal: the fit for `keep_data=False`."""
        saved = self._effective_df if self.is_shrunk else None
        result = dataclasses.replace(self, retained_batch=None, saved_effective_df=saved)
        return result.attach_labels(self.axis_labels)

    @property
    def uses_t(self) -> bool:
        """Internal: whether Wald tests use t and F, not z and chi-squared."""
        is_corrected = self.small_sample and bool(self.family.auxiliary_names)
        has_own_df = self.cluster_count is not None or self.moderation is not None
        return has_own_df or self.family.estimates_dispersion or is_corrected

    @property
    def wald_df(self) -> BatchArray | None:
        """Internal: the denominator degrees of freedom of t and F; None for z and chi-squared."""
        if self.cluster_count is not None:
            return self.xp.where(self.cluster_count > 1, self.cluster_count - 1, np.nan)
        if self.moderation is not None:
            return self.moderation.df
        if not self.uses_t:
            return None
        # Without a covariance there is no test, and no need for effective degrees of freedom.
        return self.df_resid if self._has_covariance else self.n_obs * np.nan

    @property
    def t_df(self) -> BatchArray | None:
        """Internal: `wald_df` with a last axis of length one."""
        return None if (df := self.wald_df) is None else df[..., None]

    def align_rows(self, name: str, value: Any, X: Any = None) -> Any:
        """Internal: a per-row argument in the order of the rows of X, or of the fitted rows."""
        labels = self.axis_labels
        if X is not None:
            X = X.obs if is_anndata(X) else X
            labels = Labels(get_axis_labels(X, -2), labels.models)
            if hasattr(self, "formula") and (hasattr(X, "columns") or isinstance(X, dict)):
                from jaxglm.validation.table import Table

                labels = dataclasses.replace(labels, table=Table(X))
        return apply_precision_rule((self.solution, X), labels.align_rows(name, value))

    def align_columns(self, name: str, value: Any) -> Any:
        """Internal: a per-coefficient argument in the order of the models and the columns."""
        value = align_columns(name, self.axis_labels.align_models(name, value, -2), self.names)
        return apply_precision_rule(self.solution, value)

    @property
    def _has_covariance(self) -> bool:
        return self.penalty_kind not in ("shrinkage", "optimiser")

    def require_covariance(self, feature: str) -> None:
        """Internal: raise a ValueError that names `feature` if the fit has no covariance."""
        if self.is_shrunk:
            arguments = "the penalty" + " and solver=" * (self.penalty_kind == "optimiser")
            raise ValueError(
                f"{feature} is not available for a ridge, lasso or elastic-net fit, whose "
                f"estimates are biased by design; fit without {arguments}"
            )
        if self.penalty_kind == "optimiser":
            raise ValueError(
                f"{feature} is not available for a fit with solver=; use the default solver"
            )

    @cached_member
    def is_aliased(self) -> BatchColumns:
        """Internal: whether each coefficient is aliased, as all those of an invalid model are."""
        is_invalid = self.solution.status[..., None] == Status.INVALID_INPUT
        return (self.solution.parameter_status[..., : self.column_count] == ALIASED) | is_invalid

    @cached_member
    def _is_diverging(self) -> BatchColumns:
        if self.xp is not np:
            return (get_directions(self.solution, DIVERGING) != 0).any(-1)
        result = np.zeros(self.solution.coef.shape, bool)
        has_divergence = (self.solution.parameter_status == DIVERGING).any(-1)
        directions = get_directions(_select_solutions(self.solution, has_divergence), DIVERGING)
        result[has_divergence] = (directions != 0).any(-1)
        return result

    @cached_member
    def variance_factor(self) -> BatchArray:
        """Internal: the multiplier of the inverse information at unit dispersion."""
        if self.small_sample and self.family.auxiliary_names and self._has_covariance:
            return self.n_obs / self.xp.where(self.df_resid > 0, self.df_resid, np.nan)
        return self.solution.dispersion

    @cached_member
    def _has_standard_errors(self) -> BatchArray:
        is_solved = (self.solution.status <= Status.SEPARATED) & self._has_covariance
        return is_solved & (self.variance_factor >= 0)

    @cached_member
    def _lacks_robust_error(self) -> BatchArray:
        if self.robust_factor is None:
            return self.xp.zeros(self.solution.parameter_status.shape, bool)
        return self.xp.isnan(self.robust_factor).any(-1)

    @cached_member
    def has_standard_error(self) -> BatchColumns:
        """Internal: whether each coefficient's row of `covariance_factor` is valid."""
        lacks_robust_error = self._lacks_robust_error[..., : self.column_count]
        return self._has_standard_errors[..., None] & ~lacks_robust_error

    @cached_member
    def covariance_factor(self) -> BatchMatrix:
        """Internal: R, with R R' the covariance of coef and the auxiliary predictors."""
        xp, solution = self.xp, self.solution
        if self.robust_factor is not None:
            is_usable = self._has_standard_errors[..., None] & ~self._lacks_robust_error
            return xp.where(is_usable[..., None], self.robust_factor, 0)
        width = solution.covariance_factor.shape[-1]
        is_free = solution.parameter_status[..., :width] == FREE
        is_usable = is_free & self._has_standard_errors[..., None]
        scale = xp.sqrt(xp.where(self._has_standard_errors, self.variance_factor, 1))
        factor = xp.where(is_usable[..., None, :], solution.covariance_factor, 0)
        return factor * scale[..., None, None]

    def mask_standard_errors(self, se: BatchColumns, is_diverging: BatchColumns) -> BatchColumns:
        """Internal: `se` with NaN where it is undefined, and infinity where coef diverges."""
        xp = self.xp
        se = xp.where(self.has_standard_error, se, np.nan)
        is_separated = (self.status <= Status.SEPARATED) & self._has_covariance
        se = xp.where(is_diverging & is_separated[..., None], np.inf, se)
        return xp.where(self.is_aliased, np.nan, se)

    def mask_invalid(self, values: BatchArray) -> BatchArray:
        """Internal: `values` with NaN for the models whose input is invalid."""
        return self.xp.where(self.solution.status == Status.INVALID_INPUT, np.nan, values)
