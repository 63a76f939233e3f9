"""What is drawn must be the model's numbers, and must render."""

import io

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from formula.formula_helpers import fit_formula_silently, fit_statsmodels, simulate_trial
from helpers import fit_silently, simulate
from numpy.testing import assert_allclose
from scipy import stats

from jaxglm import families, glm, plots

matplotlib.use("Agg")
FORMULA = "count ~ x + arm"
DATA = simulate_trial()
REFERENCE_FIT = fit_statsmodels(FORMULA, DATA)


@pytest.fixture(autouse=True)
def render_figures():
    yield
    for number in plt.get_fignums():
        plt.figure(number).savefig(io.BytesIO(), dpi=30)
    plt.close("all")


@pytest.fixture(scope="module")
def fit():
    return glm(FORMULA, DATA, "poisson")


@pytest.fixture(scope="module")
def batch():
    X, y = simulate(models=(8,))
    y[5, 0] = -1
    return fit_silently(X, y, "poisson")


def test_effects(fit):
    slope = REFERENCE_FIT.params["x"] * DATA["count"].mean()
    ax = plots.effects(fit.marginal_effects())
    assert [x.get_text() for x in ax.get_yticklabels()] == ["x, slope", "arm, treated - control"]
    assert_allclose(ax.lines[1].get_xdata()[0], slope)
    ax = plots.effects(fit.marginal_means(["x", "arm"], at={"x": [1, -1]}), "x")
    expected = REFERENCE_FIT.predict(pd.DataFrame({"x": [-1, 1], "arm": "treated"}))
    assert_allclose(ax.lines[1].get_ydata(), expected)
    assert [x.get_text() for x in ax.get_legend().texts] == ["control", "treated"]
    with pytest.raises(TypeError, match="result of marginal_effects"):
        plots.effects(fit)


@pytest.mark.slow
def test_classes_have_a_curve_and_coefficients_each():
    fit = glm("dose ~ x", DATA, families.multinomial())
    assert_allclose(sum(line.get_ydata() for line in plots.curve(fit, DATA, "x").lines), 1)
    assert [x.get_text() for x in plots.coefficients(fit).get_yticklabels()] == ["low:x", "mid:x"]
    with pytest.raises(ValueError, match="classes have no mean"):
        plots.diagnostics(fit)


def test_diagnostics(fit):
    first, *_, last = (ax.collections[0].get_offsets().T for ax in plots.diagnostics(fit).axes)
    assert_allclose(
        first, [np.log(REFERENCE_FIT.fittedvalues), REFERENCE_FIT.resid_deviance], atol=1e-6
    )
    h = REFERENCE_FIT.get_hat_matrix_diag()
    assert_allclose(last, [h, REFERENCE_FIT.resid_deviance / np.sqrt(1 - h)], atol=1e-6)


def test_coefficients(fit):
    ax = plots.coefficients(fit, level=0.9)
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert names == ["x", "arm[T.treated]"]
    limits = np.array(ax.collections[0].get_segments())[..., 0]
    assert_allclose(limits, REFERENCE_FIT.conf_int(0.1).loc[names], rtol=1e-6)


def test_an_aliased_coefficient_is_marked():
    ax = plots.coefficients(fit_formula_silently("count ~ x + I(2 * x)", DATA, "poisson"))
    assert ax.get_yticklabels()[1].get_text() == "I(2 * x) (aliased)"


def test_curve(fit):
    ax = plots.curve(fit, DATA, "x", y="count", at={"arm": "treated"})
    grid, mean = ax.lines[0].get_data()
    reference = REFERENCE_FIT.get_prediction(pd.DataFrame({"x": grid, "arm": "treated"}))
    assert_allclose(mean, reference.predicted_mean, rtol=1e-6)
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose([band.min(), band.max()], np.quantile(reference.conf_int(), [0, 1]), rtol=1e-6)
    with pytest.raises(ValueError, match="'time' is not a column that the model uses"):
        plots.curve(fit, DATA, "time")


def test_profile(fit):
    values, loglik = plots.profile(fit, "x").lines[0].get_data()
    constrained = fit_statsmodels("count ~ arm", DATA, offset=values[3] * DATA.x)
    assert_allclose(loglik[3], constrained.llf, rtol=1e-7)


def test_volcano(batch):
    ax, p = plots.volcano(batch, [0, 0, 1], fdr=0.001), np.delete(batch.p_value[:, 2], 5)
    is_discovery = stats.false_discovery_control(p) <= 0.001
    assert 0 < is_discovery.sum() < 7
    for points, chosen in zip(ax.collections, (~is_discovery, is_discovery), strict=True):
        assert_allclose(points.get_offsets()[:, 1], -np.log10(p[chosen]))
    assert "1 more have no test" in ax.get_title()


def test_p_values(batch):
    bars = plots.p_values(batch, [0, 0, 1], bins=4).patches
    counts, _ = np.histogram(np.delete(batch.p_value[:, 2], 5), 4, (0, 1))
    assert_allclose([bar.get_height() for bar in bars], counts)


def test_a_plot_rejects_the_wrong_batch_shape(fit, batch):
    with pytest.raises(ValueError, match=r"pass fit\[i\]"):
        plots.diagnostics(batch)
    with pytest.raises(ValueError, match="of a batch"):
        plots.volcano(fit, "x")
