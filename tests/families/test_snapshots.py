"""A fit uses a family's functions as they are at the fit, whatever state they read."""

import functools
import pickle
import types

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import read_output, record_compilations, simulate, start_python
from numpy.testing import assert_allclose

import jaxglm
from jaxglm import Family, Link, families
from jaxglm.families import snapshot

pytestmark = pytest.mark.uncached

X, Y = simulate("gaussian")
LEAST_SQUARES, (RESIDUAL_SUM,) = np.linalg.lstsq(X, Y)[:2]
SETTINGS = {"shift": 0.0}
global_shift = 0.0


def compute_loglik(y, mu, shift):
    return -((y - mu - shift) ** 2) / 2


def compute_loglik_from_settings(y, mu):
    return compute_loglik(y, mu, SETTINGS["shift"])


def make_closure():
    shift = 0.0

    def set_shift(value):
        nonlocal shift
        shift = value

    return lambda: shift, set_shift


def make_global():
    return lambda: global_shift, functools.partial(globals().__setitem__, "global_shift")


def make_attribute():
    settings = types.SimpleNamespace(shift=0.0)
    return lambda: settings.shift, functools.partial(setattr, settings, "shift")


def make_array():
    array = np.zeros(2)
    return lambda: jnp.sum(array) / 2, array.fill


def make_scalar_array():
    array = np.zeros(())
    return lambda: array, array.fill


def make_module():
    module = types.ModuleType("settings")
    return lambda: module.shift, functools.partial(setattr, module, "shift")


STATES = [make_closure, make_global, make_attribute, make_array, make_scalar_array, make_module]


@pytest.mark.parametrize("make_state", STATES)
def test_a_snapshot_follows_the_state_and_then_ignores_it(make_state, x64):
    get_shift, set_shift = make_state()
    snapshots = []
    for shift in (1.0, 2.0, 1.0):
        set_shift(shift)
        snapshots.append(snapshot.take_snapshot(lambda x: x + get_shift(), snapshot.Role("f")))
    set_shift(7.0)
    for dtype in (np.float32, np.float64):
        assert [function(dtype(10)) for function in snapshots] == [11, 12, 11]
    assert snapshots[0] == snapshots[2] != snapshots[1]


def test_an_existing_fit_keeps_its_link():
    get_shift, set_shift = make_attribute()
    family, fits = families.gaussian(Link(lambda eta: eta + get_shift())), {}
    for shift in (1.0, 2.0):
        set_shift(shift)
        fits[shift] = jaxglm.fit(X, Y, family)
    set_shift(7.0)
    for shift, fit in fits.items():
        assert_allclose(fit.coef, LEAST_SQUARES - [shift, 0, 0])
        assert_allclose(fit.predict(), X @ LEAST_SQUARES)


def test_an_existing_fit_keeps_its_log_likelihood():
    get_variance, set_variance = make_array()
    family, fits = Family(lambda y, mu: compute_loglik(y, mu, 0) / get_variance()), {}
    for variance in (1.0, 4.0):
        set_variance(variance)
        fits[variance] = jaxglm.fit(X, Y, family)
    set_variance(7.0)
    for variance, fit in fits.items():
        assert_allclose(fit.cov, variance * np.linalg.inv(X.T @ X))
        assert_allclose(fit.loglik, -RESIDUAL_SUM / variance / 2)


def test_a_variance_function_and_its_support_follow_the_closure():
    get_power, set_power = make_closure()
    family = families.quasi(lambda mu: mu ** get_power(), link="log")
    for power, support in ((0.0, "real"), (2.0, "nonnegative")):
        set_power(power)
        assert_allclose(family.variance(3.0), 3**power)
        assert families.resolve(family).support == support


def test_a_custom_jvp_rule_is_part_of_the_snapshot(x64):
    get_factor, set_factor = make_attribute()
    function = jax.custom_jvp(lambda x: jnp.exp(x))
    function.defjvps(lambda tangent, value, x: get_factor() * function(x) * tangent)
    snapshots = []
    for factor in (2.0, 3.0):
        set_factor(factor)
        snapshots.append(snapshot.take_snapshot(function, snapshot.Role("f")))
    set_factor(7.0)
    assert snapshots[0] != snapshots[1]
    assert [jax.grad(jax.grad(jax.grad(entry)))(0.0) for entry in snapshots] == [8, 27]


def test_a_jitted_function_follows_the_closure(x64):
    get_shift, set_shift = make_closure()
    jitted = jax.jit(lambda x: x + get_shift())
    for shift in (1.0, 2.0):
        set_shift(shift)
        for function in (jitted, lambda x: jitted(x)):
            assert snapshot.take_snapshot(function, snapshot.Role("f"))(1.0) == 1 + shift


def test_a_family_that_is_an_argument_of_jit_follows_the_closure():
    get_shift, set_shift = make_closure()
    family = Family(lambda y, mu: compute_loglik(y, mu, 0) + get_shift())
    compute_log_prob = jax.jit(lambda family, y: family.log_prob(y, y))
    for shift in (1.0, 2.0):
        set_shift(shift)
        assert compute_log_prob(family, 0.5) == shift


def test_a_new_lambda_with_the_same_program_compiles_nothing():
    jaxglm.fit(X, Y, Family(lambda y, mu: compute_loglik(y, mu, 0.0)))
    with record_compilations() as events:
        fit = jaxglm.fit(X, Y, Family(lambda response, mu: -((response - mu - 0.0) ** 2) / 2))
    assert events == []
    assert_allclose(fit.coef, LEAST_SQUARES)


def test_an_unchanged_function_is_not_traced_again(monkeypatch):
    family = Family(compute_loglik_from_settings)
    expected = families.resolve(family)
    monkeypatch.setattr(jax, "make_jaxpr", None)
    assert families.resolve(family) == expected


def test_an_unpickled_fit_never_uses_a_changed_function(monkeypatch):
    pickled = pickle.dumps(jaxglm.fit(X, Y, Family(compute_loglik_from_settings)))
    monkeypatch.setitem(SETTINGS, "shift", 3.0)
    assert_allclose(pickle.loads(pickled).loglik, -RESIDUAL_SUM / 2)
    snapshot._programs.clear()
    with pytest.raises(RuntimeError, match=r"log-likelihood.*changed since the fit"):
        pickle.loads(pickled).family.density.loglik(1.0, mu=1.0)


def test_the_digest_is_the_same_in_another_process():
    def compute_sum(y, mu):
        total = jax.lax.fori_loop(0, 3, lambda i, total: total + jnp.logaddexp(y, mu), y)
        return jnp.where(y > 0, total, jax.scipy.stats.norm.logcdf(mu))

    loglik = families.resolve(Family(compute_sum)).density.loglik
    code = (
        f"import pickle; loglik = pickle.loads({cloudpickle.dumps(loglik)!r}); "
        "print(type(loglik)(loglik.source, loglik.role).digest, loglik(0.0, mu=0.0))"
    )
    digest, value = read_output(start_python(code)).split()
    assert digest == loglik.digest
    assert_allclose(float(value), np.log(0.5), rtol=1e-6)


def test_a_snapshot_can_be_called_inside_shard_map():
    mesh, spec = jax.make_mesh((1,), ("rows",)), jax.sharding.PartitionSpec("rows")
    family = Family(lambda y, mu: compute_loglik(y, mu, 1.0))
    compute = jax.shard_map(family.log_prob, mesh=mesh, in_specs=spec, out_specs=spec)
    y = jax.device_put(np.array([1.0, 3.0]), jax.sharding.NamedSharding(mesh, spec))
    assert_allclose(compute(y, 0 * y), [0, -2])
