"""Saddlepoint p-values, and screens with estimates=False."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from procedures.screen_helpers import (
    CANDIDATE_COUNT,
    GENOTYPES,
    INCOMPLETE_GENOTYPES,
    N,
    X,
    Y,
    make_degenerate_candidates,
)
from scipy import optimize, sparse, special, stats

import jaxglm
from jaxglm import Family, FitWarning, Status, families, penalties
from jaxglm.engine.batch import Batch
from jaxglm.objective.model import Model
from jaxglm.procedures.screening import driver, score

THETA, DISPERSION = 2.0, 0.5
THRESHOLD = stats.chi2.isf(0.1, 1)
LINKS = sm.families.links
# For y with mean mu at unit dispersion: K(t), K'(t), K''(t), and the supremum of K's domain.
CUMULANT_FUNCTIONS = {
    sm.families.Binomial: lambda t, mu: (
        np.logaddexp(np.log1p(-mu), np.log(mu) + t),
        (tilted := special.expit(special.logit(mu) + t)),
        tilted * (1 - tilted),
        np.inf,
    ),
    sm.families.Poisson: lambda t, mu: (mu * np.expm1(t), mu * np.exp(t), mu * np.exp(t), np.inf),
    sm.families.NegativeBinomial: lambda t, mu: (
        -THETA * np.log1p(-mu / THETA * np.expm1(t)),
        (tilted := mu * np.exp(t) / (1 - mu / THETA * np.expm1(t))),
        tilted + tilted**2 / THETA,
        np.log1p(THETA / mu),
    ),
    sm.families.Gamma: lambda t, mu: (
        -np.log1p(-mu * t), mu / (1 - mu * t), (mu / (1 - mu * t)) ** 2, 1 / mu,
    ),
}  # fmt: skip


def fit_null(X, y, column, family, weights, offset=None):
    """From statsmodels' null fit: mu, and the efficient score's coefficient of each y - mu."""
    mu = sm.GLM(y, X, family, offset=offset, var_weights=weights).fit(tol=1e-13).mu
    slope = 1 / family.link.deriv(mu)
    projection = sm.WLS(column, X, weights * slope**2 / family.variance(mu)).fit()
    return mu, projection.resid * slope / family.variance(mu)


def compute_expected_log_p(X, y, column, family, weights=None, offset=None):
    """The r* formula, from the closed-form cumulant generating function and Brent's method."""
    weights = np.ones(len(y)) if weights is None else weights
    mu, coefficient = fit_null(X, y, column.astype(float), family, weights, offset)
    score, variance = (
        weights * coefficient @ (y - mu),
        weights * coefficient**2 @ family.variance(mu),
    )
    if score**2 / variance < THRESHOLD:
        return stats.chi2.logsf(score**2 / variance, 1)

    def compute_log_tail(a):
        def evaluate(t):
            value, first, second, _ = CUMULANT_FUNCTIONS[type(family)](t * a, mu)
            return (
                weights @ (value - t * a * mu),
                weights * a @ (first - mu),
                weights * a**2 @ second,
            )

        supremum = CUMULANT_FUNCTIONS[type(family)](0, mu)[3]
        upper = min((supremum / a)[a > 0].min() * (1 - 1e-9), 100 / abs(a).max())
        t = optimize.brentq(lambda t: evaluate(t)[1] - abs(score), 0, upper, xtol=1e-14)
        w = np.sqrt(2 * (t * abs(score) - evaluate(t)[0]))
        return special.log_ndtr(-w - np.log(t * np.sqrt(evaluate(t)[2]) / w) / w)

    return np.logaddexp(compute_log_tail(coefficient), compute_log_tail(-coefficient))


def simulate_response(family):
    rng = np.random.default_rng(2)
    eta = 0.3 * X[:, 1] + np.array([0.6, -0.5, 0.4, 0.3]) @ (GENOTYPES[:4] - 0.6)
    mu = np.exp(eta)
    return {
        sm.families.Binomial: 1.0 * (rng.random(N) < special.expit(2 * eta - 2)),
        sm.families.Poisson: 1.0 * rng.poisson(mu),
        sm.families.NegativeBinomial: 1.0 * rng.negative_binomial(THETA, THETA / (THETA + mu)),
        sm.families.Gamma: rng.gamma(1 / DISPERSION, DISPERSION * mu),
    }[type(family)]


def screen_null(X, y, candidates, family="binomial", test="saddlepoint", **options):
    return jaxglm.screen(X, y, candidates, family, test, estimates=False, **options)


def compute_bernoulli_loglik(y, mu):
    return y * jnp.log(mu) + (1 - y) * jnp.log(1 - mu)


@pytest.mark.parametrize(
    ("family", "reference_family", "dispersion"),
    [
        ("binomial", sm.families.Binomial(), 1),
        (families.binomial("cloglog"), sm.families.Binomial(LINKS.CLogLog()), 1),
        ("poisson", sm.families.Poisson(), 1),
        (families.negative_binomial(THETA), sm.families.NegativeBinomial(alpha=1 / THETA), 1),
        (
            families.gamma("log").fix(dispersion=DISPERSION),
            sm.families.Gamma(LINKS.Log()),
            DISPERSION,
        ),
    ],
    ids=["logit", "cloglog", "poisson", "negative_binomial", "gamma"],
)
@pytest.mark.slow
def test_p_values_equal_the_closed_form_saddlepoint(family, reference_family, dispersion):
    y, weights = simulate_response(reference_family), np.full(N, 1 / dispersion)
    result = screen_null(X, y, GENOTYPES, family)
    expected = [compute_expected_log_p(X, y, g, reference_family, weights) for g in GENOTYPES]
    assert (result.statistic > THRESHOLD).sum() >= 3
    assert_allclose(result.log_p_value, expected, 1e-5)
    assert_allclose(result.p_value, np.exp(result.log_p_value))


@pytest.mark.slow
def test_trials_frequency_offset_and_missing_values():
    rng = np.random.default_rng(3)
    trials, frequency, offset = rng.integers(1, 5, N), rng.integers(3, size=N), rng.normal(size=N)
    y = rng.binomial(trials, special.expit(offset - 2 + 0.4 * GENOTYPES[:3].sum(0))) / trials
    y[5] = np.nan
    options = {"weights": trials, "frequency": frequency, "offset": offset, "missing": "drop"}
    result = screen_null(X, y, INCOMPLETE_GENOTYPES, missing_value=-1, **options)
    for index, column in enumerate(INCOMPLETE_GENOTYPES):
        rows = np.repeat(np.arange(N), frequency * (column >= 0) * ~np.isnan(y))
        expected = compute_expected_log_p(
            X[rows], y[rows], column[rows], sm.families.Binomial(), trials[rows], offset[rows]
        )
        assert_allclose(result.log_p_value[index], expected, 1e-5)
        assert result.n_obs[index] == len(rows)


def test_p_values_approximate_exact_enumeration():
    rng, row_count = np.random.default_rng(4), 18
    design = np.column_stack([np.ones(row_count), rng.normal(size=row_count)])
    y = 1.0 * (np.arange(row_count) < 5)
    candidates = (
        rng.normal(size=(CANDIDATE_COUNT, row_count))
        + np.linspace(1, 3, CANDIDATE_COUNT)[:, None] * y
    )
    outcomes = (np.arange(2**row_count)[:, None] >> np.arange(row_count) & 1).astype(float)
    expected = []
    for column in candidates:
        mu, coefficient = fit_null(design, y, column, sm.families.Binomial(), np.ones(row_count))
        probability = np.exp(outcomes @ special.logit(mu) + np.log1p(-mu).sum())
        scores = outcomes @ coefficient - mu @ coefficient
        expected.append(probability[abs(scores) >= abs((y - mu) @ coefficient) - 1e-9].sum())
    p_value = screen_null(design, y, candidates).p_value
    assert min(expected) < 1e-4
    # Below 1e-3 a single outcome holds much of the tail's probability.
    assert (abs(p_value / expected - 1) < np.where(p_value > 1e-3, 0.1, 0.5)).all()


def test_counts_approximate_exact_enumeration():
    # X is nonzero in no row in which a candidate is, so S is a sum over the carriers alone.
    rng, carrier_count = np.random.default_rng(7), 4
    is_carrier, means = np.arange(N) < carrier_count, np.array([2.0, 3.0, 1.5, 4.0])
    y, offset = simulate_response(sm.families.Poisson()), np.zeros(N)
    y[is_carrier], offset[is_carrier] = [10, 9, 3, 4], np.log(means)
    candidates = rng.uniform(0.2, 2, (CANDIDATE_COUNT, N)) * is_carrier
    outcomes = np.indices((26,) * carrier_count).reshape(carrier_count, -1).T
    probability = stats.poisson.pmf(outcomes, means).prod(1)
    observed = candidates[:, is_carrier] @ (y[is_carrier] - means)
    expected = probability @ (abs((outcomes - means) @ candidates[:, is_carrier].T) >= observed)
    result = screen_null(X * ~is_carrier[:, None], y, candidates, "poisson", offset=offset)
    assert expected.min() < 1e-5 and (stats.chi2.sf(result.statistic, 1) / expected).min() < 0.01
    assert_allclose(result.p_value, expected, 0.1)


@pytest.mark.parametrize(
    ("family", "reference_family"),
    [
        ("binomial", sm.families.Binomial()),
        (families.binomial("cloglog"), sm.families.Binomial(LINKS.CLogLog())),
        ("poisson", sm.families.Poisson()),
        (families.negative_binomial(THETA), sm.families.NegativeBinomial(alpha=1 / THETA)),
    ],
    ids=["logit", "cloglog", "poisson", "negative_binomial"],
)
@pytest.mark.slow
def test_many_rows_give_the_closed_form_saddlepoint(family, reference_family, monkeypatch):
    rng, row_count = np.random.default_rng(8), 2000
    design, y = (
        np.tile(X, (7, 1))[:row_count],
        np.resize(simulate_response(reference_family), row_count),
    )
    frequencies = np.geomspace(0.004, 0.3, CANDIDATE_COUNT)[:, None]
    candidates = rng.binomial(2, frequencies * (1 + (y > y.mean()) * 0.03 / frequencies**0.8))
    # This effect is too large for the polynomials.
    candidates[-1] = rng.binomial(2, np.where(y > y.mean(), 0.9, 0.1))
    counts = []

    def refine_scores(data, chunk, null, result, *options, original=score.refine_scores):
        counts.append(np.isfinite(result.log_p_value).sum())
        return original(data, chunk, null, result, *options)

    monkeypatch.setattr(score, "refine_scores", refine_scores)
    result = screen_null(design, y, candidates, family)
    assert 5 <= counts[0] < (result.statistic > THRESHOLD).sum()
    expected = [compute_expected_log_p(design, y, g, reference_family) for g in candidates]
    assert_allclose(result.log_p_value, expected, 1e-6)


@pytest.mark.parametrize(
    "family", ["binomial", Family(compute_bernoulli_loglik, "logit", "binary")]
)
def test_a_score_at_the_end_of_its_support_gets_the_exact_probability(family):
    # X is nonzero in no row in which a candidate is, so S is a sum over the carriers alone.
    is_carrier = np.arange(N) < CANDIDATE_COUNT
    y, offset = np.where(is_carrier, 1, Y), np.where(is_carrier, special.logit(0.02), 0)
    # Unequal values tilt the largest until its mean rounds to 1.
    candidates = np.tri(CANDIDATE_COUNT, N) * np.arange(1, N + 1)
    result = screen_null(X * ~is_carrier[:, None], y, candidates, family, offset=offset)
    assert_allclose(result.log_p_value, np.arange(1, CANDIDATE_COUNT + 1) * np.log(0.02), atol=1e-4)


def test_rare_variants_are_between_the_strict_and_the_inclusive_exact_tail():
    y = 1.0 * (np.arange(N) < 10)
    counts = [(carriers, cases) for carriers in (8, 10, 12, 15, 20) for cases in (3, 4, 5, 6)]
    candidates = np.zeros((CANDIDATE_COUNT, N), np.int8)
    for column, (carriers, cases) in zip(candidates, counts, strict=True):
        column[10 - cases : 10 - cases + carriers] = 1
    p_value = screen_null(np.ones((N, 1)), y, candidates).p_value
    carriers, cases = np.transpose(counts)
    assert (p_value > stats.hypergeom.sf(cases, N, 10, carriers)).all()
    assert (p_value < stats.binom.sf(cases - 1, carriers, 10 / N)).all()


def test_log_p_value_beyond_underflow():
    y = simulate_response(sm.families.Poisson()) * 200
    result = screen_null(X, y, GENOTYPES, "poisson")
    assert result.p_value[0] == 0
    expected = compute_expected_log_p(X, y, GENOTYPES[0], sm.families.Poisson())
    assert_allclose(result.log_p_value[0], expected, 1e-8)


def test_the_default_test_depends_on_the_family_and_the_options():
    result, expected = jaxglm.screen(X, Y, GENOTYPES, "binomial"), screen_null(X, Y, GENOTYPES)
    wald = jaxglm.screen(X, Y, GENOTYPES, "binomial", "wald")
    assert_array_equal([result.p_value, result.statistic], [expected.p_value, expected.statistic])
    assert_array_equal([result.estimate, result.se], [wald.estimate, wald.se])
    firth = penalties.firth()
    assert driver._choose_test(build_model("binomial"), None, True, firth) == "wald"
    assert driver._choose_test(build_model("quasi_binomial"), None, True, None) == "wald"
    assert driver._choose_test(build_model("poisson"), None, True, None) == "wald"
    assert driver._choose_test(build_model("poisson"), None, False, None) == "score"


def build_model(family):
    return Model(X, Y, families.resolve(family))


@pytest.mark.parametrize("family", ["binomial", "gaussian"])
def test_the_score_test_without_estimates_fits_no_candidate(family, monkeypatch):
    expected = jaxglm.screen(X, Y, GENOTYPES, family, "score")
    monkeypatch.delattr(Batch, "solve")
    result = screen_null(X, Y, GENOTYPES, family, "score")
    assert_allclose([result.p_value, result.n_obs], [expected.p_value, expected.n_obs], 1e-7)
    assert np.isnan([result.estimate, result.se]).all()
    assert not result.status.any()


def test_the_score_test_adjusts_for_an_estimated_auxiliary_parameter():
    y = simulate_response(sm.families.Gamma())
    basis = np.linalg.qr(X)[0]

    def compute_weibull_scores(parameters, design):
        """The coefficients' scores divided by the shape, then the score of the log shape."""
        z = np.exp(parameters[-1]) * (np.log(y) - basis @ parameters[:-1])
        return np.append(np.expm1(z) @ design, (1 - z * np.expm1(z)).sum())

    null = optimize.root(compute_weibull_scores, np.zeros(4), basis, tol=1e-13).x
    design = np.c_[basis, GENOTYPES[0]]
    cross, auxiliary_information = (
        (np.euler_gamma - 1) * design.sum(0),
        np.pi**2 / 6 + (1 - np.euler_gamma) ** 2,
    )
    information = np.block(
        [[design.T @ design, cross[:, None]], [cross, N * auxiliary_information]]
    )
    score = compute_weibull_scores(null, design)
    result = screen_null(X, y, GENOTYPES, "weibull", "score")
    assert_allclose(result.statistic[0], score @ np.linalg.solve(information, score), 1e-5)


def test_degenerate_candidates_and_extreme_scales():
    candidates = make_degenerate_candidates()
    candidates[7:10] = np.array([[1e200], [-1e-200], [1]]) * GENOTYPES[0] + [[0], [0], [1e9]]
    with pytest.warns(FitWarning, match="3 RANK_DEFICIENT"):
        result = screen_null(X, Y, candidates, tol=0.1)
    assert list(result.status[:10]) == [0, 1, 1, 1, 0, Status.INVALID_INPUT, 0, 0, 0, 0]
    assert_array_equal(np.isnan(result.p_value), result.status != 0)
    expected = compute_expected_log_p(X, Y, GENOTYPES[0], sm.families.Binomial())
    assert_allclose(result.log_p_value[[0, 7, 8, 9]], expected, 1e-5)


def test_a_separated_null_is_tested_on_the_other_rows():
    is_separated = (np.arange(N) < 30) & (Y == 0)
    with pytest.warns(FitWarning, match=f"{CANDIDATE_COUNT} SEPARATED"):
        result = screen_null(np.c_[X[:, :2], is_separated], Y, GENOTYPES)
    rows, family = ~is_separated, sm.families.Binomial()
    expected = [compute_expected_log_p(X[rows, :2], Y[rows], g[rows], family) for g in GENOTYPES]
    assert_allclose(result.log_p_value, expected, 1e-5)


@pytest.mark.parametrize(
    "candidates", [GENOTYPES, INCOMPLETE_GENOTYPES], ids=["complete", "missing"]
)
def test_sparse_candidates_equal_dense_ones(candidates, monkeypatch):
    expected = screen_null(X, Y, candidates, missing_value=-1)
    monkeypatch.setattr("jaxglm.validation.arrays._MAX_IN_MEMORY_SIZE", 0)
    result = screen_null(X, Y, sparse.coo_array(candidates), missing_value=-1)
    assert_allclose([result.p_value, result.n_obs], [expected.p_value, expected.n_obs], 1e-9)


def test_the_score_test_reads_only_the_stored_entries_of_sparse_candidates():
    # As a dense array these would take 320 GB.
    row_count, count, rng = 200_000, 200_000, np.random.default_rng(9)
    y, carriers = rng.poisson(2.0, row_count), rng.integers(row_count, size=count)
    candidates = sparse.csr_array(
        (np.ones(count), carriers, np.arange(count + 1)), (count, row_count)
    )
    result = screen_null(np.ones((row_count, 1)), y, candidates, "poisson", "score")
    expected = (y[carriers] - y.mean()) ** 2 / (y.mean() * (1 - 1 / row_count))
    assert_allclose(result.statistic, expected, 1e-6)


def test_jax_candidates_beside_numpy_data_give_float64_numpy_results():
    result = screen_null(X, Y, jnp.asarray(GENOTYPES))
    assert type(result.p_value) is np.ndarray
    assert_allclose(result.p_value, screen_null(X, Y, GENOTYPES).p_value, 1e-12)


def test_labelled_arguments_are_aligned():
    order = np.random.default_rng(6).permutation(N)
    result = screen_null(pd.DataFrame(X), pd.Series(Y)[order], pd.DataFrame(GENOTYPES)[order[::-1]])
    assert_allclose(result.p_value, screen_null(X, Y, GENOTYPES).p_value, 1e-9)


@pytest.mark.parametrize(("use_x64", "tolerance"), [(True, 1e-9), (False, 2e-3)])
@pytest.mark.slow("False")
def test_jit_equals_numpy(use_x64, tolerance):
    with jax.enable_x64(use_x64):
        result = jax.jit(lambda candidates: screen_null(X, Y, candidates))(GENOTYPES)
    assert result.p_value.dtype == (np.float64 if use_x64 else np.float32)
    assert_allclose(result.p_value, screen_null(X, Y, GENOTYPES).p_value, tolerance)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "quasi_binomial"}, "known dispersion"),
        ({"family": "student_t"}, "exponential family"),
        ({"test": "wald"}, "needs a fit per candidate"),
        ({"test": "lr"}, "needs a fit per candidate"),
        ({"penalty": penalties.firth()}, "estimates=True"),
    ],
)
def test_unsupported_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        screen_null(X, Y, GENOTYPES, **options)


@pytest.mark.slow
def test_the_score_test_at_a_boundary_equals_compare():
    rng, family = np.random.default_rng(5), families.poisson("identity")
    y = 1.0 * rng.poisson(np.maximum(2 * X[:, 1], 0))
    with pytest.warns(FitWarning, match="BOUNDARY"):
        result = screen_null(X, y, GENOTYPES, family, "score")
        null, full = (jaxglm.fit(design, y, family) for design in (X, np.c_[X, GENOTYPES[0]]))
    assert_allclose(result.statistic[0], jaxglm.compare(null, full, test="score").statistic, 1e-4)
