"""Families by name."""

import functools

from jaxglm.families import builtin, classes
from jaxglm.families.family import Family

_NAMES = (
    "beta", "beta_binomial", "binomial", "gamma", "gaussian", "inverse_gaussian", "lognormal",
    "multinomial", "negative_binomial", "ordinal", "poisson", "quasi_binomial", "quasi_poisson",
    "student_t", "tweedie", "weibull",
)  # fmt: skip


def resolve(family: Family | str) -> Family:
    """Get the `Family` for a name.

    Args:
        family: The name of a built-in family that needs no argument, or a `Family`.

    Returns:
        The built-in family with its default arguments. For a `Family`, a snapshot that later
        changes to the values that its functions read do not affect.

    Raises:
        TypeError: If `family` is neither a string nor a `Family`.
        ValueError: If the name is unknown.
    """
    if isinstance(family, Family):
        return family.take_snapshot()
    if not isinstance(family, str):
        raise TypeError(
            f"family must be a name or a Family, such as families.poisson(), not {family!r}"
        )
    if family not in _NAMES:
        raise ValueError(
            f"unknown family {family!r}; choose from {', '.join(_NAMES)}, or call "
            "families.zero_inflated, families.hurdle or families.quasi"
        )
    return _build_default_family(family)


@functools.cache
def _build_default_family(name: str) -> Family:
    return getattr(classes if hasattr(classes, name) else builtin, name)()
