"""A fit as an object: pickled, flattened, kept without data, or outliving a change to its data."""

import pickle

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ESTIMATES, assert_same_fit, simulate
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm
from jaxglm import Family, families

ON_DEMAND = {
    "null_deviance": lambda fit: fit.null_deviance,
    "loglik": lambda fit: fit.loglik,
    "predict": lambda fit: fit.predict(),
    "score": lambda fit: fit.score(np.zeros(3)),
}


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
@pytest.mark.slow("negative_binomial")
def test_pickling(family):
    fit = jaxglm.fit(*simulate(family, models=(8,)), family)
    restored = pickle.loads(pickle.dumps(fit))
    assert_same_fit(restored, fit, (*ESTIMATES, "null_deviance", "aic"), rtol=1e-14)
    assert_array_equal(restored.predict(), fit.predict())


def test_pickling_a_fit_of_strided_data():
    X, y = simulate(models=(10,))
    fit = jaxglm.fit(np.asfortranarray(X), y[::2], "poisson")
    assert_allclose(pickle.loads(pickle.dumps(fit)).loglik, fit.loglik, rtol=1e-14)


def test_cloudpickling_a_family_that_holds_a_lambda():
    X, y = simulate()
    fit = jaxglm.fit(X, y, Family(lambda y, mu: y * jnp.log(mu) - mu, "log", "count"))
    assert_allclose(pickle.loads(cloudpickle.dumps(fit)).predict(X), np.exp(X @ fit.coef))


@pytest.mark.parametrize("name", ["tweedie", "student_t", "quasi_binomial", "beta"])
def test_an_unpickled_family_is_equal(name):
    family = getattr(families, name)()
    assert pickle.loads(pickle.dumps(family)) == family


def test_a_fit_is_an_immutable_pytree():
    fit = jaxglm.fit(*simulate(), "poisson")
    with pytest.raises(AttributeError):
        fit.coef = np.zeros(3)
    leaves, structure = jax.tree.flatten(fit)
    assert all(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves)
    assert_same_fit(jax.tree.unflatten(structure, leaves), fit, (*ESTIMATES, "aic"))


def test_without_its_data_a_fit_is_small_and_still_predicts():
    X, y = simulate(n=200_003)
    fit = jaxglm.fit(X, y > 4, "binomial", keep_data=False)
    assert len(pickle.dumps(fit)) < 10_000
    assert np.isfinite([fit.se, fit.p_value]).all()
    assert_allclose(fit.predict(X[:4], scale="link"), X[:4] @ fit.coef)
    with pytest.raises((ValueError, RuntimeError), match="keep_data"):
        fit.predict()


def swap_two_rows(array):
    array[[3, 11]] = array[[11, 3]]


def change_one_value(array):
    array.flat[array.size // 2 + 1] += 1


@pytest.mark.parametrize("change", [swap_two_rows, change_one_value])
@pytest.mark.parametrize("name", ["X", "y", "weights", "offset"])
def test_after_a_change_in_place_a_member_is_correct_or_raises(name, change):
    X, y = simulate()
    data = {"X": X, "y": y, "weights": np.linspace(1, 2, 40), "offset": np.linspace(0, 1, 40)}
    untouched = jaxglm.fit(family="poisson", **{key: a.copy() for key, a in data.items()})
    fit = jaxglm.fit(family="poisson", **data)
    change(data[name])
    assert_same_fit(fit, untouched)
    assert_correct_or_raises(fit, untouched)


def test_a_change_to_one_value_of_a_large_batch_is_detected():
    X, y = simulate(models=(10_007,))
    untouched, fits = jaxglm.fit(X, y.copy(), "poisson"), jaxglm.fit(X, y, "poisson")
    y[7001, 13] += 1
    assert_correct_or_raises(fits, untouched)
    assert_correct_or_raises(fits[7001], untouched[7001])


def test_mutating_fixed_parameters_does_not_change_the_fit():
    X, y = simulate("negative_binomial", models=(5,))
    theta = np.arange(1.0, 6)
    untouched, fits = (jaxglm.fit(X, y, families.negative_binomial(t)) for t in (+theta, theta))
    theta *= 2
    assert_correct_or_raises(fits, untouched)


def assert_correct_or_raises(fit, untouched):
    for member, read in ON_DEMAND.items():
        try:
            actual = read(fit)
        except RuntimeError as error:
            assert "changed" in str(error)
        else:
            assert_allclose(actual, read(untouched), rtol=1e-12, err_msg=member)
