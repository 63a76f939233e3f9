"""The arguments of a fit with several predictors, as one design and a family that describes it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxglm.families import Family
from jaxglm.families.classes import bind_classes, unbind_classes
from jaxglm.families.density import DISPERSION
from jaxglm.families.probing.traits import NonFiniteLoglikError
from jaxglm.inference.layout import Layout
from jaxglm.numerics.precision import apply_precision_rule, get_namespace
from jaxglm.objective.penalty import ElasticNet
from jaxglm.runtime import memory
from jaxglm.runtime.sliced import to_dense_array
from jaxglm.validation import arrays
from jaxglm.validation.labels import Labels, align_axis
from jaxglm.validation.naming import format_values


def unbind_family(family: Family) -> Family:
    """A fit's `family` as it was passed to that fit."""
    if not family.density.predictors:
        return family
    return family.replace_density(
        dataclasses.replace(unbind_classes(family.density), predictors=())
    )


def order_designs[Value](
    family: Family, designs: Mapping[str, Value] | None, argument: str
) -> dict[str, Value]:
    """The entries of `designs` in the order of the family's parameters."""
    if designs is None:
        return {}
    if not isinstance(designs, Mapping):
        raise TypeError(
            f"{argument} must be a dict with an entry per parameter, not {type(designs).__name__}"
        )
    for name in designs:
        if name not in family.params:
            known = format_values(list(family.params)) or "none apart from mu"
            raise ValueError(
                f"{argument} names {name!r}, which is not a parameter of {family!r}; it has {known}"
            )
        if name in family.fixed:
            raise ValueError(
                f"{name} is fixed in {family!r}, so it cannot be in {argument}; free it with "
                f"family.fix({name}=None)"
            )
        if name == DISPERSION and not family.density.complete:
            raise ValueError(
                f"a dispersion in {argument} is estimated by maximum likelihood, which needs a "
                f"full density, and {family!r} has none"
            )
    return {name: designs[name] for name in family.params if name in designs}


def needs_layout(
    X: Any, family: Family, designs: Mapping[str, Any], aux: Any, options: Mapping[str, Any]
) -> bool:
    """Whether the parameters are solved for together, which `moderate` and `solver` rule out."""
    if not (designs or family.density.has_classes or family.support == "count"):
        return False
    given = [name for name in ("moderate", "solver") if options.get(name) not in (None, False)]
    if designs or family.density.has_classes:
        if given:
            raise ValueError(f"{given[0]}= is not available for classes or with several predictors")
        return True
    if given or hasattr(X, "tocsr") or not isinstance(aux, Mapping | None):
        return False
    try:
        traits = family.get_traits(aux or ())
    except NonFiniteLoglikError:
        return False
    # Its zeros then say nothing about the rank of X, or about separation.
    return traits.ignores_zeros and not traits.eta_domain.bounds


def bind_family(
    family: Family, designs: Mapping[str, tuple[int, tuple[str, ...] | None]], classes: Any
) -> tuple[Family, Layout]:
    """`designs` has the column count and any column names, of mu and then of each parameter."""
    density, (start, _) = family.density, designs["mu"]
    predictors = [("mu", 0, start)]
    if classes is not None:
        density = bind_classes(density, len(classes), start)
        predictors = list(density.predictors)
    for name, (width, _) in list(designs.items())[1:]:
        predictors.append((name, start, start + width))
        start += width
    density = dataclasses.replace(density, predictors=tuple(predictors))
    names = {name: column_names for name, (_, column_names) in designs.items()}
    return family.replace_density(density), Layout.build(density, names, classes)


def join_designs(X: Any, designs: Mapping[str, Any], labels: Labels, allow_masked: bool) -> Any:
    """The designs side by side, with the rows of each in the order of `labels`."""
    X = _read_design("X", X, allow_masked)
    parts = {"X": X}
    for key, design in designs.items():
        name = f"designs[{key!r}]"
        design = align_axis(name, design, -2, labels.rows, "the rows of X")
        design = _read_design(name, apply_precision_rule(X, design), allow_masked)
        if design.shape[-2] != X.shape[-2] or not design.shape[-1]:
            raise ValueError(
                f"{name} must have the {X.shape[-2]} rows of X and at least one column, not shape "
                f"{design.shape}"
            )
        parts[name] = design
    shape = arrays.broadcast_batch_shapes({name: x.shape[:-2] for name, x in parts.items()})
    shape = (*shape, X.shape[-2])
    width = sum(x.shape[-1] for x in parts.values())
    xp = get_namespace(parts)
    if xp is np and (designs or not isinstance(X, np.ndarray)):
        memory.check_available(
            8 * np.prod(shape, dtype=float) * width,
            "the dense design of a fit with several predictors",
            "use fewer columns, or fit a slice of the batch at a time",
        )
    dense = [x if isinstance(x, jax.Array) else to_dense_array(x) for x in parts.values()]
    if not designs:
        return dense[0]
    return xp.concatenate([xp.broadcast_to(x, (*shape, x.shape[-1])) for x in dense], -1)


def _read_design(name: str, X: Any, allow_masked: bool) -> Any:
    """A sparse one is left as it is, until its dense size has been checked."""
    design = arrays.read_design(X, allow_masked, name)
    return X if hasattr(X, "tocsr") else design


def describe_designs(X: Any, designs: Mapping[str, Any]) -> dict[str, Any]:
    """The argument of `bind_family`, for designs that `join_designs` has accepted."""
    return {
        name: (np.shape(x)[-1], arrays.get_column_names(x))
        for name, x in ({"mu": X} | dict(designs)).items()
    }


def expand_columns(name: str, values: Any, layout: Layout, fill: float | None) -> Any:
    """An argument with an entry per coefficient, which may cover those of mu only.

    The others get `fill`; without one, they must be given.
    """
    if values is None:
        return None
    values, total = arrays.read_numbers(name, values), len(layout.names)
    xp, shape = get_namespace(values), layout.select("mu").shape
    if values.shape[-1:] == (total,) and values.shape[-2:] != shape:
        return values
    count = int(np.prod(shape))
    if values.shape[-1:] != shape[-1:] or (fill is None and count < total):
        raise ValueError(
            f"{name} must have shape (..., {total}), with an entry for each of "
            f"{format_values(layout.names)}, not {values.shape}"
        )
    batch_shape = values.shape[: -len(shape)]
    values = xp.broadcast_to(values, (*batch_shape, *shape)).reshape(*batch_shape, count)
    return xp.concatenate([values, xp.full((*batch_shape, total - count), fill or 0.0)], -1)


def expand_options(start: Any, penalty: Any, layout: Layout) -> tuple[Any, Any]:
    if isinstance(penalty, ElasticNet):
        factors = expand_columns("factors", penalty.factors, layout, None)
        penalty = dataclasses.replace(penalty, factors=factors)
    return expand_columns("start", start, layout, np.nan), penalty
