"""Tests that leave columns out of a model."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

import jax
import numpy as np

from jaxglm.execution.task import Task
from jaxglm.inference import ratios, restrictions
from jaxglm.inference.estimates import Estimates
from jaxglm.inference.hypotheses import check_choice
from jaxglm.inference.reports import JointTest
from jaxglm.numerics.precision import is_traced
from jaxglm.numerics.types import BatchArray
from jaxglm.objective.solution import ALIASED


def compute_deletion_tests(fit: Estimates, dropped: np.ndarray, test: str) -> JointTest:
    """A test for each row of `dropped`, (k, p), along a new first axis."""
    xp, batch = fit.xp, fit.batch

    def refit_without(mask: BatchArray) -> tuple[BatchArray, BatchArray]:
        batch_mask = restrictions.add_shared_axes(mask, len(fit.shape))
        solution = batch.solve(
            fit.settings.reset_solver_options(), Task(restrictions.drop_columns), batch_mask
        )
        rank = ((solution.parameter_status[..., : fit.column_count] != ALIASED) & ~mask).sum(-1)
        task = restrictions.compute_reduced_negative_twice_loglik
        return batch.map(task, batch_mask, solution), rank

    if is_traced(fit.solution):
        reduced, rank = jax.lax.map(refit_without, dropped)
    else:
        reduced, rank = (xp.stack(part) for part in zip(*map(refit_without, dropped), strict=True))
    ratios.warn_on_refit_failures(fit, xp.isnan(reduced), "likelihood-ratio tests are")
    lr_statistic = reduced - batch.map(ratios.compute_negative_twice_loglik, fit.solution)
    return ratios.compute_ratio_test(
        fit, lr_statistic, xp.maximum((~fit.is_aliased).sum(-1) - rank, 0), test
    )


def compute_drop1(
    fit: Estimates,
    terms: Mapping[str, Iterable[int]],
    test: str | None,
    compute_tests: Callable[..., JointTest] = compute_deletion_tests,
) -> JointTest:
    if test is None:
        test = "F" if fit.family.estimates_dispersion or fit.moderation else "lr"
    check_choice("test", test, ("lr", "F"))
    ratios.require_likelihood(fit, "drop1")
    if not terms:
        empty = fit.xp.zeros((0, *fit.shape), fit.solution.coef.dtype)
        result = ratios.compute_ratio_test(fit, empty, empty.astype(int), test)
        return _label_terms(fit, result, ())
    indices, shown = np.arange(fit.column_count), fit.selection.indices
    dropped = np.array([np.isin(indices, shown[..., list(x)]) for x in terms.values()])
    return _label_terms(fit, compute_tests(fit, dropped, test), tuple(terms))


def _label_terms(fit: Estimates, tests: JointTest, names: tuple[str, ...]) -> JointTest:
    tests = jax.tree.map(lambda x: fit.xp.moveaxis(x, 0, -1), tests)
    return dataclasses.replace(tests, names=names)
