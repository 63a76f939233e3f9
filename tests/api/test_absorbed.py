"""Absorbed effects against statsmodels' fits with dummy variables, and against closed forms."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special, stats
from statsmodels.discrete.truncated_model import TruncatedLFPoisson

import jaxglm
from jaxglm import FitWarning, Status, families, penalties

RNG = np.random.default_rng(0)
N = 240
FIRM, YEAR, REGION = RNG.integers(24, size=N), RNG.integers(5, size=N), RNG.integers(7, size=N)
X = RNG.normal(size=(N, 2))
ETA = X @ [0.4, -0.3] + RNG.normal(0, 0.4, 24)[FIRM] + 0.1 * YEAR
COUNTS = RNG.poisson(np.exp(ETA + 1)).astype(float)
ABSORB = [FIRM, YEAR]


def add_dummies(X, factors=ABSORB):
    first, *others = (np.eye(x.max() + 1)[x][:, np.unique(x)] for x in factors)
    return np.hstack([X, first, *(columns[:, 1:] for columns in others)])


def fit_dummies(y, family=None, X=X, factors=ABSORB, cov_type="nonrobust", **data):
    model = sm.GLM(y, add_dummies(X, factors), family or sm.families.Poisson(), **data)
    with warnings.catch_warnings(action="ignore"):
        return model.fit(tol=1e-12, cov_type=cov_type)


def assert_same_estimates(fit, expected):
    assert_allclose(fit.coef, expected.params[:2], 1e-6)
    assert_allclose(fit.se, expected.bse[:2], 1e-6)


@pytest.fixture(scope="module")
def fit():
    return jaxglm.fit(X, COUNTS, "poisson", absorb=ABSORB)


@pytest.fixture(scope="module")
def expected():
    return fit_dummies(COUNTS)


def test_members_equal_the_dummy_variable_fit(fit, expected):
    assert_same_estimates(fit, expected)
    actual = fit.deviance, fit.null_deviance, fit.loglik, fit.aic, fit.bic, fit.df_resid
    names = "deviance", "null_deviance", "llf", "aic", "bic_llf", "df_resid"
    assert_allclose(actual, [getattr(expected, name) for name in names], 1e-9)
    assert_allclose(fit.residuals(), expected.resid_deviance, atol=1e-7)
    assert_allclose(fit.predict(), expected.mu, 1e-7)
    assert_allclose(fit.predict(X, absorb=ABSORB), expected.mu, 1e-7)
    effects = fit.fixed_effects()
    assert_allclose(np.r_[effects[0], effects[1][1:]], expected.params[2:], atol=1e-7)
    contrast = expected.t_test(np.r_[1, -2, np.zeros(28)])
    assert_allclose(fit.contrast([1, -2]).se, contrast.sd.item(), 1e-6)
    assert_allclose(fit.to_frame().se, expected.bse[:2], 1e-6)
    assert "absorbed effects: 0 (24 levels), 1 (5 levels)" in str(fit.summary())


def test_likelihood_ratio_tests(fit, expected):
    without_first = fit_dummies(COUNTS, X=X[:, 1:])
    assert_allclose(fit.drop1().statistic[0], without_first.deviance - expected.deviance, 1e-8)
    test = jaxglm.compare(jaxglm.fit(X[:, :0], COUNTS, "poisson", absorb=FIRM), fit)
    reduced = fit_dummies(COUNTS, X=X[:, :0], factors=[FIRM])
    assert_allclose([test.statistic, test.df], [reduced.deviance - expected.deviance, 6], 1e-8)
    with pytest.raises(ValueError, match="not nested"):
        jaxglm.compare(jaxglm.fit(X, COUNTS, "poisson", absorb=REGION), fit)
    with pytest.raises(ValueError, match="same y"):
        jaxglm.compare(jaxglm.fit(X, COUNTS[::-1], "poisson", absorb=FIRM), fit)


@pytest.mark.slow
def test_f_test_of_the_effects():
    y, pooled = ETA + np.sin(np.arange(N)), sm.add_constant(X)
    test = jaxglm.compare(jaxglm.fit(pooled, y), jaxglm.fit(X, y, absorb=ABSORB), "F")
    expected = sm.OLS(y, add_dummies(X)).fit().compare_f_test(sm.OLS(y, pooled).fit())
    assert_allclose([test.statistic, test.p_value, test.df], expected, 1e-7)


def test_robust_covariances(fit):
    assert_allclose(fit.robust("HC0").se, fit_dummies(COUNTS, cov_type="HC0").bse[:2], 1e-6)
    model = sm.GLM(COUNTS, add_dummies(X), sm.families.Poisson())
    expected = model.fit(tol=1e-12, cov_type="cluster", cov_kwds={"groups": REGION})
    assert_allclose(fit.robust(clusters=REGION).se, expected.bse[:2], 1e-6)
    # Two clusters cannot test two restrictions.
    assert np.isnan(fit.robust(clusters=REGION > 3).wald_test(np.eye(2)).statistic)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0"])
def test_joint_covariance_with_a_sum_of_effects(fit, cov_type):
    gradient = np.cos(np.arange(N))
    factor = (fit if cov_type == "nonrobust" else fit.robust("HC0")).compute_joint_factor(
        [gradient]
    )
    rows = np.vstack([np.eye(2, 30), gradient @ add_dummies(0 * X)])
    covariance = fit_dummies(COUNTS, cov_type=cov_type).cov_params()
    assert_allclose(factor @ factor.T, rows @ covariance @ rows.T, 1e-5)


@pytest.mark.parametrize(
    "family, reference, y",
    [
        ("gaussian", sm.families.Gaussian(), ETA + RNG.normal(size=N)),
        ("gamma", sm.families.Gamma(), RNG.gamma(20, 1 / (ETA + 4) / 20)),
        (
            families.binomial("probit"),
            sm.families.Binomial(sm.families.links.Probit()),
            RNG.binomial(9, stats.norm.cdf(ETA)) / 9,
        ),
    ],
    ids=["gaussian", "gamma", "probit"],
)
@pytest.mark.filterwarnings("ignore:The InversePower link")
@pytest.mark.slow("gaussian", "probit")
def test_families_with_weights_and_offsets(family, reference, y):
    weights, frequency, offset = 1 + REGION / 3, 1 + np.arange(N) % 2, REGION / 100
    data = {"weights": weights, "frequency": frequency, "offset": offset}
    fit = jaxglm.fit(X, y, family, absorb=ABSORB, **data)
    rows = np.repeat(np.arange(N), frequency)
    expected = fit_dummies(
        y[rows], reference, X[rows], [FIRM[rows], YEAR[rows]], var_weights=weights[rows],
        offset=offset[rows],
    )  # fmt: skip
    assert_same_estimates(fit, expected)
    assert_allclose([fit.dispersion, fit.df_resid], [expected.scale, expected.df_resid], 1e-7)


def test_negative_binomial_estimates_theta():
    y = np.random.default_rng(1).negative_binomial(2, 2 / (2 + np.exp(ETA + 2)))
    options = {"information": "observed", "small_sample": False}
    fit = jaxglm.fit(X, y, "negative_binomial", absorb=ABSORB, **options)
    model = sm.NegativeBinomial(y, add_dummies(X))
    expected = model.fit(np.r_[fit_dummies(y).params, 0.4], "newton", tol=1e-12, disp=False)
    assert_same_estimates(fit, expected)
    assert_allclose(1 / fit.params["theta"], expected.params[-1], 1e-7)
    assert_allclose(fit.params_se["theta"], expected.bse[-1] / expected.params[-1] ** 2, 1e-5)
    robust = model.fit(expected.params, "newton", cov_type="HC0", disp=False)
    assert_allclose(fit.robust("HC0").se, robust.bse[:2], 1e-5)


@pytest.mark.slow
def test_negative_binomial_at_the_poisson_limit():
    y = np.round(np.exp(ETA + 1))
    with pytest.warns(FitWarning, match="BOUNDARY"):
        fit = jaxglm.fit(X, y, "negative_binomial", absorb=ABSORB, small_sample=False)
    assert fit.params["theta"] == np.inf
    assert_same_estimates(fit, fit_dummies(y))


@pytest.mark.slow
def test_hurdle_keeps_dropped_groups_in_its_zero_probability():
    y = np.where(FIRM == 0, 0, np.where(FIRM == 1, np.minimum(COUNTS, 1), COUNTS))
    fit = jaxglm.fit(X, y, families.hurdle(), absorb=ABSORB, small_sample=False)
    assert_allclose(fit.params["zero_probability"], np.mean(y == 0), 1e-7)
    rows = (y > 0) & (FIRM > 1)
    model = TruncatedLFPoisson(y[rows], add_dummies(X[rows], [FIRM[rows], YEAR[rows]]))
    expected = model.fit(method="newton", disp=False)
    assert_allclose([fit.coef, fit.se], [expected.params[:2], expected.bse[:2]], 1e-4)


@pytest.mark.slow
def test_student_t_leaves_a_minimum_between_two_outliers():
    y = np.r_[np.sin(np.arange(N - 2)), -50, 50]
    family = families.student_t(df=4, scale=1.0)
    fit = jaxglm.fit(X[:, :0], y, family, absorb=np.arange(N) >= N - 2)
    best = optimize.minimize_scalar(lambda x: -stats.t.logpdf(y[-2:] - x, 4).sum(), bounds=(40, 60))
    assert_allclose(abs(fit.fixed_effects()[0].iloc[1]), best.x, 1e-6)


def test_groups_without_information_follow_from_a_users_likelihood():
    family = jaxglm.Family(
        lambda y, log_mu, log1m_mu: y * log_mu + (1 - y) * log1m_mu, "logit", "binary"
    )
    y = np.where(
        FIRM == 0, 0, np.where(FIRM == 1, 1, (np.arange(N) * 0.618) % 1 < special.expit(ETA))
    )
    fit = jaxglm.fit(X, y, family, absorb=ABSORB)
    means = pd.Series(y).groupby(FIRM).mean()
    rows = np.isin(FIRM, means.index[(means > 0) & (means < 1)])
    expected = fit_dummies(y[rows], sm.families.Binomial(), X[rows], [FIRM[rows], YEAR[rows]])
    assert_same_estimates(fit, expected)
    assert (fit.status, fit.n_obs, fit.df_resid) == (0, rows.sum(), expected.df_resid)
    assert_array_equal(fit.fixed_effects()[0][:2], [-np.inf, np.inf])
    assert fit.absorbed.dropped_row_count == np.sum(~rows)
    assert_allclose(fit.predict(X, absorb=ABSORB)[~rows], y[~rows], atol=1e-10)


def test_the_likelihood_covers_dropped_groups_and_singletons():
    firm, y = np.r_[24, 25, FIRM[2:]], np.r_[3, 4, np.where(FIRM == 2, 0, COUNTS)[2:]]
    fit = jaxglm.fit(X, y, "poisson", absorb=[firm, YEAR])
    expected = fit_dummies(y, factors=[firm, YEAR])
    assert_same_estimates(fit, expected)
    assert_allclose([fit.loglik, fit.aic], [expected.llf, expected.aic], 1e-9)
    assert fit.n_obs == N - 2 - np.sum(firm == 2)
    assert_allclose(fit.predict(X, absorb=[firm, YEAR])[:2], [3, 4], 1e-7)
    assert "singletons dropped: 2" in str(fit.summary())


def test_a_dropped_group_predicts_its_limit_beside_an_undetermined_level():
    absorb = [FIRM, np.where(np.arange(N) == 0, 5, YEAR)]
    y = np.where(FIRM[0] == FIRM, 0, COUNTS)
    fit = jaxglm.fit(X, y, "poisson", absorb=absorb)
    assert np.isnan(fit.fixed_effects()[1][5])
    assert_allclose(fit.predict(X, absorb=absorb)[FIRM[0] == FIRM], 0, atol=1e-10)


def test_collinear_regressors_are_aliased(fit):
    age = (1e3 * np.sin(FIRM) + YEAR).astype(np.float32)
    columns = np.column_stack([np.ones(N), X[:, 0], age, X[:, 1] + 1e6, X[:, 0] + YEAR])
    with pytest.warns(FitWarning, match="collinear with the absorbed effects"):
        result = jaxglm.fit(columns, COUNTS, "poisson", absorb=ABSORB)
    assert_allclose(result.se, [np.nan, fit.se[0], np.nan, fit.se[1], np.nan], 1e-6)
    assert result.df_resid == fit.df_resid
    columns[0, 2] += 1
    assert_allclose(result.predict(columns, absorb=ABSORB), np.r_[np.nan, fit.predict()[1:]], 1e-6)


def test_separation_by_a_regressor_and_the_effects():
    is_separated = (COUNTS == 0) & (np.arange(N) < 120)
    columns = np.column_stack([X, is_separated + np.cos(FIRM)])
    with pytest.warns(FitWarning, match="SEPARATED"):
        fit = jaxglm.fit(columns, COUNTS, "poisson", absorb=ABSORB)
    rows = ~is_separated
    expected = fit_dummies(COUNTS[rows], X=X[rows], factors=[FIRM[rows], YEAR[rows]])
    assert_allclose(fit.se, [*expected.bse[:2], np.inf], 1e-6)
    assert fit.coef[2] < -20
    assert_allclose(fit.predict(columns, absorb=ABSORB)[rows], expected.mu, 1e-6)
    assert_allclose(fit.deviance, expected.deviance, 1e-8)


def test_complete_separation():
    with pytest.warns(FitWarning, match="SEPARATED"):
        fit = jaxglm.fit(X, np.where(X[:, 0] == X[:, 0].max(), 5, 0), "poisson", absorb=np.zeros(N))
    assert_array_equal(fit.se, [np.inf, np.inf])


@pytest.mark.parametrize(
    "factors",
    [[FIRM, YEAR + 5 * (FIRM > 11)], [FIRM, FIRM // 4, YEAR], [REGION, YEAR, REGION + YEAR]],
    ids=["disconnected", "nested", "age, period and cohort"],
)
def test_dependent_factors(factors):
    fit = jaxglm.fit(X, COUNTS, "poisson", absorb=factors)
    expected = fit_dummies(COUNTS, factors=factors)
    assert_same_estimates(fit, expected)
    assert fit.df_resid == expected.df_resid
    assert_allclose(fit.predict(X, absorb=factors), expected.mu, 1e-6)
    # A combination of levels is estimable if it is in the span of the fitted rows.
    mixed = [np.roll(codes, shift) for shift, codes in enumerate(factors)]
    old, new = add_dummies(0 * X, factors), add_dummies(0 * X, mixed)
    is_estimable = np.abs(new - new @ np.linalg.pinv(old, 1e-10) @ old).max(1) < 1e-8
    assert_array_equal(np.isfinite(fit.predict(X, absorb=mixed)), is_estimable)


@pytest.mark.parametrize("is_chain", [False, True])
def test_many_levels_solve_the_score_equations(is_chain):
    rng = np.random.default_rng(2)
    worker = np.arange(4000) // 5
    moves = rng.random(4000) < 0.3 if is_chain else rng.integers(300, size=4000)
    firm, x = (worker * 300 // 800 + moves) % 300, rng.normal(size=(4000, 1))
    y = 1 + rng.poisson(np.exp(x[:, 0] / 2 + np.sin(firm) + 1))
    fit = jaxglm.fit(x, y, "poisson", absorb=[worker, firm])
    worker_effects, firm_effects = fit.fixed_effects().values()
    mean = np.exp(x @ fit.coef + worker_effects.values[worker] + firm_effects[firm].values)
    design = add_dummies(x, [worker, firm])
    assert_allclose(design.T @ (y - mean), 0, atol=1e-7)
    information = (design.T * mean) @ design + 1e-9 * np.eye(design.shape[1])
    assert_allclose(fit.se**2, np.linalg.solve(information, np.eye(len(information))[0])[0], 1e-8)


@pytest.mark.slow
def test_unsorted_rows_of_many_levels_equal_the_within_estimator():
    rng = np.random.default_rng(3)
    person = rng.permutation(100_000) // 2
    x = rng.normal(size=len(person))
    y = x + np.sin(person) + rng.normal(size=len(person))
    fit = jaxglm.fit(x[:, None], y, absorb=person)
    x, y = (values - np.bincount(person, values)[person] / 2 for values in (x, y))
    expected = sm.OLS(y, x).fit(cov_type="cluster", cov_kwds={"groups": person})
    assert_allclose(fit.residuals("response"), expected.resid, atol=1e-10)
    assert_allclose(fit.robust(clusters=person).se, expected.bse, 2e-5)


def test_batch_equals_its_models(fit):
    y = np.stack([COUNTS, np.where(YEAR == 1, np.nan, COUNTS[::-1]), 0 * COUNTS])
    with pytest.warns(FitWarning, match="in model 2, no rows are left"):
        batch = jaxglm.fit(X, y, "poisson", absorb=ABSORB, missing="drop")
    assert_array_equal(batch.status, [0, 0, Status.INVALID_INPUT])
    rows = YEAR != 1
    expected = fit_dummies(y[1, rows], X=X[rows], factors=[FIRM[rows], YEAR[rows]])
    assert_same_estimates(batch[1], expected)
    assert_allclose(batch.aic, [fit.aic, expected.aic, np.nan], 1e-9)
    assert_allclose(batch.rank_models([1, 0])["mean"][0], COUNTS.mean())
    clustered = batch.robust(clusters=[pd.Series(FIRM), pd.Series(REGION)])
    assert_allclose(clustered[0].se, fit.robust(clusters=[FIRM, REGION]).se, 1e-9)
    assert_allclose(batch.fixed_effects()[1].loc[0], fit.fixed_effects()[1], atol=1e-9)
    assert_array_equal(np.isnan(batch[1].predict(X, absorb=ABSORB)), ~rows)


def test_labels_are_aligned_and_predict_without_the_data(expected):
    frame = pd.DataFrame({"firm": [f"firm {x}" for x in FIRM], "year": 2000.0 + YEAR})
    fit = jaxglm.fit(pd.DataFrame(X), COUNTS, "poisson", absorb=frame[::-1], keep_data=False)
    fit = pickle.loads(pickle.dumps(fit))
    assert_same_estimates(fit, expected)
    assert_allclose(fit.predict(X, absorb=frame[["year", "firm"]]), expected.mu, 1e-7)
    frame.loc[0, "year"], frame.loc[1, "firm"] = 1999, None
    with pytest.raises(ValueError, match=r"'year' has levels that were not seen in the fit: 1999"):
        fit.predict(X, absorb=frame)
    assert_allclose(
        fit.predict(X, absorb=frame, unseen="nan"), [np.nan] * 2 + [*expected.mu[2:]], 1e-7
    )
    eta = fit.predict(X, absorb=frame, scale="link", unseen="zero")[0]
    assert_allclose(eta, X[0] @ expected.params[:2] + expected.params[2 + FIRM[0]], 1e-6)
    with pytest.raises(ValueError, match="keep_data=False"):
        fit.robust()


@pytest.mark.parametrize(
    "call",
    [
        lambda fit: fit.leverage(),
        lambda fit: fit.cooks_distance(),
        lambda fit: fit.information(),
        lambda fit: fit.score(),
        lambda fit: fit.conf_int(method="profile"),
        lambda fit: fit.predict_interval(X),
        lambda fit: fit.predict(X),
        lambda fit: fit.robust("HC3"),
        lambda fit: jaxglm.bootstrap(fit),
        lambda fit: jaxglm.compare(fit, fit, "score"),
    ],
)
def test_unavailable_members_are_refused(fit, call):
    with pytest.raises(ValueError, match="absorbed effects"):
        call(fit)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"absorb": []}, "absorb is empty"),
        ({"absorb": "firm"}, "a label per row"),
        ({"absorb": [FIRM[1:]]}, "for 240 rows"),
        ({"absorb": np.column_stack(ABSORB)}, "several factors as a list"),
        ({"absorb": np.r_[1, np.nan, FIRM[2:]]}, "missing label in row 1"),
        ({"absorb": np.arange(N)}, "no rows are left"),
        ({"penalty": penalties.ridge(1)}, "penalty= cannot be combined"),
        ({"y": COUNTS - 1}, "y must be zero or more"),
    ],
)
def test_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        jaxglm.fit(**{"X": X, "y": COUNTS, "family": "poisson", "absorb": ABSORB} | arguments)


def test_jax_arrays_are_read_but_not_traced(expected):
    assert_same_estimates(
        jaxglm.fit(X, jnp.array(COUNTS), "poisson", absorb=[jnp.array(FIRM), YEAR]), expected
    )
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(lambda y: jaxglm.fit(X, y, "poisson", absorb=ABSORB).coef)(COUNTS)
