"""The test of one chunk of candidates against one response."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxglm.api.result import Fit
from jaxglm.engine.rounding import mark_unresolved
from jaxglm.execution.task import Task
from jaxglm.inference import ratios
from jaxglm.numerics.distributions import compute_log_two_sided_p, compute_two_sided_p
from jaxglm.numerics.precision import get_namespace, is_traced
from jaxglm.numerics.types import BatchArray
from jaxglm.objective.solution import ALIASED, Solution, Status
from jaxglm.procedures.screening import estimation, score, series, views
from jaxglm.procedures.screening.null_model import NullModel
from jaxglm.procedures.screening.result import Screen
from jaxglm.procedures.screening.views import Candidate

SCORE_TESTS = ("score", "saddlepoint")


class Options(NamedTuple):
    test: str
    estimates: bool
    has_penalty: bool
    firth_fallback: bool
    small_sample: bool


def screen_chunk(
    null: NullModel, chunk: Candidate, statistic: BatchArray | None, options: Options
) -> Screen:
    """`statistic` is from `score.compute_shared_statistics`, for a score test of complete data."""
    test = options.test
    null = null.firth_model if options.has_penalty else null
    reduced = None
    if test != "wald" and (chunk.missing_code is not None or options.has_penalty):
        reduced, statistic = estimation.solve_reduced_models(null, chunk)
    fit = _fit_chunk(null, chunk, reduced, options) if options.estimates else None
    if fit is None or test in SCORE_TESTS:
        scores = _compute_scores(null, chunk, reduced, statistic, test == "saddlepoint")
        result = _test_scores(null, fit, null.solution if reduced is None else reduced, scores)
    else:
        result = _test_wald(fit) if test == "wald" else _test_ratio(null, fit, chunk, reduced)
    return _refit_separated(null, chunk, result, options) if options.firth_fallback else result


def _refit_separated(null: NullModel, chunk: Candidate, result: Screen, options: Options) -> Screen:
    """Firth's fit for the separated candidates. A score test needs no fit, so it is kept."""
    is_separated = result.status == Status.SEPARATED
    if estimation.may_be_any(is_separated):
        is_retained = options.test in SCORE_TESTS
        test = "wald" if is_retained else options.test
        options = options._replace(test=test, has_penalty=True, firth_fallback=False)
        firth = screen_chunk(null, chunk.select(is_separated), None, options)
        if is_retained:
            firth = dataclasses.replace(
                result, estimate=firth.estimate, se=firth.se, status=firth.status
            )
        result = estimation.merge_results(is_separated, firth, result)
    return dataclasses.replace(result, is_firth=is_separated)


def _fit_chunk(
    null: NullModel, chunk: Candidate, reduced: Solution | None, options: Options
) -> Fit:
    """The full model of each candidate, without its data."""
    model = null.data.model
    # A likelihood ratio or a dispersion needs the other coefficients of a separated model.
    needs_limit = options.test == "lr" and not options.firth_fallback
    needs_limit |= model.family.estimates_dispersion
    solution = estimation.solve_full_models(null, chunk, reduced, needs_limit)
    return Fit(
        mark_unresolved(solution, null.is_unresolved), model.family, None, settings=null.settings,
        small_sample=options.small_sample, has_offset=True, penalty_kind=model.penalty.kind,
    )  # fmt: skip


def _build_result(
    fit: Fit, statistic: BatchArray, p_value: BatchArray, log_p_value: BatchArray
) -> Screen:
    estimates = fit.coef[:, -1].copy(), fit.se[:, -1].copy()
    return Screen(*estimates, statistic, p_value, log_p_value, fit.status, fit.n_obs)


def _test_wald(fit: Fit) -> Screen:
    statistic, df = fit.statistic[:, -1].copy(), fit.df_resid if fit.uses_t else None
    p_value = compute_two_sided_p(statistic, df)
    return _build_result(fit, statistic, p_value, compute_log_two_sided_p(statistic, df, p_value))


def _test_ratio(null: NullModel, fit: Fit, chunk: Candidate, reduced: Solution | None) -> Screen:
    def evaluate(function: Any, chunk: Candidate, solution: Solution) -> BatchArray:
        where, chunk = chunk.is_selected, chunk._replace(is_selected=None)
        if where is None or is_traced(where):
            return null.data.map(function, chunk, solution)
        into = np.full(len(where), np.nan, null.data.dtype)
        return null.data.map_subset(
            Task(function), chunk, solution, where=where, into=into, pass_count=1
        )

    null_chunk = chunk
    if reduced is None:
        # Without missing values or a prior, one null fit serves every candidate.
        null_chunk = Candidate(np.zeros((1, null.data.n_rows), chunk.values.dtype), None)
        reduced = null.solution
    null_value = evaluate(views.compute_reduced_negative_twice_loglik, null_chunk, reduced)
    full_value = evaluate(views.compute_full_negative_twice_loglik, chunk, fit.solution)
    df = (~fit.is_aliased[:, -1]).astype(int)
    result = ratios.compute_ratio_test(fit, null_value - full_value, df, "lr")
    statistic = fit.xp.where(df > 0, result.statistic, np.nan)
    return _build_result(fit, statistic, result.p_value, result.log_p_value)


def _compute_scores(
    null: NullModel,
    chunk: Candidate,
    reduced: Solution | None,
    statistic: BatchArray | None,
    use_saddlepoint: bool,
) -> score.ScoreResult:
    data, observed = null.data, null.is_score_observed
    terms = null.terms if reduced is None else reduced
    if statistic is None:
        assert reduced is not None
        statistic = score.compute_reduced_statistics(data, chunk, reduced, observed)
    xp = get_namespace(statistic)
    log_p_value = xp.full_like(statistic, np.nan)
    is_long = data.n_rows >= series.MIN_ROW_COUNT and data.dtype == np.float64
    if use_saddlepoint and reduced is None and is_long and not is_traced(statistic):
        is_in_tail = statistic >= score.SADDLEPOINT_THRESHOLD * terms.dispersion
        log_p_value = data.map_subset(
            Task(series.compute_log_p_value), chunk, statistic, terms, null.row_series,
            where=is_in_tail, into=log_p_value, pass_count=2,
        )  # fmt: skip
    status = terms.status + xp.zeros_like(statistic, terms.status.dtype)
    result = score.ScoreResult(statistic, log_p_value, status)
    return score.refine_scores(data, chunk, terms, result, observed, use_saddlepoint)


def _test_scores(
    null: NullModel, fit: Fit | None, reduced: Solution, scores: score.ScoreResult
) -> Screen:
    """The score or saddlepoint test, with the estimates of `fit` if there is one."""
    (statistic, saddlepoint_log_p, status), family = scores, null.data.model.family
    xp, dispersion = get_namespace(statistic), reduced.dispersion
    if null.is_unresolved is not None:
        status = xp.maximum(status, null.is_unresolved * np.int32(Status.NOT_CONVERGED))
        statistic = xp.where(null.is_unresolved, np.nan, statistic)
    if family.estimates_dispersion and fit is not None:
        dispersion = xp.where(fit.status <= Status.SEPARATED, fit.dispersion, np.nan)
    elif family.estimates_dispersion:
        # Pearson's estimate after one scoring step, which for a linear model is the full fit's.
        rank = (reduced.parameter_status[..., : reduced.coef.shape[-1]] != ALIASED).sum(-1)
        df_resid = reduced.n_obs - rank.astype(reduced.n_obs.dtype)
        pearson = xp.maximum(dispersion * df_resid - statistic, 0)
        dispersion = pearson / xp.where(df_resid > 1, df_resid - 1, np.nan)
    statistic = statistic / dispersion
    if fit is not None:
        statistic = xp.where(fit.is_aliased[:, -1], np.nan, statistic)

    z = xp.sqrt(statistic)
    p_value = compute_two_sided_p(z, None)
    is_normal = xp.isnan(saddlepoint_log_p + statistic)
    log_p_value = xp.where(is_normal, compute_log_two_sided_p(z, None, p_value), saddlepoint_log_p)
    p_value = xp.where(is_normal, p_value, xp.exp(saddlepoint_log_p))
    if fit is not None:
        return _build_result(fit, statistic, p_value, log_p_value)
    n_obs = xp.where(status == Status.INVALID_INPUT, np.nan, reduced.n_obs)
    return Screen(np.nan * z, np.nan * z, statistic, p_value, log_p_value, status, n_obs)
