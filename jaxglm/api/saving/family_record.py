"""A family in a saved fit: the name of a built-in one, or values that identify a user's."""

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxglm import families, links
from jaxglm.api.predictors import bind_family, unbind_family
from jaxglm.api.saving.archive import Record, UnresolvedError
from jaxglm.families import Family, classes
from jaxglm.families.density import Density, Values
from jaxglm.families.probing import sampling
from jaxglm.inference.estimates import Estimates
from jaxglm.inference.layout import Layout
from jaxglm.numerics.precision import call_with_precision_rule
from jaxglm.numerics.types import Scalar

_WRAPPERS = {"zero_inflated": families.zero_inflated, "hurdle": families.hurdle}
_NAMES = """beta beta_binomial binomial gamma gaussian inverse_gaussian lognormal multinomial
    negative_binomial ordinal poisson quasi_binomial quasi_poisson student_t tweedie weibull"""
_FACTORIES = {name: getattr(families, name) for name in _NAMES.split()}
_FACTORIES["symmetric_multinomial"] = classes.build_softmax_family
# One power for each form of the Tweedie family. A fit's own are among its fixed parameters.
_TWEEDIE_ARGUMENTS = [{"power": power} for power in (1.5, None, 1.0, 2.0)]


def _get_definition(family: Family) -> Density:
    """The density without what a fit has added to it."""
    return dataclasses.replace(unbind_family(family).density, aux_hints=(), classes=())


def _build_built_in(recipe: Record) -> Family:
    factory, link = _FACTORIES[recipe["name"]], recipe["link"]
    arguments = dict(recipe["arguments"])
    if "link" in inspect.signature(factory).parameters:
        arguments["link"] = links.resolve(link) if isinstance(link, str) else links.power(link)
    family = factory(**arguments)
    return _WRAPPERS[recipe["wrapper"]](family) if recipe["wrapper"] else family


def _list_recipes(density: Density) -> Iterator[Record]:
    """The built-in families that have the density's name and link."""
    wrapper = next((key for key in _WRAPPERS if density.name.startswith(f"{key}_")), None)
    name = density.name.removeprefix(f"{wrapper}_") if wrapper else density.name
    name = "symmetric_multinomial" if density.support_name == "exchangeable" else name
    if name in _FACTORIES and links.is_built_in(density.link):
        link = getattr(density.link.forward, "exponent", density.link.name)
        for arguments in _TWEEDIE_ARGUMENTS if name == "tweedie" else [{}]:
            yield {"name": name, "link": link, "arguments": arguments, "wrapper": wrapper}


def _evaluate_point(
    density: Density, y: Scalar, eta: Scalar, parameter_etas: Values, aux: Values
) -> list[Scalar]:
    values = {name: x.compute_value(parameter_etas[name]) for name, x in density.named_parameters}
    mean = density.link.inverse(eta)
    if density.mean is not None:
        mean = density.evaluate_mean(eta, values | aux)
    return [density.evaluate_at_eta(y, eta, values | aux), mean + 0 * eta]


def _evaluate_points(density: Density, points: Record) -> np.ndarray:
    evaluate = sampling.compile_batched(_evaluate_point, density)
    return np.array(evaluate(*(points[key] for key in ("y", "eta", "parameter_etas", "aux"))))


def _build_fingerprint(fit: Estimates) -> Record:
    traits, density = fit.family.get_traits(fit.settings.aux_names), fit.family.density
    etas = sampling.get_generic_etas(traits.eta_domain)
    y, eta, values = sampling.build_points(density, density.support.examples, etas)
    points = {
        "y": y,
        "eta": eta,
        "parameter_etas": {
            name: call_with_precision_rule(jnp.vectorize(x.compute_eta), values[name])
            for name, x in density.named_parameters
        },
        "aux": {name: np.full(len(y), value) for name, value in traits.reference_aux},
    }
    return points | {"results": _evaluate_points(density, points)}


def encode_family(fit: Estimates) -> Record:
    family, layout = fit.family, fit.layout
    definition = _get_definition(family)
    matches = (x for x in _list_recipes(definition) if _build_built_in(x).density == definition)
    recipe = next(matches, None)
    return {
        "name": family.name,
        "support": family.support,
        "built_in": recipe,
        "fingerprint": None if recipe else _build_fingerprint(fit),
        "parameters": list(definition.parameters),
        "estimated": list(family.shapes),
        "fixed": family.fixed,
        "aux_examples": [dict(row) for row in family.density.aux_hints],
        "classes": None if fit.classes is None else list(fit.classes),
        "has_given_classes": bool(family.density.classes),
        "designs": layout
        and [
            {"parameter": name, "columns": list(columns), "has_names": name in layout.named_designs}
            for name, columns in layout.designs
        ],
    }


def decode_family(record: Record, given: Family | None) -> tuple[Family, Layout | None]:
    """`given` is the caller's, whose fixed parameters the saved ones replace."""
    name, recipe, labels = record["name"], record["built_in"], record["classes"]
    mismatch = f"family={given!r} is not the {name} family that the fit used"
    if recipe:
        definition = _build_built_in(recipe).density
        is_alias = given is not None and given.name == name == "multinomial"
        if given is not None and _get_definition(given) != definition and not is_alias:
            raise UnresolvedError(f"{mismatch}; leave family= out, since it is built in")
    elif given is None:
        raise UnresolvedError(
            f"its family, {name!r}, has functions of your own, which a file cannot hold; pass that "
            "Family as family="
        )
    else:
        definition = _get_definition(given)
        expected: Any = record["support"], record["parameters"]
        if (definition.support_name, list(definition.parameters)) != expected:
            raise UnresolvedError(
                f"{mismatch}, which has the support {expected[0]!r} and the params {expected[1]}"
            )
    hints = tuple(tuple(row.items()) for row in record["aux_examples"])
    given_classes = tuple(labels) if record["has_given_classes"] else ()
    density = dataclasses.replace(definition, aux_hints=hints, classes=given_classes)
    family, layout = (
        Family.tree_unflatten((density, tuple(record["fixed"])), record["fixed"].values()),
        None,
    )
    if record["designs"]:
        designs = {
            x["parameter"]: (len(x["columns"]), tuple(x["columns"]) if x["has_names"] else None)
            for x in record["designs"]
        }
        family, layout = bind_family(family, designs, labels and tuple(labels))
    if list(family.shapes) != record["estimated"]:
        raise ValueError(f"the family estimates {family.shapes}, not {record['estimated']}")
    if not recipe and not _has_fingerprint(family.density, record["fingerprint"]):
        raise UnresolvedError(f"{mismatch}: its log-likelihood, mean or links give other values")
    return family, layout


def _has_fingerprint(density: Density, fingerprint: Record) -> bool:
    try:
        results = _evaluate_points(density, fingerprint)
    except (TypeError, ValueError):
        # It takes other aux data.
        return False
    return np.allclose(results, fingerprint["results"], 1e-6, 1e-9, equal_nan=True)
