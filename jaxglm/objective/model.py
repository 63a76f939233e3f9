"""The solver's input: one model's data, and the settings of the fit."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxglm.designs.base import AbstractMatrixDesign
from jaxglm.designs.dense import as_design
from jaxglm.designs.stacked import StackedDesign
from jaxglm.families import Family
from jaxglm.objective.penalty import NO_PENALTY, AbstractPenalty

# A NumPy or JAX array or a `SlicedArray`, with or without batch axes. X may also be a design.
type Data = Any


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Model:
    # With several predictors, their designs side by side.
    X: Data
    # None for rows that are only predicted.
    y: Data
    family: Family
    weights: Data | None = None
    frequency: Data | None = None
    offset: Data | None = None
    aux: dict[str, Data] = field(default_factory=dict)
    start: Data | None = None
    penalty: AbstractPenalty = NO_PENALTY
    drop_missing: bool = field(default=False, metadata={"static": True})

    @property
    def design(self) -> AbstractMatrixDesign:
        """X as an operator, for one model."""
        predictors = self.family.density.predictors
        if not predictors or isinstance(self.X, StackedDesign):
            return as_design(self.X)
        return StackedDesign(as_design(self.X), tuple(entry[1:] for entry in predictors))

    @property
    def coefficient_count(self) -> int:
        return self.family.density.coefficient_count or self.X.shape[-1]

    @property
    def batch_ndim(self) -> int:
        return len(self.X.shape) - 2 if self.y is None else self.y.ndim - 1

    def replace(self, **changes: Any) -> "Model":
        return dataclasses.replace(self, **changes)

    def get_batch_shape(self, extras: Any = ()) -> tuple[int, ...]:
        """For a batch, whose leaves all lead with its axes, as do those of `extras`."""
        if not (ndim := self.batch_ndim):
            return ()
        return np.broadcast_shapes(*{x.shape[:ndim] for x in jax.tree.leaves((self, extras))})

    def get_row_arrays(self) -> dict[str, Data]:
        """Every given array with one value per row, by its argument name."""
        arrays = {key: getattr(self, key) for key in ("y", "weights", "frequency", "offset")}
        arrays |= {f"aux[{key!r}]": value for key, value in self.aux.items()}
        return {key: value for key, value in arrays.items() if value is not None}


@dataclass(frozen=True)
class Settings:
    observed: bool = False
    max_iter: int = 200
    tol: float | None = None
    # An optax optimiser, to use in place of scoring.
    solver: Any = None
    # The keys of the fit's aux, which select the family's traits after the data are released.
    aux_names: tuple[str, ...] = ()
    # Recorded so that an unpickled fit need not probe its family to predict.
    mean_is_mu: bool = True

    def get_tolerance(self, dtype: Any) -> float:
        return self.tol or (1e-8 if dtype == np.float64 else 3e-5)

    def reset_solver_options(self) -> "Settings":
        """For refits, which should not inherit a caller's limits on iteration."""
        return Settings(self.observed, aux_names=self.aux_names, mean_is_mu=self.mean_is_mu)
