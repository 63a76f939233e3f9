"""`estimate_size_factors`: the sequencing depth of each sample, from a matrix of counts."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxglm.inference.hypotheses import check_choice
from jaxglm.validation import arrays
from jaxglm.validation.annotated import check_layer, is_anndata, read_responses
from jaxglm.validation.labels import has_labels
from jaxglm.validation.locking import PANDAS_LOCK
from jaxglm.validation.naming import format_values

_BLOCK_SIZE = 2**20
# TMM trims these fractions from each end of the log ratios, and of the mean log abundances.
_TRIMMED_FRACTIONS = 0.3, 0.05


def estimate_size_factors(
    counts: Any, method: str = "median_of_ratios", *, layer: str | None = None
) -> Any:
    """Estimate each sample's relative depth. The logarithm is the offset of a count model.

    Args:
        counts: `(genes, samples)` counts: an array in memory or on disk, a sparse matrix or a
            frame, whose text columns are labels. Or an AnnData, which has a row per sample.
        method: `"median_of_ratios"`, the median ratio to each gene's geometric mean, over the genes
            without a zero, as in DESeq2; `"tmm"`, the total times the trimmed mean of M values, as
            in edgeR; or `"total"`. The last two are scaled to a geometric mean of one.
        layer: the layer of an AnnData to use in place of its X.

    Returns:
        `(samples,)` positive factors: a pandas Series by sample for a frame or an AnnData, and
        otherwise an array.

    Raises:
        ValueError: if a count is negative or not finite, a sample has only zeros, or every gene
            has a zero under `"median_of_ratios"`.
        TypeError: if `counts` does not hold real numbers.

    >>> estimate_size_factors([[10, 40], [3, 12], [50, 200], [7, 900]]).round(6)
    array([0.5, 2. ])
    """
    method = method.lower() if isinstance(method, str) else method
    check_choice("method", method, tuple(_METHODS))
    check_layer(layer, counts, "counts")
    samples = None
    if is_anndata(counts):
        counts, samples = read_responses(counts, layer), counts.obs_names
    elif has_labels(counts) and np.ndim(counts) == 2:
        from jaxglm.validation.table import select_numeric_columns

        counts, samples = select_numeric_columns(counts)
    counts = arrays.read_numbers("counts", counts)
    if counts.ndim != 2 or not counts.size:
        raise ValueError(f"counts must have shape (genes, samples), not {counts.shape}")
    totals: Any = sum(block.sum(0) for block in _read_blocks(counts))
    if len(empty := np.flatnonzero(totals == 0)):
        names = format_values(empty if samples is None else np.asarray(samples, object)[empty])
        raise ValueError(
            f"counts has only zeros for the samples {names}; leave those out, or transpose counts "
            "if it does not have a row per gene"
        )
    factors = _METHODS[method](counts, totals)
    if samples is None:
        return factors
    import pandas as pd

    with PANDAS_LOCK:
        return pd.Series(factors, samples, name="size_factor")


def _read_blocks(counts: Any) -> Iterator[np.ndarray]:
    """Dense, validated blocks of the genes."""
    height = max(_BLOCK_SIZE // counts.shape[1], 1)
    for start in range(0, len(counts), height):
        block = np.asarray(counts[start : start + height], float)
        if not (block.min() >= 0 and block.max() < np.inf):
            row, column = np.argwhere(~((block >= 0) & (block < np.inf)))[0]
            raise ValueError(
                f"counts must be finite and not negative, but is {block[row, column]:g} for gene "
                f"{start + row} in sample {column}"
            )
        yield block


def _compute_median_ratios(counts: Any, totals: np.ndarray) -> np.ndarray:
    logs = np.log(np.concatenate([block[block.all(1)] for block in _read_blocks(counts)]))
    if not len(logs):
        raise ValueError(
            "every gene has a zero in some sample, so no median of ratios exists; use "
            'method="total" or "tmm"'
        )
    logs -= logs.mean(1, keepdims=True)
    return np.exp(np.median(logs, 0, overwrite_input=True))


def _scale_totals(counts: Any, totals: np.ndarray) -> np.ndarray:
    return totals / np.exp(np.log(totals).mean())


def _compute_tmm(counts: Any, totals: np.ndarray) -> np.ndarray:
    """The method of Robinson and Oshlack (2010), which holds only the nonzero counts in memory."""
    from scipy import sparse

    blocks = [sparse.csr_array(block[block.any(1)]) for block in _read_blocks(counts)]
    matrix = sparse.vstack(blocks, "csc")

    def read_sample(index: int) -> np.ndarray:
        column, stored = np.zeros(matrix.shape[0]), slice(*matrix.indptr[index : index + 2])
        column[matrix.indices[stored]] = matrix.data[stored]
        return column

    indices = range(len(totals))
    quartiles = np.array([np.quantile(read_sample(i), 0.75) for i in indices]) / totals
    # The reference is the most typical sample or, in very sparse counts, the richest.
    closeness = -abs(quartiles - quartiles.mean()) if np.median(quartiles) else matrix.sqrt().sum(0)
    reference = read_sample(closeness.argmax())
    ratios = [_compute_trimmed_ratio(np.stack([read_sample(i), reference])) for i in indices]
    return _scale_totals(counts, totals * ratios)


def _compute_trimmed_ratio(pair: np.ndarray) -> float:
    """The typical ratio of a gene's share of the first sample to its share of the second."""
    totals, pair = pair.sum(1, keepdims=True), pair[:, pair.all(0)]
    shares = pair / totals
    log_ratio, log_abundance = np.log2(shares[0] / shares[1]), np.log2(shares).mean(0)
    variance = (1 / pair - 1 / totals).sum(0)
    is_retained = variance > 0
    for values, fraction in zip((log_ratio, log_abundance), _TRIMMED_FRACTIONS, strict=True):
        _, index, tie_counts = np.unique(values, return_inverse=True, return_counts=True)
        ranks = (tie_counts.cumsum() - (tie_counts - 1) / 2)[index]
        trimmed_count = int(len(values) * fraction)
        is_retained &= (ranks >= trimmed_count + 1) & (ranks <= len(values) - trimmed_count)
    return (
        2 ** np.average(log_ratio[is_retained], weights=1 / variance[is_retained])
        if is_retained.any()
        else 1
    )


_METHODS: dict[str, Callable[[Any, np.ndarray], np.ndarray]] = {
    "median_of_ratios": _compute_median_ratios,
    "tmm": _compute_tmm,
    "total": _scale_totals,
}
