"""Small problems with ill-conditioned designs and extreme responses, seeded by their index."""

import dataclasses

import numpy as np

from benchmarks.data import Problem, sample_response

MAX_ROWS = 64
MODELS = [
    ("binomial", "logit"),
    ("binomial", "probit"),
    ("binomial", "cloglog"),
    ("binomial", "log"),
    ("poisson", "log"),
    ("poisson", "identity"),
    ("gamma", "log"),
    ("gamma", "inverse"),
    ("gaussian", "identity"),
]
TRAIT_PROBABILITY = 0.2
DESIGN_TRAITS = ["aliased", "collinear", "leverage", "rare-level", "scaled", "ties", "timestamp"]
_RESPONSE_TRAITS = ["offset", "outlier", "response-scale", "strong", "weights"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepProblem(Problem):
    """X is exactly `basis @ mixing`, so results can be verified in the well-conditioned basis."""

    index: int
    traits: tuple[str, ...]
    basis: np.ndarray
    mixing: np.ndarray

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    def __str__(self) -> str:
        size = " x ".join(map(str, self.X.shape))
        return f"problem {self.index}: {self.family}({self.link}), {size}, {' '.join(self.traits)}"


def generate_problem(index: int) -> SweepProblem:
    rng = np.random.default_rng(index)
    family, link = MODELS[index % len(MODELS)]
    names = DESIGN_TRAITS + _RESPONSE_TRAITS
    traits = tuple(name for name in names if rng.random() < TRAIT_PROBABILITY)
    column_count = int(rng.choice([3, 5]))
    rank = column_count - ("aliased" in traits)
    row_count = int(np.exp(rng.uniform(np.log(column_count + 3), np.log(MAX_ROWS + 1))))
    basis = sample_basis(rng, row_count, rank, traits)

    eta = np.clip(basis, -4, 4) @ rng.normal(size=rank) * (3 if "strong" in traits else 0.6)
    y = _sample_extreme_response(rng, family, np.clip(eta, -12, 12), traits)
    weights, offset = np.ones(row_count), np.zeros(row_count)
    if "weights" in traits:
        weights = np.ceil(10 ** rng.uniform(-1, 3, row_count))
    if "offset" in traits and link != "inverse":  # there an offset can exceed 1 / y by 1e12
        offset = rng.normal(size=row_count) / 2 + rng.choice([0, -300, 300])
    mixing = sample_mixing(rng, rank, traits)
    fields = {"index": index, "traits": traits, "basis": basis, "mixing": mixing}
    return SweepProblem(family, link, basis @ mixing, y, weights, offset, **fields)


def sample_basis(rng: np.random.Generator, row_count: int, rank: int, traits: tuple) -> np.ndarray:
    resolution = 1 if "ties" in traits else 64
    while True:
        basis = np.round(rng.normal(size=(row_count, rank)) * resolution) / resolution
        basis[:, 0] = 1
        if "leverage" in traits:
            basis[0, 1] = rng.choice([-1, 1]) * 2.0 ** rng.integers(4, 9)
        if "rare-level" in traits:
            basis[:, -1] = rng.permutation(row_count) < rng.integers(1, 4)
        if np.linalg.matrix_rank(basis) == rank:
            return basis


def sample_mixing(rng: np.random.Generator, rank: int, traits: tuple) -> np.ndarray:
    """Powers of two and small integers only, so that the product with the basis is exact."""
    mixing = np.eye(rank)
    if "collinear" in traits:
        mixing[-2:, -1] = 1, 2.0 ** -rng.integers(8, 20)
    if "aliased" in traits:
        mixing = np.column_stack([mixing, rng.integers(-2, 3, rank)])
    if "timestamp" in traits and not ("collinear" in traits and rank == 2):
        mixing[:, 1] *= 4096
        mixing[0, 1] += 1_700_000_000
    if "scaled" in traits:
        mixing[:, 1:] *= 2.0 ** rng.integers(-30, 31, mixing.shape[1] - 1)
    return mixing


def _sample_extreme_response(
    rng: np.random.Generator, family: str, eta: np.ndarray, traits: tuple
) -> np.ndarray:
    is_rescaled = "response-scale" in traits
    if family == "binomial":
        y = (rng.logistic(size=len(eta)) < eta - 2 * is_rescaled).astype(float)
    elif family == "poisson":
        y = sample_response(
            rng, family, np.exp(eta) * (rng.choice([0.1, 1e4]) if is_rescaled else 1)
        )
    else:
        y = rng.gamma(rng.choice([0.7, 5]), np.exp(eta)) if family == "gamma" else rng.normal(eta)
        y *= rng.choice([1e-9, 1e12]) if is_rescaled else 1
    if "outlier" in traits:
        y[-1] = 1 - y[-1] if family == "binomial" else 100 * np.abs(y).max()
    return y
