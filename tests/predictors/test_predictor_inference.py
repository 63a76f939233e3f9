"""Members of a fit with several predictors, against models that reduce to closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats

import jaxglm
from jaxglm import Family, Parameter, families, penalties

X, COUNTS = simulate(models=(8,), n=60)
Z = np.column_stack([np.ones(60), np.arange(60) % 2])
RESPONSE = X @ [1, 2, -1] + np.random.default_rng(1).normal(size=60) * (1 + 2 * Z[:, 1])
CLASSES = np.digitize(X[:, 1] + np.random.default_rng(2).logistic(size=(8, 60)), [-0.7, 0.7])


@pytest.fixture(scope="module")
def two_variances():
    return jaxglm.fit(Z, RESPONSE, designs={"dispersion": Z}, small_sample=False)


def test_a_variance_per_group_has_its_closed_form(two_variances):
    groups = RESPONSE.reshape(30, 2)
    variance = two_variances.predictors["dispersion"]
    assert_allclose(two_variances.coef, np.diff(groups.mean(0), prepend=0))
    assert_allclose(variance.coef, np.diff(np.log(groups.var(0)), prepend=0))
    assert_allclose(variance.se, np.sqrt([2 / 30, 4 / 30]))
    assert_allclose(variance.predict(Z[:2]), groups.var(0))
    assert_allclose(two_variances.se[1] ** 2, groups.var(0).sum() / 30)
    assert np.isnan(two_variances.dispersion)


def test_a_contrast_may_span_predictors(two_variances):
    fit, variance = two_variances, two_variances.predictors["dispersion"]
    for contrast in ("x1 - dispersion:x1", [0, 1, 0, -1], {"x1": 1, "dispersion:x1": -1}):
        result = fit.contrast(contrast)
        assert_allclose(result.estimate, fit.coef[1] - variance.coef[1])
        assert_allclose(result.se, np.hypot(fit.se[1], variance.se[1]))
    assert_allclose(variance.contrast([1, 1]).se, np.sqrt(2 / 30))
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        fit.contrast([1, 0, 0])


@pytest.mark.slow
def test_likelihood_ratio_for_equal_variances_has_its_closed_form(two_variances):
    variances = RESPONSE.reshape(30, 2).var(0)
    expected = 60 * np.log(variances.mean()) - 30 * np.log(variances).sum()
    test = jaxglm.compare(jaxglm.fit(Z, RESPONSE), two_variances)
    assert_allclose([test.statistic, test.df], [expected, 1])
    variance = two_variances.predictors["dispersion"]
    assert_allclose(variance.drop1().statistic[1], expected)
    assert_allclose(variance.contrast([0, 1], method="profile").statistic ** 2, expected)
    with pytest.raises(ValueError, match="not nested"):
        jaxglm.compare(two_variances, jaxglm.fit(np.c_[Z, X[:, 1:]], RESPONSE))


@pytest.mark.slow
def test_a_constant_dispersion_design_is_weighted_least_squares():
    weights = np.linspace(0.5, 3, 60)
    fit = jaxglm.fit(X, RESPONSE, weights=weights, designs={"dispersion": Z[:, :1]})
    plain = jaxglm.fit(X, RESPONSE, weights=weights)
    for member in ("coef", "se", "p_value", "loglik", "aic", "r_squared"):
        assert_allclose(getattr(fit, member), getattr(plain, member), 1e-6, err_msg=member)
    assert_allclose(fit.leverage(), plain.leverage())
    assert_allclose(fit.robust().se, plain.robust().se)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["multinomial", "ordinal"])
def test_two_classes_are_logistic_regression(family):
    y, columns = (CLASSES[0] > 0).astype(int), slice(family == "ordinal", None)
    options = {"offset": X[:, 2] / 3, "frequency": np.arange(60) % 3}
    fit, plain = (
        jaxglm.fit(X[:, columns], y, family, **options),
        jaxglm.fit(X, y, "binomial", **options),
    )
    clusters = np.arange(60) // 4

    def list_results(fit):
        return [
            fit.coef, fit.se, fit.conf_int(method="profile")[..., 1], fit.drop1().statistic,
            fit.robust(clusters=clusters).se,
            jaxglm.bootstrap(fit, 16).conf_int(method="bca")[..., 0],
        ]  # fmt: skip

    for actual, expected in zip(list_results(fit), list_results(plain), strict=True):
        assert_allclose(np.ravel(actual), expected[columns], rtol=1e-4)
    assert_allclose(
        [fit.deviance, fit.null_deviance, fit.aic], [plain.deviance, plain.null_deviance, plain.aic]
    )
    interval, expected = fit.predict_interval(), plain.predict_interval()
    assert_allclose(interval.lower[:, 1], expected.lower)
    assert_allclose(fit.residuals("response")[:, 1], plain.residuals("response"))


@pytest.mark.slow
def test_a_poisson_hurdle_separates_into_a_logistic_regression():
    y = COUNTS * (CLASSES > 0)
    fit = jaxglm.fit(X, y, families.hurdle(), designs={"zero_probability": Z}, small_sample=False)
    zeros, expected = fit.predictors["zero_probability"], jaxglm.fit(Z, y == 0, "binomial")
    assert_allclose([zeros.coef, zeros.se], [expected.coef, expected.se], 1e-6, 1e-9)
    assert_allclose(zeros.predict_interval().upper, expected.predict_interval().upper)
    mu = fit.predict(X, scale="mu")
    mean = (1 - expected.predict()) * mu / -np.expm1(-mu)
    assert_allclose(fit.predict(X, designs={"zero_probability": Z}), mean, 1e-6)
    with pytest.raises(ValueError, match="new rows need designs="):
        fit.predict(X)


@pytest.mark.slow
def test_groups_equal_separate_fits():
    labels = np.array(["a", "b", "c"])[CLASSES[:2].ravel()]
    data = pd.DataFrame({"y": labels, "x": np.tile(X[:, 1], 2), "site": np.repeat(["n", "s"], 60)})
    fit = jaxglm.glm("y ~ x", data.sample(frac=1, random_state=0), "multinomial", by="site")
    single = jaxglm.fit(X[:, :2], CLASSES[1], "multinomial")
    assert_allclose([fit["s"].coef, fit["s"].se], [single.coef, single.se], 1e-6)
    assert_allclose(fit.predict(data)[60:], single.predict(), 1e-6)
    assert fit.residuals("response").shape == (120, 3)


@pytest.mark.slow
def test_the_lasso_satisfies_its_optimality_conditions():
    fit = jaxglm.fit(X, CLASSES[0], "multinomial", penalty=penalties.lasso(0.04))
    probabilities = special.softmax(X @ np.pad(fit.coef, ((1, 0), (0, 0))).T, 1)
    score = (np.eye(3)[CLASSES[0]] - probabilities).T[1:] @ X / 60
    is_zero = fit.coef == 0
    assert 0 < is_zero.sum() < 4
    assert (abs(score[is_zero]) < 0.04).all()
    assert_allclose(score[~is_zero], (0.04 * np.sign(fit.coef) * [0, 1, 1])[~is_zero], atol=1e-8)


def compute_skew_normal_loglik(y, mu, scale, skew):
    z = (y - mu) / scale
    return (
        jnp.log(2 / scale) + jax.scipy.stats.norm.logpdf(z) + jaxglm.links.probit.log_mu(skew * z)
    )


@pytest.mark.slow
def test_a_users_location_and_scale_model_matches_scipy():
    X, _ = simulate(n=200)
    y = stats.skewnorm.rvs(3, X @ [1, 2, 0], np.exp(X[:, 2] / 2), random_state=0)
    family = Family(
        compute_skew_normal_loglik, params={"scale": 1.0, "skew": Parameter(1.0, "identity")}
    )
    fit = jaxglm.fit(X[:, :2], y, family, designs={"scale": X[:, ::2]})

    def compute_cost(b):
        return -stats.skewnorm.logpdf(y, b[4], X[:, :2] @ b[:2], np.exp(X[:, ::2] @ b[2:4])).sum()

    expected = optimize.minimize(compute_cost, [1, 2, 0, 0.5, 3], tol=1e-9)
    assert_allclose([*fit.joint.coef, fit.params["skew"]], expected.x, atol=1e-4)
    assert_allclose(fit.loglik, -expected.fun)


@pytest.mark.slow
def test_a_users_family_of_classes_takes_a_tuple_of_predictors():
    def compute_loglik(y, log_mu):
        return jax.nn.log_softmax(jnp.array([0, *log_mu]))[y.astype(int)]

    fit = jaxglm.fit(X, CLASSES[0], Family(compute_loglik, "log", "categorical"))
    counts = jaxglm.fit(
        np.kron(np.eye(3), X)[:, 3:],
        np.eye(3)[CLASSES[0]].T.ravel(),
        "poisson",
        absorb=[np.tile(np.arange(60), 3)],
    )
    assert_allclose([fit.joint.coef, fit.joint.se], [counts.coef, counts.se], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multinomial", "ordinal", "zero_inflated"])
def test_derivatives_match_finite_differences(name, x64):
    y, columns = CLASSES[0], slice(name == "ordinal", None)
    if name == "zero_inflated":
        family, y = families.zero_inflated(), COUNTS[0] * (y > 0)
    else:
        family = getattr(families, name)(classes=range(3))

    def compute_results(shift, y):
        designs = {"zero_probability": Z + shift * X[:, 1:]} if name == "zero_inflated" else None
        design = (X + shift * X**2)[:, columns]
        fit = jaxglm.fit(design, y, family, designs=designs, weights=1 + shift * Z[:, 1])
        return jnp.concatenate([fit.joint.coef, fit.joint.se, fit.predict()[0].reshape(-1)])

    values = jax.jit(jax.vmap(compute_results, (0, None)))(jnp.array([-1e-5, 1e-5]), y)
    gradient = jax.jit(jax.jacrev(compute_results))(0.0, y)
    assert_allclose(gradient, (values[1] - values[0]) / 2e-5, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_a_tall_model_starts_from_a_sample_and_solves_its_score_equations():
    X, _ = simulate(n=40_000)
    rng = np.random.default_rng(0)
    y = np.argmax(X @ rng.normal(size=(3, 4)) + rng.gumbel(size=(40_000, 4)), 1)
    fit = jaxglm.fit(X, y, "multinomial")
    p = special.softmax(X @ np.pad(fit.coef, ((1, 0), (0, 0))).T, 1)[:, 1:]
    assert_allclose((np.eye(4)[y][:, 1:] - p).T @ X, 0, atol=1e-4)
    weight = p[:, :, None] * (np.eye(3) - p[:, None])
    information = np.einsum("njk,na,nb->jakb", weight, X, X).reshape(9, 9)
    assert_allclose(fit.cov, np.linalg.inv(information), rtol=1e-5, atol=1e-11)


def test_a_shuffled_design_is_aligned_by_its_index(two_variances):
    frame = pd.DataFrame(Z, columns=["one", "arm"])
    designs = {"dispersion": frame.sample(frac=1, random_state=0)}
    fit = jaxglm.fit(frame, RESPONSE, designs=designs, small_sample=False)
    assert fit.joint.names == ("one", "arm", "dispersion:one", "dispersion:arm")
    assert_array_equal(fit.joint.coef, two_variances.joint.coef)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("poisson", {"designs": {"theta": Z}}, "not a parameter of poisson"),
        (families.negative_binomial(2), {"designs": {"theta": Z}}, "theta is fixed"),
        ("quasi_poisson", {"designs": {"dispersion": Z}}, "needs a full density"),
        ("gaussian", {"designs": {"dispersion": Z[1:]}}, "must have the 60 rows"),
        (
            "gaussian",
            {"designs": {"dispersion": Z[:, 1]}},
            r"designs\['dispersion'\] must have shape",
        ),
        (
            "gaussian",
            {"designs": {"dispersion": Z}, "moderate": True},
            "moderate= is not available",
        ),
        (
            "gaussian",
            {"designs": {"dispersion": Z}, "penalty": penalties.ridge(1, np.ones(3))},
            "dispersion:x0",
        ),
    ],
)
def test_invalid_designs_are_refused(family, options, message):
    with pytest.raises(ValueError, match=message):
        jaxglm.fit(X, COUNTS, family, **options)
