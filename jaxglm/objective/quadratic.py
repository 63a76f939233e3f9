"""The quadratic model of the objective at a point. It is a sum over rows, so blocks of rows add."""

from typing import NamedTuple, cast

import jax.numpy as jnp

from jaxglm.designs.base import AbstractDesign
from jaxglm.designs.constant import CONSTANT
from jaxglm.designs.stacked import StackedDesign
from jaxglm.numerics.precision import get_namespace
from jaxglm.numerics.types import (
    AuxiliaryVector,
    ColumnMatrix,
    Flag,
    ParameterMatrix,
    ParameterVector,
    RowVector,
    Scalar,
)
from jaxglm.objective.problem import Problem, RowDerivatives, RowInformation


class QuadraticModel(NamedTuple):
    """In the coefficients followed by the auxiliary predictors, at unit dispersion."""

    value: Scalar
    score: ParameterVector
    information: ParameterMatrix
    pearson: Scalar


class RowTerms(NamedTuple):
    """What `sum_rows` multiplies by the design."""

    value: Scalar
    score: RowVector
    auxiliary_score: AuxiliaryVector
    information: RowInformation
    pearson: Scalar

    @classmethod
    def select(cls, derivatives: RowDerivatives, weight: RowVector) -> "RowTerms":
        """With `weight` in place of the observed information about eta."""
        return cls(
            *derivatives[:3], derivatives.observed._replace(weight=weight), derivatives.pearson
        )


def compute_row_terms(
    problem: Problem, eta: RowVector, auxiliary_eta: AuxiliaryVector, is_near: Flag, is_first: Flag
) -> RowTerms:
    """With Fisher's weights, or the observed ones if the point `is_near` the maximum.

    If it `is_first`, eta may be outside the design's span, and the model is centred on zero
    coefficients, as in the first iteration of IRLS.
    """
    derivatives = problem.differentiate(eta, auxiliary_eta)
    weight, score = derivatives.scoring_weight, derivatives.score
    if not problem.traits.is_canonical:
        weight = jnp.where(is_near, derivatives.observed.weight, weight)
    score = jnp.where(is_first, score + weight * (eta - problem.offset), score)
    terms = RowTerms.select(derivatives, weight)._replace(score=score)
    # Nothing reads Pearson's statistic otherwise, but a loop's state would keep it computed.
    is_needed = problem.model.family.estimates_dispersion
    return terms if is_needed else terms._replace(pearson=jnp.zeros((), problem.dtype))


def compute_gram(design: AbstractDesign, information: RowInformation) -> ColumnMatrix:
    """The information about the coefficients."""
    if information.coupling:
        return cast(StackedDesign, design).gram(information.weight, information.coupling)
    return design.gram(information.weight)


def sum_information(
    design: AbstractDesign, information: RowInformation, gram: ColumnMatrix | None = None
) -> ParameterMatrix:
    """`gram` is the coefficients' block, where the caller has it already."""
    gram = compute_gram(design, information) if gram is None else gram
    if not len(information.cross):
        return gram
    xp = get_namespace(gram)
    cross = xp.hstack([design.cross_gram(CONSTANT, weight) for weight in information.cross])
    return xp.block([[gram, cross], [cross.T, information.auxiliary]])


def sum_rows(
    design: AbstractDesign, terms: RowTerms, gram: ColumnMatrix | None = None
) -> QuadraticModel:
    score = design.rmatvec(terms.score)
    if len(terms.auxiliary_score):
        score = get_namespace(score).concatenate([score, terms.auxiliary_score])
    information = sum_information(design, terms.information, gram)
    return QuadraticModel(terms.value, score, information, terms.pearson)


def evaluate(
    problem: Problem,
    design: AbstractDesign,
    eta: RowVector,
    auxiliary_eta: AuxiliaryVector,
    is_near: Flag,
    is_first: Flag,
) -> QuadraticModel:
    """The quadratic model of a scoring step. See `compute_row_terms` for the flags."""
    return sum_rows(design, compute_row_terms(problem, eta, auxiliary_eta, is_near, is_first))
