"""Class labels as people hold them."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from jaxglm import FitWarning, families
from jaxglm.validation.classes import read_classes

MULTINOMIAL, ORDINAL = families.multinomial().density, families.ordinal().density
TEXT, LEVELS = ["mid", "low", "high", "low"], ["low", "mid", "high"]


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (np.array([5, 2, 9, 2], np.uint8), (2, 5, 9)),
        (np.array([1.0, 0, 2, 0]), (0, 1, 2)),
        ([0.5, -1, 3, -1], (-1, 0.5, 3)),
        (pd.Series([5, 2, 9, 2], dtype="Int64"), (2, 5, 9)),
        (pd.Categorical(TEXT, LEVELS), tuple(LEVELS)),
        (pd.Series(pd.Categorical(TEXT, LEVELS, ordered=True)), tuple(LEVELS)),
        (pl.Series(TEXT, dtype=pl.Enum(LEVELS)), tuple(LEVELS)),
    ],
)
def test_ordered_labels_become_indices(y, classes):
    codes, actual = read_classes(y, ORDINAL)
    assert_array_equal(codes, [1, 0, 2, 0])
    assert actual == classes


def test_missing_labels_stay_missing():
    for y in (np.array([3, np.nan, 1]), ["b", None, "a"], np.ma.array([3, 7, 1], mask=[0, 1, 0])):
        assert_array_equal(read_classes(y, MULTINOMIAL)[0], [1, np.nan, 0])


def test_spellings_of_a_label_are_one_class():
    with pytest.warns(FitWarning, match="one class"):
        codes, classes = read_classes(np.array([["b", "B "], ["b", "a"]]), MULTINOMIAL)
    assert (codes.tolist(), classes) == ([[1, 1], [1, 0]], ("a", "b"))


def test_an_unused_category_is_named_and_left_out():
    with pytest.warns(FitWarning, match="without a row.*'top'"):
        assert read_classes(pd.Categorical(TEXT, [*LEVELS, "top"]), ORDINAL)[1] == tuple(LEVELS)


@pytest.mark.parametrize(
    ("y", "density", "message"),
    [
        (TEXT, ORDINAL, "order is unknown"),
        (np.ones(4), ORDINAL, "at least two classes"),
        (np.linspace(0, 1, 500), MULTINOMIAL, "500 classes, and at most 32"),
        (TEXT, families.multinomial(["low", "mid"]).density, "not classes: 'high'"),
    ],
)
def test_unusable_labels_are_refused(y, density, message):
    with pytest.raises(ValueError, match=message):
        read_classes(y, density)


def test_traced_labels_need_their_classes():
    density = families.ordinal(classes=[1, 3]).density
    assert_array_equal(jax.jit(lambda y: read_classes(y, density)[0])(np.arange(4)), [-1, 0, -1, 1])
    with pytest.raises(TypeError, match="classes=range"):
        jax.jit(lambda y: read_classes(y, ORDINAL)[0])(np.arange(4))
