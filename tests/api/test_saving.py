"""`Fit.save` and `load`: round trips, damaged files, and what a stored formula may call."""

import dataclasses
import datetime
import decimal
import enum
import io
import json
import os
import zipfile
from zoneinfo import ZoneInfo

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import read_output, start_python
from numpy.testing import assert_allclose, assert_array_equal
from saved_fit_cases import (
    CASES,
    NEW_ROWS,
    build_data,
    build_fit,
    build_own_family,
    compute_estimates,
    predict_new_rows,
    saturate,
)
from scipy import special

import jaxglm
from jaxglm import Family, families
from jaxglm.api.saving import archive
from jaxglm.formula.aliases import encode_alias
from jaxglm.formula.design import Design, DesignTerm
from jaxglm.formula.evaluation import Expression
from jaxglm.formula.origin import Origin
from jaxglm.objective.model import Settings

X_COLUMN, NUMPY = encode_alias("column", "x"), encode_alias("transform", "np")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.jaxglm"


def fit_formula(formula="count ~ x + time", data=None, **context):
    """Formulas with three columns share their compiled code."""
    return jaxglm.glm(formula, build_data() if data is None else data, "poisson", context=context)


def rewrite_archive(path, edit_document=None, members=None):
    with zipfile.ZipFile(path) as source:
        contents = {name: source.read(name) for name in source.namelist()}
    document = json.loads(contents["fit.json"])
    if edit_document:
        edit_document(document)
    with zipfile.ZipFile(path, "w") as target:
        for name, data in (contents | {"fit.json": json.dumps(document)} | (members or {})).items():
            target.writestr(name, data)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_loaded_fit_equals_the_saved_one(name, path):
    fit = build_fit(name)
    fit.save(path)
    loaded = jaxglm.load(path, **CASES[name].load_options)

    assert type(loaded) is type(fit) and loaded.family == fit.family
    for key, expected in compute_estimates(fit).items():
        assert_array_equal(compute_estimates(loaded)[key], expected, key)
    assert_allclose(predict_new_rows(name, loaded), predict_new_rows(name, fit), rtol=1e-12)
    assert str(loaded.summary()) == str(fit.drop_data().summary())
    if fit.shape:
        assert_array_equal(loaded[1].se, fit[1].se)
        fit[1].save(path)
        assert_array_equal(jaxglm.load(path).se, fit[1].se)


@pytest.mark.parametrize(
    "term",
    [
        "scale(time)",
        "I(time - time.mean())",
        "I((time - time.min()) / np.std(time))",
        "np.where(site == 'north', time, 0)",
        "site.map(table)",
        "C(year > 2021, contr.treatment(True))",
        "I(date.dt.year - 2020)",
        "time.clip(1.5, limit)",
        "numpy.cbrt(time.astype(float))",
    ],
)
def test_loaded_formula_repeats_the_transforms(term, path):
    table = {"north": 1, "south": 3.5, "west": 2, "Zürich": np.float32(0.5)}
    fit = fit_formula(f"count ~ x + {term}", table=table, limit=np.float64(2.5), numpy=np)
    fit.save(path)
    assert_array_equal(jaxglm.load(path).design_matrix(NEW_ROWS), fit.design_matrix(NEW_ROWS))


_DATES = pd.date_range("2020-10-25", periods=3, freq="h", tz="Europe/Zurich")
_LABELS = {
    "large integers": [2**62, 2**62 + 1, 2**62 + 2],
    "text": ["", "a\0b/../c", "\N{SNOWMAN}\"'"],
    "floats": [-np.inf, 0.1, 1e300],
    "nullable": pd.array([1, 2, 3], "Int16"),
    "ordered": pd.Categorical(["b", "a", "c"], ["c", "b", "a"], ordered=True),
    "dates": [datetime.date(2020, 1, day) for day in (1, 2, 3)],
    "timestamps": _DATES.tz_localize(None).as_unit("ns") + pd.Timedelta(1, "ns"),
    "time zone": _DATES,
    "periods": pd.period_range("2020Q1", periods=3, freq="Q"),
    "durations": pd.to_timedelta([1, 2, 3], "D"),
    "intervals": pd.cut([1, 2, 3], 3),
    "decimals": [decimal.Decimal(x) for x in ("0.10", "0.2", "3")],
}


@pytest.mark.parametrize("kind", _LABELS)
def test_levels_keep_their_values(kind, path):
    data = build_data().assign(g=pd.Series(_LABELS[kind]).array.take(np.arange(96) % 3))
    fit = fit_formula("count ~ C(g)", data)
    fit.save(path)
    loaded = jaxglm.load(path)
    assert loaded.names == fit.names
    assert_array_equal(loaded.design_matrix(data[::-1]), fit.design_matrix(data[::-1]))


def test_values_survive_a_round_trip(path):
    frame = pd.DataFrame(_LABELS)
    values = {
        "scalars": [None, True, 2**80, np.inf, b"\0", range(1, 9, 2), (1, (2,)), {1: 2}, {"$type"}],
        "dict": {"$type": "array"},
        "times": [datetime.datetime(2020, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo")), datetime.time(3)],
        "cells": frame.to_numpy(object).tolist(),
    }
    index = pd.MultiIndex.from_frame(frame[["text", "periods", "time zone"]])
    archive.write_archive(path, values | {"frame": frame, "index": index})
    record = archive.read_archive(path)
    assert {key: record[key] for key in values} == values
    pd.testing.assert_frame_equal(record["frame"], frame)
    pd.testing.assert_index_equal(record["index"], index)


def test_file_holds_no_rows_and_opens_with_numpy(path):
    fit = fit_formula("count ~ x + saturate(time)", saturate=saturate)
    fit.save(path)
    contents = path.read_bytes()
    for value in build_data().time:
        assert np.float64(value).tobytes() not in contents and repr(value).encode() not in contents
    with np.load(path) as members:
        assert_array_equal(members["estimates.coef"], fit.coef)
    with pytest.raises(ValueError, match="needs the data"):
        jaxglm.load(path, context={"saturate": saturate}).residuals()


def test_shared_axis_is_stored_once(path):
    archive.write_archive(path, {"factor": np.broadcast_to(np.eye(3), (10**6, 3, 3))})
    assert path.stat().st_size < 2000
    assert archive.read_archive(path)["factor"].shape == (10**6, 3, 3)


def test_missing_function_is_named(path):
    fit = fit_formula("count ~ saturate(time) + special.expit(x)", **globals())
    fit.save(path)
    with pytest.raises(ValueError, match=r'uses saturate and special.expit.*context=\{"saturate"'):
        jaxglm.load(path)
    # The file may not choose among the attributes of a module.
    with pytest.raises(ValueError, match=r'"special.expit": special.expit'):
        jaxglm.load(path, context={"saturate": saturate, "special": special})
    with pytest.raises(ValueError, match=r"context\['saturate'\] must be a function"):
        jaxglm.load(path, context={"saturate": special, "special.expit": special.expit})


@pytest.mark.slow
def test_own_family_must_be_the_fitted_one(path):
    build_fit("own_family").save(path)
    own = build_own_family()
    shifted = Family(
        lambda y, mu, scale, skew: own.density.loglik(y, mu + 1, scale, skew),
        params=own.density.parameters,
    )
    other_link = Family(own.density.loglik, params={"scale": 1.0, "skew": 0.1})
    for family, message in [
        (None, "'skewed_secant'.*family="),
        ("gaussian", r"params \['scale', 'skew'\]"),
        (shifted, "give other values"),
        (other_link, "give other values"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxglm.load(path, family)


def test_other_built_in_family_is_refused(path):
    fit_formula().save(path)
    assert jaxglm.load(path, "poisson").family == families.poisson()
    with pytest.raises(ValueError, match="not the poisson family"):
        jaxglm.load(path, families.poisson("sqrt"))


@pytest.mark.parametrize(
    "source",
    [
        "record_call(X)",
        "open(MARKER, 'w')",
        "__import__('os').mkdir(MARKER)",
        "eval('1')",
        "X.to_csv(MARKER)",
        "X.apply('to_csv', args=[MARKER])",
        "X.values.tofile(MARKER)",
        "NP.savetxt(MARKER, X)",
        "[NP][0].savetxt(MARKER, X)",
        "NP.log.__class__",
        "(lambda: X)()",
        "[y for y in X]",
        "f'{X}'",
        "(z := X)",
        "'{0.__class__}'.format(X)",
        "X.rolling(3, win_type='boxcar').mean()",
        "X.rolling(3, 1, False, 'boxcar').mean()",
        "X.rolling(*[3, 1, False, 'boxcar']).mean()",
        "X.rolling(3, **{'win_type': 'boxcar'}).mean()",
    ],
)
def test_stored_expression_outside_the_allowlist_is_refused(source, path):
    marker = path.with_name("marker")
    source = source.replace("X", X_COLUMN).replace("NP", NUMPY).replace("MARKER", repr(str(marker)))
    fit_formula().save(path)
    rewrite_archive(
        path, lambda x: x["formula"]["designs"]["mu"]["factors"][0].update(source=source)
    )
    with pytest.raises(ValueError, match="which a saved formula may not"):
        jaxglm.load(path, context={"record_call": lambda _: marker.touch()})
    assert not marker.exists()


def test_file_cannot_name_a_module_or_hold_a_pickle(path):
    fit_formula().save(path)
    rewrite_archive(path, lambda x: x["formula"]["designs"]["mu"].update(modules={"m": "this"}))
    with pytest.raises(ValueError, match="uses this, which a saved formula may not"):
        jaxglm.load(path)
    np.save(pickled := io.BytesIO(), np.array([{}], object))
    rewrite_archive(path, members={"estimates.coef.npy": pickled.getvalue()})
    with pytest.raises(ValueError, match=r"damaged.*allow_pickle"):
        jaxglm.load(path)


class Colour(enum.StrEnum):
    RED = "red"


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("time.map(lambda v: v**2)", "the term .* uses lambda v: v.*context="),
        ("time.apply(np.log)", "uses time.apply"),
        ("I(site.isin(colours) + time)", "has no Colour|uses colours"),
    ],
)
def test_fit_that_the_format_cannot_hold_is_refused(term, message, path):
    path.write_text("previous")
    with pytest.raises(ValueError, match=f"cannot save this fit.*({message})"):
        fit_formula(f"count ~ x + {term}", colours=[Colour.RED]).save(path)
    assert path.read_text() == "previous" and os.listdir(path.parent) == [path.name]


def test_traced_fit_is_refused(path):
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda fit: fit.save(path))(jax.tree.map(jnp.asarray, fit_formula().drop_data()))


def test_failed_write_leaves_the_previous_file(path, monkeypatch):
    def fail(*args, **options):
        raise OSError("no space left on device")

    archive.write_archive(path, {"value": 1})
    monkeypatch.setattr(np.lib.format, "write_array", fail)
    with pytest.raises(OSError, match="no space"):
        archive.write_archive(path, {"value": np.ones(2)})
    assert archive.read_archive(path)["value"] == 1 and os.listdir(path.parent) == [path.name]


def test_every_truncation_and_changed_byte_is_detected_or_harmless(path):
    fit = fit_formula()
    fit.save(path)
    contents = path.read_bytes()
    for size in range(0, len(contents), 97):
        path.write_bytes(contents[:size])
        with pytest.raises(ValueError, match="truncated or damaged"):
            jaxglm.load(path)
    for index in range(4, len(contents), 23):
        path.write_bytes(contents[:index] + bytes([contents[index] ^ 4]) + contents[index + 1 :])
        try:
            loaded = jaxglm.load(path)
        except ValueError as error:
            assert "damaged" in str(error) or "not written by" in str(error)
        else:
            assert_array_equal(loaded.cov, fit.cov)


def test_newer_and_foreign_files_are_named(path):
    fit_formula().save(path)
    rewrite_archive(path, lambda x: x.update(version=99, extra={"$type": "future"}))
    with pytest.raises(ValueError, match=r"format version 99.*upgrade jaxglm"):
        jaxglm.load(path)
    path.write_text("x,y\n1,2\n")
    np.savez(other := path.with_suffix(".npz"), coef=np.ones(2))
    for foreign in (path, other):
        with pytest.raises(ValueError, match=r"not written by Fit\.save"):
            jaxglm.load(foreign)


@pytest.mark.parametrize(
    ("saved_class", "field_count"),
    [(Settings, 6), (Origin, 16), (Design, 8), (DesignTerm, 5), (Expression, 6)],
)
def test_format_covers_every_field(saved_class, field_count):
    """A new field needs an entry in the format, and a value for the files that lack it."""
    assert len(dataclasses.fields(saved_class)) == field_count


@pytest.mark.slow
def test_new_process_predicts_without_formula_libraries(path):
    fit = build_fit("array")
    fit.save(path)
    code = f"""import sys, jaxglm
print(jaxglm.load({str(path)!r}).predict([[1, 0.5, 2]])[0], "formulaic" in sys.modules)"""
    prediction, is_imported = read_output(start_python(code)).split()
    assert_allclose(float(prediction), np.exp(fit.coef @ [1, 0.5, 2]))
    assert is_imported == "False"
