"""Real data against R's glm. The cases and expected values come from reference/glm.R."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_agrees_with_r, load_case_data, load_reference
from numpy.testing import assert_allclose
from scipy import stats

import jaxglm
from jaxglm import Link, families, links

CASES = load_reference("glm")
OTHER_LINKS = {
    "cube_root": links.power(1 / 3),
    "gompertz": Link(inverse=lambda eta: 50 * jnp.exp(-jnp.exp(-eta))),
}
OTHER_FAMILIES = {
    "quasi_mu": families.quasi(lambda mu: mu, "log"),
    "quasi_mu_squared": families.quasi(lambda mu: mu**2, "log"),
    "tweedie_1.2": families.tweedie(power=1.2),
    "tweedie_1.5": "tweedie",
    "tweedie_2.5": families.tweedie(power=2.5),
}


def build_family(name):
    family, link, *_ = name.split("/")
    return OTHER_FAMILIES.get(family) or getattr(families, family)(link=OTHER_LINKS.get(link, link))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow(
    "softplus", "cube_root", "cauchit", "/loglog", "gompertz", "mu_squared", "gaussian/inverse"
)
def test_fit(name):
    fit = jaxglm.fit(family=build_family(name), **load_case_data(CASES[name]))
    # R's glm has no Tweedie density. That is compared with glmmTMB's in tests/families.
    absent = {"loglik", "aic", "bic"} if name.startswith("tweedie_1.") else set()
    assert_agrees_with_r(fit, CASES[name], CASES[name]["expect"].keys() - absent)
    assert_allclose(fit.predict()[:3], CASES[name]["first_means"], rtol=1e-6)


def test_predictions_for_new_rows():
    case = CASES["poisson/log"]
    data = load_case_data(case)
    fit, rows, offset = jaxglm.fit(family="poisson", **data), data["X"][:3], data["offset"][:3]
    assert_allclose(fit.predict(rows, offset), case["first_means"], rtol=1e-6)
    assert_allclose(fit.predict(rows, offset, "link"), np.log(case["first_means"]), rtol=1e-6)
    with pytest.raises(ValueError, match="offset"):
        fit.predict(rows)


def test_a_rate_weighted_by_exposure_is_a_count_with_an_offset():
    case = CASES["poisson/log"]
    data = load_case_data(case)
    exposure = np.exp(data["offset"])
    fit = jaxglm.fit(data["X"], data["y"] / exposure, "poisson", weights=data["weights"] * exposure)
    assert_agrees_with_r(fit, case, ["coef", "se", "deviance", "null_deviance"])


def test_a_fixed_dispersion_gives_z_tests():
    case = CASES["gamma/log/plain"]
    fit = jaxglm.fit(family=families.gamma("log").fix(dispersion=4.0), **load_case_data(case))
    expected = case["expect"]
    se = np.array(expected["se"]) * np.sqrt(4 / expected["dispersion"])
    assert fit.dispersion == 4
    assert_allclose(fit.se, se, rtol=1e-6)
    assert_allclose(fit.p_value, 2 * stats.norm.sf(np.abs(expected["coef"]) / se), rtol=1e-6)
