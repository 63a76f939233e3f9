"""Find where a log-likelihood is discontinuous in y: point masses, and the ends of its density."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxglm.families.density import Density
from jaxglm.families.expectation import Rule
from jaxglm.families.link_range import EtaDomain
from jaxglm.families.probing import sampling
from jaxglm.families.probing.sampling import AuxRow
from jaxglm.links import identity

# A density is less symmetric on the real line when it is mapped there from an interval.
_SKEWED_CHUNK_COUNT = 10


class Breakpoint(NamedTuple):
    y: float
    has_mass: bool
    # -1 or 1 if the density lies only above or only below `y`; 0 if that is undetermined.
    side: int


def find_breakpoints(
    density: Density, domain: EtaDomain, rows: Sequence[AuxRow]
) -> list[Breakpoint]:
    """The support's bounds and the function's constants at which it jumps, for all aux `rows`."""
    support, constants = density.support, sampling.get_constants(density)
    if density.support_name == "count":
        return _find_count_plateau(density, domain, rows[0], constants)
    bounds = [
        end for end in (support.low, support.high) if math.isfinite(end) and support.is_closed
    ]
    breakpoints = []
    for y in sorted({*bounds, *(c for c in constants if support.low < c < support.high)}):
        step = 1e-12 * max(abs(y), 1)
        nearby = sampling.find_etas(density, domain, [y] if abs(y) > 3 else [])
        etas = [domain.reference_eta, *nearby]
        points = sampling.build_points(density, (y - step, y, y + step), etas)
        jumps = set()
        for row in rows:
            loglik = sampling.measure_points(density, points.add_aux(row)).loglik.reshape(3, -1)
            loglik = np.where(np.isfinite(loglik), loglik, -np.inf)
            loglik[[y == support.low, False, y == support.high]] = -np.inf
            jumps.add(_classify_jump(y, *loglik))
        if len(jumps) == 1 and (jump := jumps.pop()):
            is_bound = y in bounds
            breakpoints += [jump] if jump.has_mass or not is_bound else []
    return breakpoints


def _classify_jump(
    y: float, below: np.ndarray, at: np.ndarray, above: np.ndarray
) -> Breakpoint | None:
    def is_different(side: np.ndarray) -> bool:
        return not np.allclose(side, at, rtol=1e-7, atol=1e-5)

    if not (is_different(below) or is_different(above)):
        return None
    has_below, has_value, has_above = (bool(np.isfinite(x).any()) for x in (below, at, above))
    if has_below != has_above:
        has_mass = has_value and is_different(above if has_above else below)
        return Breakpoint(y, has_mass, -1 if has_above else 1)
    # A branch such as `y <= c` continues the point mass's formula beyond the density's end.
    return Breakpoint(y, has_value, is_different(below) - is_different(above))


def _find_count_plateau(
    density: Density, domain: EtaDomain, row: AuxRow, constants: tuple[float, ...]
) -> list[Breakpoint]:
    """The count from which the function is constant in y, as for a top-coded response."""
    for y in sorted({math.floor(c) + shift for c in constants if c >= 1 for shift in (0, 1)}):
        etas = sampling.find_etas(density, domain, [y]) or [domain.reference_eta]
        points = sampling.build_points(density, (y, y + 1, y + 2), etas).add_aux(row)
        loglik = sampling.measure_points(density, points).loglik.reshape(3, -1)
        if np.isfinite(loglik).all() and (loglik == loglik[0]).all():
            return [Breakpoint(float(y), True, 1)]
    return []


def mark_moving_ends(
    rules: list[Rule], density: Density, domain: EtaDomain, row: AuxRow
) -> list[Rule]:
    """The rules, with `has_moving_ends` if some y is possible at some parameter values only."""
    ladder = 0.1 * 2.0 ** np.arange(18)
    ladder = np.ceil(ladder) if density.support_name == "count" else np.r_[-ladder[::-1], ladder]
    responses = ladder[density.support.contains(ladder)]
    points = sampling.build_points(density, responses, sampling.get_generic_etas(domain))
    variants = [points.values] + [
        points.values | {name: np.full(len(points.y), value)}
        for name, x in density.named_parameters
        for value in (
            x.start + np.array([-1, 1]) if x.link is identity else x.list_nearby_values([0.4, 2.5])
        )
    ]
    measures = (
        sampling.measure_points(density, points._replace(values=x).add_aux(row)) for x in variants
    )
    loglik = np.hstack([entry.loglik.reshape(len(responses), -1) for entry in measures])
    is_outside = ~(loglik > -np.inf)
    is_outside &= (is_outside != is_outside[:, :1]).any()
    # An overflow, unlike an end, follows an extreme value.
    is_moderate = loglik > -1e6
    if not (is_outside[1:] & is_moderate[:-1] | is_outside[:-1] & is_moderate[1:]).any():
        return rules
    return [rule._replace(has_moving_ends=True, chunk_count=_SKEWED_CHUNK_COUNT) for rule in rules]


def get_plain_rule(density: Density, lowest_count: int = 0) -> Rule:
    """The rule for a density without breakpoints."""
    support = density.support
    if density.support_name in ("count", "binary"):
        return Rule(lowest_count, highest_count=support.high)
    chunk_count = _SKEWED_CHUNK_COUNT if support.high == 1 else Rule().chunk_count
    return Rule(interval=(support.low, support.high), chunk_count=chunk_count)


def list_rules(density: Density, breakpoints: list[Breakpoint], lowest_count: int) -> list[Rule]:
    """The measures under which the function may be a density, the most plausible first."""
    support, plain = density.support, get_plain_rule(density, lowest_count)
    if density.support_name == "count":
        plain = plain._replace(highest_count=breakpoints[0].y) if breakpoints else plain
        # A formula for counts that is finite at zero may still be zero-truncated.
        return [plain._replace(lowest_count=lowest) for lowest in range(lowest_count, 2)]
    if not breakpoints:
        return [plain]

    def list_ends(point: Breakpoint, side: int, bound: float) -> list[float]:
        return [point.y] if point.side == side else [bound] if point.side else [bound, point.y]

    lows = list_ends(breakpoints[0], -1, support.low)
    highs = list_ends(breakpoints[-1], 1, support.high)
    atoms = tuple(point.y for point in breakpoints if point.has_mass)
    rules = [
        Rule(interval=(low, high), atoms=atoms, chunk_count=_SKEWED_CHUNK_COUNT)
        for low, high in itertools.product(lows, highs)
        if low < high
    ]
    return [plain, *rules] if density.support_name == "binary" else [*rules, plain]
