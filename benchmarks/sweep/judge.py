"""Classifies a result by closed forms: a linear program for separation, and the score equations."""

import dataclasses

import numpy as np
from scipy import linalg, optimize, stats
from scipy.special import expit

from benchmarks.sweep.problems import SweepProblem

RIGHT, FLAGGED, SILENTLY_WRONG = VERDICTS = ("right", "flagged", "silently wrong")

_MAX_DISTANCE = 1e-3  # from the maximum, in standard errors
_SE_RTOL = 1e-2
_BOUNDARY_TOLERANCE = 1e-6
_EPS = np.finfo(float).eps
# Beyond these condition numbers, dependence could be hidden by rounding to float64 or to float32.
_SINGULAR, _SINGULAR_IN_FLOAT32 = 1e11, 1e7


@dataclasses.dataclass(frozen=True)
class LibraryResult:
    """A library's output. `is_trusted` means that it reported no warning or failure."""

    message: str
    is_trusted: bool = False
    is_separated: bool = False
    coef: np.ndarray | None = None
    se: np.ndarray | None = None
    rank: int | None = None


def classify_result(
    problem: SweepProblem, result: LibraryResult, has_separation: bool
) -> tuple[str, str]:
    """The verdict, and the violated condition."""
    if has_separation:
        violation = "" if result.is_separated else "missed separation"
    elif result.is_separated:
        violation = "false positive separation"
    elif result.coef is None:
        violation = "no estimate"
    else:
        with np.errstate(all="ignore"):
            violation = _find_violation(problem, result)
    if not violation:
        return RIGHT, ""
    if result.rank is not None and result.rank < problem.rank and _is_near_singular(problem):
        return FLAGGED, "reported a nearly dependent column as aliased"
    return SILENTLY_WRONG if result.is_trusted else FLAGGED, violation


def _is_near_singular(problem: SweepProblem) -> bool:
    column_norms = np.linalg.norm(problem.X, axis=0)
    singular_values = linalg.svdvals(problem.X / np.where(column_norms > 0, column_norms, 1))
    is_float32 = np.array_equal(problem.X, problem.X.astype(np.float32))
    max_condition = _SINGULAR_IN_FLOAT32 if is_float32 else _SINGULAR
    return singular_values[0] > max_condition * singular_values[problem.rank - 1]


def is_separated(problem: SweepProblem) -> bool:
    """Whether along some direction one row's likelihood increases strictly and none decreases."""
    y, basis = problem.y, problem.basis
    if problem.family not in ("binomial", "poisson") or problem.link == "identity":
        return False
    # The sign with which each row's eta may diverge; 0 means that it must be constant.
    sign = np.where(y == 0, -1, 0 if problem.link == "log" else 1)
    free_rows, fixed_rows = sign[sign != 0, None] * basis[sign != 0], basis[sign == 0]
    # With each row's change in eta bounded by 1, the optimum is either 0 or at least 1.
    upper = np.r_[np.ones(len(free_rows)), np.zeros(len(fixed_rows))]
    constraint = optimize.LinearConstraint(np.vstack([free_rows, fixed_rows]), 0, upper)
    solution = optimize.milp(-free_rows.sum(0), constraints=constraint, bounds=(-np.inf, np.inf))
    return -solution.fun > 0.5


def _find_violation(problem: SweepProblem, result: LibraryResult) -> str:
    basis, y, weights = problem.basis, problem.y, problem.weights
    coef = np.where(np.isnan(result.coef), 0, result.coef).astype(np.longdouble)
    eta = (basis @ (problem.mixing @ coef) + problem.offset).astype(float)

    # The sign of a valid eta, for links that can give a mean outside its range.
    valid_signs = {("poisson", "identity"): 1, ("binomial", "log"): -1, ("gamma", "inverse"): 1}
    valid_sign = valid_signs.get((problem.family, problem.link), 0)
    allows_boundary = (y == (problem.family == "binomial")) & (valid_sign != 0)
    # Rounding the best coefficients to float64 would move each eta by up to this much.
    rounding = (_EPS * (np.abs(problem.X) @ np.abs(coef))).astype(float)
    tolerance = _BOUNDARY_TOLERANCE + 16 * rounding + 1e-12 * np.abs(eta).max()
    is_on_boundary = allows_boundary & (np.abs(eta) < tolerance)
    is_outside = (valid_sign != 0) & (valid_sign * eta <= 0) & ~is_on_boundary
    if not np.isfinite(eta).all() or is_outside.any():
        return "invalid mean"

    score, information = _compute_score_and_information(problem, eta)
    dispersion = 1.0
    if problem.family in ("gaussian", "gamma"):
        dispersion = np.sum(weights * score**2 / information) / (len(y) - problem.rank)
    # Near the boundary the information is unbounded, and would make any score look small.
    metric = np.where(allows_boundary, np.minimum(information, 1), information)
    if (problem.family, problem.link) == ("poisson", "identity"):
        # A count far above its mean makes the score much steeper than its expectation says.
        metric = np.where(y > 0, np.maximum(metric, y / eta**2), metric)
    row_scale = np.sqrt(weights * metric / dispersion)
    R = np.linalg.qr(basis * row_scale[:, None], mode="r")
    gradient = basis.T @ (weights * score / dispersion)
    if not (np.isfinite(R).all() and np.isfinite(gradient).all() and np.diag(R).all()):
        return "score is not zero"

    # On the boundary the score may point outwards: these are the Karush-Kuhn-Tucker conditions.
    step = linalg.solve_triangular(R, gradient, trans="T")
    normals = linalg.solve_triangular(R, -valid_sign * basis[is_on_boundary].T, trans="T")
    if not (np.isfinite(step).all() and np.isfinite(normals).all()):
        return "score is not zero"
    distance = optimize.nnls(normals, step)[1] if is_on_boundary.any() else np.linalg.norm(step)
    if not distance < _MAX_DISTANCE + np.linalg.norm(rounding * row_scale):
        return "score is not zero"

    if problem.rank < len(coef):
        return "" if result.rank == problem.rank else "wrong rank"
    if is_on_boundary.any():
        return ""
    R = np.linalg.qr(basis * np.sqrt(weights * information / dispersion)[:, None], mode="r")
    se = np.linalg.norm(linalg.solve_triangular(R @ problem.mixing, np.eye(len(coef))), axis=1)
    return "" if np.allclose(result.se, se, rtol=_SE_RTOL, atol=0) else "wrong standard errors"


def _compute_score_and_information(
    problem: SweepProblem, eta: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Per row, with respect to eta, at unit weight and dispersion."""
    y = problem.y
    match problem.family, problem.link:
        case "gaussian", "identity":
            return y - eta, np.ones_like(eta)
        case "poisson", "log":
            return y - np.exp(eta), np.exp(eta)
        case "poisson", "identity":
            return np.where(y > 0, y / eta, 0) - 1, 1 / np.abs(eta)
        case "gamma", "log":
            return y * np.exp(-eta) - 1, np.ones_like(eta)
        case "gamma", "inverse":
            return 1 / eta - y, eta**-2
    # The binomial: score_1 and score_0 are the derivatives of log(mu) and of -log(1 - mu).
    match problem.link:
        case "logit":
            score_1, score_0 = expit(-eta), expit(eta)
        case "probit":
            score_1, score_0 = (
                np.exp(stats.norm.logpdf(t) - stats.norm.logcdf(t)) for t in (eta, -eta)
            )
        case "cloglog":
            score_0 = np.exp(np.clip(eta, -700, 700))
            score_1 = score_0 / np.expm1(score_0)
        case _:
            score_1, score_0 = np.ones_like(eta), 1 / np.abs(np.expm1(-eta))
    return np.where(y == 1, score_1, -score_0), score_1 * score_0
