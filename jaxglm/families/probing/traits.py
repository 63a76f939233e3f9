"""Classify and validate a log-likelihood, once per family."""

import functools
import math
from typing import NamedTuple

import numpy as np

from jaxglm.families.calculus import ParameterNames
from jaxglm.families.density import DISPERSION, MEANS, Density, get_arguments
from jaxglm.families.expectation import Rule
from jaxglm.families.link_range import EtaDomain, find_eta_domain
from jaxglm.families.probing import aux_values, point_masses, sampling
from jaxglm.families.probing.normalisation import Verdict, assess_normalisation, find_rule
from jaxglm.families.probing.sampling import AuxRow, Measures, Points, measure_points
from jaxglm.runtime.disk_cache import cache_on_disk


class Traits(NamedTuple):
    density: Density
    auxiliary_names: ParameterNames
    eta_domain: EtaDomain
    # The score is c (y - mu), with c free of y.
    is_exponential: bool
    # Observed and expected information agree.
    is_canonical: bool
    rule: Rule
    # The log-likelihood is defined at integers only.
    requires_integers: bool
    # Values of aux at which the log-likelihood is finite and, if it is at any, a density.
    reference_aux: AuxRow
    # The score in eta is not monotone, so that there may be several local maxima.
    is_redescending: bool = False
    # False if aux has a 0/1 censoring flag, or if there is a `density_error`.
    has_expectation: bool = True
    # Why the log-likelihood is a density for no value of aux.
    density_error: str | None = None
    # The information may be singular at a stationary point that is not a maximum.
    may_be_singular: bool = False
    mean_is_mu: bool = True
    # The keys of aux on which E[y] depends. For E[y], the others take their reference values.
    mean_aux: tuple[str, ...] = ()
    # The information about eta is the same at each probed eta, as in a linear model.
    has_constant_weight: bool = False
    # The likelihood of a count of zero is free of mu, as in a hurdle model.
    ignores_zeros: bool = False


class NonFiniteLoglikError(ValueError):
    """The log-likelihood is not finite where it was probed."""


@functools.lru_cache(maxsize=128)
@cache_on_disk
@np.errstate(all="ignore")
def probe_density(density: Density, names: ParameterNames, aux: tuple[str, ...]) -> Traits:
    check_names(density, aux)
    domain = find_eta_domain(density.link, density.support.low, density.support.high)
    points = _build_generic_points(density, domain)
    rows, lowest_count = _select_finite_rows(density, points, aux)
    points = points.add_aux(rows[0])
    measures = measure_points(density, points)
    is_finite = measures.is_finite

    breakpoints = point_masses.find_breakpoints(density, domain, rows[:3])
    varied = [
        aux_values.replace_value(rows[0], name, value)
        for name in aux
        for value in aux_values.list_values(density)
    ]
    responses = [point.y for point in breakpoints]
    if density.support_name == "count":
        responses += [math.ceil(c) for c in sampling.get_constants(density) if 3 < c < 1e6]
    classes = [classify_score(density, domain, row) for row in dict.fromkeys([*rows, *varied])]
    classes += [classify_score(density, domain, rows[0], (y,)) for y in responses]
    is_exponential, is_canonical = (all(column) for column in zip(*classes, strict=True))
    if not measures.score[is_finite].any():
        is_exponential = is_canonical = False
    if is_exponential and (measures.fisher[is_finite] < 0).all():
        raise ValueError(
            "the log-likelihood is lowest where mu equals y, as a loss is; change its sign"
        )
    if DISPERSION in points.values:
        _check_dispersion(density, points, measures, is_exponential)
    if not is_exponential and domain.bounds:
        # Here mu need not be the mean, so the likelihood decides where eta may go.
        exterior_eta = np.resize([end - sign * 0.37 for end, sign in domain.bounds], len(is_finite))
        if np.isfinite(
            measure_points(density, points._replace(eta=exterior_eta)).loglik[is_finite]
        ).all():
            domain = find_eta_domain(density.link, -math.inf, math.inf)

    fractional_loglik = measure_points(
        density, points._replace(y=np.full_like(points.y, 0.5))
    ).loglik
    is_integer = (
        density.support_name in ("count", "binary") and not np.isfinite(fractional_loglik).any()
    )
    rule = point_masses.get_plain_rule(density, lowest_count)
    traits = Traits(density, names, domain, is_exponential, is_canonical, rule, is_integer, rows[0])
    if is_canonical and not names:
        fisher = measures.fisher.reshape(-1, len(sampling.PARAMETER_FACTORS))
        traits = traits._replace(has_constant_weight=bool((fisher == fisher[0]).all()))
    if names or not is_exponential:
        rules = point_masses.list_rules(density, breakpoints, lowest_count)
        rules = point_masses.mark_moving_ends(rules, density, domain, rows[0])
        traits = _add_moment_traits(traits, rules, rows)
    if traits.density_error and not aux:
        raise ValueError(traits.density_error)
    if not is_exponential:
        zero_scores = measures.score[is_finite & (points.y == 0)]
        ignores_zeros = density.support_name == "count" and zero_scores.size > 0
        traits = traits._replace(
            is_redescending=_is_redescending(traits),
            ignores_zeros=bool(ignores_zeros and not zero_scores.any()),
        )
    if density.mean is not None:
        mean_aux = tuple(name for name in aux if name in get_arguments(density.mean, 0))
        traits = traits._replace(mean_is_mu=False, mean_aux=mean_aux)
    return traits


def check_names(density: Density, aux: tuple[str, ...]) -> None:
    arguments, params = get_arguments(density.loglik), density.parameters
    means = ("eta",) if density.class_count else MEANS
    for name, is_required in arguments.items():
        if is_required and name not in (*means, *params, *aux):
            raise ValueError(
                f"the log-likelihood takes an unknown argument {name!r}: after y, each must be "
                "mu, log_mu, log1m_mu, a key of params or a key of aux. If it is data for each "
                f'row, pass aux={{"{name}": ...}}'
            )
    if not arguments.keys() & means:
        raise ValueError("the log-likelihood must take mu, log_mu or log1m_mu after y")
    for name in aux:
        if name not in arguments or name in (*MEANS, *params):
            raise ValueError(
                f"{name!r} is not data that the {density.name} log-likelihood takes; after y its "
                f"arguments are {list(arguments)}"
            )


def _build_generic_points(density: Density, domain: EtaDomain) -> Points:
    return sampling.build_points(
        density, density.support.examples, sampling.get_generic_etas(domain)
    )


def _select_finite_rows(
    density: Density, points: Points, aux: tuple[str, ...]
) -> tuple[list[AuxRow], int]:
    """The rows of aux at which the log-likelihood is finite somewhere, and the lowest count."""
    rows = aux_values.list_rows(density, aux)
    measures = [measure_points(density, points.add_aux(row)) for row in rows]
    is_finite = np.array([entry.is_finite for entry in measures])
    is_zero = points.y == 0
    excludes_zero = density.support_name == "count" and not is_finite[:, is_zero].any()
    # Generic aux values may well be impossible, so with aux one finite point suffices.
    is_acceptable = is_finite[0] | (excludes_zero & is_zero)
    # Minus infinity marks a y beyond an end that depends on the parameters.
    is_acceptable |= (measures[0].loglik == -np.inf) & ~is_zero & is_finite.any()
    if not (is_finite.any() if aux else is_acceptable.all()):
        first, points = np.argmin(is_acceptable), points.add_aux(rows[0])
        values = "".join(f", {name} = {value[first]:.3g}" for name, value in points.values.items())
        raise NonFiniteLoglikError(
            f"the log-likelihood or its derivative is NaN or infinite on its support "
            f"{density.support_name!r}, at y = {points.y[first]:g}, eta = {points.eta[first]:.3g}"
            f"{values}; check the formula, the support and the link"
        )
    # Excluded rows of a fit are evaluated at the first example of y, so it should be finite.
    order = np.argsort(~is_finite[:, points.y == points.y[0]].all(1), kind="stable")
    return [rows[index] for index in order if is_finite[index].any()], int(excludes_zero)


@functools.lru_cache(maxsize=1024)
@np.errstate(all="ignore")
def classify_score(
    density: Density, domain: EtaDomain, row: AuxRow, responses: tuple[float, ...] = ()
) -> tuple[bool, bool]:
    """Whether the score is consistent with an exponential family, and with a canonical link."""
    if any(abs(value) == aux_values.UNBOUNDED for _, value in row):
        return True, True
    etas = sampling.get_generic_etas(domain)
    responses = (*density.support.examples, *responses)
    points = sampling.build_points(density, responses, etas)
    measures = measure_points(density, points.add_aux(row))
    _, score, linear_score, fisher, observed = (part[measures.is_finite] for part in measures)
    # The factor c must not depend on y, as it does where a point mass has a score of zero.
    by_response = np.where(measures.is_finite, measures.fisher, np.nan).reshape(len(responses), -1)
    lowest, highest = np.fmin.reduce(by_response), np.fmax.reduce(by_response)
    depends_on_y = (highest - lowest > 1e-6 * np.abs(highest)).any()
    is_exponential = _are_close(score, linear_score) and not depends_on_y
    return is_exponential, is_exponential and _are_close(fisher, observed)


def _are_close(a: np.ndarray, b: np.ndarray) -> bool:
    return bool(np.allclose(a, b, rtol=1e-8, atol=1e-11 * np.abs(a).max(initial=0)))


def _check_dispersion(
    density: Density, points: Points, measures: Measures, is_allowed: bool
) -> None:
    doubled = points.values | {DISPERSION: 2 * points.values[DISPERSION]}
    halved, is_finite = measure_points(density, points._replace(values=doubled)), measures.is_finite
    if not (is_allowed and _are_close(measures.score[is_finite], 2 * halved.score[is_finite])):
        raise ValueError(
            "a parameter named 'dispersion' must be an exponential family's phi; "
            "give it another name to estimate it by maximum likelihood"
        )


def _add_moment_traits(traits: Traits, rules: list[Rule], rows: list[AuxRow]) -> Traits:
    """The traits that take an expectation over y."""
    density, names, domain = traits[:3]
    # An extreme value, such as a large exposure, can hide the difference between two rules.
    unit_rows = [row for row in rows if all(value in (0, 1) for _, value in row)]
    assess = functools.partial(assess_normalisation, density, names, domain)
    find_match = functools.partial(find_rule, density, names, domain, rules)
    if not (match := find_match(unit_rows) or find_match(rows)):
        results = [assess(rules[0], row) for row in rows]
        result = min(results, key=lambda entry: entry.verdict is Verdict.INCONCLUSIVE)
        error = (
            f"the score for {result.biased_name} does not average zero under the {density.name} "
            f"log-likelihood (its total mass is {result.mass:.4g}), so it is not a density on the "
            f"support {density.support_name!r}; check that it is a logarithm, with the right sign "
            "and every normalising term. For a variance function alone use families.quasi"
        )
        return traits._replace(has_expectation=traits.is_exponential, density_error=error)
    rule, reference = match
    traits = traits._replace(rule=rule, reference_aux=reference)
    if traits.is_exponential:
        return traits

    result = assess(rule, reference)
    mean_is_mu = result.mean_is_mu and not rule.atoms
    has_flag, mean_aux = False, []
    for name, _ in reference:
        values = aux_values.list_values(density)
        varied = {x: assess(rule, aux_values.replace_value(reference, name, x)) for x in values}
        has_flag |= {varied[0].verdict, varied[1].verdict} == {Verdict.DENSITY, Verdict.NOT_DENSITY}
        densities = [entry for entry in varied.values() if entry.verdict is Verdict.DENSITY]
        mean_is_mu &= all(entry.mean_is_mu for entry in densities)
        tolerance = 1e-4 * (np.abs(result.means) + 0.1)
        if any((np.abs(entry.means - result.means) > tolerance).any() for entry in densities):
            mean_aux.append(name)
        if rule.is_normalised and not all(entry.is_normalised for entry in densities):
            traits = traits._replace(rule=rule._replace(is_normalised=False))
    return traits._replace(
        has_expectation=not has_flag,
        may_be_singular=len(names) > 1 or result.is_collinear,
        mean_is_mu=mean_is_mu,
        mean_aux=() if mean_is_mu else tuple(mean_aux),
    )


def _is_redescending(traits: Traits) -> bool:
    """Whether the score increases with eta anywhere on a geometric grid."""
    density, domain = traits.density, traits.eta_domain
    steps = 2.0 ** np.arange(-1, 5 if domain.unit else 14)
    etas = [
        eta for eta in domain.reference_eta + np.r_[-steps[::-1], 0, steps] if domain.contains(eta)
    ]
    points = sampling.build_points(density, density.support.examples, etas)
    measures = measure_points(density, points.add_aux(traits.reference_aux))
    scores = np.where(measures.is_finite, measures.score, np.nan)
    typical = np.nan_to_num(np.abs(scores[np.abs(points.eta - domain.reference_eta) <= 1])).max()
    scores = scores.reshape(len(density.support.examples), len(etas), -1)
    increase = scores - np.fmin.accumulate(scores, axis=1)
    return bool((increase > 1e-2 * (typical + np.abs(scores))).any())
