"""Type I error rates of the score and saddlepoint tests on null variants."""

import argparse
import warnings

import numpy as np
from scipy import optimize, special, stats

import jaxglm

_LEVELS = np.array([0.05, 1e-3, 1e-4])
_CHUNK_BYTES = 50_000_000


def simulate_response(
    rng: np.random.Generator, row_count: int, case_fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """An intercept, a normal and a binary covariate, and a response that depends on both."""
    normal, binary = rng.standard_normal(row_count), rng.integers(2, size=row_count)
    eta = 0.5 * normal + 0.5 * binary
    intercept = optimize.brentq(lambda b: special.expit(b + eta).mean() - case_fraction, -30, 30)
    y = rng.random(row_count) < special.expit(intercept + eta)
    return np.column_stack([np.ones(row_count), normal, binary]), y.astype(float)


def simulate_genotypes(
    rng: np.random.Generator, variant_count: int, row_count: int, allele_frequency: float
) -> np.ndarray:
    """Independent binomial(2, allele_frequency) values, drawn as indices of the minor alleles."""
    genotypes = np.zeros(variant_count * row_count, np.int8)
    for _ in range(2):
        allele_count = rng.binomial(genotypes.size, allele_frequency)
        genotypes[rng.choice(genotypes.size, allele_count, replace=False, shuffle=False)] += 1
    return genotypes.reshape(variant_count, row_count)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibration", description=__doc__)
    parser.add_argument("--variants", type=int, default=1_000_000)
    parser.add_argument("--rows", type=int, default=5_000)
    parser.add_argument("--case-fraction", type=float, default=0.02)
    parser.add_argument("--allele-frequency", type=float, default=0.002)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rng, chunk_size = np.random.default_rng(args.seed), max(_CHUNK_BYTES // args.rows, 1)
    p_values: dict[str, list[np.ndarray]] = {"score": [], "saddlepoint": []}
    for first in range(0, args.variants, chunk_size):
        # Each chunk has its own response, so the rates do not depend on one number of cases.
        X, y = simulate_response(rng, args.rows, args.case_fraction)
        variant_count = min(chunk_size, args.variants - first)
        genotypes = simulate_genotypes(rng, variant_count, args.rows, args.allele_frequency)
        with warnings.catch_warnings(action="ignore", category=jaxglm.FitWarning):
            result = jaxglm.screen(X, y, genotypes, "binomial", estimates=False, progress=False)
        # Variants without a minor allele have no test.
        is_tested = genotypes.any(1)
        p_values["score"].append(stats.chi2.sf(result.statistic[is_tested], 1))
        p_values["saddlepoint"].append(result.p_value[is_tested])

    print("| Test | Level | Rejections | Rate / level | 95% interval |\n|---|---|---|---|---|")
    for test, chunks in p_values.items():
        p_value = np.concatenate(chunks)
        for level in _LEVELS:
            count, expected = int((p_value <= level).sum()), level * len(p_value)
            lower, upper = np.array(stats.binomtest(count, len(p_value)).proportion_ci()) / level
            ratios = f"{count / expected:.2f} | {lower:.2f} to {upper:.2f}"
            print(f"| {test} | {level:g} | {count:,} | {ratios} |")
    print(f"\n{len(p_value):,} variants tested; {np.isnan(p_value).sum():,} p-values are NaN.")


if __name__ == "__main__":
    main()
