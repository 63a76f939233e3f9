"""Refine a family's traits with the values of aux in a fit's data."""

import dataclasses

from jaxglm.families.family import Family
from jaxglm.families.probing import aux_values
from jaxglm.families.probing.normalisation import Verdict, assess_normalisation
from jaxglm.families.probing.sampling import AuxRow
from jaxglm.families.probing.traits import NonFiniteLoglikError, Traits, classify_score


def needs_data(family: Family, names: tuple[str, ...]) -> bool:
    """Whether real values of aux could contradict what generic values show."""
    try:
        traits = family.get_traits(names)
    except NonFiniteLoglikError:
        return True
    return traits.is_exponential or bool(traits.density_error)


def add_hints(family: Family, rows: list[AuxRow]) -> Family:
    """The family, with those rows of the data that change its traits."""
    if not rows:
        return family
    names = tuple(dict(rows[0]))

    def replace_hints(hints: list[AuxRow]) -> Family:
        return family.replace_density(dataclasses.replace(family.density, aux_hints=tuple(hints)))

    try:
        traits = family.get_traits(names)
    except NonFiniteLoglikError:
        return replace_hints(rows)
    if traits.density_error:
        hinted = replace_hints(rows)
        return family if hinted.get_traits(names).density_error else hinted
    for row in aux_values.select_code_rows(rows):
        if not classify_score(traits.density, traits.eta_domain, row)[0]:
            return replace_hints([row])
    return family


def list_verdicts(traits: Traits, rows: list[AuxRow]) -> list[Verdict]:
    return [assess_normalisation(*traits[:3], traits.rule, row).verdict for row in rows]
