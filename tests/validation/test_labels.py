"""Every labelled argument is aligned by its labels, or refused.

Results from shuffled arguments are compared with closed forms or statsmodels on clean arrays.
"""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from helpers import read_output, simulate, start_python
from numpy.testing import assert_allclose, assert_array_equal

import jaxglm
from jaxglm import families, glm, penalties
from jaxglm.validation.labels import find_positions

X, RESPONSES = simulate("gaussian", models=(3,))
Y, NAMES, GENES = RESPONSES[0], ["Intercept", "u", "v"], ["c", "a", "b"]
WEIGHTS, OFFSET, FIRM = np.linspace(1, 3, 40), np.cos(np.arange(40)), np.arange(40) // 5
INDEX = pd.Index([f"s{i}" for i in range(40)])
DESIGN, MATRIX = pd.DataFrame(X, INDEX, NAMES), pd.DataFrame(RESPONSES, GENES, INDEX)
DATA = DESIGN.assign(y=Y, firm=FIRM, site=np.where(np.arange(40) % 2, "east", "west"))


def shuffle(values, index=INDEX, seed=0):
    return pd.Series(values, index).sample(frac=1, random_state=seed)


def shuffle_frame(frame):
    return frame.iloc[::-1].sample(frac=1, axis=1, random_state=0)


def solve_least_squares(y=Y, weights=1.0, ridge=0.0):
    weighted = X.T * weights
    return np.linalg.solve(weighted @ X + np.diag(ridge * np.ones(3)), weighted @ y)


def compute_clustered_se(rows=slice(None)):
    return sm.OLS(Y[rows], X[rows]).fit("pinv", "cluster", {"groups": FIRM[rows]}).bse


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "index",
    [
        INDEX,
        pd.RangeIndex(40),
        pd.Index(2**60 + np.arange(40)),
        pd.date_range("2020-01-01", periods=40),
        pd.MultiIndex.from_arrays([FIRM, np.arange(40) % 5], names=["firm", "year"]),
    ],
    ids=["text", "default", "large", "dates", "levels"],
)
def test_fit_aligns_each_series_to_the_index_of_x(index, seed):
    rows = {"y": Y, "weights": WEIGHTS, "offset": OFFSET, "frequency": np.ones(40)}
    rows = {name: shuffle(x, index, seed + 4 * i) for i, (name, x) in enumerate(rows.items())}
    fit = jaxglm.fit(DESIGN.set_axis(index), **rows)
    coef = solve_least_squares(Y - OFFSET, WEIGHTS)
    assert_allclose(fit.coef, coef)
    assert_allclose(fit.predict(offset=shuffle(WEIGHTS, index, seed)), X @ coef + WEIGHTS)


def test_positions_match_across_dtypes_and_level_orders():
    assert list(find_positions(pd.Index([2.0, 1.0]), pd.Index([1, 2]))) == [1, 0]
    assert list(find_positions(pd.Index(["2", "1"]), pd.Index([1, 2]))) == [1, 0]
    levels = pd.MultiIndex.from_product([[0, 1], [0, 1]], names=["a", "b"])
    assert list(find_positions(levels.set_names(["b", "a"]), levels)) == [0, 2, 1, 3]


def test_y_labels_the_rows_where_x_does_not():
    fit = jaxglm.fit(X, pd.Series(Y, INDEX), weights=shuffle(WEIGHTS))
    assert_allclose(fit.coef, solve_least_squares(weights=WEIGHTS))
    with pytest.raises(ValueError, match="weights and offset have their labels in different"):
        jaxglm.fit(X, Y, weights=pd.Series(WEIGHTS, INDEX), offset=shuffle(OFFSET))


def test_arguments_are_read_by_position_where_the_model_has_no_labels():
    fit = jaxglm.fit(X, Y).robust(clusters=pd.Series(FIRM, INDEX[::-1]))
    assert_allclose(fit.se, compute_clustered_se())


def test_a_repeated_index_must_be_identical():
    index = pd.Index(FIRM)
    fit = jaxglm.fit(DESIGN.set_axis(index), pd.Series(Y, index))
    assert_allclose(fit.coef, solve_least_squares())
    with pytest.raises(ValueError, match="repeated labels are ambiguous"):
        jaxglm.fit(DESIGN.set_axis(index), shuffle(Y, index))


def test_aux_is_aligned():
    family = jaxglm.Family(lambda y, mu, sd: jax.scipy.stats.norm.logpdf(y, mu, sd))
    fit = jaxglm.fit(DESIGN, Y, family, aux={"sd": shuffle(WEIGHTS**-0.5)})
    assert_allclose(fit.coef, solve_least_squares(weights=WEIGHTS))


def test_frames_are_aligned_along_rows_and_models():
    weights = pd.DataFrame(WEIGHTS ** np.arange(3)[:, None], GENES, INDEX)
    expected = [solve_least_squares(y, WEIGHTS**i) for i, y in enumerate(RESPONSES)]
    y = MATRIX.sample(frac=1, axis=1, random_state=1)
    assert_allclose(jaxglm.fit(DESIGN, y, weights=shuffle_frame(weights)).coef, expected)
    assert_allclose(glm("~ u + v", DATA, y=y, weights=shuffle_frame(weights)).coef, expected)
    assert_allclose(jaxglm.fit(DESIGN, pl.from_pandas(y), weights=weights.values).coef, expected)
    with pytest.raises(ValueError, match="transpose"):
        jaxglm.fit(DESIGN, MATRIX.T)


CALLS = {
    "y": lambda x: jaxglm.fit(DESIGN, x),
    "weights": lambda x: glm("y ~ u + v", DATA, weights=x),
    "formula": lambda x: glm("y ~ u + x", DATA, context={"x": x}),
    "clusters": lambda x: jaxglm.fit(DESIGN, Y).robust(clusters=x),
    "bootstrap": lambda x: jaxglm.bootstrap(glm("y ~ u + v", DATA), clusters=x),
    "groups": lambda x: jaxglm.cross_validate(DESIGN, Y, "gaussian", penalties.ridge(1), groups=x),
    "screen": lambda x: jaxglm.screen(DESIGN, Y, x.to_frame().T),
    "predict": lambda x: jaxglm.fit(X, Y).predict(DESIGN, offset=x),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("index", [INDEX.str.replace("s7", "S7"), None], ids=["typo", "default"])
def test_labels_that_do_not_match_are_refused(call, index):
    with pytest.raises(ValueError, match=r"must be the labels of .*only in .*not in .*to_numpy"):
        call(pd.Series(WEIGHTS, index))


@pytest.mark.parametrize(
    "clusters",
    [
        "firm",
        ["firm"],
        shuffle(FIRM),
        shuffle(FIRM).astype("category"),
        shuffle(FIRM).map("firm {}".format),
        shuffle(2**60 + FIRM).astype("Int64"),
        shuffle(FIRM).to_frame(),
        FIRM,
    ],
)
def test_clusters_follow_the_rows_of_a_formula(clusters):
    fit = glm("y ~ u + v", DATA).robust(clusters=clusters)
    assert_allclose(fit.se, compute_clustered_se())


def test_a_fit_keeps_its_cluster_columns_through_changes_and_pickling():
    data = DATA.copy()
    fit = glm("y ~ u + v", data)
    data.index = INDEX[::-1]
    data.loc[:, "firm"] = 0
    fit = pickle.loads(pickle.dumps(fit))
    assert_allclose(fit.robust(clusters="firm").se, compute_clustered_se())
    with pytest.raises(ValueError, match="did you mean 'firm'"):
        fit.robust(clusters="frim")
    with pytest.raises(TypeError, match=r"needs a fit from jaxglm\.glm"):
        jaxglm.fit(DESIGN, Y).robust(clusters="firm")


def test_clusters_that_differ_only_by_case_or_spaces_are_reported():
    clusters = np.array(list("abcdefgh"), object)[FIRM]
    clusters[0] = "A "
    with pytest.warns(jaxglm.FitWarning, match="clusters has values that differ only by"):
        jaxglm.fit(X, Y).robust(clusters=clusters)


IS_USED = np.arange(40) % 13 > 0
PARTIAL_LABELS = {
    "nan": np.where(IS_USED, FIRM, np.nan),
    "masked": np.ma.array(FIRM, mask=~IS_USED),
    "text": [str(firm) if used else np.nan for firm, used in zip(FIRM, IS_USED, strict=True)],
    "nullable": shuffle(FIRM).astype("Int64").where(pd.Series(IS_USED, INDEX)),
    "absent": shuffle(FIRM[IS_USED], INDEX[IS_USED]),
    "polars": pl.Series(2**60 + FIRM).scatter(np.flatnonzero(~IS_USED), None),
}


@pytest.mark.parametrize("clusters", PARTIAL_LABELS.values(), ids=PARTIAL_LABELS)
def test_only_rows_in_use_need_a_label(clusters):
    fit = jaxglm.fit(DESIGN, Y, frequency=IS_USED)
    assert_allclose(fit.robust(clusters=clusters).se, compute_clustered_se(IS_USED))
    expected = jaxglm.bootstrap(fit, 8, clusters=FIRM).coef
    assert_array_equal(jaxglm.bootstrap(fit, 8, clusters=clusters).coef, expected)
    with pytest.raises(ValueError, match="missing label in row 0, which the model uses"):
        jaxglm.fit(DESIGN, Y).robust(clusters=clusters)


def test_clusters_are_aligned_for_groups_and_for_one_group():
    clusters = shuffle(FIRM).drop("s0")
    fit = glm("y ~ u + v", DATA, by="site", frequency=np.arange(40) > 0)
    expected = [compute_clustered_se(slice(first, None, 2)) for first in (1, 2)]
    assert_allclose(fit.robust(clusters=clusters).se, expected)
    assert_allclose(fit.robust(clusters="firm")["west"].se, expected[1])
    for argument in (clusters, "firm", FIRM, FIRM[1::2], shuffle(FIRM[1::2], INDEX[1::2])):
        assert_allclose(fit["east"].robust(clusters=argument).se, expected[0])
    draws = [jaxglm.bootstrap(fit, 8, clusters=argument).coef for argument in (clusters, FIRM)]
    assert_array_equal(*draws)


def test_cross_validation_aligns_folds_groups_and_rows():
    ridge, fold = penalties.ridge([0.0, 1.0]), np.arange(40) % 2
    rows = {"weights": shuffle(WEIGHTS, seed=1), "offset": shuffle(OFFSET, seed=2)}
    result = jaxglm.cross_validate(DESIGN, shuffle(Y), "gaussian", ridge, shuffle(fold), **rows)
    assert_array_equal(result.fold, fold)
    residuals = Y - OFFSET - X @ solve_least_squares(Y - OFFSET, WEIGHTS * fold)
    assert_allclose(result.deviance[0, 0], np.average(residuals**2, weights=WEIGHTS * (1 - fold)))
    result = jaxglm.cross_validate(DESIGN, Y, "gaussian", ridge, 2, groups=shuffle(FIRM), **rows)
    assert (np.ptp(result.fold.reshape(8, 5), axis=1) == 0).all()


def test_a_screen_aligns_y_and_a_frame_of_candidates():
    candidates = MATRIX[1:].sample(frac=1, axis=1, random_state=3)
    result = jaxglm.screen(DESIGN, shuffle(Y), candidates, weights=shuffle(WEIGHTS, seed=1))
    expected = [sm.WLS(Y, np.c_[X, x], WEIGHTS).fit().params[-1] for x in RESPONSES[1:]]
    assert_allclose(result.estimate, expected)


def test_prediction_weights_are_aligned():
    reference = sm.OLS(Y, X).fit().get_prediction(X, weights=WEIGHTS).se_obs
    for fit, new in ((jaxglm.fit(DESIGN, Y), None), (glm("y ~ u + v", DATA), DATA)):
        band = fit.predict_interval(new, kind="observation", weights=shuffle(WEIGHTS))
        assert_allclose(band.se, reference)


def test_contrasts_are_aligned_by_column_name():
    fit, (_, u, v) = jaxglm.fit(DESIGN, Y), solve_least_squares()
    assert_allclose(fit.contrast(pd.Series({"v": 1, "u": 0, "Intercept": 0})).estimate, v)
    assert_allclose(fit.contrast({"v": 2, "u": -1}).estimate, 2 * v - u)
    frame = pd.DataFrame({"v": [1, 1], "u": [0, 1]}, ["first", "second"])
    for a in (frame, frame.T, pl.from_pandas(frame), [{"v": 1}, {"u": 1, "v": 1}]):
        assert_allclose(fit.contrast(a).estimate, [v, u + v])
    null = pd.Series({"second": u + v, "first": v})
    assert_allclose(fit.contrast(frame, null).statistic, 0, atol=1e-9)
    assert_allclose(fit.wald_test(frame).statistic, sm.OLS(Y, X).fit().fvalue)
    with pytest.raises(ValueError, match="'w' is not the name of a coefficient"):
        fit.contrast({"w": 1})
    for texts in (["u", "v"], "u, v"):
        assert_allclose(fit.contrast(texts, {"v": v, "u": u}).statistic, 0, atol=1e-9)
    unnamed = jaxglm.fit(X, Y)
    assert_allclose(unnamed.contrast([{"x2": 1}, pd.Series([0, 1, 0])]).estimate, [v, u])
    with pytest.raises(ValueError, match="'v' is not the name of a coefficient; there are 'x0'"):
        unnamed.contrast(pd.Series({"v": 1, "u": 0, "Intercept": 0}))


def test_per_column_arguments_are_aligned():
    factors, coef = {"v": 5, "Intercept": 0, "u": 1}, pd.Series({"v": 3, "u": 2, "Intercept": 1})
    expected = solve_least_squares(ridge=40 * np.array([0, 1, 5]))
    assert_allclose(jaxglm.fit(DESIGN, Y, penalty=penalties.ridge(1, factors)).coef, expected)
    assert_allclose(glm("y ~ u + v", DATA, penalty=penalties.ridge(1, factors)).coef, expected)
    fit = jaxglm.fit(DESIGN, Y, start=coef)
    assert_array_equal(fit.retained_batch.model.start, [1, 2, 3])
    assert_allclose(fit.score(coef) * fit.dispersion, (Y - X @ [1, 2, 3]) @ X)
    with pytest.raises(ValueError, match="only in the columns of X: 'Intercept'"):
        jaxglm.fit(DESIGN, Y, start=coef[:2])


def test_per_model_arguments_are_aligned_to_a_labelled_y():
    values = pd.Series({"a": 2.0, "b": 3.0, "c": 1.0})
    family = families.gaussian().fix(dispersion=values)
    fit = jaxglm.fit(DESIGN, MATRIX, family, penalty=penalties.ridge(values))
    strengths = 40 * np.outer([1, 2, 3], [0, 1, 1])
    expected = [solve_least_squares(RESPONSES[i], ridge=strengths[i]) for i in range(3)]
    assert_allclose(fit.coef, expected)
    assert_array_equal(fit.dispersion, [1, 2, 3])

    fit = glm("~ u + v", DATA, y=MATRIX)
    slopes = pd.Series(fit.coef[:, 1], GENES).sort_index()
    assert_allclose(fit.contrast("u", slopes).statistic, 0, atol=1e-9)
    assert_allclose(fit[1:].contrast("u", slopes[["b", "a"]]).statistic, 0, atol=1e-9)
    with pytest.raises(ValueError, match="not in the models: 'c'"):
        fit[1:].contrast("u", slopes)


def test_per_model_arguments_are_aligned_to_groups():
    family = families.gaussian().fix(dispersion=pd.Series({"west": 2.0, "east": 1.0}))
    fit = glm("y ~ u + v", DATA, family, by="site", penalty=penalties.ridge({"west": 0, "east": 1}))
    assert_array_equal(fit.dispersion, [1, 2])
    assert_allclose(fit["west"].coef, solve_least_squares(weights=np.arange(40) % 2 == 0))
    with pytest.raises(ValueError, match="only in the models: 'east'; not in the models: 'north'"):
        glm("y ~ u + v", DATA, by="site", penalty=penalties.ridge({"west": 0, "north": 1}))


def test_compare_pairs_models_by_label():
    reduced = jaxglm.fit(DESIGN[NAMES[:2]], MATRIX.iloc[[0, 2, 1]])
    full = jaxglm.fit(DESIGN, MATRIX)
    expected = [sm.OLS(y, X).fit().pvalues[2] for y in RESPONSES]
    assert_allclose(jaxglm.compare(reduced, full, "F").p_value, expected)


def test_fits_with_equal_labels_have_one_tree_structure():
    first, second = (jaxglm.fit(DESIGN.set_axis(list(INDEX)), y) for y in RESPONSES[:2])
    assert jax.tree.structure(first) == jax.tree.structure(second)


def test_an_array_fit_does_not_import_pandas():
    code = """
import sys, jaxglm
jaxglm.fit([[1], [1], [1]], [1, 2, 4], weights=[1, 2, 1]).contrast([1])
print("pandas" in sys.modules)
"""
    assert read_output(start_python(code)) == "False"
