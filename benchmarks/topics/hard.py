"""Batches with hard models: 1% of a clean batch, or most of a sparse one, as in genomics."""

from functools import partial

import numpy as np

import jaxglm
from benchmarks import rlang
from benchmarks.data import load_paired_counts, sample_response, simulate
from benchmarks.harness import Benchmark, format_shape, get_estimates

_GLMGAMPOI = """
fit <- glm_gp(y, design = X, size_factors = FALSE, offset = matrix(offset, nrow(y), ncol(y), TRUE),
              overdispersion_shrinkage = FALSE, do_cox_reid_adjustment = FALSE)
list(mean = exp(fit$Beta))
"""


def _perturb_counts(X: np.ndarray, y: np.ndarray, hard_indices: np.ndarray) -> None:
    y[hard_indices[0::3]] = 0
    y[hard_indices[1::3]] = X[:, 1] == X[:, 1].max()  # one count, at an extreme row
    y[hard_indices[2::3], 0] = 1e6


def _perturb_outcomes(X: np.ndarray, y: np.ndarray, hard_indices: np.ndarray) -> None:
    y[hard_indices[0::2]] = X[:, 1] > 0
    y[hard_indices[1::2]] = 0


def _perturb_designs(X: np.ndarray, y: np.ndarray, hard_indices: np.ndarray) -> None:
    y[hard_indices[0::3]] = X[hard_indices[0::3], :, 1] > 0
    X[hard_indices[1::3], :, 4] = X[hard_indices[1::3], :, 1] - X[hard_indices[1::3], :, 2]
    X[hard_indices[2::3], :, 3] = 1.7e9 + 3600 * X[hard_indices[2::3], :, 3]  # timestamps


def time_hard_batch(perturb, family: str, own_designs: bool, bench: Benchmark) -> None:
    shape = (20_000, 100, 5) if own_designs else (10_000, 500, 8)
    model_count = bench.scale_size(shape[0], minimum=300)
    X, y = simulate(family, model_count, *shape[1:], own_designs)
    order = np.random.default_rng(1).permutation(model_count)
    hard_indices, clean_indices = order[: model_count // 100], order[model_count // 100 :][:200]
    hard_X, hard_y = X.copy(), y.copy()
    perturb(hard_X, hard_y, hard_indices)

    def fit_batch(X: np.ndarray, y: np.ndarray) -> dict:
        fit = jaxglm.fit(X, y, family)
        return {"coef": fit.coef[clean_indices], "se": fit.se[clean_indices]}

    bench.time_jaxglm(format_shape(model_count, *shape[1:]), lambda: fit_batch(hard_X, hard_y))
    bench.time_baseline("clean batch", lambda: fit_batch(X, y), max_time_ratio=1.5)


def time_paired_genes(bench: Benchmark) -> None:
    source, counts = load_paired_counts(bench.options.scale)
    X = np.column_stack([np.ones(8), np.eye(4)[:, 1:].repeat(2, axis=0), np.arange(8) % 2])
    offset = np.log(counts.sum(0) / counts.sum(0).mean())

    def fit_genes() -> dict:
        return get_estimates(jaxglm.fit(X, counts, "negative_binomial", offset=offset))

    bench.time_jaxglm(f"negative binomial, {source}, {format_shape(*counts.shape, 5)}", fit_genes)


def time_single_cells(bench: Benchmark) -> None:
    rng, shape = np.random.default_rng(0), (bench.scale_size(2_000), 3_000, 8)
    X = np.eye(shape[2])[rng.integers(shape[2], size=shape[1])]
    coef = rng.normal(np.log(0.14), 1.5, (shape[0], 1)) + rng.normal(0, 0.5, shape[::2])
    offset = rng.normal(0, 0.3, shape[1])
    y = sample_response(rng, "negative_binomial", np.exp(coef @ X.T + offset))

    def fit_genes() -> dict:
        fit = jaxglm.fit(X, y, "negative_binomial", offset=offset)
        return {"se": fit.se, "mean": np.nan_to_num(np.exp(fit.coef))}

    bench.time_jaxglm(f"negative binomial, {format_shape(*shape)} cell types", fit_genes)
    sample = bench.scale_size(400), shape[0]
    arrays = {"X": X, "y": y[: sample[0]], "offset": offset}
    call = partial(rlang.time_script, "glmGamPoi", _GLMGAMPOI, **arrays)
    bench.time_peer("glmGamPoi, no se", call, rtol=5e-2, min_speedup=10, sample=sample)


def time_rare_variants(bench: Benchmark) -> None:
    rng, shape = np.random.default_rng(0), (bench.scale_size(4_000), 5_000)
    X, y = simulate("binomial", None, shape[1], 10)[0], rng.random(shape[1]) < 0.02
    rare, common = (rng.binomial(2, frequency, shape).astype(np.int8) for frequency in (0.002, 0.2))

    def screen_variants(variants: np.ndarray) -> dict:
        return {"n_obs": jaxglm.screen(X, y, variants, "binomial", test="wald").n_obs}

    description = f"Wald screen, 2% cases, frequency 0.002, {format_shape(*shape)} x (10 + 1)"
    bench.time_jaxglm(description, partial(screen_variants, rare))
    bench.time_baseline("common variants", partial(screen_variants, common), max_time_ratio=2)


WORKLOADS = {
    "paired-genes": time_paired_genes,
    "single-cells": time_single_cells,
    "rare-variants": time_rare_variants,
    "responses-poisson": partial(time_hard_batch, _perturb_counts, "poisson", False),
    "responses-logistic": partial(time_hard_batch, _perturb_outcomes, "binomial", False),
    "designs-logistic": partial(time_hard_batch, _perturb_designs, "binomial", True),
}
