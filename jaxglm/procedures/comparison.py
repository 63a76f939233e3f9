"""`compare`: tests between nested fits."""

import dataclasses

import jax
import numpy as np

from jaxglm.api.result import Fit
from jaxglm.execution.task import Task
from jaxglm.families import Family
from jaxglm.inference import deletion, likelihood, ratios, scores
from jaxglm.inference.boundary import compute_mixture_test, is_null_on_boundary
from jaxglm.inference.hypotheses import check_choice
from jaxglm.inference.nesting import Sample, check_nesting, suggest_aic
from jaxglm.inference.reports import JointTest, normalize_report
from jaxglm.numerics.precision import get_namespace, is_traced
from jaxglm.numerics.types import BatchArray, Scalar
from jaxglm.objective.model import Model
from jaxglm.objective.solution import AT_BOUNDARY, Solution, Status
from jaxglm.validation.arrays import broadcast_batch_shapes
from jaxglm.validation.labels import match_labels


@normalize_report
def compare(reduced: Fit, full: Fit, test: str = "lr") -> JointTest:
    """Test a model against a larger one for the same rows. Their batch axes broadcast.

    Labelled models are paired by label, in the order of `full`. Where the null hypothesis is on the
    boundary of a parameter, as the Poisson is for the negative binomial, the p-value is from the
    equal mixture of chi-squared on `df` and on `df` - 1.

    Args:
        reduced: the fit under the null hypothesis.
        full: a fit whose model includes that one. Any dispersion is taken from it. If it is
            moderated, `reduced` is evaluated at its moderated values, and the p-value is from F.
        test: `"lr"` for the likelihood ratio, `"F"`, or `"score"` for Rao's test. Fits of
            different families take only `"lr"`.

    Returns:
        A `JointTest` for each pair of models.

    Raises:
        TypeError: if `reduced` or `full` is not a `Fit`.
        ValueError: if any pair of models has different data or is not nested, their labels do
            not match, a fit has a shrinkage penalty, or only one has Firth's penalty; or if
            `reduced` alone is moderated.
    """
    check_choice("test", test, ("lr", "F", "score"))
    for name, fit in (("reduced", reduced), ("full", full)):
        if not isinstance(fit, Fit):
            raise TypeError(f"{name} must be a Fit, not {type(fit).__name__}")
        ratios.require_likelihood(fit, "compare")
    if reduced.penalty_kind != full.penalty_kind:
        raise ValueError("either both fits or neither must have Firth's penalty")
    reduced = _align_models(reduced, full)
    shape = broadcast_batch_shapes({"reduced": reduced.shape, "full": full.shape})
    if reduced.moderation or full.moderation:
        return _compare_moderated(reduced, full, shape, test)
    is_same_family = _check_families(reduced, full)
    if test != "lr" and not is_same_family:
        raise ValueError(
            "fits of different families, or with designs for different parameters, can be compared "
            'only by test="lr"'
        )
    df = _count_parameters(full) - _count_parameters(reduced)
    has_tracer = is_traced((reduced.solution, full.solution))
    if hasattr(reduced, "absorbed") or hasattr(full, "absorbed"):
        from jaxglm.procedures.absorbed_nesting import count_extra_effects

        df, samples = df + count_extra_effects(reduced, full, shape, test), None
    else:
        samples = None if has_tracer else check_nesting(reduced, full, shape, df)

    if full.penalty_kind:
        tests = deletion.compute_deletion_tests(
            full, _find_constrained_columns(samples, test), test
        )
        return jax.tree.map(lambda x: x[0], tests)
    if test == "score":
        return _compute_score_test(reduced, full, df)
    if is_same_family:
        task = ratios.compute_negative_twice_loglik
        fits = (getattr(fit, "conditional_fit", fit) for fit in (reduced, full))
        small, large = (fit.batch.map(task, fit.solution) for fit in fits)
        return ratios.compute_ratio_test(full, small - large, df, test)
    return _compare_families(reduced, full, df)


def _count_parameters(fit: Fit) -> BatchArray:
    return (~fit.is_aliased).sum(-1) + len(fit.family.shapes) + fit.family.estimates_dispersion


def _align_models(reduced: Fit, full: Fit) -> Fit:
    given, expected = reduced.axis_labels.models, full.axis_labels.models
    if given is None or expected is None or given.equals(expected) or len(given) == 1:
        return reduced
    return reduced[..., match_labels("the labels of reduced", given, expected, "full's models")]


def _compare_moderated(reduced: Fit, full: Fit, shape: tuple[int, ...], test: str) -> JointTest:
    if full.moderation is None:
        raise ValueError("the dispersion is taken from full, so fit that with moderate=True too")
    if test == "score":
        raise ValueError('a moderated fit can be compared by test="lr" or "F"')
    name = full.moderation.parameter
    small, large = (
        family.replace_fixed({key: x for key, x in family.fixed.items() if key != name})
        for family in (reduced.family, full.family)
    )
    if small != large:
        raise ValueError(
            f"a moderated fit is compared within its own family, {large!r}, and not with {small!r}"
        )
    if reduced.shape != full.shape:
        raise ValueError(
            f"a moderated comparison needs batches of one shape, not {reduced.shape} and "
            f"{full.shape}"
        )
    df = full.rank - reduced.rank
    check_nesting(reduced, full, shape, df)
    data, task = reduced.batch, ratios.compute_negative_twice_loglik
    if full.has_moderated_parameter:
        solution = data.solve(full.settings.reset_solver_options(), Task(_set_family), full.family)
        value = data.map(_compute_with_family, full.family, solution)
        ratios.warn_on_refit_failures(full, np.isnan(value), "likelihood-ratio tests are")
    else:
        value = np.asarray(data.map(task, reduced.solution))
    return ratios.compute_ratio_test(full, value - full.batch.map(task, full.solution), df, test)


def _set_family(model: Model, family: Family) -> Model:
    return model.replace(family=family, start=None)


def _compute_with_family(model: Model, family: Family, solution: Solution) -> Scalar:
    return ratios.compute_negative_twice_loglik(_set_family(model, family), solution)


def _compare_families(reduced: Fit, full: Fit, df: BatchArray) -> JointTest:
    """The likelihood ratio where `full` estimates a parameter that `reduced` does not."""
    xp = get_namespace(reduced.solution, full.solution)
    aux = (fit.settings.aux_names for fit in (reduced, full))
    small, large = (_remove_designs(fit.family) for fit in (reduced, full))
    is_boundary, null_loglik = is_null_on_boundary(small, large, *aux), reduced.loglik
    if reduced.family.estimates_dispersion:
        task = Task.of(likelihood.compute_loglik, is_maximised=True)
        null_loglik = reduced.batch.map(task, reduced.solution)
    statistic = xp.maximum(2 * (full.loglik - null_loglik), 0)
    # A full fit that ends on the boundary is the reduced one, up to rounding.
    is_reduced = (full.solution.parameter_status[..., full.column_count :] == AT_BOUNDARY).any(-1)
    statistic = xp.where(is_boundary & is_reduced & (df == 1) & (statistic < 1e-2), 0, statistic)
    is_solved = (reduced.status <= Status.SEPARATED) & (full.status <= Status.SEPARATED)
    return compute_mixture_test(xp.where(is_solved, statistic, np.nan), df, is_boundary)


def _remove_designs(family: Family) -> Family:
    return family.replace_density(dataclasses.replace(family.density, predictors=()))


def _check_families(reduced: Fit, full: Fit) -> bool:
    """Whether the families are equal. If not, `full` must estimate an extra parameter."""
    small, large = (_remove_designs(fit.family) for fit in (reduced, full))
    is_same = small.density == large.density and small.fixed.keys() == large.fixed.keys()
    if is_same and not is_traced((small, large)):
        pairs = ((value, large.fixed[key]) for key, value in small.fixed.items())
        is_same = all(np.allclose(*pair, atol=0, equal_nan=True) for pair in pairs)
    if reduced.classes != full.classes:
        raise ValueError(f"the models have different classes: {reduced.classes} and {full.classes}")
    if is_same and reduced.family.density.varying_names != full.family.density.varying_names:
        return False
    has_extra_parameter = len(large.shapes) > len(small.shapes) and not small.estimates_dispersion
    has_extra_parameter |= (
        small.density.loglik == large.density.loglik
        and len(large.fixed) < len(small.fixed)
        and bool(large.shapes)
    )
    is_comparable = small.density.complete and large.density.complete and small.link == large.link
    if not (is_same or (has_extra_parameter and is_comparable)):
        raise ValueError(
            f"the models are not nested, since their families differ: {small!r} and {large!r}"
            + suggest_aic(reduced, full)
        )
    return is_same


def _compute_score_test(reduced: Fit, full: Fit, df: BatchArray) -> JointTest:
    solution, data = reduced.solution, full.batch
    rows = reduced.batch.map(scores.get_fitted_rows, solution)
    extras = rows, solution.auxiliary_eta, solution.parameter_status[..., reduced.column_count :]
    extras = jax.tree.map(lambda x: x[(None,) * (len(full.shape) - len(reduced.shape))], extras)
    for _ in range(len(reduced.shape) - len(full.shape)):
        data = data.with_leading_axis()
    task = Task.of(scores.compute_rao_at_null, observed=full.settings.observed)
    return ratios.compute_score_test(reduced.status, full, data.map(task, *extras), df)


def _find_constrained_columns(samples: tuple[Sample, Sample] | None, test: str) -> np.ndarray:
    """Firth fits compare under the full design's prior, with the extra columns fixed at zero."""
    if test == "score":
        raise ValueError('fits with Firth\'s penalty can be compared by test="lr" or "F"')
    if samples is not None:
        small, large = samples
        matches = np.array([np.isclose(column, large.X, 1e-9, 0).all(-1) for column in small.X])
        if matches.any(1).all() and np.array_equal(small.offset, large.offset):
            return np.atleast_2d(~matches.any(0))
    raise ValueError(
        "with Firth's penalty, the reduced model must be the full one without some of its "
        "columns, and cannot be traced; or use full.drop1() or a profile contrast"
    )
