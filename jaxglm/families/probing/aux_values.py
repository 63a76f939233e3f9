"""Values of aux at which to probe a log-likelihood: generic ones, and those that data hold."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxglm.families.density import Density
from jaxglm.families.probing import sampling
from jaxglm.families.probing.sampling import AuxRow
from jaxglm.numerics.precision import is_traced

# A censoring limit this far away never applies.
UNBOUNDED = 1e30
_GENERIC_VALUES = (1.0, 0.0, 5.0, -UNBOUNDED, UNBOUNDED, 2.0, -1.0, 0.3, 50.0)
_MAX_COMBINATION_COUNT = 160
_MAX_SAMPLE_COUNT = 16


def list_values(density: Density) -> list[float]:
    """Generic values, the integers beside each constant in the function, and the hints."""
    constants = sampling.get_constants(density)
    codes = [float(code) for c in constants for code in (c, math.ceil(c) - 1, math.floor(c) + 1)]
    hints = [value for row in density.aux_hints for _, value in row]
    return list(dict.fromkeys([*_GENERIC_VALUES, *codes, *hints]))


def list_rows(density: Density, names: tuple[str, ...]) -> list[AuxRow]:
    """Combinations of values, the most generic first, and then the density's `aux_hints`."""
    values = list_values(density)

    def iterate_combinations() -> Iterator[tuple[float, ...]]:
        for count in range(2, len(values) + 1):
            yield from itertools.product(values[:count], repeat=len(names))

    combinations = dict.fromkeys((value,) * len(names) for value in values[:3])
    for combination in iterate_combinations():
        if len(combinations) == _MAX_COMBINATION_COUNT:
            break
        combinations[combination] = None
    rows = [tuple(zip(names, entry, strict=True)) for entry in combinations]
    return rows + [row for row in density.aux_hints if tuple(dict(row)) == names]


def replace_value(row: AuxRow, name: str, value: float) -> AuxRow:
    return tuple((dict(row) | {name: value}).items())


def sample_rows(aux: Mapping[str, Any], counts: list[Any]) -> list[AuxRow]:
    """Distinct finite rows of the data, with each array's extremes; none if it is not in memory.

    A row is excluded where one of `counts`, the weights and frequencies, is zero.
    """
    names = sorted(aux)
    arrays = [*(aux[name] for name in names), *counts]
    if is_traced(arrays) or not all(map(_is_in_memory, arrays)):
        return []
    arrays = [np.asarray(array) for array in arrays]
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    size = math.prod(shape)
    extremes = [
        np.ravel_multi_index(np.unravel_index(index, array.shape), shape)
        for array in arrays[: len(names)]
        for index in (array.argmin(), array.argmax())
    ]
    indices = np.concatenate([extremes, np.linspace(0, size - 1, min(size, 1024)).astype(int)])
    index = np.unravel_index(indices, shape)
    table = np.column_stack([np.broadcast_to(array, shape)[index] for array in arrays])
    table = table[np.isfinite(table).all(1) & table[:, len(names) :].all(1), : len(names)]
    distinct = list(dict.fromkeys(map(tuple, table.astype(float).tolist())))
    return [tuple(zip(names, row, strict=True)) for row in distinct[:_MAX_SAMPLE_COUNT]]


def select_code_rows(rows: list[AuxRow]) -> list[AuxRow]:
    """For each value of an aux that has only a few, such as a status code, one row with it."""
    selected: list[AuxRow] = []
    for column in range(len(rows[0]) if rows else 0):
        by_value = {row[column]: row for row in reversed(rows)}
        if len(by_value) <= _MAX_SAMPLE_COUNT // 2:
            selected += by_value.values()
    return sorted(set(selected))


def _is_in_memory(array: Any) -> bool:
    if isinstance(array, jax.Array):
        return array.is_fully_addressable
    return isinstance(array, np.ndarray)
