"""`predict` repeats the fit's transforms, or refuses by name."""

import pickle
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from formula.formula_helpers import build_arrays, encode_rows, simulate_trial, to_polars
from formulaic.transforms import stateful_transform
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import preprocessing

from jaxglm import glm
from jaxglm.validation.locking import PANDAS_LOCK

DATA = simulate_trial().rename(columns={"count": "y"})
DATA = DATA.assign(date=pd.date_range("2020-01-01", periods=60, freq="11D"), **{"x 2": DATA.x**2})


@stateful_transform
def subtract_first(values, _state=None):
    return values - _state.setdefault("first", values.iloc[0])


CONTEXT = {
    "pd": pd,
    "stats": stats,
    "standard": preprocessing.scale,
    "demean": lambda v: v - v.mean(),
    "winsorize": lambda v: v.clip(*v.quantile([0.02, 0.98])),
    "is_high": lambda v: v > v.median(),
    "soften": lambda v: np.logaddexp(0, v),
    "subtract_first": subtract_first,
}
REPLAYED = [
    "I(center(x) * center(x))",
    "I(scale(`x 2`) - center(scale(`x 2`)) ** 2)",
    "bs(center(x), df=4):arm",
    "ns(log(time), df=3) + cc(x, df=3) + cr(time, df=3)",
    "poly(scale(x), 2):cured",
    "I(x - x.mean())",
    "I((x - np.mean(x)) / np.std(x))",
    "I(x / len(x) + max(time) - w.sum())",
    "I(x > x.median())",
    "x.clip(x.quantile(0.1), x.quantile(0.9))",
    "x.sub(x.iloc[0])",
    "bs(x, knots=np.quantile(x, [0.3, 0.6]))",
    "pd.cut(x, [-9, x.median(), 9])",
    "dose.map(dose.value_counts())",
    "dose.map(time.groupby(dose).mean())",
    "C(dose, levels=sorted(dose.unique())[::-1])",
    "I((date - date.min()).dt.days) + C(date.dt.year)",
    "I([value * 2 for value in x])",
    "x.map(lambda x: x ** 2)",
    "dose.str.upper()",
    "dose.astype('category').cat.codes",
    "hashed(dose, levels=5)",
    "standard(x) + stats.zscore(time) + demean(w)",
    "soften(x - x.mean())",
    "subtract_first(x)",
]
REFUSED = [
    "x.rank()",
    "stats.rankdata(w)",
    "x.cumsum()",
    "np.cumsum(x)",
    "x.ewm(span=5).mean()",
    "pd.qcut(x, 3)",
    "pd.qcut(x, 3, labels=False)",
    "pd.cut(x, 3, labels=False)",
    "x.groupby(dose).transform('mean')",
    "pd.factorize(dose)[0]",
    "np.arange(len(x))",
    "winsorize(x)",
    "is_high(x)",
]
WINDOWED = ["lag(x)", "diff(x, 2)", "x.shift()", "x.rolling(3).mean()", "center(lag(x))"]


def generate_subsets(seed):
    rng = np.random.default_rng(seed)
    return [rng.choice(60, size, replace=size > 60) for size in (1, 2, 7, 60, 70)]


@pytest.mark.parametrize("right", REPLAYED + REFUSED + WINDOWED)
def test_any_subset_of_the_fitted_rows_gives_their_design(right):
    fitted = build_arrays(f"y ~ {right}", DATA, CONTEXT)
    for rows in generate_subsets(len(right)):
        assert_allclose(encode_rows(fitted, DATA.iloc[rows]), fitted.X[rows], atol=1e-12)
        if right in REPLAYED:
            relabelled = DATA.iloc[rows].set_axis(np.arange(len(rows)) + 1000)
            assert_allclose(encode_rows(fitted, relabelled), fitted.X[rows], atol=1e-12)


@pytest.mark.parametrize("seed", range(20))
def test_random_expressions_predict_their_fitted_values(seed):
    rng = np.random.default_rng(seed)
    templates = ["center({0})", "scale({0})", "({0} * {0})", "({0} - ({0}).mean())", "demean({0})"]
    templates += [
        "({0} / np.std({0}))",
        "soften({0})",
        "({0} + ({1} > 0.5) + cured)",
        "({0} * {1})",
    ]

    def generate_expression(depth):
        if not depth:
            return rng.choice(["x", "time", "w", "`x 2`"])
        operands = generate_expression(depth - 1), generate_expression(depth - 1)
        return rng.choice(templates).format(*operands)

    data = DATA.drop(columns="date").assign(y=DATA.y.mask(rng.random(60) < 0.1 * (seed % 2)))
    with warnings.catch_warnings(action="ignore"):
        fit = glm(f"y ~ arm + I({generate_expression(3)})", data, context=CONTEXT)
    for rows in generate_subsets(seed):
        is_fitted = data.y.notna().to_numpy()[rows]
        predicted = fit.predict(to_polars(data.iloc[rows]))
        assert_allclose(predicted[is_fitted], fit.predict()[rows][is_fitted], rtol=1e-9)


@pytest.mark.parametrize("right", REFUSED)
def test_a_function_of_all_rows_is_refused_for_new_rows(right):
    fitted = build_arrays(f"y ~ I({right})", DATA, CONTEXT)
    with pytest.raises(ValueError, match="depends on the other rows") as caught:
        encode_rows(fitted, simulate_trial(seed=1))
    assert right in str(caught.value)


def test_ranks_of_equally_spaced_values_are_not_taken_for_an_affine_map():
    fitted = build_arrays("y ~ x.rank()", {"x": np.arange(9.0), "y": np.ones(9)})
    with pytest.raises(ValueError, match=r"x.rank\(\)"):
        encode_rows(fitted, {"x": [50.0]})


@pytest.mark.parametrize("right", WINDOWED)
def test_new_rows_are_a_sequence_of_their_own(right):
    fitted = build_arrays(f"y ~ {right}", DATA)
    X = encode_rows(fitted, DATA[20:].reset_index(drop=True))
    assert np.isnan(X[0]).all()
    assert_allclose(X[2:], fitted.X[22:])


def test_an_imported_scale_keeps_its_constants():
    from sklearn.preprocessing import scale  # noqa: F401

    fit = glm("y ~ arm + scale(x)", DATA)
    new = {"arm": ["control"], "x": [10.0]}
    assert_allclose(
        fit.predict(new), fit.coef[0] + fit.coef[2] * (10 - DATA.x.mean()) / DATA.x.std(ddof=0)
    )


def test_later_changes_to_variables_do_not_reach_predictions():
    knots, settings, codes = [0.0], {"shift": np.ones(1)}, {"low": 1, "mid": 2, "high": 3}
    scaler = preprocessing.StandardScaler().fit(DATA[["x"]].to_numpy())
    context = {"knots": knots, "settings": settings, "codes": codes, "scaler": scaler}
    right = "bs(x, knots=knots) + I(x * settings['shift'][0]) + dose.map(codes)"
    fitted = build_arrays(f"y ~ {right} + scaler.transform(x.values[:, None])", DATA, context)
    knots[0], settings["shift"][0], codes["low"] = 1.0, 5, 9
    scaler.fit(DATA[["time"]].to_numpy())
    assert_allclose(encode_rows(fitted, DATA), fitted.X)


def test_a_function_whose_variables_changed_is_refused():
    threshold = 0.0
    fitted = build_arrays("y ~ exceeds(x)", DATA, {"exceeds": lambda v: v > threshold})
    threshold = 0.2
    with pytest.raises(ValueError, match=r"exceeds\(x\) no longer gives"):
        encode_rows(fitted, DATA[:2])


def test_a_variable_with_a_value_per_row_is_required_in_new_data():
    for right, name in (("log(v)", "v"), ("log(frame.time)", "frame.time")):
        fitted = build_arrays(f"y ~ {right}", DATA, {"v": list(DATA.time), "frame": DATA})
        with pytest.raises(ValueError, match=f"'{name}' is not a column"):
            encode_rows(fitted, DATA[::-1])


def test_learned_state_is_plain_data():
    def is_plain(value):
        if isinstance(value, dict | list | tuple):
            return all(map(is_plain, value.values() if isinstance(value, dict) else value))
        return isinstance(value, str | int | float | np.ndarray | np.number | None)

    right = "scale(x) + poly(time, 2) + ns(x, 3) + cr(x, 3) + C(w) + I(x - x.mean()) + demean(x)"
    design = build_arrays(f"y ~ {right}", DATA, {"demean": stats.zscore}).design
    assert is_plain([factor.state for factor in design.factors])
    assert is_plain([design.factor_types, design.column_types])
    assert pickle.loads(pickle.dumps(design)).column_names == design.column_names


def test_threads_never_overlap_in_catch_warnings(monkeypatch):
    """pandas enters `catch_warnings`, so every call that reaches it must hold the lock."""
    data = DATA.convert_dtypes().astype({"dose": "category"})

    def fit_and_predict(by):
        fit = glm("y ~ center(x) + arm", data, weights="w", by=by)
        return fit.predict(data), fit.labels, fit.to_frame()

    arguments, unlocked_calls = [None, "dose"], []
    list(map(fit_and_predict, arguments))
    enter = warnings.catch_warnings.__enter__

    def record_entry(manager):
        if not PANDAS_LOCK._is_owned():
            unlocked_calls.append(traceback.format_stack())
        return enter(manager)

    filters = list(warnings.filters)
    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        patch.setattr(warnings.catch_warnings, "__enter__", record_entry)
        list(pool.map(fit_and_predict, arguments * 20))
    assert not unlocked_calls, "".join(unlocked_calls[0])
    assert warnings.filters == filters
