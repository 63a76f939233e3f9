"""Fit: the result of fitting one model or a batch."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import numpy as np

from jaxglm.api.effects.methods import EffectMethods
from jaxglm.api.new_rows import Target, join_new_designs, select_columns
from jaxglm.api.report import Report
from jaxglm.engine.batch import Batch
from jaxglm.engine.gathering import build_batch
from jaxglm.execution.task import Task
from jaxglm.inference import (
    bands,
    contrasts,
    deletion,
    diagnostics,
    divergence,
    likelihood,
    profiles,
    robust,
    scores,
    simulation,
    wald,
)
from jaxglm.inference.estimates import Estimates, cached_member, coefficient_member
from jaxglm.inference.hypotheses import check_choice, compute_tail_area, read_hypothesis
from jaxglm.inference.prediction import SCALES, UNSEEN
from jaxglm.inference.reports import Contrast, Interval, JointTest, Profile, normalize_report
from jaxglm.inference.row_output import RowFunction, map_models
from jaxglm.numerics.precision import get_namespace, get_working_dtype, is_traced
from jaxglm.numerics.types import BatchArray, BatchColumns, BatchMatrix, BatchRows
from jaxglm.objective.solution import ALIASED, Solution, Status
from jaxglm.runtime.devices import is_readable
from jaxglm.validation import arrays


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Fit(Estimates, EffectMethods):
    """The result of fitting one model or a batch: an immutable pytree.

    The batch axes lead every member. `fit[key]` indexes them, and `len(fit)` is the length of the
    first. Members marked † need the data, so they raise ValueError after `keep_data=False`.

    Attributes:
        coef: `(..., p)` estimates; NaN for aliased columns.
        se: `(..., p)` standard errors; NaN for aliased columns.
        cov: `(..., p, p)` covariance of the estimates.
        statistic: `(..., p)` Wald statistics. In a moderated fit, that of a diverging coefficient
            is the signed root of the F statistic.
        p_value: `(..., p)` two-sided p-values of `statistic`: by t with clusters or an estimated
            dispersion or auxiliary parameter, else by z.
        log_p_value: `(..., p)` natural logarithm of `p_value`, finite where that underflows.
        classes: the labels of the classes of y, or `None`.
        predictors: a dict with a `Fit` for `"mu"`, each parameter that has a design, and each
            class that has a predictor. Its members show that predictor's coefficients.
        joint: the `Fit` whose members show the coefficients of all predictors, in the order and
            with the names that a contrast across predictors uses.
        params: a dict of `(...)` arrays with each auxiliary parameter, estimated or fixed.
        params_se: a dict with the standard errors of the estimated ones; NaN on a boundary.
        status: `(...)` values of `Status`.
        converged: `(...)` whether `status` is at most `BOUNDARY`.
        n_iter: `(...)` number of iterations.
        rank: `(...)` number of entries of mu's `coef` that are not aliased.
        n_obs: `(...)` sum of the frequencies of the rows used.
        df_resid: `(...)` `n_obs` less `rank` and any thresholds, or less the effective degrees of
            freedom under ridge, lasso or elastic net.
        dispersion: `(...)` Pearson's estimate; the fixed value, or 1, where none is estimated.
            In a moderated fit, the moderated multiplier of the covariance. NaN if it has a design.
        dispersion_ml: † `(...)` maximum-likelihood estimate, or `dispersion` if none is estimated.
        deviance: † `(...)` residual deviance.
        null_deviance: † `(...)` deviance of the offset, with an intercept if X has a constant
            column.
        loglik: † `(...)` log-likelihood; NaN for quasi families.
        aic: † `(...)` Akaike's information criterion; NaN where `loglik` is.
        bic: † `(...)` Bayesian information criterion; NaN where `loglik` is.
        r_squared: † `(...)` fraction of the null deviance that is explained.
        adj_r_squared: † `(...)` `r_squared` adjusted for the degrees of freedom.
        shape: the batch axes; `()` for one model.
        names: the column names, or `None`.
        family: a snapshot of the family, as fitted.
        small_sample: as fitted.
        has_offset: whether the model was fitted with an offset.
        penalty_kind: `None`, `"shrinkage"`, `"firth"`, or `"optimiser"` for a `solver`.
        robust_kind: the name of a robust covariance, or `None`.
        moderation: the `Moderation` of a fit with `moderate=True`, or `None`.
    """

    @coefficient_member
    def statistic(self) -> BatchColumns:
        if self.moderation is None:
            return super().statistic
        matrix = np.eye(self.column_count)
        return divergence.compute_statistics(self, matrix, self.coef, self.se, np.zeros(()))

    @cached_member
    def deviance(self) -> BatchArray:
        return self.mask_invalid(self.batch.map(likelihood.compute_deviance, self.solution))

    @cached_member
    def null_deviance(self) -> BatchArray:
        """Of the intercept alone if X has a constant column, else of the offset alone."""
        null = self._null_solution
        value = self.batch.map(likelihood.compute_null_deviance, *self.solution[:2], null)
        return self.mask_invalid(self.xp.where(null.status <= Status.SEPARATED, value, np.nan))

    @cached_member
    def r_squared(self) -> BatchArray:
        """The fraction of the null deviance that the model explains."""
        return 1 - self.deviance / self.null_deviance

    @cached_member
    def adj_r_squared(self) -> BatchArray:
        has_intercept = self._null_solution.parameter_status[..., : self.column_count] != ALIASED
        df_null = self.n_obs - has_intercept.sum(-1).astype(self.n_obs.dtype)
        df_resid = self.xp.where(self.df_resid > 0, self.df_resid, np.nan)
        return 1 - (1 - self.r_squared) * df_null / df_resid

    @cached_member
    def dispersion_ml(self) -> BatchArray:
        """The maximum-likelihood dispersion: for a Gaussian, the variance with divisor n."""
        if not self.family.estimates_dispersion:
            return self.dispersion
        return self.mask_invalid(self.batch.map(likelihood.compute_dispersion_ml, self.solution))

    @cached_member
    def loglik(self) -> BatchArray:
        return self.mask_invalid(self.batch.map(likelihood.compute_loglik, self.solution))

    @cached_member
    def aic(self) -> BatchArray:
        return 2 * self.parameter_count - 2 * self.loglik

    @cached_member
    def bic(self) -> BatchArray:
        return self.xp.log(self.n_obs) * self.parameter_count - 2 * self.loglik

    def predict(
        self,
        X: Any = None,
        offset: Any = None,
        scale: str = "response",
        *,
        aux: Mapping[str, Any] | None = None,
        designs: Mapping[str, Any] | None = None,
        unseen: str = "raise",
    ) -> BatchRows:
        """Predict new rows, or the fitted ones.

        Args:
            X: new rows, `(..., rows, p)`; a data frame for a fit from `glm`. By default the fitted
                rows, which needs the data.
            offset: `(..., rows)`. Required for new rows if the model was fitted with one.
            scale: `"response"` for E[y], `"mu"` for the inverse link, or `"link"` for the linear
                predictor.
            aux: for new rows, the entries of `aux` on which E[y] depends.
            designs: for new rows, the entries of `designs` on which E[y] depends.
            unseen: for a level that a fit from `glm` did not see: `"raise"`, `"nan"` to predict
                NaN, or `"zero"` to give the factor no effect in that row.

        Returns:
            `(..., rows)` predictions; NaN for a row with a missing input, or one that aliasing
            leaves undetermined. For K classes, `(..., rows, K)` probabilities. An entry of
            `predictors` predicts its own parameter, from new rows of its own design.

        Raises:
            ValueError: if X has other columns, or a required offset, `aux` entry or the data is
                absent.
        """
        check_choice("scale", scale, SCALES)
        target = Target.choose(self, scale)
        data, solution = self.prepare_prediction(X, offset, scale, aux, designs, unseen)
        return target.arrange(data.map_rows(target.estimate_task, solution))

    @normalize_report
    def predict_interval(
        self,
        X: Any = None,
        offset: Any = None,
        scale: str = "response",
        level: float = 0.95,
        kind: str = "mean",
        weights: Any = None,
        *,
        aux: Mapping[str, Any] | None = None,
        designs: Mapping[str, Any] | None = None,
        unseen: str = "raise",
    ) -> Interval:
        """Predict with confidence or prediction limits.

        Limits for a mean are computed on the link scale and mapped. Where E[y] depends on
        estimated parameters, they include that uncertainty.

        Args:
            X: new rows, `(..., rows, p)`; a data frame for a fit from `glm`. By default the fitted
                rows, which needs the data.
            offset: `(..., rows)`. Required for new rows if the model was fitted with one.
            scale: `"response"` for E[y], `"mu"` for the inverse link, or `"link"` for the linear
                predictor.
            level: the confidence level, between 0 and 1.
            kind: `"mean"`, or `"observation"` for a new Gaussian response.
            weights: the prior weights of new observations: by default one, or those of the fitted
                rows.
            aux: for new rows, the entries of `aux` on which E[y] depends.
            designs: for new rows, the entries of `designs` on which E[y] depends.
            unseen: for a level that a fit from `glm` did not see: `"raise"`, `"nan"` to predict
                NaN, or `"zero"` to give the factor no effect in that row.

        Returns:
            An `Interval` of `(..., rows)` arrays.

        Raises:
            ValueError: as for `predict`, or for `"observation"` with a family that is not
                Gaussian.
        """
        check_choice("scale", scale, SCALES)
        check_choice("kind", kind, ("mean", "observation"))
        tail = compute_tail_area(level)
        if kind == "observation":
            noise_variance = bands.compute_noise_variance(self, scale)
        elif weights is not None:
            raise ValueError('weights matter only to kind="observation"')
        rows = self.prepare_prediction(X, offset, scale, aux, designs, unseen)
        target = Target.choose(self, scale)
        means = target.arrange(
            bands.compute_mean_intervals(self, *rows, target.interval_task, tail)
        )
        if kind == "mean":
            return means
        return bands.compute_observation_intervals(self, means, noise_variance, X, weights, tail)

    def design_matrix(self, X: Any, *, unseen: str = "raise") -> Any:
        """Build the rows of the design that `predict` multiplies by `coef`.

        Args:
            X: new rows, as for `predict`. The columns of an offset are not needed.
            unseen: as for `predict`.

        Returns:
            A `(rows, p)` array with its columns in the order of `names`, and NaN in a row with a
            missing input. It is a SciPy sparse array if the formula's design is sparse.

        Raises:
            ValueError: if X lacks a column, or has a level that `unseen` refuses.
        """
        check_choice("unseen", unseen, UNSEEN)
        columns = select_columns("X", X, self.names, self.selection.shape[-1])
        return X if hasattr(X, "tocsr") else self.xp.asarray(columns)

    def residuals(self, kind: str = "deviance", *, seed: Any = 0, out: Any = None) -> BatchRows:
        """Compute the residuals of the fitted rows.

        Args:
            kind: `"deviance"`; `"pearson"`, `"response"` or `"working"`, which are from E[y]; or
                `"quantile"`, which are standard normal under the model.
            seed: as in `simulate`. It randomises the quantile residual of a discrete or censored y.
            out: a `(..., n)` array of floats to fill, such as a memory map or an HDF5 or Zarr
                array. It is written in blocks of models, so the residuals are never all in memory.

        Returns:
            `(..., n)` residuals: `out`, if it is given. For K classes, the response and Pearson
            residuals are those of each class's indicator, `(..., n, K)`.

        Raises:
            ValueError: for an unknown `kind`, an `out` of another shape, after `keep_data=False`,
                or for quantile residuals as in `simulate`.
            TypeError: if `out` is not a dense array of floats.
        """
        check_choice("kind", kind, (*diagnostics.RESIDUALS, "quantile"))
        if kind == "quantile":
            seed = simulation.read_seed(seed)

        def compute(part: Estimates, model_indices: np.ndarray) -> BatchRows:
            if kind == "quantile":
                return simulation.compute_quantile_residuals(part, model_indices, seed=seed)
            task = Task.of(diagnostics.compute_residuals, kind=kind)
            return part.batch.map_rows(task, part.solution)

        if not (self.classes and kind in ("response", "pearson")):
            return self.compute_rows(compute, out)
        if out is not None:
            raise ValueError(f"out= cannot hold the {kind} residuals of classes")
        # The axis of the classes leads while the rows are put in order.
        rows = self.compute_rows(lambda *args: self.xp.moveaxis(compute(*args), -2, 0))
        return self.xp.moveaxis(rows, 0, -1)

    def simulate(self, seed: Any = 0, size: int | None = None) -> BatchRows:
        """Draw new responses for the fitted rows from the fitted distributions, without censoring.

        Args:
            seed: a JAX key, or anything that `numpy.random.default_rng` takes.
            size: the number of replicates, which then lead the other axes.

        Returns:
            `(..., n)` responses, or `(size, ..., n)`; NaN for an excluded row or a failed model.
            For classes, their labels.

        Raises:
            ValueError: for a family without a full density, for weights that are not the trials
                or exposures of counts, or after `keep_data=False`.
        """
        seed = simulation.read_seed(seed)
        rows = self.compute_rows(partial(simulation.simulate_responses, seed=seed, size=size))
        return simulation.convert_to_labels(rows, self.classes) if self.classes else rows

    def leverage(self) -> BatchRows:
        """Compute the diagonal of the hat matrix.

        Returns:
            `(..., n)` leverages.

        Raises:
            ValueError: for a fit with shrinkage, a `solver` or `keep_data=False`.
        """
        self.require_covariance("leverage")
        return self.batch.map_rows(diagnostics.compute_leverage, self.solution)

    def cooks_distance(self) -> BatchRows:
        """Compute each row's influence on the coefficients.

        Returns:
            `(..., n)` distances; NaN where the leverage is one.

        Raises:
            ValueError: for a fit with shrinkage, a `solver` or `keep_data=False`.
        """
        self.require_covariance("Cook's distance")
        return self.batch.map_rows(diagnostics.compute_cooks_distance, self.solution)

    def score(self, coef: Any = None) -> BatchColumns:
        """Compute the gradient of the log-likelihood in the coefficients.

        The dispersion and auxiliary parameters are at their fitted values.

        Args:
            coef: `(..., p)`, or a dict or Series by column name. By default the estimate.

        Returns:
            `(..., p)` scores.

        Raises:
            ValueError: if the fit was made with `keep_data=False`.
        """
        return self.selection.take(self._map_at(Task(scores.compute_score), coef))

    def information(self, coef: Any = None) -> BatchMatrix:
        """Compute the information about the coefficients: expected or observed, as for `cov`.

        Args:
            coef: `(..., p)`, or a dict or Series by column name. By default the estimate.

        Returns:
            `(..., p, p)` information matrices.

        Raises:
            ValueError: if the fit was made with `keep_data=False`.
        """
        task = Task.of(scores.compute_information, observed=self.settings.observed)
        information, indices = self._map_at(task, coef), self.selection.indices.ravel()
        return information[..., indices[:, None], indices] if self.predictor else information

    def robust(self, kind: str | None = None, clusters: Any = None) -> Self:
        """Replace the covariance by a sandwich estimate, which all Wald results then use.

        Args:
            kind: `"HC0"` to `"HC3"`; by default HC3, or HC1 with `clusters` or absorbed effects.
            clusters: a label per row, a column name for a fit from `glm`, or a list of up to four
                for multi-way clusters. A Series is aligned by its index. Tests then use t and F on
                G - 1 degrees of freedom, for the smallest number of clusters G.

        Returns:
            A new `Fit` with the same estimates.

        Raises:
            ValueError: if a used row has no label or there is only one cluster, or for a fit with
                shrinkage, a `solver`, `moderate=True` or `keep_data=False`.
        """
        return robust.with_robust_covariance(self, kind, clusters)

    @normalize_report
    def drop1(self, test: str | None = None) -> JointTest:
        """Test the deletion of each column, or each term of a formula, by refitting.

        Args:
            test: `"lr"` or `"F"`, as in `compare`; by default F where a dispersion is estimated
                or the fit is moderated.

        Returns:
            A `JointTest` whose last axis runs over its `names`.

        Raises:
            ValueError: if an argument is invalid, or for a fit with a robust covariance,
                shrinkage, a `solver` or `keep_data=False`.
        """
        return deletion.compute_drop1(self, self.get_terms(), test)

    @normalize_report
    def conf_int(self, level: float = 0.95, method: str = "wald") -> BatchMatrix:
        """Compute confidence limits for each coefficient.

        Args:
            level: the confidence level, between 0 and 1.
            method: `"wald"`, or `"profile"` for the likelihood ratio, which needs the data.

        Returns:
            `(..., p, 2)` lower and upper limits.

        Raises:
            ValueError: if an argument is invalid, or with `"profile"` for a fit with a robust
                covariance, shrinkage, a `solver` or no data.
        """
        interval = contrasts.compute_coefficient_intervals(self, level, method)
        return self.xp.stack([interval.lower, interval.upper], -1)

    @normalize_report
    def exp_coef(self, level: float = 0.95, method: str = "wald") -> Interval:
        """Compute odds ratios for a logit link, or rate ratios for a log link.

        Args:
            level: the confidence level, between 0 and 1.
            method: `"wald"`, or `"profile"` for the likelihood ratio, which needs the data.

        Returns:
            An `Interval` for exp(coef).

        Raises:
            ValueError: if an argument is invalid, or with `"profile"` for a fit with a robust
                covariance, shrinkage, a `solver` or no data.
        """
        return contrasts.compute_coefficient_intervals(self, level, method).exp()

    @normalize_report
    def contrast(
        self,
        a: Any,
        null: Any = 0,
        alternative: str = "two-sided",
        level: float = 0.95,
        method: str = "wald",
    ) -> Contrast:
        """Estimate `a @ coef`, with an interval and a test that it equals `null`.

        Args:
            a: `(p,)`, `(k, p)`, text such as `"dose - 2 * age"`, or a dict, Series or frame by
                column name.
            null: the value under the null hypothesis.
            alternative: `"two-sided"`, `"greater"` or `"less"`. The last two make the interval
                one-sided too.
            level: the confidence level, between 0 and 1.
            method: `"wald"`, or `"profile"` for the likelihood ratio, which needs the data.

        Returns:
            A `Contrast`; NaN where aliasing leaves the contrast undetermined.

        Raises:
            ValueError: if an argument is invalid, or with `"profile"` for a fit with a robust
                covariance, shrinkage, a `solver` or no data.
        """
        return contrasts.compute_contrast(self, a, null, alternative, level, method)

    @normalize_report
    def wald_test(self, A: Any, null: Any = 0) -> JointTest:
        """Test `A @ coef = null` jointly: by F where `p_value` uses t, else by chi-squared.

        Args:
            A: `(p,)`, `(k, p)`, text such as `"dose - 2 * age"`, or a dict, Series or frame by
                column name.
            null: a number, or a value per row of `A`.

        Returns:
            A `JointTest`.

        Raises:
            ValueError: if `A` does not match the columns, or the hypothesis contradicts itself.
        """
        return wald.compute_joint_test(self, read_hypothesis(self, A, null))

    @normalize_report
    def profile(self, a: Any, values: Any = None) -> Profile:
        """Maximise the log-likelihood with `a @ coef` fixed at each of `values`.

        Args:
            a: one contrast, as in `contrast`.
            values: `(..., m)`; by default they span each model's 99.9% profile interval.

        Returns:
            A `Profile`.

        Raises:
            ValueError: if an argument is invalid, or for a fit with a robust covariance,
                shrinkage, a `solver` or `keep_data=False`.
        """
        return profiles.compute_curve(self, a, values)

    def fixed_effects(self) -> dict[Any, Any]:
        """Tabulate the [absorbed effects](panels.md), on the link scale.

        Returns:
            For each factor, by its name or else its position, a pandas Series indexed by level; for
            a batch, a frame with a row per model. The first factor includes the intercept.

        Raises:
            ValueError: if the fit has no absorbed factors.
        """
        raise ValueError('the fit has no absorbed effects; pass absorb=, or write "y ~ x | firm"')

    def summary(self) -> Report:
        """Summarise one model's coefficients, or their distribution over a batch.

        Returns:
            A table that prints as text, and shows as HTML in a notebook.

        Raises:
            TypeError: if the fit is traced.
        """
        from jaxglm.api import summary

        if is_traced(self.solution):
            raise TypeError(
                "a traced fit has no values to summarise; return it from the trace first"
            )
        if self.shape:
            return summary.summarise_batch(self._tabulated)
        names = [] if self.retained_batch is None else list(summary.LIKELIHOOD_MEASURES)
        names = [x for x in names if not (self.has_moderated_parameter and x in ("aic", "bic"))]
        return summary.summarise_model(
            self._tabulated, {name: getattr(self, name) for name in names}
        )

    def to_frame(self, level: float = 0.95) -> Any:
        """Tabulate the estimates, Wald tests, confidence limits and statuses.

        Args:
            level: the confidence level, between 0 and 1.

        Returns:
            A data frame with a row per model and term: pandas, or the library of the frame given
            to `glm`.
        """
        from jaxglm.api.tidy import to_frame

        return to_frame(self._tabulated, np.asarray(self._tabulated.conf_int(level)))

    def rank_models(self, a: Any, test: str = "wald") -> Any:
        """Tabulate one contrast of each model of a batch, by increasing p-value.

        Args:
            a: one contrast, as in `contrast`, such as the name of a coefficient.
            test: `"wald"` for the p-values of `contrast`; or, in a moderated fit, `"F"` to refit
                each model without the contrast, which has more power for small counts.

        Returns:
            A data frame, of the library that `to_frame` uses, with the columns `label`, `mean`,
            `estimate`, `shrunken_estimate`, `se`, `p_value` and `q_value`. `mean` is the mean
            response. The shrunken estimate is the posterior mean under a prior that is estimated
            from the batch; in a moderated fit it is finite where the estimate diverges. `q_value`
            is Benjamini and Hochberg's. Models without a test come last, with NaN.

        Raises:
            ValueError: if the fit is of one model or has no covariance, or `a` is several
                contrasts.
        """
        from jaxglm.api.tidy import build_ranked_frame
        from jaxglm.inference.ranking import compute_ranking

        return build_ranked_frame(self, *compute_ranking(self, a, test))

    @property
    def _tabulated(self) -> Self:
        """The fit whose coefficients a table lists."""
        return self.joint if self.predictor == "mu" else self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the estimates, covariance, labels and formula, but no data, for `jaxglm.load`.

        Args:
            path: the file, which is replaced atomically.

        Returns:
            None.

        Raises:
            ValueError: if the file format cannot hold a label, or a part of the formula.
            TypeError: if the fit is traced.
        """
        from jaxglm.api.saving.fit_record import save_fit

        save_fit(self, path)

    def _repr_html_(self) -> str:
        return self.summary().html

    def __repr__(self) -> str:
        if is_traced(self.solution):
            return f"Fit({self.family.name}, traced, batch shape {self.shape})"
        if not is_readable(self.status):
            return f"Fit({self.family.name}, on several processes, batch shape {self.shape})"
        counts = np.bincount(np.ravel(self.status), minlength=len(Status))
        if not self.shape:
            return f"Fit({self.family!r}, {Status(int(counts.argmax())).name}, coef={self.coef})"
        statuses = ", ".join(f"{counts[key]:,} {key.name}" for key in Status if counts[key])
        size = f"batch shape {self.shape}, {self.column_count} columns"
        return f"Fit({self.family!r}, {size}: {statuses})"

    @cached_member
    def _null_solution(self) -> Solution:
        settings, view = self.settings.reset_solver_options(), Task(likelihood.build_null_model)
        return self.batch.solve(settings, view, *self.solution[:2], same_design=False)

    def _map_at(self, task: Task, coef: Any) -> BatchArray:
        """`task(model, solution, coef)`, where `coef` may add batch axes."""
        dispersion = self.xp.asarray(self.likelihood_scale)
        data, solution = self.batch, self.solution._replace(dispersion=dispersion)
        if coef is not None:
            coef = self.align_columns("coef", coef)
            coef = arrays.read_numbers("coef", coef).astype(solution.coef.dtype)
            start, shape = self.selection
            if coef.shape[-len(shape) :] != shape:
                raise ValueError(
                    f"coef must have shape (..., {', '.join(map(str, shape))}), not {coef.shape}"
                )
            if self.predictor:
                coef = coef.reshape(*coef.shape[: -len(shape)], -1)
                padding = [(0, 0)] * (coef.ndim - 1) + [
                    (start, self.column_count - start - coef.shape[-1])
                ]
                is_given = np.isin(np.arange(self.column_count), self.selection.indices)
                xp = get_namespace(coef, solution)
                coef = xp.where(is_given, xp.pad(coef, padding), solution.coef)
            shapes = {"the fit": self.shape, "coef": coef.shape[:-1]}
            ndim = len(arrays.broadcast_batch_shapes(shapes))
            coef = coef[(None,) * (ndim + 1 - coef.ndim)]
            for _ in range(ndim - len(self.shape)):
                data, solution = data.with_leading_axis(), jax.tree.map(lambda x: x[None], solution)
        return data.map(task, solution, coef)

    def drop_data(self) -> Self:
        if self.moderation is None:
            return super().drop_data()
        by_column = (np.moveaxis(x, -1, 0) for x in (self.coef, self.se, self.statistic))
        entries = zip(np.eye(self.column_count), *by_column, strict=True)
        with np.errstate(all="ignore"):
            estimates = [divergence.compute_finite_estimates(self, *entry) for entry in entries]
        saved = self.statistic, np.stack(estimates, -1)
        return dataclasses.replace(super().drop_data(), saved_divergence=saved)

    def compute_rows(self, compute: RowFunction, out: Any = None) -> BatchRows:
        """Internal: `compute(part, model_indices)` over the whole fit, written to any `out`."""
        return map_models(self, compute, out)

    def get_terms(self) -> dict[str, Any]:
        """Internal: the columns that `drop1` deletes together, by name."""
        names, width = self.names or (), self.selection.shape[-1]
        if len(set(names)) < width:
            names = tuple(f"x{j}" for j in range(width))
        return {name: [j] for j, name in enumerate(names)}

    def prepare_prediction(
        self, X: Any, offset: Any, scale: str, aux: Any, designs: Any = None, unseen: str = "raise"
    ) -> tuple[Batch, Solution]:
        """Internal: the rows as a batch, and the solution with as many batch axes."""
        check_choice("unseen", unseen, UNSEEN)
        if self.layout and X is not None:
            X = join_new_designs(self, X, designs, Target.choose(self, scale).design_names)
            if (
                offset is None
                and self.has_offset
                and self.layout.get_design_name(self.predictor) != "mu"
            ):
                offset = np.zeros(X.shape[-2])
        elif designs is not None:
            raise ValueError("designs= is for new rows of a fit that had designs")
        return self.read_prediction_rows(X, offset, self.select_aux(scale, aux))

    def select_aux(self, scale: str, aux: Any) -> dict[str, Any]:
        """Internal: the entries of `aux` that a prediction needs, with None for absent ones."""
        arrays.check_aux_type(aux)
        aux, names = aux or {}, self.settings.aux_names
        if unknown := [name for name in aux if name not in names]:
            raise ValueError(f"aux has the keys {unknown}, but the fit's aux had {list(names)}")
        if Target.choose(self, scale).traits is None:
            return {}
        return {name: aux.get(name) for name in self.family.get_traits(names).mean_aux}

    def read_prediction_rows(
        self, X: Any, offset: Any, aux: Mapping[str, Any]
    ) -> tuple[Batch, Solution]:
        """Internal: the rows as a batch, and the solution with as many batch axes."""
        absent = [name for name, values in aux.items() if values is None]
        if X is None and offset is None and len(absent) == len(aux):
            return self.batch, self.solution
        offset = self.align_rows("offset", offset, X)
        aux = {name: self.align_rows(f"aux[{name!r}]", rows, X) for name, rows in aux.items()}
        if X is None:
            data = self.batch
            X = data.design
            aux |= {name: data.model.aux[name][..., : data.n_rows] for name in absent}
            if offset is None and self.has_offset:
                offset = data.model.offset[..., : data.n_rows]  # type: ignore[index]
        elif self.has_offset and offset is None:
            raise ValueError("the model was fitted with an offset, so new rows need offset= too")
        elif absent:
            raise ValueError(
                f"the mean of y depends on {' and '.join(absent)}, so new rows need "
                f'aux={{"{absent[0]}": ...}} too; scale="mu" gives the inverse link without it'
            )
        if not self.layout:
            X = select_columns("X", X, self.names, self.column_count)
        arrays.broadcast_batch_shapes({"the fit": self.shape, "X": X.shape[:-2]})
        rows, ndim = {"offset": offset}, len(self.shape)
        model, _ = arrays.build_model(X, self.family, rows, aux, None, "drop", ndim)
        new_axes = (None,) * (model.batch_ndim - ndim)
        solution = jax.tree.map(lambda leaf: leaf[(*new_axes, ...)], self.solution)
        return build_batch(model, get_working_dtype((model, solution)))[0], solution
