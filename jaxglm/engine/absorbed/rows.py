"""One model's row derivatives on the host. Fixed block sizes let panels share compiled code."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.numerics.types import AuxiliaryVector, Flag, RowVector
from jaxglm.objective.model import Model
from jaxglm.objective.problem import Problem, RowInformation, get_initial_auxiliary_eta
from jaxglm.objective.quadratic import RowTerms, compute_row_terms
from jaxglm.runtime.executables import jit_on_host
from jaxglm.runtime.memory import allocate_aligned
from jaxglm.solvers.parameter_limits import jump_to_limits
from jaxglm.solvers.scoring_iteration import compute_final_information
from jaxglm.solvers.separation import find_divergence_signs

_BLOCK_SIZES = 2**8, 2**11, 2**14, 2**16


class RowStart(NamedTuple):
    default_eta: np.ndarray
    # As from `find_divergence_signs`.
    signs: np.ndarray
    # Where a row with a sign has reached its limit.
    limit_eta: np.ndarray
    auxiliary_eta: np.ndarray
    is_valid: bool
    # Whether `auxiliary_eta` stays as it is.
    is_held: bool = False


# Each of these returns the arrays with a last axis of rows, and then the sums over the rows.
@jit_on_host(0)
def _compute_start(block: Model) -> Any:
    problem = Problem(block)
    eta, signs = problem.compute_default_eta(), problem.mask_rows(find_divergence_signs(problem))
    distance = problem.traits.eta_domain.saturation_eta + jnp.maximum(signs * eta, 0)
    rows = eta, signs, jnp.where(signs == 0, eta, signs * distance)
    is_invalid = ~problem.is_valid() & problem.active.any()
    initial = get_initial_auxiliary_eta(block.family, problem.dtype)
    return rows, (is_invalid.astype(int), initial, jnp.ones(()))


@jit_on_host(0)
def _compute_terms(
    block: Model, eta: RowVector, auxiliary_eta: AuxiliaryVector, is_near: Flag
) -> Any:
    problem = Problem(block)
    terms = compute_row_terms(problem, eta, auxiliary_eta, is_near, jnp.array(False))
    weight, cross, auxiliary = terms.information[:3]
    # The value costs each row its constant terms, and a concave line search does not need it.
    value = jnp.zeros(()) if problem.is_concave else terms.value
    return (terms.score, weight, cross), (value, terms.auxiliary_score, auxiliary, terms.pearson)


@jit_on_host(2)
def _compute_information(
    observed: bool, is_exact: bool, block: Model, eta: RowVector, auxiliary_eta: AuxiliaryVector
) -> Any:
    compute = Problem.compute_information if is_exact else compute_final_information
    problem = Problem(block)
    weight, cross, auxiliary = compute(problem, eta, auxiliary_eta, observed)[:3]
    rows = problem.mask_rows(weight), problem.mask_rows(cross)
    return rows, (jnp.where(problem.active.any(), auxiliary, 0),)


@jit_on_host(0)
def _compute_auxiliary_scores(block: Model, eta: RowVector, auxiliary_eta: AuxiliaryVector) -> Any:
    problem = Problem(block)
    scores = jnp.array(problem.compute_row_gradients(eta, auxiliary_eta)[1:])
    return (problem.effective_weight * scores,), ()


@jit_on_host(0)
def _compute_logliks(block: Model, eta: RowVector, auxiliary_eta: AuxiliaryVector) -> Any:
    problem = Problem(block)
    rows = problem.map_rows(problem.density.evaluate_at_eta, eta, auxiliary_eta)
    return (problem.effective_weight * rows,), ()


@jit_on_host(0)
def _jump_to_limits(block: Model, *arguments: Any) -> Any:
    return jump_to_limits(Problem(block), *arguments)


def _pad(values: np.ndarray, size: int) -> np.ndarray:
    padded = allocate_aligned((size,), values.dtype)
    padded[: len(values)], padded[len(values) :] = values, 0
    return padded


class RowBlocks:
    """The rows of `mask`. Every `eta` includes the offset, and other rows give zeros.

    A row that `is_auxiliary` adds only to the value, and to the auxiliary parameters' own terms.
    """

    def __init__(self, model: Model, mask: np.ndarray, is_auxiliary: Any = None) -> None:
        self.mask, self.family = mask, model.family
        self.is_auxiliary = np.zeros_like(mask) if is_auxiliary is None else is_auxiliary
        self.traits = model.family.get_traits(model.aux)
        # As for `Problem`: the weights of `compute_terms` are then the information.
        self.is_concave = self.traits.is_canonical and not self.traits.auxiliary_names
        frequency = 1.0 if model.frequency is None else model.frequency
        self.frequency = np.where(mask | self.is_auxiliary, frequency, 0)
        weights = 1 if model.weights is None else model.weights
        self.effective_weight = np.where(mask, self.frequency * weights, 0)
        self._rows = Model(None, model.y, None, model.weights, self.frequency, aux=model.aux)  # type: ignore[arg-type]
        self._size = next((x for x in _BLOCK_SIZES if len(mask) <= 2 * x), _BLOCK_SIZES[-1])
        self._slices = [slice(i, i + self._size) for i in range(0, len(mask), self._size)]
        self._blocks = [self._select_block(rows, self._size) for rows in self._slices]

    def _select_block(self, rows: slice, size: int) -> Model:
        return jax.tree.map(lambda x: _pad(x[rows], size), self._rows).replace(family=self.family)

    def _map(self, call: Callable[[Model, slice], Any]) -> tuple[list[Any], list[Any]]:
        results = jax.tree.map(np.asarray, list(map(call, self._blocks, self._slices)))
        rows, sums = (zip(*parts, strict=True) for parts in zip(*results, strict=True))
        joined = (np.concatenate(x, -1) if len(x) > 1 else x[0] for x in rows)
        return [x[..., : len(self.mask)] for x in joined], list(map(sum, sums))

    def _map_at(self, kernel: Callable[..., Any], eta: np.ndarray, *rest: Any) -> Any:
        return self._map(lambda block, rows: kernel(block, _pad(eta[rows], self._size), *rest))

    def _build_information(self, weight: Any, cross: Any, auxiliary: Any) -> RowInformation:
        return RowInformation(self._mask_auxiliary(weight), self._mask_auxiliary(cross), auxiliary)

    def _mask_auxiliary(self, rows: np.ndarray) -> Any:
        return np.where(self.mask, rows, 0) if self.is_auxiliary.any() else rows

    def compute_start(self) -> RowStart:
        rows, (invalid_count, initial, block_count) = self._map(lambda x, _: _compute_start(x))
        return RowStart(rows[0], rows[1], rows[2], initial / block_count, not invalid_count)

    def compute_terms(self, eta: Any, auxiliary_eta: Any, is_near: bool) -> Any:
        """`RowTerms` of NumPy arrays."""
        rows, sums = self._map_at(_compute_terms, eta, auxiliary_eta, np.bool(is_near))
        information = self._build_information(rows[1], rows[2], sums[2])
        return RowTerms(sums[0], self._mask_auxiliary(rows[0]), sums[1], information, sums[3])

    def compute_information(self, eta: Any, auxiliary_eta: Any, observed: bool) -> Any:
        """The `RowInformation` for the covariance: interpolated where that is accurate."""
        for is_exact in (False, True):
            kernel = functools.partial(_compute_information, observed, is_exact)
            rows, sums = self._map_at(kernel, eta, auxiliary_eta)
            if np.isfinite(rows[0].sum()):
                break
        return self._build_information(*rows, *sums)

    def compute_auxiliary_scores(self, eta: Any, auxiliary_eta: Any) -> np.ndarray:
        """(k, n): the terms of `auxiliary_score`."""
        return self._map_at(_compute_auxiliary_scores, eta, auxiliary_eta)[0][0]

    def compute_logliks(self, eta: np.ndarray, auxiliary_eta: np.ndarray) -> np.ndarray:
        return self._map_at(_compute_logliks, eta, auxiliary_eta)[0][0]

    def jump_to_limits(self, eta: np.ndarray, *arguments: Any) -> tuple[np.ndarray, np.ndarray]:
        size = max(1 << (len(eta) - 1).bit_length(), _BLOCK_SIZES[0])
        block = self._select_block(slice(None), size)
        return jax.device_get(_jump_to_limits(block, _pad(eta, size), *arguments))
