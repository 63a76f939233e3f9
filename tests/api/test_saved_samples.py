"""The sample files of each format version, which every release must open with the same results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from saved_fit_cases import CASES, SAMPLE_DIRECTORY, compute_estimates, predict_new_rows

import jaxglm
from jaxglm.api.saving.archive import FORMAT_VERSION

PATHS = sorted(SAMPLE_DIRECTORY.glob("version_*/*.jaxglm"))
QUICK_NAMES = "array", "transforms", "methods", "own_functions"
for_each_sample = pytest.mark.parametrize("path", PATHS, ids=lambda x: f"{x.parent.name}-{x.stem}")


def load_sample(path):
    """The fit, and the results that it gave before it was saved."""
    with np.load(path.with_suffix(".npz")) as results:
        return jaxglm.load(path, **CASES[path.stem].load_options), dict(results)


def assert_matches(actual, expected, name):
    if expected.dtype.kind == "f":
        rtol = 1e-9 if expected.dtype == np.float64 else 1e-4
        assert_allclose(actual, expected, rtol=rtol, atol=rtol**2, err_msg=name)
    else:
        assert_array_equal(actual, expected, name)


def test_present_version_has_a_sample_of_each_case():
    assert {x.stem for x in PATHS if x.parent.name == f"version_{FORMAT_VERSION}"} == set(CASES)


@for_each_sample
def test_sample_keeps_its_estimates_when_loaded_and_saved_again(path, tmp_path):
    fit, expected = load_sample(path)
    del expected["predictions"]
    fit.save(tmp_path / "copy")
    results = compute_estimates(jaxglm.load(tmp_path / "copy", **CASES[path.stem].load_options))
    for name, value in expected.items():
        assert_matches(results[name], value, name)


@for_each_sample
@pytest.mark.slow(*(f"-{name}" for name in CASES if name not in QUICK_NAMES))
def test_sample_keeps_its_predictions(path):
    fit, expected = load_sample(path)
    assert_matches(predict_new_rows(path.stem, fit), expected["predictions"], "predictions")
