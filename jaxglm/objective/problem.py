"""One model's log-likelihood as a function of its predictors, with excluded rows masked."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxglm.designs.base import AbstractMatrixDesign
from jaxglm.designs.constant import CONSTANT
from jaxglm.designs.stacked import list_pairs, split_evenly
from jaxglm.families import Family, calculus, expectation, link_range
from jaxglm.families.density import DISPERSION, Density, Values
from jaxglm.families.moving_support import guard_support
from jaxglm.numerics.control import materialize, select_tree
from jaxglm.numerics.types import (
    AuxiliaryVector,
    ColumnMask,
    Flag,
    Matrix,
    RowMask,
    RowVector,
    Scalar,
)
from jaxglm.objective.model import Model
from jaxglm.objective.penalty import compute_column_variances
from jaxglm.objective.shrinkage import Shrinkage


class RowInformation(NamedTuple):
    """Information about each row's eta, (n,); its cross terms with the auxiliary predictors,
    (k, n); and the information about those, (k, k), which is summed over the rows."""

    weight: RowVector
    cross: Matrix
    auxiliary: Matrix
    # With m predictors, eta has m n entries, and these are each row's terms between two of them.
    coupling: tuple[RowVector, ...] = ()


class RowDerivatives(NamedTuple):
    loglik: Scalar
    # NaN where eta is outside its domain.
    score: RowVector
    auxiliary_score: AuxiliaryVector
    observed: RowInformation
    # Never negative: Fisher's weight, or the observed one's size if that would take an integral.
    scoring_weight: RowVector

    @property
    def pearson(self) -> Scalar:
        """Pearson's statistic, which is the sum of score ** 2 / weight in an exponential family."""
        return compute_pearson(self.score, self.scoring_weight)


def compute_pearson(score: RowVector, weight: RowVector) -> Scalar:
    return (score * (score / jnp.where(weight > 0, weight, 1))).sum()


def estimate_dispersion(family: Family, pearson: Scalar, df_resid: Scalar) -> Scalar:
    if family.estimates_dispersion:
        return jnp.where(df_resid > 0, pearson / jnp.where(df_resid > 0, df_resid, 1), jnp.nan)
    fixed = family.fixed if family.has_unit_dispersion else {}
    return jnp.asarray(fixed.get(DISPERSION, 1), pearson.dtype)


def get_initial_auxiliary_eta(family: Family, dtype: Any) -> AuxiliaryVector:
    parameters = map(family.density.parameters.__getitem__, family.shapes)
    return jnp.array([x.compute_eta(jnp.asarray(x.start, dtype)) for x in parameters], dtype)


def compute_auxiliary_values(family: Family, auxiliary_eta: AuxiliaryVector) -> Values:
    return {
        name: family.density.parameters[name].compute_value(CONSTANT.matvec(auxiliary_eta[i:]))
        for i, name in enumerate(family.shapes)
    }


def _concatenate(parts: list[RowVector]) -> RowVector:
    return parts[0] if len(parts) == 1 else jnp.concatenate(list(map(materialize, parts)))


def stack_offset(density: Density, offset: RowVector, length: int) -> RowVector:
    """An offset of mu, for each predictor: those of classes share it, and the others have none."""
    if len(offset) == length:
        return offset
    return jnp.concatenate(
        [offset if start == 0 else jnp.zeros_like(offset) for _, start, _ in density.predictors]
    )


def split_predictors(family: Family, eta: RowVector) -> tuple[RowVector, Values]:
    """The eta of mu, and each row's value of each parameter that has a design."""
    if not (names := family.density.varying_names):
        return eta, {}
    eta, *others = split_evenly(eta, len(names) + 1)
    parameters = family.density.parameters
    return eta, {x: parameters[x].compute_interior_value(row) for x, row in zip(names, others)}  # noqa: B905


class Problem:
    """Derivatives are at unit dispersion and include each row's weight and frequency.

    Only `design` and the methods that say so read X, so a caller who has eta may leave X out.
    With several predictors, eta, the offset, scores and weights hold one predictor after another.
    """

    def __init__(self, model: Model, only: RowMask | None = None) -> None:
        self.model = model
        self.traits = model.family.get_traits(model.aux)
        self.density, self.auxiliary_names = self.traits.density, self.traits.auxiliary_names
        self.predictor_count = len(self.density.varying_names) + 1
        # The parameters in whose eta each row is differentiated.
        self.estimated_names = self.density.varying_names + self.auxiliary_names
        if self.traits.rule.has_moving_ends:
            self.density = guard_support(self.density)
        self.dtype = model.y.dtype
        self.eps = float(jnp.finfo(self.dtype).eps)

        masks = [count != 0 for count in (model.weights, model.frequency) if count is not None]
        if model.drop_missing:
            masks += [~jnp.isnan(x[: len(model.y)]) for x in model.get_row_arrays().values()]
            masks += [] if model.X is None else [~model.design.find_missing_rows()]
        masks += [] if only is None else [only]
        self._active = functools.reduce(jnp.logical_and, masks) if masks else None

        ones, mask = jnp.ones(model.y.shape, self.dtype), self.mask_rows
        self.y = mask(model.y, self.density.support.examples[0])
        self.offset = 0 * ones if model.offset is None else mask(model.offset)
        self.offset = stack_offset(self.density, self.offset, self.predictor_count * len(ones))
        self.weights = ones if model.weights is None else mask(model.weights, 1)
        # Unless the dispersion can be taken as one, a weight divides it, as its variance requires.
        self.precision = None
        if DISPERSION in self.density.parameters and not model.family.has_unit_dispersion:
            self.precision = None if model.weights is None else self.weights
            self.weights = ones
        self.frequency = mask(ones if model.frequency is None else model.frequency)
        self.effective_weight = self.weights * self.frequency
        self.aux = {name: mask(model.aux[name], value) for name, value in self.traits.reference_aux}

    @property
    def active(self) -> RowMask:
        return jnp.ones(self.y.shape, bool) if self._active is None else self._active

    @property
    def design(self) -> AbstractMatrixDesign:
        design = self.model.design
        return design if self._active is None else design.mask_rows(self._active)

    @property
    def shrinkage(self) -> Shrinkage | None:
        """Reads X."""
        if (penalty := self.model.penalty).is_zero:
            return None
        is_constant = self.find_constant_columns()
        shrinkage = penalty.get_shrinkage(self.effective_weight.sum(), is_constant)
        if shrinkage is None or not penalty.standardize:
            return shrinkage
        variances = compute_column_variances(self.design, self.effective_weight)
        return shrinkage.scale_columns(jnp.where(is_constant | (variances == 0), 1, variances))

    @property
    def is_concave(self) -> bool:
        """Whether that is certain, with the observed information equal to the scoring weight."""
        return self.traits.is_canonical and not self.auxiliary_names

    @property
    def has_only_classes(self) -> bool:
        """Whether each estimate is a coefficient or a threshold of classes, taken to be concave."""
        return bool(self.density.class_count) and not self.model.family.auxiliary_names

    def find_constant_columns(self) -> ColumnMask:
        """Reads X."""
        return self.model.design.find_constant_columns(self.active)

    def mask_rows(self, values: jax.Array, fill: Any = 0) -> jax.Array:
        if (active := self._active) is None:
            return values
        if self.predictor_count > 1 and values.shape[-1:] > active.shape:
            active = self.repeat_rows(active)
        return jnp.where(active, values, fill)

    def repeat_rows(self, values: jax.Array) -> jax.Array:
        """A value per row, for each predictor."""
        return values if self.predictor_count == 1 else jnp.tile(values, self.predictor_count)

    def merge_predictors(self, mask: RowMask) -> RowMask:
        """Whether `mask` holds for any of a row's predictors."""
        return mask if mask.shape == self.y.shape else mask.reshape(-1, len(self.y)).any(0)

    def compute_average(self, values: RowVector) -> Scalar:
        return (self.effective_weight * values).sum() / self.effective_weight.sum()

    def find_violations(self) -> dict[tuple[str, str], RowMask]:
        """For each argument but X and each rule, the rows that break it."""
        support, violations = self.density.support, {}
        for name, values in self.model.get_row_arrays().items():
            if name in ("weights", "frequency"):
                violations[name, "finite and not negative"] = ~((values >= 0) & (values < jnp.inf))
            elif name != "y":
                violations[name, "finite"] = self.merge_predictors(~jnp.isfinite(values))
        family = f"for the {self.density.name} family"
        violations["y", f"{support.rule} {family}"] = ~support.contains(self.y)
        if self.traits.requires_integers:
            violations["y", f"a whole number {family}"] = self.y != jnp.round(self.y)
        if self.traits.rule.lowest_count:
            violations["y", f"more than zero {family}"] = self.y == 0
        if class_count := self.density.class_count:
            is_index = (self.y == jnp.round(self.y)) & (self.y < class_count)
            violations["y", f"{support.rule} {family}"] |= ~is_index
        elif self.aux or not self.traits.is_exponential:
            start = self.compute_default_eta(), self.get_initial_auxiliary_eta()
            rule = f"a value at which, with its row's aux, the likelihood is not zero {family}"
            violations["y", rule] = ~jnp.isfinite(
                self.map_rows(self.density.evaluate_at_eta, *start)
            )
        return {key: self.mask_rows(rows, False) for key, rows in violations.items()}

    def is_valid(self) -> Flag:
        is_violated = functools.reduce(jnp.logical_or, self.find_violations().values())
        is_valid = ~is_violated.any() & self.active.any()
        for name, value in self.model.family.fixed.items():
            is_valid &= self.density.parameters[name].contains(value)
        return is_valid

    def get_initial_auxiliary_eta(self) -> AuxiliaryVector:
        return get_initial_auxiliary_eta(self.model.family, self.dtype)

    def compute_default_eta(self) -> RowVector:
        """A valid eta near the data, which need not be in the span of the design."""
        domain, average = self.traits.eta_domain, self.compute_average
        eta = jnp.asarray(domain.reference_eta, self.dtype)
        means = average(self.y), self.density.support.compute_initial_mu(self.y, average)
        for mu in () if self.density.class_count else means:
            closer = link_range.compute_forward_link(self.density.link, domain, mu)
            eta = jnp.where(domain.contains(closer), closer, eta)
        parameters = map(self.density.parameters.__getitem__, self.density.varying_names)
        etas = [eta, *(x.compute_eta(jnp.asarray(x.start, self.dtype)) for x in parameters)]
        return _concatenate([jnp.broadcast_to(x, self.y.shape).astype(self.dtype) for x in etas])

    def compute_initial_eta(self) -> RowVector:
        """Reads X."""
        if self.model.start is None:
            return self.compute_default_eta()
        eta = self.mask_rows(self.model.design @ jnp.nan_to_num(self.model.start)) + self.offset
        score, _ = self.compute_score(eta, self.get_initial_auxiliary_eta())
        return jnp.where(jnp.isfinite(score**2).all(), eta, self.compute_default_eta())

    def get_parameter_values(self, auxiliary_eta: AuxiliaryVector) -> Values:
        family = self.model.family
        values = family.fixed | compute_auxiliary_values(family, auxiliary_eta)
        if family.has_unit_dispersion:
            values[DISPERSION] = jnp.ones((), self.dtype)
        return values

    def map_rows(
        self,
        function: Callable[..., Any],
        eta: RowVector,
        auxiliary_eta: AuxiliaryVector,
        **overrides: RowVector,
    ) -> Any:
        """Map `function(y, eta, values)` over the rows. Each override has one value per row."""
        shared = self.get_parameter_values(auxiliary_eta)
        eta = self.mask_rows(eta, self.traits.eta_domain.reference_eta)
        eta, varying = split_predictors(self.model.family, eta)
        if self.precision is not None:
            varying[DISPERSION] = (shared | varying)[DISPERSION] / self.precision
        result = jax.vmap(lambda y, eta, values: function(y, eta, shared | values))(
            self.y, eta, self.aux | varying | overrides
        )
        if self.traits.rule.has_moving_ends:
            # The stand-in for an excluded row may be outside the support.
            result = jax.tree.map(self.mask_rows, result)
        # A NumPy constant in a user's formula may have widened the result.
        return jax.tree.map(lambda x: x.astype(self.dtype), result)

    def compute_loglik(self, eta: RowVector, auxiliary_eta: AuxiliaryVector) -> Scalar:
        rows = self.map_rows(self.density.evaluate_at_eta, eta, auxiliary_eta)
        return materialize(self.effective_weight * rows).sum()

    def compute_score(
        self, eta: RowVector, auxiliary_eta: AuxiliaryVector
    ) -> tuple[RowVector, AuxiliaryVector]:
        """The two scores of `differentiate` alone."""
        return self._weight_gradient(eta, self.compute_row_gradients(eta, auxiliary_eta))

    def compute_row_gradients(
        self, eta: RowVector, auxiliary_eta: AuxiliaryVector
    ) -> list[RowVector]:
        """Each row's score in each predictor and auxiliary parameter, without its weight."""
        names = self.estimated_names
        gradient = functools.partial(calculus.compute_cached_gradient, self.density, names)
        return self.map_rows(gradient, eta, auxiliary_eta)

    def differentiate(self, eta: RowVector, auxiliary_eta: AuxiliaryVector) -> RowDerivatives:
        rows = self.map_rows(self._differentiate_row, eta, auxiliary_eta)
        observed, weight = self.weight_information(rows.observed), rows.fisher_weight
        return RowDerivatives(
            (self.effective_weight * rows.loglik).sum(),
            *self._weight_gradient(eta, rows.gradient),
            observed,
            jnp.abs(observed.weight if weight is None else self.effective_weight * weight),
        )

    def compute_information(
        self, eta: RowVector, auxiliary_eta: AuxiliaryVector, observed: bool
    ) -> RowInformation:
        """Expected information is replaced by observed if aux makes any row not a density in y."""
        matrix = self.map_rows(self._differentiate_row, eta, auxiliary_eta).observed
        if not observed and (self.traits.is_exponential or not self.aux):
            matrix = self.map_rows(self.compute_row_expectation, eta, auxiliary_eta)
        elif not observed:
            expected, is_density = self.compute_score_variances(eta, auxiliary_eta)
            matrix = select_tree(is_density, expected, matrix)
        return self.weight_information(matrix)

    def compute_score_variances(
        self, eta: RowVector, auxiliary_eta: AuxiliaryVector
    ) -> tuple[calculus.Matrix, Flag]:
        """Each row's expected information, and whether every active row's is valid."""
        arguments = self.density, self.traits.rule, self.estimated_names
        variances, is_valid = self.map_rows(
            lambda _, *row: expectation.compute_score_variance(*arguments, *row), eta, auxiliary_eta
        )
        return jax.tree.map(self.mask_rows, variances), self.mask_rows(is_valid != 0, True).all()

    def compute_row_expectation(self, y: Scalar, eta: Scalar, values: Values) -> calculus.Matrix:
        _, _, observed, weight = self._differentiate_row(y, eta, values)
        if weight is None:
            rule, names = self.traits.rule, self.estimated_names
            return expectation.compute_information(self.density, rule, names, eta, values, observed)
        # A score linear in y - mu is uncorrelated with the auxiliary parameters' scores.
        return [[weight] + [jnp.zeros_like(eta)] * len(self.auxiliary_names), *observed[1:]]

    def weight_information(self, rows: calculus.Matrix) -> RowInformation:
        """From each row's own information matrix."""
        m, k = self.predictor_count, len(self.auxiliary_names)
        cross = [self._weight_rows([row[m + i] for row in rows[:m]]) for i in range(k)]
        return RowInformation(
            self._weight_rows([rows[j][j] for j in range(m)]),
            jnp.array(cross, self.dtype).reshape(k, m * len(self.y)),
            self._sum_rows([entry for row in rows[m:] for entry in row[m:]]).reshape(k, k),
            tuple(self.effective_weight * rows[j][i] for j, i in list_pairs(m)),
        )

    def _weight_rows(self, by_predictor: list[RowVector]) -> RowVector:
        return _concatenate([self.effective_weight * values for values in by_predictor])

    def _differentiate_row(self, y: Scalar, eta: Scalar, values: Values) -> calculus.Derivatives:
        traits = self.traits
        is_constant = traits.is_canonical and not self.aux
        return calculus.compute_derivatives(
            self.density, self.estimated_names, traits.is_exponential, traits.is_canonical,
            traits.eta_domain.reference_eta if is_constant else None, y, eta, values,
        )  # fmt: skip

    def _weight_gradient(
        self, eta: RowVector, gradient: list[RowVector]
    ) -> tuple[RowVector, AuxiliaryVector]:
        (score, *others), count = gradient, self.predictor_count - 1
        if (domain := self.traits.eta_domain).bounds:
            is_inside = self.mask_rows(domain.contains(eta[: len(score)]), True)
            score = jnp.where(is_inside, score, jnp.nan)
        return self._weight_rows([score, *others[:count]]), self._sum_rows(others[count:])

    def _sum_rows(self, terms: list[RowVector]) -> jax.Array:
        sums = [CONSTANT.rmatvec(materialize(self.effective_weight * term)) for term in terms]
        return jnp.concatenate(sums) if sums else jnp.zeros(0, self.dtype)
