"""The eta at which one observation's likelihood is greatest."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxglm.families import calculus
from jaxglm.families.density import Density, Values
from jaxglm.families.link_range import EtaDomain
from jaxglm.numerics.types import Scalar

# eta, its log-likelihood, the trust radius, the iteration count and whether to continue.
type _State = tuple[Scalar, Scalar, Scalar, jax.Array, jax.Array]


def find_best_eta(
    density: Density, domain: EtaDomain, y: Scalar, eta: Scalar, values: Values
) -> Scalar:
    """Maximise one observation's likelihood by Newton steps within a trust radius."""

    def iterate(state: _State) -> _State:
        eta, best, radius, count, _ = state
        score = calculus.compute_score(density, y, eta, values)
        weight = calculus.compute_observed_information(density, (), y, eta, values)[0][0]
        step = score / jnp.maximum(weight, jnp.abs(score) / radius)
        trial = density.evaluate_at_eta(y, eta + step, values)
        is_better = (trial >= best) & (trial < jnp.inf) & domain.contains(eta + step)
        radius = jnp.where(is_better, jnp.maximum(radius, 2 * jnp.abs(step)), jnp.abs(step) / 4)
        moved = jnp.where(is_better, eta + step, eta), jnp.where(is_better, trial, best)
        return *moved, radius, count + 1, score * step > jnp.finfo(eta.dtype).eps ** 0.6

    radius = domain.unit or jnp.abs(eta) + 1
    initial = density.evaluate_at_eta(y, eta, values)
    start = eta, initial, radius + 0 * eta, jnp.int32(0), jnp.array(True)
    return lax.while_loop(lambda state: state[4] & (state[3] < 100), iterate, start)[0]
