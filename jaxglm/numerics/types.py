"""Array types. A model has n rows, p columns and k auxiliary parameters."""

# ruff: noqa: F722, F821

from typing import TYPE_CHECKING

import jax
import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int, Shaped

# Inside the code for one model.
type Scalar = Float[jax.Array, ""]
type Flag = Bool[jax.Array, ""]
type Count = Int[jax.Array, ""]
type RowVector = Float[jax.Array, "n"]
type RowMask = Bool[jax.Array, "n"]
type RowCodes = Int[jax.Array, "n"]
type ColumnVector = Float[jax.Array, "p"]
type ColumnMask = Bool[jax.Array, "p"]
type ColumnMatrix = Float[jax.Array, "p p"]
type DesignMatrix = Float[jax.Array, "n p"]
type AuxiliaryVector = Float[jax.Array, "k"]
type AuxiliaryMask = Bool[jax.Array, "k"]
type ParameterVector = Float[jax.Array, "p+k"]
type ParameterMask = Bool[jax.Array, "p+k"]
type ParameterMatrix = Float[jax.Array, "p+k p+k"]
# Where the axes are not those of a model.
type Vector = Float[jax.Array, "size"]
type Matrix = Float[jax.Array, "rows columns"]

# Results, which lead with the batch axes and are NumPy or JAX arrays by the precision rule.
type BatchArray = Shaped[jax.Array | np.ndarray, "*batch"]
type BatchRows = Shaped[jax.Array | np.ndarray, "*batch n"]
type BatchColumns = Shaped[jax.Array | np.ndarray, "*batch p"]
type BatchMatrix = Shaped[jax.Array | np.ndarray, "*batch rows columns"]
