"""One model's predictions or slopes, averaged over groups of rows, with their Jacobian.

Autodiff differentiates each row in its linear predictors. The chain rule through the design is a
sum over each group's rows, so the cost does not grow with the number of groups.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxglm.designs.base import AbstractMatrixDesign
from jaxglm.designs.dense import as_design
from jaxglm.families.probing.traits import Traits
from jaxglm.inference.coefficient_index import locate_coefficients
from jaxglm.inference.fitted import stop_gradient_if_failed
from jaxglm.inference.prediction import map_mean
from jaxglm.inference.rows import resize_rows
from jaxglm.links import Link
from jaxglm.numerics.control import materialize
from jaxglm.numerics.types import (
    BatchArray,
    ColumnMask,
    ColumnVector,
    Matrix,
    RowCodes,
    RowVector,
    Vector,
)
from jaxglm.objective.model import Model
from jaxglm.objective.problem import Problem
from jaxglm.objective.solution import Solution


class ColumnChange(NamedTuple):
    """The new design is `X * keep + constant`, plus `RowChange.X` in the columns `index`."""

    keep: Any
    constant: Any
    index: Any = None


class RowChange(NamedTuple):
    """The part of a change that has a value for each row."""

    # (n, len(index)), as an array or a design.
    X: Any = None
    # Added to the offset.
    offset: Any = None


class Change(NamedTuple):
    """Counterfactual rows. For their derivative in a variable, `keep` is zero."""

    columns: ColumnChange
    rows: RowChange = RowChange()


class Averages(NamedTuple):
    """`value` is (..., groups, outputs), and `jacobian` has one more axis for the parameters."""

    value: BatchArray
    jacobian: BatchArray


class InputMeans(NamedTuple):
    X: BatchArray
    max_abs: BatchArray
    offset: BatchArray | None
    aux: dict[str, BatchArray]
    extra: BatchArray


class Quantity(NamedTuple):
    """What is averaged. It has an output for each class, or else one."""

    # For E[y] or the probabilities of classes.
    traits: Traits | None
    # Otherwise the predictor of each output, and their link.
    predictors: tuple[int, ...]
    link: Link | None


def _pad_rows(values: Any, model: Model) -> jax.Array:
    resize = functools.partial(resize_rows, row_count=as_design(model.X).shape[0])
    return jax.vmap(resize, -1, -1)(values.reshape(len(values), -1))


def _get_row_weights(model: Model, uses_prior_weights: bool) -> RowVector:
    """Zero for excluded rows. New rows, which have no y, are excluded if an input is missing."""
    if model.y is not None:
        problem = Problem(model)
        return problem.effective_weight if uses_prior_weights else problem.frequency
    is_known = model.design.find_nonfinite_rows() == 0
    for values in model.get_row_arrays().values():
        is_known &= ~jnp.isnan(values)
    frequency = 1 if model.frequency is None else model.frequency
    return (is_known * frequency).astype(model.design.dtype)


def average_inputs(model: Model, _: Solution, extra: Matrix | None) -> InputMeans:
    """The mean of each input over the rows in use, and of each column of `extra`."""
    weight = _get_row_weights(model, uses_prior_weights=False)
    is_used, weight = weight != 0, weight / weight.sum()
    extra = jnp.zeros((len(weight), 0)) if extra is None else _pad_rows(extra, model)
    others = jax.tree.map(
        lambda x: jnp.where(is_used, x.T.astype(weight.dtype), 0) @ weight,
        (model.offset, model.aux, extra),
    )
    X = as_design(model.X).mask_rows(is_used)
    return InputMeans(weight @ X, X.compute_column_max_abs(), *others)


def find_constant_columns(model: Model) -> ColumnMask:
    return as_design(model.X).find_constant_columns(_get_row_weights(model, False) != 0)


class _ChangedDesign:
    """The design after a `Change`, without a copy of its unchanged columns."""

    def __init__(self, model: Model, weight: RowVector, change: Change, X: Any) -> None:
        """`X` is None if no column is kept."""
        (keep, constant, self.index), (block, offset) = change
        self.X, self.row_count, dtype = X, len(weight), weight.dtype
        self.keep, self.constant = keep.astype(dtype), constant.astype(dtype)
        self.offset = 0 if offset is None else _pad_rows(offset, model)[:, 0].astype(dtype)
        if block is not None and not isinstance(block, AbstractMatrixDesign):
            block = as_design(_pad_rows(block, model).astype(dtype))
        self.block = None if block is None else block.mask_rows(weight != 0)

    def compute_etas(self, coefs: Matrix) -> Matrix:
        """A row for each predictor. The offset is the first's."""
        return jax.vmap(self._matvec)(coefs).at[0].add(self.offset)

    def _matvec(self, coef: ColumnVector) -> RowVector:
        eta = jnp.full(self.row_count, self.constant @ coef)
        if self.X is not None:
            eta += self.X @ (self.keep * coef)
        if self.block is not None:
            eta += self.block @ coef[self.index]
        if self.block is not None and not self.block.is_dense:
            eta += self.block.find_nonfinite_rows()
        return eta

    def sum_groups(self, rows: RowVector, codes: RowCodes | None, count: int) -> Matrix:
        def sum_design(X: Any) -> Matrix:
            return (rows @ X)[None] if codes is None else X.sum_groups(rows, codes, count)

        sums = _sum_groups(rows, codes, count)[:, None] * self.constant
        if self.X is not None:
            sums += self.keep * sum_design(self.X)
        return sums if self.block is None else sums.at[:, self.index].add(sum_design(self.block))


def _sum_groups(rows: jax.Array, codes: RowCodes | None, count: int) -> jax.Array:
    return rows.sum(0)[None] if codes is None else jax.ops.segment_sum(rows, codes, count)


def average_rows(
    model: Model,
    solution: Solution,
    rows: tuple[RowCodes | None, RowChange, RowChange | None],
    columns: ColumnChange,
    tangent_columns: ColumnChange | None,
    *,
    quantity: Quantity,
    group_count: int,
    is_gradient: bool = False,
    has_row_gradients: bool = False,
) -> Averages:
    """The average quantity, or its derivative along a tangent, or in each eta if `is_gradient`.

    `rows` has each row's group or -1, its change and its tangent. With `has_row_gradients`, the
    Jacobian ends with the derivative in each row's offset.
    """
    (codes, row_change, row_tangent), weight = rows, _get_row_weights(model, True)
    if codes is not None:
        codes = _pad_rows(codes, model)[:, 0]
        weight, codes = jnp.where(codes < 0, 0, weight), jnp.maximum(codes, 0)
    is_used, coef = weight != 0, stop_gradient_if_failed(solution, jnp.nan_to_num(solution.coef))
    X = as_design(model.X).mask_rows(is_used)
    designs = [_ChangedDesign(model, weight, Change(columns, row_change), X)]
    if tangent_columns is not None and row_tangent is not None:
        designs.append(_ChangedDesign(model, weight, Change(tangent_columns, row_tangent), None))
    positions = locate_coefficients(model.family, X.shape[1])
    count = int(positions[0][-1]) + 1
    coefs = jnp.zeros((count, X.shape[1]), coef.dtype).at[positions].set(coef)
    etas, *tangents = (design.compute_etas(coefs) for design in designs)
    etas = jnp.where(is_used, etas if model.offset is None else etas.at[0].add(model.offset), 0.5)
    tangents = [jnp.where(is_used, tangent, 0).T for tangent in tangents]
    terms = _differentiate_rows(model, solution, quantity, etas, tangents, is_gradient)
    terms = materialize(jnp.where(is_used, weight * terms, 0))
    end = 1 + count + len(solution.auxiliary_eta)

    def sum_output(terms: Matrix) -> Averages:
        sums, jacobian = _sum_groups(terms[:end].T, codes, group_count), jnp.zeros(())
        for design, rows in zip(designs, (terms[1 : 1 + count], terms[end:]), strict=False):
            sum_rows = functools.partial(design.sum_groups, codes=codes, count=group_count)
            jacobian += jax.vmap(sum_rows, out_axes=1)(rows)[:, *positions]
        parts = [jacobian, sums[:, 1 + count :]]
        if has_row_gradients:
            is_member = jnp.arange(group_count)[:, None] == (0 if codes is None else codes)
            parts.append(is_member * terms[1])
        return Averages(sums[:, 0], jnp.hstack(parts))

    value, jacobian = jax.vmap(sum_output, out_axes=1)(terms)
    total = _sum_groups(weight, codes, group_count)[:, None]
    return Averages(value / total, jacobian / total[..., None])


def _differentiate_rows(
    model: Model,
    solution: Solution,
    quantity: Quantity,
    etas: Matrix,
    tangents: list[Matrix],
    is_gradient: bool,
) -> jax.Array:
    """(outputs, terms, n): a value, then its derivatives in etas, `auxiliary_eta` and a tangent."""
    count, row_count = etas.shape

    def differentiate(predict: Callable[[Vector], Any]) -> Callable[..., Any]:
        def compute_outputs(point: Vector, *tangent: Vector) -> Vector:
            if not (tangent or is_gradient):
                return jnp.ravel(predict(point))
            gradient = jnp.atleast_2d(jax.jacfwd(predict)(point))[:, :count]
            return gradient.ravel() if is_gradient else (gradient * tangent[0]).sum(-1)

        jacobian = jax.jacfwd(compute_outputs, tuple(range(1 + len(tangents))))
        return lambda *args: jnp.column_stack([compute_outputs(*args), *jacobian(*args)])

    def predict_row(point: Vector) -> Vector:
        eta = jnp.stack([point[index] for index in quantity.predictors])
        return eta if quantity.link is None else jax.vmap(quantity.link.inverse)(eta)

    if quantity.traits is None:
        auxiliary_etas = solution.auxiliary_eta[:, None] + jnp.zeros(row_count, etas.dtype)
        points = jnp.vstack([etas, auxiliary_etas]).T
        return jax.vmap(differentiate(predict_row), out_axes=-1)(points, *tangents)
    # `map_mean` puts the rows last, so it takes one array for each term.
    terms = map_mean(
        lambda mean: lambda *args: [list(x) for x in differentiate(mean)(*args)],
        model, solution, quantity.traits, etas, *tangents,
    )  # fmt: skip
    terms = jnp.stack([jnp.stack(output, -2) for output in terms], -3)
    return terms.reshape(-1, *terms.shape[-2:])
