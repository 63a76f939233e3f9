"""Drawing and assigning resampling units: rows, or groups of rows."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxglm.inference.clusters import read_codes, require_labels
from jaxglm.numerics.types import BatchRows
from jaxglm.runtime.pool import parallel_map
from jaxglm.validation.labels import Labels


def check_count(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or value < 2:
        raise ValueError(f"{name} must be a whole number, at least 2, not {value!r}")


def read_groups(
    name: str, value: Any, labels: Labels, row_count: int, compute_active: Callable[[], BatchRows]
) -> np.ndarray:
    """Each row's group, numbered from zero. A row that no model uses needs no label."""
    codes = read_codes(name, value, labels, row_count)
    if codes.ndim > 1:
        raise ValueError(
            f"{name} must have shape ({row_count},), one label per row, not {codes.shape}"
        )
    return require_labels(name, codes, compute_active)


def renumber_codes(codes: np.ndarray, row_count: int) -> np.ndarray:
    """Codes, (..., rows), padded to `row_count` and numbered from zero along the last axis."""
    padded = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, row_count - codes.shape[-1])], "edge")
    return np.apply_along_axis(lambda row: np.unique(row, return_inverse=True)[1], -1, padded)


def draw_frequencies(rng: np.random.Generator, copies: np.ndarray, n_resamples: int) -> np.ndarray:
    """How often each unit is drawn, if there are `copies` of it and as many draws as copies."""
    total = int(copies.sum())
    if copies.max() > 1:
        return rng.multinomial(total, copies / total, n_resamples)
    # Several times faster than the multinomial. No unit is ever drawn 256 times.
    counts, indices = np.zeros((n_resamples, len(copies)), np.uint8), np.flatnonzero(copies)
    columns: Any = slice(total) if copies[:total].all() else indices
    step = max(2**16 // max(total, 1), 1)
    starts = range(0, n_resamples if total else 0, step)
    # Each block has its own stream, so the draws do not depend on the number of threads.
    streams = rng.spawn(len(starts)) if len(starts) > 1 else [rng]

    def fill_block(start: int) -> None:
        block = counts[start : start + step]
        drawn = streams[start // step].integers(total, size=(len(block), total))
        drawn += total * np.arange(len(block))[:, None]
        block[:, columns] = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)

    list(parallel_map(fill_block, starts))
    return counts


def assign_folds(rng: np.random.Generator, sizes: np.ndarray, folds: int) -> np.ndarray:
    """A fold for each unit. Serpentine order, from the largest unit, balances the folds."""
    shuffled = rng.permutation(len(sizes))
    order = shuffled[np.argsort(-sizes[shuffled], kind="stable")]
    fold = np.empty(len(sizes), int)
    fold[order] = np.resize(np.r_[:folds, folds - 1 : -1 : -1], len(sizes))
    return fold
