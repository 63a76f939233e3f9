"""Every type of input is handled, or refused by name."""

import numpy as np
import pytest
from helpers import assert_same_fit, fit_silently, simulate
from numpy.testing import assert_array_equal

import jaxglm
from jaxglm import Status, families

# Whole numbers, so that every dtype holds the same data.
X, Y = simulate()
X = np.round(X * [1, 3, 3])


def make_read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def replace_value(array, index, value):
    array = np.array(array, dtype=float)
    array[index] = value
    return array


FORMS = {
    "int64": lambda a: a.astype(np.int64),
    "int8": lambda a: a.astype(np.int8),
    "float32": lambda a: a.astype(np.float32),
    "big-endian": lambda a: a.astype(">f8"),
    "object": lambda a: a.astype(object),
    "read-only": make_read_only,
    "Fortran order": np.asfortranarray,
    "strided": lambda a: a.repeat(2, axis=-1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "list": lambda a: a.tolist(),
    "nothing masked": np.ma.masked_invalid,
}


@pytest.mark.parametrize("form", FORMS)
def test_array_dtype_and_layout_do_not_change_the_fit(form):
    fit = jaxglm.fit(FORMS[form](X), FORMS[form](Y), "poisson")
    assert fit.coef.dtype == np.float64
    assert_same_fit(fit, jaxglm.fit(X, Y, "poisson"), ("coef", "se", "loglik"), rtol=1e-12)


def test_booleans():
    design, y = X > 0, Y > 5
    assert_same_fit(
        jaxglm.fit(design, y, "binomial"), jaxglm.fit(1.0 * design, 1.0 * y, "binomial")
    )


def test_pandas_objects_and_their_column_names():
    import pandas as pd

    fit = jaxglm.fit(pd.DataFrame(X, columns=["one", "a", "b"]), pd.Series(Y), "poisson")
    assert list(fit.names) == ["one", "a", "b"]
    assert_same_fit(fit, jaxglm.fit(X, Y, "poisson"))


def test_no_intercept_is_added():
    fit = jaxglm.fit(X[:, 1:2], Y)
    assert fit.coef == pytest.approx([X[:, 1] @ Y / (X[:, 1] @ X[:, 1])])


def test_inputs_are_never_modified():
    data = {
        "X": replace_value(X, (3, 1), np.nan),
        "y": replace_value(np.tile(Y, (5, 1)), (1, 4), np.nan),
        "weights": replace_value(np.ones(40), 9, 0),
        "offset": np.linspace(0, 1, 40),
    }
    before = {name: array.copy() for name, array in data.items()}
    fits = jaxglm.fit(family="poisson", missing="drop", **data)
    assert np.isfinite(fits.null_deviance + fits.loglik).all()
    for name, array in data.items():
        assert_array_equal(array, before[name])
        assert array.flags.writeable


@pytest.mark.parametrize("y", [Y[:, None], np.tile(Y[:, None], 5)], ids=["(n, 1)", "(n, B)"])
def test_responses_in_columns_raise_with_a_reshape_hint(y):
    with pytest.raises(ValueError, match=r"(?s)\by\b.*(\.T|ravel|reshape|\[:, 0\])"):
        jaxglm.fit(X, y, "poisson")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("X", X[:, 1]),
        ("X", X[:, :0]),
        ("X", X + 0j),
        ("X", X.astype(str).astype(object) + "kg"),
        ("X", [[1, 2], [1]]),
        ("X", None),
        ("y", Y[:-1]),
        ("y", Y[:1]),
        ("y", 3.0),
        ("y", Y + 1j),
        ("y", ["low"] * 40),
        ("y", np.arange(40).astype("datetime64[D]")),
        ("y", None),
        ("weights", np.ones(39)),
        ("weights", np.ones((5, 1))),
        ("frequency", np.ones((40, 1))),
        ("offset", np.ones(1)),
        ("start", np.zeros(4)),
        ("missing", "ignore"),
        ("information", "fisher"),
        ("max_iter", -1),
        ("max_iter", 2.5),
        ("tol", -1.0),
        ("tol", np.nan),
        ("family", "poison"),
        ("family", families.poisson),
        ("aux", np.ones(40)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_argument_is_refused_by_name(name, value):
    with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
        jaxglm.fit(**{"X": X, "y": Y, "family": "poisson", name: value})


def test_no_rows():
    with pytest.raises(ValueError, match="row"):
        jaxglm.fit(X[:0], Y[:0], "poisson")


def test_no_rows_of_any_weight():
    with pytest.raises(ValueError, match="zero weight"):
        jaxglm.fit(X, Y, "poisson", weights=np.zeros(40))


def test_no_models():
    with pytest.raises(ValueError, match="no models"):
        jaxglm.fit(X, np.empty((0, 40)), "poisson")


def test_a_start_with_nan_for_aliased_columns_is_accepted():
    fit = jaxglm.fit(X, Y, "poisson", start=[1, 0, np.nan])
    assert_same_fit(fit, jaxglm.fit(X, Y, "poisson"))


def test_batch_axes_that_do_not_broadcast():
    with pytest.raises(ValueError, match=r"(?s)\by\b.*offset"):
        jaxglm.fit(X, np.tile(Y, (5, 1)), "poisson", offset=np.zeros((4, 40)))


@pytest.mark.parametrize(
    ("name", "value", "rule"),
    [
        ("X", np.nan, "NaN|finite"),
        ("X", np.inf, "finite"),
        ("y", np.nan, "missing"),
        ("y", np.inf, "finite|zero or more"),
        ("y", -1, "zero or more"),
        ("weights", -1, "zero or more|negative"),
        ("weights", np.inf, "finite"),
        ("weights", np.nan, "NaN|finite"),
        ("frequency", -2, "zero or more|negative"),
        ("offset", -np.inf, "finite"),
    ],
)
def test_a_invalid_value_names_the_argument_the_row_and_the_rule(name, value, rule):
    data = {"X": X, "y": Y}
    data[name] = replace_value(data.get(name, np.ones(40)), 17, value)
    with pytest.raises(ValueError, match=rule) as error:
        jaxglm.fit(family="poisson", **data)
    assert error.match(rf"\b{name}\b")
    assert error.match(r"\b17\b")


@pytest.mark.parametrize(
    ("family", "value", "rule"),
    [
        ("binomial", 2, "0 to 1"),
        ("gamma", 0, "positive"),
        ("inverse_gaussian", -1, "positive"),
        ("negative_binomial", -1, "zero or more"),
        ("tweedie", -0.1, "zero or more"),
        ("weibull", 0, "positive"),
        ("beta", 1, "between 0 and 1"),
    ],
)
@pytest.mark.slow
def test_a_response_outside_the_support(family, value, rule):
    with pytest.raises(ValueError, match=rule) as error:
        jaxglm.fit(X, replace_value(np.linspace(0.1, 0.9, 40), 17, value), family)
    assert error.match(r"\b17\b")


@pytest.mark.parametrize("name", ["X", "offset"])
def test_a_invalid_value_that_all_models_share_raises(name):
    data = {"X": X, "y": np.tile(Y, (5, 1)), "offset": np.zeros(40)}
    data[name] = replace_value(data[name], 17, np.inf)
    with pytest.raises(ValueError, match=rf"(?s)\b{name}\b.*\b17\b"):
        jaxglm.fit(family="poisson", **data)


def test_masked_values_are_never_used():
    y = np.ma.masked_array(Y, np.arange(40) == 17)
    with pytest.raises((ValueError, TypeError), match=r"\by\b"):
        jaxglm.fit(X, y, "poisson")


def test_missing_rows_are_dropped_for_each_model_separately():
    design = replace_value(X, (0, 2), np.nan)
    y = replace_value(np.tile(Y, (5, 1)), ([1, 1, 2], [5, 6, 30]), np.nan)
    weights, offset = replace_value(np.ones(40), 1, np.nan), replace_value(np.zeros(40), 2, np.nan)
    fits = jaxglm.fit(design, y, "poisson", weights=weights, offset=offset, missing="drop")
    assert_array_equal(fits.n_obs, [37, 35, 36, 37, 37])
    for i in range(5):
        is_used = (np.arange(40) > 2) & ~np.isnan(y[i])
        alone = jaxglm.fit(X[is_used], Y[is_used], "poisson")
        assert_same_fit(fits[i], alone, ("coef", "se", "df_resid", "null_deviance", "bic"))


def test_missing_drop_still_rejects_infinity_and_an_empty_model():
    y = replace_value(replace_value(np.tile(Y, (5, 1)), 1, np.nan), (3, 8), np.inf)
    fits = fit_silently(X, y, "poisson", missing="drop")
    assert_array_equal(fits.status == Status.INVALID_INPUT, [False, True, False, True, False])


def test_a_list_of_masked_rows_keeps_its_masks():
    rows = [np.ma.array(Y, mask=np.arange(40) < count) for count in (0, 3)]
    assert list(jaxglm.fit(X, rows, "poisson", missing="drop").n_obs) == [40, 37]
