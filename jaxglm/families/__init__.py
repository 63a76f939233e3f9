"""The built-in families, and `Family` for user-defined ones."""

from jaxglm.families import special
from jaxglm.families.builtin import (
    beta,
    beta_binomial,
    binomial,
    gamma,
    gaussian,
    inverse_gaussian,
    lognormal,
    negative_binomial,
    poisson,
    quasi_binomial,
    quasi_poisson,
    student_t,
    tweedie,
    weibull,
)
from jaxglm.families.classes import multinomial, ordinal
from jaxglm.families.family import Family
from jaxglm.families.names import resolve
from jaxglm.families.parameter import Parameter
from jaxglm.families.quasi_likelihood import quasi
from jaxglm.families.zero_inflation import hurdle, zero_inflated

__all__ = [
    "Family",
    "Parameter",
    "beta",
    "beta_binomial",
    "binomial",
    "gamma",
    "gaussian",
    "hurdle",
    "inverse_gaussian",
    "lognormal",
    "multinomial",
    "negative_binomial",
    "ordinal",
    "poisson",
    "quasi",
    "quasi_binomial",
    "quasi_poisson",
    "resolve",
    "special",
    "student_t",
    "tweedie",
    "weibull",
    "zero_inflated",
]
