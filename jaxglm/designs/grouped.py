"""The dummy columns of absorbed factors, held on the host as a level code per row and factor."""

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

# With this many levels, reading them in a random order misses the processor's cache.
_MIN_SORTED_LEVELS = 2**15


class Pruning(NamedTuple):
    # For each row, whether it is left, and whether it was removed as a singleton.
    is_kept: np.ndarray
    is_singleton: np.ndarray
    # For each level, the sign of its effect if that is infinite, else zero.
    level_signs: np.ndarray


class Partition(NamedTuple):
    """The levels of the largest factor, and the rest, as blocks of D'D."""

    first: slice
    rest: np.ndarray
    # Each other factor's levels among `rest`.
    factor_slices: list[slice]
    # The block between the two, and that within the rest, without its diagonal.
    table: sparse.coo_array
    within: sparse.coo_array


def build_indicator(codes: np.ndarray, count: int, weight: np.ndarray) -> sparse.csc_array:
    """The (count, n) matrix that sums the weighted rows with each code."""
    pointers = np.arange(len(codes) + 1, dtype=codes.dtype)
    return sparse.csc_array((weight, codes, pointers), (count, len(codes)))


def replace_entries(pattern: Any, weight: np.ndarray) -> Any:
    """A sparse matrix whose entries run over the rows, any number of times, with new values."""
    # SciPy's constructors would check every index again.
    matrix, repeat_count = copy.copy(pattern), len(pattern.data) // len(weight)
    matrix.data = weight if repeat_count == 1 else np.tile(weight, repeat_count)
    return matrix


def _tabulate(pairs: list[Any], *shape: int) -> sparse.coo_array:
    """An entry for each row of each pair of codes. Entries in one cell add."""
    indices = np.hstack(pairs).astype(np.int32) if pairs else np.zeros((2, 0), np.int32)
    return sparse.coo_array((np.ones(indices.shape[1]), tuple(indices)), shape)


def _list_slices(sizes: Sequence[int]) -> list[slice]:
    return list(
        itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0)))
    )


class GroupedDesign:
    """D, with a column for each level. Vectors of levels hold the factors one after another."""

    def __init__(self, codes: Sequence[np.ndarray], sizes: Sequence[int]) -> None:
        self.codes, self.sizes = [np.asarray(x, np.intp) for x in codes], list(sizes)
        self.level_count = sum(sizes)
        self.slices = _list_slices(sizes)

    def select_rows(self, rows: np.ndarray) -> "GroupedDesign":
        return GroupedDesign([codes[rows] for codes in self.codes], self.sizes)

    @functools.cached_property
    def sorting(self) -> tuple[np.ndarray, "GroupedDesign"] | None:
        """The order of the rows by the largest factor, and the design in it; None if no faster."""
        codes = self.codes[int(np.argmax(self.sizes))]
        if max(self.sizes) < _MIN_SORTED_LEVELS or (codes[1:] >= codes[:-1]).all():
            return None
        # The conversion is a counting sort.
        order = build_indicator(codes, max(self.sizes), np.ones(len(codes), bool)).tocsr().indices
        return order, self.select_rows(order)

    def matvec(self, effects: np.ndarray, rows: slice = slice(None)) -> np.ndarray:
        """D effects, for `(levels, ...)` effects."""
        pairs = zip(self.slices, self.codes, strict=True)
        parts = (effects[levels].take(codes[rows], 0) for levels, codes in pairs)
        return functools.reduce(np.ndarray.__iadd__, parts)

    def rmatvec(self, rows: np.ndarray) -> np.ndarray:
        """D' rows."""
        pairs = zip(self.codes, self.sizes, strict=True)
        return np.concatenate([np.bincount(codes, rows, size) for codes, size in pairs])

    def cross_gram(self, matrix: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """D' diag(weight) matrix."""
        return np.concatenate([replace_entries(x, weight) @ matrix for x in self._indicators])

    @functools.cached_property
    def _indicators(self) -> list[sparse.csc_array]:
        ones = np.ones(len(self.codes[0]))
        return [build_indicator(*pair, ones) for pair in zip(self.codes, self.sizes, strict=True)]

    @functools.cached_property
    def partition(self) -> "Partition":
        largest = int(np.argmax(self.sizes))
        sizes = self.sizes[:largest] + self.sizes[largest + 1 :]
        codes = self.codes[:largest] + self.codes[largest + 1 :]
        slices = _list_slices(sizes)
        codes = [x + levels.start for x, levels in zip(codes, slices, strict=True)]
        table = _tabulate(
            [(self.codes[largest], x) for x in codes], self.sizes[largest], sum(sizes)
        )
        within = _tabulate(list(itertools.permutations(codes, 2)), sum(sizes), sum(sizes))
        rest = np.delete(np.arange(self.level_count), self.slices[largest])
        return Partition(self.slices[largest], rest, slices, table, within)

    @functools.cached_property
    def row_counts(self) -> np.ndarray:
        return self.rmatvec(np.ones(len(self.codes[0])))

    def find_components(self, first: int, second: int, mask: np.ndarray) -> list[np.ndarray]:
        """The connected component of each level of two factors, which the rows of `mask` join."""
        size, other_size = self.sizes[first], self.sizes[second]
        if size < other_size:
            return self.find_components(second, first, mask)[::-1]
        # Each level of the larger factor is merged into one neighbour, which leaves a small graph.
        codes, other_codes = self.codes[first][mask], self.codes[second][mask]
        neighbours = np.full(size, other_size)
        neighbours[codes] = other_codes
        edges = neighbours[codes], other_codes
        graph = sparse.coo_array((np.ones(len(codes), bool), edges), (other_size + 1,) * 2)
        if other_size**2 < len(codes):
            graph = sparse.coo_array(graph.toarray())
        labels = csgraph.connected_components(graph, directed=False)[1]
        return [labels[neighbours], labels[:-1]]

    def prune_rows(
        self, mask: np.ndarray, row_signs: np.ndarray, is_unique: np.ndarray | None
    ) -> Pruning:
        """Repeatedly remove each group whose rows all have one nonzero sign, and singletons.

        A singleton is a row that `is_unique` and is alone in its group. None keeps singletons.
        """
        is_kept, is_singleton = mask.copy(), np.zeros_like(mask)
        level_signs = np.zeros(self.level_count)
        counts, totals = self.rmatvec(mask), self.rmatvec(row_signs * mask)
        kept_count = None
        while kept_count != (kept_count := counts.sum()):
            for codes, levels in zip(self.codes, self.slices, strict=True):
                is_uniform = (np.abs(totals[levels]) == counts[levels]) & (counts[levels] > 0)
                is_removable = is_uniform | (counts[levels] == 1) & (is_unique is not None)
                if not is_removable.any():
                    continue
                level_signs[levels] += np.sign(totals[levels]) * is_uniform
                rows = np.flatnonzero(is_removable[codes] & is_kept)
                if is_unique is not None:
                    rows = rows[is_uniform[codes[rows]] | is_unique[rows]]
                is_kept[rows], is_singleton[rows] = False, ~is_uniform[codes[rows]]
                removed = self.select_rows(rows)
                counts -= removed.row_counts
                totals -= removed.rmatvec(row_signs[rows])
        return Pruning(is_kept, is_singleton, level_signs)
