"""The members of a Fit that report effects on the response scale."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxglm.inference.effects.linearization import COMPARISONS
from jaxglm.inference.hypotheses import check_choice, compute_tail_area
from jaxglm.inference.prediction import SCALES
from jaxglm.inference.reports import normalize_report

if TYPE_CHECKING:
    from jaxglm.api.effects.report import Effects


class EffectMethods:
    # The implementation is imported on first use, since it needs pandas.

    @normalize_report
    def marginal_effects(
        self,
        variables: Any = None,
        by: Any = None,
        at: Mapping[Any, Any] | None = None,
        scale: str = "response",
        *,
        values: Any = None,
        comparison: str = "difference",
        level: float = 0.95,
        data: Any = None,
        offset: Any = None,
        aux: Mapping[str, Any] | None = None,
    ) -> "Effects":
        """Average each variable's slope over the rows, or compare its levels with the reference.

        Each row counts by its prior weight times its frequency. Standard errors are by the delta
        method, from the fit's covariance.

        Args:
            variables: a column of the data, or a list of them; by default all that the model uses.
                For a fit from arrays, the names or indices of columns of X.
            by: a column or a list of columns, or a label for each row. Each group of rows is
                averaged separately.
            at: a dict of values to give variables in every row. A list gives an entry for each.
            scale: `"response"`, `"mu"` or `"link"`, as for `predict`.
            values: the values of one variable to compare, with the reference first. A numerical
                variable then has differences in place of its slope.
            comparison: `"difference"`, `"ratio"` or `"odds_ratio"` of the average predictions.
                Ratios are tested on the log scale.
            level: the confidence level, between 0 and 1.
            data: other rows to average, each with weight one, as `X` for `predict`.
            offset, aux: for the rows of `data`, as for `predict`.

        Returns:
            An `Effects`, with an entry for each class if the response has classes; NaN where
            aliasing leaves an effect undetermined.

        Raises:
            ValueError: if the model does not use a variable, a value is not one of its levels, it
                has no slope or enters through other rows, or the fit has no rows and `data` is
                absent.
        """
        from jaxglm.api.effects.estimation import compute_effects

        check_choice("comparison", comparison, COMPARISONS)
        covariates = self._prepare_covariates(scale, level, data, offset, aux)
        return compute_effects(covariates, variables, by, at, values, comparison, level)

    @normalize_report
    def marginal_means(
        self,
        variables: Any = None,
        at: Mapping[Any, Any] | None = None,
        scale: str = "response",
        *,
        by: Any = None,
        over: str = "grid",
        level: float = 0.95,
        data: Any = None,
        offset: Any = None,
        aux: Mapping[str, Any] | None = None,
    ) -> "Effects":
        """Estimate the mean at each level of a variable, adjusted for the others.

        Args:
            variables: a column of the data, or a list for each combination of their levels; by
                default none, for one overall mean. For a fit from arrays, columns of X.
            at: a dict with a value or a list of values for any variable, in place of its levels or
                its mean.
            scale: `"response"`, `"mu"` or `"link"`, as for `predict`.
            by: further variables, within whose levels `Effects.pairwise` compares. With
                `over="data"`, groups of rows, as for `marginal_effects`.
            over: `"grid"` gives the levels of other factors equal weights and covariates their
                means, and averages and tests on the link scale, as emmeans does; with several
                predictors or classes it averages predictions. `"data"` averages the
                predictions for the rows, as `marginal_effects` does.
            level: the confidence level, between 0 and 1.
            data: other rows, as for `marginal_effects`.
            offset, aux: for the rows of `data`, as for `predict`.

        Returns:
            An `Effects` with an entry for each level; NaN where aliasing leaves it undetermined.

        Raises:
            ValueError: as for `marginal_effects`, or if a numerical variable with more than two
                values has none in `at`.
        """
        from jaxglm.api.effects.estimation import compute_means

        check_choice("over", over, ("grid", "data"))
        covariates = self._prepare_covariates(scale, level, data, offset, aux)
        return compute_means(covariates, variables, at, by, over, level)

    def _prepare_covariates(
        self: Any, scale: str, level: float, data: Any, offset: Any, aux: Any
    ) -> Any:
        check_choice("scale", scale, SCALES)
        compute_tail_area(level)
        return self.read_covariates(scale, data, offset, aux)

    def read_covariates(self, scale: str, data: Any, offset: Any, aux: Any) -> Any:
        """Internal: the rows to average over, and their variables."""
        from jaxglm.api.effects.columns import ColumnCovariates

        return ColumnCovariates(self, scale, data, offset, aux)
