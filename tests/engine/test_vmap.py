import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ESTIMATES, assert_same_fit, fit_silently, simulate
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm
from jaxglm import Status, families

pytestmark = pytest.mark.usefixtures("strict_promotion")


def fit_poisson(X, y):
    return jaxglm.fit(X, y, "poisson")


def test_mapping_over_responses_is_a_batch():
    X, y = simulate(models=(5,))
    fits, expected = jax.vmap(fit_poisson, (None, 0))(X, y), fit_poisson(X, y)
    assert_same_fit(fits, expected, (*ESTIMATES, "p_value", "null_deviance", "aic"), rtol=1e-4)
    assert_allclose(fits[3].predict(), expected[3].predict(), rtol=1e-4)


@pytest.mark.slow
def test_mapped_models_keep_their_own_statuses(x64):
    X, y = simulate(designs=(5,))
    X[1, :, 2], y[2], y[3, 0] = X[1, :, 1], 0, np.nan
    fits = jax.jit(jax.vmap(fit_poisson))(X, y)
    statuses = [0, Status.RANK_DEFICIENT, Status.SEPARATED, Status.INVALID_INPUT, 0]
    assert_array_equal(fits.status, statuses)
    finite = np.array([0, 1, 4])
    assert_same_fit(fits[finite], fit_silently(X, y, "poisson")[finite])


@pytest.mark.slow
def test_mapping_over_a_batch_of_batches():
    X, y = simulate(models=(2, 5))
    fits, expected = jax.vmap(fit_poisson, (None, 0))(X, y), fit_poisson(X, y)
    assert_same_fit(fits, expected, (*ESTIMATES, "loglik"), rtol=1e-4)
    assert_allclose(fits.predict(), expected.predict(), rtol=1e-4)


@pytest.mark.slow
def test_nested_maps_over_any_axis():
    X, y = simulate(designs=(2, 1))[0], simulate(models=(3,))[1]
    over_columns = jax.vmap(lambda X, y: fit_poisson(X, y).coef, (None, 1))
    coef = jax.jit(jax.vmap(over_columns, (0, None)))(X[:, 0], y.T)
    assert_allclose(coef, fit_poisson(X, y).coef, atol=1e-4)


@pytest.mark.slow
def test_mapping_over_a_fixed_parameter():
    X, y = simulate("negative_binomial")
    theta = np.array([0.3, 1, 2, 10, 1e4])
    se = jax.vmap(lambda t: jaxglm.fit(X, y, families.negative_binomial(t)).se)(jnp.asarray(theta))
    assert_allclose(se, jaxglm.fit(X, y, families.negative_binomial(theta)).se, rtol=1e-4)
