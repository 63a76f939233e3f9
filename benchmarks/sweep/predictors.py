"""The sweep for models with several predictors, judged by likelihoods written with SciPy.

Right: classes are reported as separated exactly where a linear program finds that. No run of BFGS
from eight starts ends at a maximum that is higher by 0.01, and an estimate that is reported as
interior has a zero score and its standard errors to 1%.
"""

import argparse
import collections
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable

import numpy as np
from scipy import linalg, optimize, special

import jaxglm
from benchmarks.sweep.judge import FLAGGED, RIGHT, SILENTLY_WRONG, VERDICTS
from benchmarks.sweep.problems import DESIGN_TRAITS, TRAIT_PROBABILITY, sample_basis, sample_mixing
from jaxglm import Status, families

MAX_ROWS, COLUMN_COUNT, CLASS_COUNT = 128, 3, 4
# For each model: its family, and the parameter that has a design.
MODELS = {
    "multinomial": (families.multinomial(range(CLASS_COUNT)), None),
    "ordinal": (families.ordinal(classes=range(CLASS_COUNT)), None),
    "zero-inflated-poisson": (families.zero_inflated("poisson"), "zero_probability"),
    "zero-inflated-nb": (families.zero_inflated("negative_binomial"), "zero_probability"),
    "hurdle-poisson": (families.hurdle("poisson"), "zero_probability"),
    "nb-theta": (families.negative_binomial(), "theta"),
    "gaussian-variance": (families.gaussian(), "dispersion"),
}
_START_COUNT, _MAX_INTERIOR_PARAMETER = 8, 25


@dataclasses.dataclass(frozen=True)
class Case:
    index: int
    model: str
    traits: tuple[str, ...]
    # X is `basis @ mixing`.
    basis: np.ndarray
    mixing: np.ndarray
    Z: np.ndarray
    y: np.ndarray
    frequency: np.ndarray


def generate_case(index: int) -> Case:
    rng, model = np.random.default_rng([index, 1]), list(MODELS)[index % len(MODELS)]
    names = [*DESIGN_TRAITS, "frequency", "no-effect", "response-scale", "strong"]
    traits = tuple(name for name in names if rng.random() < TRAIT_PROBABILITY)
    n, rank = int(2 ** rng.uniform(4, 7)), COLUMN_COUNT - ("aliased" in traits)
    basis = sample_basis(rng, n, rank, traits)
    z = rng.normal(size=n) if rng.random() < 0.6 else rng.permutation(n) < rng.integers(2, n // 2)
    Z = np.column_stack([np.ones(n), z])
    strength = 2.5 if "strong" in traits else 0.6
    etas = np.clip(basis, -3, 3) @ rng.normal(size=(rank, CLASS_COUNT)) * strength
    eta, other = np.clip(etas[:, 0], -5, 5), Z @ rng.normal(size=2)
    is_rescaled, has_effect = "response-scale" in traits, "no-effect" not in traits
    if model == "multinomial":
        y = np.argmax(etas + rng.gumbel(size=etas.shape), 1)
    elif model == "ordinal":
        y = np.digitize(
            2 * eta + rng.logistic(size=n), np.sort(rng.normal(size=CLASS_COUNT - 1)) * 2
        )
    elif model == "gaussian-variance":
        y = rng.normal(eta, np.exp(other / 2)) * (rng.choice([1e-6, 1e9]) if is_rescaled else 1)
    else:
        mu = np.exp(eta + 1) * (rng.choice([0.3, 100]) if is_rescaled else 1)
        theta = np.exp(other) if model == "nb-theta" else 2
        y = rng.poisson(
            mu * (rng.gamma(theta, 1 / theta, n) if "nb" in model and has_effect else 1)
        )
        y = y * ((rng.logistic(size=n) > other - 0.5) | (model == "nb-theta") | (not has_effect))
    frequency = np.ceil(10 ** rng.uniform(-1, 2, n)) if "frequency" in traits else np.ones(n)
    mixing = sample_mixing(rng, rank, traits)
    return Case(index, model, traits, basis, mixing, Z, y.astype(float), frequency)


def compute_loglik(case: Case, points: np.ndarray) -> np.ndarray:
    """For each row of `points`: the coefficients in `basis`, then those of Z, then constants."""
    y, rank = case.y, case.basis.shape[1]
    eta, rest = points[:, :rank] @ case.basis.T, points[:, rank:]
    if case.model == "multinomial":
        etas = points.reshape(len(points), -1, rank) @ case.basis.T
        log_p = special.log_softmax(np.pad(etas, ((0, 0), (1, 0), (0, 0))), 1)
        return log_p[:, y.astype(int), np.arange(len(y))] @ case.frequency
    if case.model == "ordinal":
        cuts = np.pad(rest, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
        lower, upper = cuts[:, y.astype(int)] - eta, cuts[:, y.astype(int) + 1] - eta
        rows = (
            special.log_expit(upper) + special.log_expit(-lower) + np.log(-np.expm1(lower - upper))
        )
        return np.where((np.diff(rest) >= 0).all(-1), rows @ case.frequency, -np.inf)
    other = rest[:, :2] @ case.Z.T
    if case.model == "gaussian-variance":
        return -((y - eta) ** 2 / np.exp(other) + other + np.log(2 * np.pi)) / 2 @ case.frequency
    log_theta = other if case.model == "nb-theta" else rest[:, 2:] if "nb" in case.model else None
    count, zero = (_compute_count_loglik(x, eta, log_theta) for x in (y, 0 * y))
    if case.model == "nb-theta":
        return count @ case.frequency
    log_zero, log_other = special.log_expit(other), special.log_expit(-other)
    if case.model == "hurdle-poisson":
        log_positive = np.where(eta < -30, eta, np.log(-np.expm1(zero)))
        return np.where(y == 0, log_zero, log_other + count - log_positive) @ case.frequency
    return (
        np.where(y == 0, np.logaddexp(log_zero, log_other + zero), log_other + count)
        @ case.frequency
    )


def _compute_count_loglik(
    y: np.ndarray, eta: np.ndarray, log_theta: np.ndarray | None
) -> np.ndarray:
    poisson = y * eta - np.exp(eta) - special.gammaln(y + 1)
    if log_theta is None:
        return poisson
    theta = np.exp(np.clip(log_theta, -600, 600))
    choose = np.where(y > 0, -special.betaln(theta, np.maximum(y, 1)) - np.log(np.maximum(y, 1)), 0)
    rows = (
        choose + y * special.log_expit(eta - log_theta) + theta * special.log_expit(log_theta - eta)
    )
    return np.where(log_theta > 25, poisson, rows)


def differentiate(function: Callable, point: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Central differences along the rows of `steps`, per step."""
    values = function(np.vstack([point + steps, point - steps]))
    return (values[: len(steps)] - values[len(steps) :]) / 2


def are_classes_separated(case: Case) -> bool:
    """Whether some direction lowers no row's likelihood, and raises one's."""
    X, y, units = case.basis / np.abs(case.basis).max(0), case.y.astype(int), np.eye(CLASS_COUNT)
    if case.model == "multinomial":
        margins = np.vstack(
            [np.kron((units[k] - units)[:, 1:], x) for x, k in zip(X, y, strict=True)]
        )
    else:
        # An empty class is a boundary, so the others are numbered consecutively.
        y = np.unique(y, return_inverse=True)[1]
        upper = np.hstack([-X[:, 1:], units[y]])[y < y.max()]
        margins = np.vstack([upper, np.hstack([X[:, 1:], -units[y - 1]])[y > 0]])
    if not len(margins):
        return True
    result = optimize.linprog(-margins.sum(0), -margins, np.zeros(len(margins)), bounds=(-1, 1))
    return -result.fun > 1e-7


def find_best_maximum(case: Case, size: int) -> float:
    """The highest log-likelihood at which a run ends with a zero score and moderate parameters."""
    rng, rank, best = np.random.default_rng(case.index), case.basis.shape[1], -np.inf
    scale = case.y.std() if case.model == "gaussian-variance" else 1
    case = dataclasses.replace(case, y=case.y / scale, basis=case.basis / np.abs(case.basis).max(0))
    target = case.y if case.model == "gaussian-variance" else np.log(case.y + 0.5)
    total, steps = case.frequency.sum(), 1e-6 * np.eye(size)

    def compute_cost(points: np.ndarray) -> np.ndarray:
        return np.nan_to_num(-compute_loglik(case, points) / total, nan=1e9, posinf=1e9)

    for index in range(_START_COUNT):
        start = rng.normal(size=size) * min(index, 2)
        start[:rank] = np.linalg.lstsq(case.basis, target)[0]
        run = optimize.minimize(
            lambda x: compute_cost(x[None])[0], start, method="BFGS",
            jac=lambda x: differentiate(compute_cost, x, steps) * 1e6, options={"gtol": 1e-6},
        )  # fmt: skip
        if np.abs(run.jac).max() < 1e-5 and np.abs(run.x[rank:]).max() < _MAX_INTERIOR_PARAMETER:
            best = max(best, -(run.fun + np.log(scale)) * total)
    return best


def find_violation(case: Case, fit: jaxglm.Fit) -> str | None:
    status, solution = Status(int(fit.status)), fit.solution
    if status > Status.SEPARATED:
        return "no estimate"
    # From the fit's parameters to those of `compute_loglik`.
    count = CLASS_COUNT - 1 if case.model == "multinomial" else 1
    estimate = np.concatenate([solution.coef, solution.auxiliary_eta])
    other_count = len(estimate) - count * COLUMN_COUNT
    transform = linalg.block_diag(*[case.mixing] * count, np.eye(other_count))
    if case.model == "ordinal":
        # The thresholds take the intercept, which would cancel against them in every row.
        transform[-other_count:] -= transform[0]
        transform[0] = 0
    point, function = transform @ estimate, functools.partial(compute_loglik, case)
    if fit.classes:
        if (status == Status.SEPARATED) != are_classes_separated(case):
            return "separation"
    elif function(point[None])[0] < find_best_maximum(case, len(point)) - 0.01:
        return "local maximum"
    if not np.isclose(fit.loglik, function(point[None])[0], 1e-5, 1e-3):
        return "log-likelihood"
    if status > Status.RANK_DEFICIENT:
        return None
    # In these steps the covariance is the identity, so the Hessian should be too.
    steps = (transform @ fit.covariance_factor).T[solution.parameter_status == 0] * 1e-3
    is_ordinal = case.model == "ordinal"
    if len(steps) != len(point) - is_ordinal and not case.model.startswith("hurdle"):
        return "rank"
    rounding = 8e-16 * (np.abs(transform) @ np.abs(estimate)).max() * np.sqrt(case.frequency.sum())
    if np.abs(differentiate(function, point, steps)).max() > 1e-6 + 1e-3 * rounding * is_ordinal:
        return "score"

    def compute_hessian_error(length: float) -> float:
        def compute_scores(points: np.ndarray) -> np.ndarray:
            return np.array([differentiate(function, x, length * steps) for x in points])

        hessian = differentiate(compute_scores, point, length * steps) * (1e3 / length) ** 2
        return np.abs(hessian + np.eye(len(steps))).max()

    # Rounding spoils short steps, and higher derivatives long ones.
    return "standard errors" if min(map(compute_hessian_error, (1, 3, 10))) > 0.02 else None


def fit_cases(model: str, cases: list[Case]) -> jaxglm.Fit:
    def pad(arrays: list[np.ndarray]) -> np.ndarray:
        return np.stack(
            [np.pad(x, [(0, MAX_ROWS - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in arrays]
        )

    family, name = MODELS[model]
    X, y = pad([x.basis @ x.mixing for x in cases]), pad([x.y for x in cases])
    designs = {name: pad([x.Z for x in cases])} if name else None
    frequency = pad([x.frequency for x in cases])
    return jaxglm.fit(X, y, family, frequency=frequency, designs=designs, small_sample=False)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.sweep.predictors", description=__doc__
    )
    parser.add_argument("--count", type=int, default=2_100, help="how many problems")
    parser.add_argument("--first", type=int, default=0, help="the index of the first problem")
    parser.add_argument("--model", default="", help="only those whose name contains this")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    cases = [generate_case(index) for index in range(args.first, args.first + args.count)]
    failures = collections.defaultdict(list)
    print(f"{'':24}" + "".join(f"{verdict:>16}" for verdict in VERDICTS))
    for model in (name for name in MODELS if args.model in name):
        selected, counts = [case for case in cases if case.model == model], collections.Counter()
        fits = fit_cases(model, selected)
        for index, case in enumerate(selected):
            fit = fits[index]
            violation = find_violation(case, fit)
            is_silent = fit.status == Status.CONVERGED
            counts[
                verdict := RIGHT if not violation else SILENTLY_WRONG if is_silent else FLAGGED
            ] += 1
            if violation:
                failures[verdict, model, violation, Status(int(fit.status)).name].append(case.index)
        print(f"{model:24}" + "".join(f"{counts[verdict]:16,}" for verdict in VERDICTS), flush=True)
    for key, indices in sorted(failures.items(), reverse=True):
        print(f"{len(indices):5} {', '.join(key)}: {' '.join(map(str, indices[:8]))}")
    return int(any(key[0] == SILENTLY_WRONG for key in failures))


if __name__ == "__main__":
    sys.exit(main())
