"""The traits of a density with several predictors."""

import dataclasses
import functools
import math

from jaxglm.families.calculus import ParameterNames
from jaxglm.families.density import DISPERSION, Density
from jaxglm.families.expectation import Rule
from jaxglm.families.link_range import EtaDomain
from jaxglm.families.probing.traits import Traits, check_names, probe_density

_CLASS_DOMAIN = EtaDomain(-math.inf, math.inf, 0.0, 1.0, 40.0)


@functools.lru_cache(maxsize=128)
def probe_predictors(density: Density, names: ParameterNames, aux: tuple[str, ...]) -> Traits:
    """`names` are all estimated parameters. Designs change no trait of one observation."""
    constant_names = tuple(name for name in names if name not in density.varying_names)
    if not density.has_classes:
        plain = dataclasses.replace(density, predictors=())
        traits = probe_density(plain, () if names == (DISPERSION,) else names, aux)
        return traits._replace(
            density=density, auxiliary_names=constant_names, is_exponential=False,
            is_canonical=False, has_constant_weight=False,
        )  # fmt: skip
    if not density.class_count:
        raise ValueError(
            f"the {density.name} family takes its number of classes from fit or glm, so it "
            "cannot be used here"
        )
    check_names(density, aux)
    rule, reference = Rule(highest_count=density.class_count - 1), tuple((x, 1.0) for x in aux)
    return Traits(
        density, constant_names, _CLASS_DOMAIN, False, False, rule, False, reference,
        mean_is_mu=False, mean_aux=aux,
    )  # fmt: skip
