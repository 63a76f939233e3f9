import numpy as np
import pandas as pd
import pytest
import sklearn
import statsmodels.api as sm
from helpers import simulate
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.linear_model import ElasticNet, LogisticRegression, PoissonRegressor
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from jaxglm import families
from jaxglm.api import fitting
from jaxglm.sklearn import GLMClassifier, GLMRegressor

WEIGHTS, EXPOSURE = np.linspace(2, 1, 40), np.linspace(0.5, 2, 40)


def simulate_features(family, **options):
    X, y = simulate(family, **options)
    return X[:, 1:], y.T


# Some checks have more columns than rows.
@pytest.mark.filterwarnings("ignore::jaxglm.FitWarning")
@pytest.mark.parametrize("estimator", [GLMRegressor(), GLMClassifier()], ids=str)
@pytest.mark.slow
def test_check_estimator(estimator):
    results = check_estimator(estimator, on_skip=None, on_fail=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


def test_many_outputs_agree_with_elastic_net():
    X, y = simulate_features("gaussian", models=(2,))
    actual = GLMRegressor(alpha=0.3, l1_ratio=0.8).fit(X, y, WEIGHTS)
    reference = ElasticNet(0.3, l1_ratio=0.8, tol=1e-12).fit(X, y, WEIGHTS)
    assert_allclose(actual.coef_, reference.coef_, atol=1e-7)
    assert_allclose(actual.predict(X), reference.predict(X), atol=1e-7)
    assert_allclose(actual.score(X, y, WEIGHTS), reference.score(X, y, WEIGHTS), rtol=1e-6)


def test_a_large_sparse_design_is_fitted_as_it_is(monkeypatch):
    rng, n = np.random.default_rng(0), 2000
    level, y = np.arange(n) % 100, rng.normal(size=n)
    X = sparse.csr_array((np.ones(n), (np.arange(n), level)))[:, 1:]
    means = np.bincount(level, y) / 20
    designs, fit = [], fitting.fit

    def record_design(design, *args, **options):
        designs.append(design)
        return fit(design, *args, **options)

    monkeypatch.setattr(fitting, "fit", record_design)
    assert_allclose(GLMRegressor().fit(X, y).predict(X), means[level], atol=1e-8)
    [design] = designs
    assert sparse.issparse(design)
    assert design.nnz == X.nnz + n


def test_a_search_over_a_pipeline_routes_weights_and_offsets():
    """Counts with a log-exposure offset are rates with the exposure as a weight."""
    X, y = simulate_features("poisson")
    X, alphas = pd.DataFrame(X, columns=["age", "dose"]), [0.01, 1.0]
    scores = np.zeros((2, 2))
    for k, (train, test) in enumerate(KFold(2).split(X)):
        Z, effective_weight = StandardScaler().fit(X.iloc[train]).transform(X), WEIGHTS * EXPOSURE
        for j, alpha in enumerate(alphas):
            alpha *= WEIGHTS[train].sum() / effective_weight[train].sum()
            model = PoissonRegressor(alpha=alpha, solver="newton-cholesky", tol=1e-12)
            model.fit(Z[train], (y / EXPOSURE)[train], effective_weight[train])
            scores[k, j] = model.score(Z[test], (y / EXPOSURE)[test], effective_weight[test])

    with sklearn.config_context(enable_metadata_routing=True):
        model = GLMRegressor("poisson").set_fit_request(sample_weight=True)
        scaler = (
            StandardScaler().set_fit_request(sample_weight=False).set_output(transform="pandas")
        )
        pipeline = make_pipeline(scaler, model.set_score_request(sample_weight=True))
        search = GridSearchCV(pipeline, {"glmregressor__alpha": alphas}, cv=2, error_score="raise")
        search.fit(X, y, sample_weight=WEIGHTS, offset=np.log(EXPOSURE))
    assert_allclose(search.cv_results_["mean_test_score"], scores.mean(0), rtol=1e-6)
    assert_array_equal(search.best_estimator_[-1].feature_names_in_, ["age", "dose"])
    with pytest.raises(ValueError, match="needs offset="):
        search.predict(X)


def test_the_classifier_agrees_with_logistic_regression():
    X, y = simulate_features("binomial")
    labels = np.where(y, "yes", "no")
    actual = GLMClassifier(alpha=0.05).fit(X, labels, WEIGHTS)
    # Scaling the weights sets the strength, whose name differs between versions.
    reference = LogisticRegression(solver="newton-cholesky", tol=1e-12)
    reference.fit(X, labels, 20 * WEIGHTS / WEIGHTS.sum())
    assert_allclose(actual.coef_, reference.coef_, rtol=1e-6)
    assert_allclose(actual.predict_proba(X), reference.predict_proba(X), rtol=1e-6)
    assert_array_equal(actual.predict(X), reference.predict(X))


def test_an_asymmetric_link_predicts_the_likelier_class():
    X, y = simulate_features("binomial")
    offset = np.log(EXPOSURE)
    actual = GLMClassifier("cloglog", alpha=0).fit(X, y, offset=offset)
    family = sm.families.Binomial(sm.families.links.CLogLog())
    reference = sm.GLM(y, sm.add_constant(X), family, offset=offset).fit(tol=1e-13)
    assert_allclose(actual.predict_proba(X, offset)[:, 1], reference.fittedvalues, rtol=1e-5)
    assert_allclose(actual.result_.se, reference.bse, rtol=1e-5)
    assert_array_equal(actual.predict(X, offset), reference.fittedvalues > 0.5)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (GLMRegressor(alpha=-1), {}, "alpha must be"),
        (GLMRegressor(alpha=[1, 2]), {}, "must be numbers"),
        (GLMRegressor(families.gamma(), link="log"), {}, "already has its link"),
        (GLMRegressor(), {"offset": np.zeros(3)}, "offset must have shape"),
    ],
)
def test_invalid_settings(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.fit(*simulate_features("gamma"), **options)


@pytest.mark.slow("0-", "1-")
@pytest.mark.parametrize(("l1_ratio", "alpha"), [(0.5, 0.02), (1, 0.02), (0, 0)])
def test_many_classes_agree_with_logistic_regression(l1_ratio, alpha):
    X, y = simulate_features("gaussian")
    labels = np.array(["low", "mid", "high"])[np.digitize(y, [0.2, 1.4])]
    actual = GLMClassifier(alpha=alpha, l1_ratio=l1_ratio, class_weight="balanced").fit(X, labels)
    reference = LogisticRegression(
        alpha=40 * alpha, l1_ratio=l1_ratio, class_weight="balanced",
        solver="saga", tol=1e-10, max_iter=100_000, random_state=0,
    ).fit(X, labels)  # fmt: skip
    assert_allclose(actual.coef_, reference.coef_, atol=1e-6)
    assert_allclose(actual.predict_proba(X), reference.predict_proba(X), atol=1e-6)
    assert_array_equal(actual.predict(X), reference.predict(X))
