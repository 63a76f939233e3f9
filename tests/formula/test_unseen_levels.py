"""What a level that the fit did not see predicts, and the design of new rows."""

import numpy as np
import pandas as pd
import pytest
from formula.formula_helpers import simulate_trial
from numpy.testing import assert_allclose, assert_array_equal

from jaxglm import FitWarning, glm

DATA = simulate_trial()
MEANS = DATA.groupby("dose")["count"].mean()
NEW = pd.DataFrame({"dose": ["low", "none", None, "mid"]})


@pytest.mark.parametrize(
    "dtype", ["str", "category", pd.CategoricalDtype(MEANS.index, ordered=True)]
)
def test_an_unseen_level_raises_or_predicts_nan_or_has_no_effect(dtype):
    fit = glm("count ~ dose", DATA.astype({"dose": dtype}), "poisson")
    with pytest.raises(ValueError, match=r"'none'.*unseen=\"nan\""):
        fit.predict(NEW)
    assert_allclose(fit.predict(NEW, unseen="nan"), [MEANS.low, np.nan, np.nan, MEANS.mid])
    assert_allclose(fit.predict(NEW, unseen="zero"), [MEANS.low, MEANS.high, np.nan, MEANS.mid])
    with pytest.raises(ValueError, match="unseen must be"):
        fit.predict(NEW, unseen="drop")


def test_no_effect_follows_the_coding_and_a_misspelling_warns():
    fit = glm("count ~ C(dose, Sum)", DATA, "poisson")
    assert_allclose(fit.predict(NEW, scale="link", unseen="zero")[1], np.log(MEANS).mean())
    with pytest.warns(FitWarning, match="'low', 'Low '"):
        assert np.isnan(fit.predict({"dose": ["Low "]}, unseen="nan")).all()


def test_the_design_matrix_needs_no_offset_or_response():
    fit = glm("count ~ center(x) + arm + offset(log(time))", DATA, "poisson")
    rows = {"arm": ["treated", "other", "control"], "x": [1, 2, None]}
    expected = [[1, 1 - DATA.x.mean(), 1], [1, 2 - DATA.x.mean(), 0], [np.nan] * 3]
    assert_allclose(fit.design_matrix(rows, unseen="zero"), expected)


@pytest.mark.slow
def test_a_sparse_design_and_an_unseen_group():
    fit = glm("count ~ dose", DATA, "poisson", sparse=True)
    assert_array_equal(fit.design_matrix(NEW[:2], unseen="zero").toarray(), [[1, 1, 0], [1, 0, 0]])
    assert_array_equal(np.isnan(fit.predict_interval(NEW, unseen="nan").lower), [0, 1, 1, 0])
    grouped = glm("count ~ 1", DATA, "poisson", by="dose")
    assert_allclose(grouped.predict(NEW, unseen="nan"), [MEANS.low, np.nan, np.nan, MEANS.mid])
    with pytest.raises(ValueError, match="have no model"):
        grouped.predict(NEW, unseen="zero")
