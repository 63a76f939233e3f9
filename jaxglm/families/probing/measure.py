"""What simulation needs to know of a family beyond its traits, found when it is first needed."""

import functools
from typing import NamedTuple

import numpy as np

from jaxglm.families import calculus
from jaxglm.families.density import Density
from jaxglm.families.expectation import Rule
from jaxglm.families.probing import aux_values, point_masses, sampling
from jaxglm.families.probing.normalisation import Verdict, assess_normalisation
from jaxglm.families.probing.sampling import AuxRow
from jaxglm.families.probing.traits import Traits
from jaxglm.runtime.disk_cache import cache_on_disk


class Measure(NamedTuple):
    rule: Rule
    # For each censoring flag among the aux data, its value in a row that is not censored.
    uncensored_aux: AuxRow = ()
    # The variance is mu, so a weight is an exposure.
    is_poisson: bool = False


@functools.lru_cache(maxsize=128)
@cache_on_disk
@np.errstate(all="ignore")
def probe_measure(density: Density, traits: Traits) -> Measure:
    """Unlike `traits.density`, `density` has all its terms."""
    if traits.auxiliary_names or not traits.is_exponential:
        return Measure(traits.rule, () if traits.has_expectation else _find_flags(traits))
    # A fit needs no integral over y here, so none has been chosen or checked.
    breakpoints = point_masses.find_breakpoints(density, traits.eta_domain, [traits.reference_aux])
    rule = point_masses.list_rules(density, breakpoints, traits.rule.lowest_count)[0]
    if density.support_name != "count" or density.parameters or traits.reference_aux:
        return Measure(rule)
    mu = np.array([0.7, 2.9])
    variance = sampling.compile_batched(calculus.compute_exponential_variance, density)(mu, {})
    return Measure(rule, is_poisson=bool(np.allclose(variance, mu)))


def _find_flags(traits: Traits) -> AuxRow:
    flags = []
    for name, _ in traits.reference_aux:
        rows = (aux_values.replace_value(traits.reference_aux, name, x) for x in (0.0, 1.0))
        verdicts = [assess_normalisation(*traits[:3], traits.rule, row).verdict for row in rows]
        if set(verdicts) == {Verdict.DENSITY, Verdict.NOT_DENSITY}:
            flags.append((name, float(verdicts.index(Verdict.DENSITY))))
    return tuple(flags)
