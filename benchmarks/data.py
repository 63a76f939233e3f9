"""Seeded regression problems. A design is an intercept and standard normal columns."""

import dataclasses
import os
from collections.abc import Collection
from typing import Any

import numpy as np
from scipy.special import expit, gamma, ndtr

import jaxglm
from benchmarks.harness import format_shape, get_estimates

WEIBULL_SHAPE = 1.7
THETA = 2.0

# The mean at `eta`, by family, under its default link.
_MEANS = {
    "gaussian": lambda eta: eta,
    "binomial": expit,
    "poisson": lambda eta: np.exp(1 + eta),
    "negative_binomial": lambda eta: np.exp(3 + eta),
    "weibull": np.exp,
}
# The mean at `eta`, by link. For bounded coefficients it is far from the boundary of its range.
_INTERIOR_MEANS = {
    "identity": lambda eta: 10 + eta,
    "log": lambda eta: np.exp(2 + eta / 2),
    "inverse": lambda eta: 1 / (1 + eta / 10),
    "logit": expit,
    "probit": lambda eta: ndtr(eta / 2),
    "cloglog": lambda eta: -np.expm1(-np.exp(eta / 2 - 0.5)),
}
# Each takes a generator, the mean and the integer prior weights.
_SAMPLERS = {
    "gaussian": lambda rng, mu, w: rng.normal(mu),
    "student_t": lambda rng, mu, w: mu + rng.standard_t(4, mu.shape),
    "binomial": lambda rng, mu, w: (
        rng.binomial(w, mu) / w if np.ndim(w) else rng.random(mu.shape) < mu
    ),
    "poisson": lambda rng, mu, w: rng.poisson(mu),
    "gamma": lambda rng, mu, w: rng.gamma(3 * w, mu / (3 * w)),
    "inverse_gaussian": lambda rng, mu, w: rng.wald(mu, 40),
    "tweedie": lambda rng, mu, w: rng.gamma(rng.poisson(np.sqrt(mu)), np.sqrt(mu)),
    "negative_binomial": lambda rng, mu, w: rng.negative_binomial(THETA, THETA / (THETA + mu)),
    "weibull": lambda rng, mu, w: (
        rng.weibull(WEIBULL_SHAPE, mu.shape) * mu / gamma(1 + 1 / WEIBULL_SHAPE)
    ),
    "beta": lambda rng, mu, w: rng.beta(30 * mu, 30 * (1 - mu)),
}


@dataclasses.dataclass(frozen=True)
class Problem:
    """`y` is (models, rows), or (rows,) for one model. `weights` and `offset` are (rows,)."""

    family: str
    link: str
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None = None
    offset: np.ndarray | None = None
    has_missing: bool = False

    @property
    def model_count(self) -> int:
        return 1 if self.y.ndim == 1 else len(self.y)

    @property
    def description(self) -> str:
        return f"{self.family}, {format_shape(self.model_count, *self.X.shape[-2:])}"

    def create_family(self) -> jaxglm.Family:
        return getattr(jaxglm.families, self.family)(link=self.link)

    def fit_jaxglm(self, family: jaxglm.Family | None = None, **options: Any) -> dict[str, Any]:
        """The estimates for `X` and `y` only, by default with the family's default link."""
        return get_estimates(jaxglm.fit(self.X, self.y, family or self.family, **options))

    def select_models(self, index: int | slice) -> "Problem":
        if self.y.ndim == 1:
            return self
        X = self.X[index] if self.X.ndim == 3 else self.X
        return dataclasses.replace(self, X=X, y=self.y[index])

    def drop_missing_rows(self) -> "Problem":
        """For one model only."""
        if not self.has_missing:
            return self
        is_present = ~np.isnan(self.y)
        arrays = {key: x[is_present] for key, x in vars(self).items() if isinstance(x, np.ndarray)}
        return dataclasses.replace(self, **arrays)

    def build_formula(self) -> tuple[str, dict[str, np.ndarray]]:
        """A formula, and the columns of its data frame."""
        terms = {f"x{j}": self.X[:, j].copy() for j in range(1, self.X.shape[1])}
        return f"y ~ {' + '.join(terms)}", {"y": self.y, **terms}


def sample_response(
    rng: np.random.Generator, family: str, mu: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    sample = _SAMPLERS[family.removeprefix("quasi_")]
    return np.ascontiguousarray(sample(rng, mu, 1 if weights is None else weights), float)


def simulate_problem(
    family: str,
    model_count: int | None,
    row_count: int,
    column_count: int,
    features: Collection[str] = (),
    link: str | None = None,
) -> Problem:
    """Coefficients differ between models, and `model_count=None` gives one model.

    `features` has any of "own-designs", "weights", "offset" (for the log link), "missing",
    "wide-means" (from 3 to 400 across models), and "interior", which bounds the coefficients so
    that every link has an interior maximum.
    """
    rng, batch_shape = np.random.default_rng(0), () if model_count is None else (model_count,)
    link = link or jaxglm.families.resolve(family).link.name
    design_batch_shape = batch_shape if "own-designs" in features else ()
    X = rng.standard_normal((*design_batch_shape, row_count, column_count))
    X[..., 0] = 1
    if "interior" in features:
        coef = rng.uniform(-1.2, 1.2, (*batch_shape, column_count))
        compute_mean = _INTERIOR_MEANS[link]
    else:
        coef = rng.standard_normal((*batch_shape, column_count)) * 0.7
        compute_mean = _MEANS[family]
    mu = compute_mean(np.einsum("...np,...p->...n", X, coef / np.sqrt(column_count)))
    if "interior" in features and family == "negative_binomial":
        mu *= 4  # larger counts identify theta in short designs
    if "wide-means" in features:
        mu *= (
            np.exp(rng.uniform(np.log(3), np.log(400), (*batch_shape, 1))) / mu.mean(-1)[..., None]
        )
    weights = rng.integers(1, 6, row_count) if "weights" in features else None
    offset = rng.normal(0, 0.3, row_count) if "offset" in features else None
    y = sample_response(rng, family, mu if offset is None else mu * np.exp(offset), weights)
    if "missing" in features:
        y[rng.random(y.shape) < 0.05] = np.nan
    weights = None if weights is None else weights.astype(float)
    return Problem(family, link, X, y, weights, offset, "missing" in features)


def simulate(
    family: str, models: int | None, rows: int, columns: int, own_designs: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The `X` and `y` of `simulate_problem`."""
    problem = simulate_problem(family, models, rows, columns, ["own-designs"] * own_designs)
    return problem.X, problem.y


def load_paired_counts(scale: float = 1) -> tuple[str, np.ndarray]:
    """The source's name, and gene counts of 4 pairs of samples, each a control and a treatment.

    `JAXGLM_BENCHMARK_COUNTS` may name a CSV file of real counts, with the genes in its first
    column. Otherwise they are simulated: about half of the genes are zero in a whole pair or arm.
    """
    if path := os.environ.get("JAXGLM_BENCHMARK_COUNTS"):
        import pandas as pd

        counts = pd.read_csv(path, index_col=0).to_numpy(float)
        return os.path.basename(path), counts[: round(len(counts) * scale)]
    rng, gene_count = np.random.default_rng(0), max(round(40_000 * scale), 8)
    level = np.minimum(rng.normal(-0.5, 6, (gene_count, 1)), rng.normal(8, 1.5, (gene_count, 1)))
    pairs = rng.normal(0, 0.3, (gene_count, 4)).repeat(2, axis=1)
    mu = np.exp(level + pairs + rng.normal(0, 0.4, (gene_count, 1)) * (np.arange(8) % 2))
    return "simulated", rng.negative_binomial(30, 30 / (30 + mu)).astype(float)
