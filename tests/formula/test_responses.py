"""A matrix of responses, `y=`."""

import numpy as np
import pandas as pd
import pytest
from formula.formula_helpers import assert_agrees, fit_statsmodels, simulate_trial, to_polars
from numpy.testing import assert_allclose
from scipy import sparse

import jaxglm
from jaxglm import glm

SAMPLES = simulate_trial().assign(sample=[f"s{i}" for i in range(60)])
GENES = pd.Index([f"gene {letter}" for letter in "hgfedcba"], name="gene")
COUNTS = pd.DataFrame(np.random.default_rng(1).poisson(6, (8, 60)), GENES, SAMPLES["sample"])
SHUFFLED = COUNTS.sample(frac=1, axis=1, random_state=0)


def fit_single_gene(i, rows=slice(None), **options):
    data = SAMPLES.assign(y=COUNTS.iloc[i].to_numpy())
    return fit_statsmodels("y ~ x + arm", data[rows], **options)


@pytest.mark.parametrize("samples", [SAMPLES, SAMPLES.set_index("sample"), to_polars(SAMPLES)])
@pytest.mark.parametrize("counts", [SHUFFLED, to_polars(SHUFFLED.reset_index())])
def test_samples_are_matched_by_label_and_labels_carry_through(samples, counts):
    fit = glm("~ x + arm", samples, "poisson", y=counts)
    assert list(fit.labels) == list(GENES)
    assert list(fit[2:4].labels) == list(GENES[2:4])
    assert list(fit.to_frame()["gene"]) == list(GENES.repeat(3))
    assert_agrees(fit["gene f"], fit_single_gene(2))
    assert_allclose(fit.predict(SAMPLES[:5])[2], fit_single_gene(2).fittedvalues[:5], rtol=1e-6)


def test_an_array_goes_by_position_and_a_labelled_offset_by_label():
    offset = np.log(SHUFFLED.sum())
    fit = glm("~ x + arm", SAMPLES, "poisson", y=COUNTS.to_numpy(), offset=offset)
    assert fit.labels is None
    assert_agrees(fit[1], fit_single_gene(1, offset=np.log(COUNTS.sum()).to_numpy()))


def test_a_missing_sample_leaves_every_model_and_a_missing_count_only_one():
    counts, samples = COUNTS.astype(float), SAMPLES.copy()
    counts.iloc[3, 1], samples.loc[0, "x"] = np.nan, np.nan
    with pytest.warns(jaxglm.FitWarning, match="1 of 60 rows and 1 rows of single models"):
        fit = glm("~ x + arm", samples, "poisson", y=counts)
    assert_agrees(fit[2], fit_single_gene(2, slice(1, None)))
    assert_agrees(fit[3], fit_single_gene(3, slice(2, None)))
    assert "missing values: 2" in fit[3].summary()


@pytest.mark.parametrize(
    ("counts", "samples", "message"),
    [
        (COUNTS.rename(columns={"s3": "S3"}), SAMPLES, "only in the data: 's3'; not in .*'S3'"),
        (COUNTS.drop(columns="s3"), SAMPLES, "only in the data: 's3'"),
        (COUNTS, SAMPLES[1:], "not in the data: 's0'"),
        (COUNTS, SAMPLES.drop(columns="sample"), "must be the labels of the data's rows"),
        (COUNTS, SAMPLES.assign(mate=SHUFFLED.columns), "in different orders"),
        (COUNTS.T, SAMPLES, "transpose"),
    ],
)
def test_labels_that_do_not_match_are_refused(counts, samples, message):
    with pytest.raises(ValueError, match=message):
        glm("~ x + arm", samples, "poisson", y=counts)


@pytest.mark.parametrize("storage", ["sparse", "memmap", "hdf5"])
def test_sparse_and_on_disk_counts_are_fitted_and_missing_values_counted(
    storage, tmp_path, monkeypatch
):
    monkeypatch.setattr("jaxglm.validation.arrays._MAX_IN_MEMORY_SIZE", 0)
    counts, samples = np.array(COUNTS, float, order="C"), SAMPLES.copy()
    counts[3, 1], samples.loc[0, "x"] = np.nan, np.nan
    if storage == "sparse":
        y = sparse.csr_array(counts)
    elif storage == "memmap":
        np.save(tmp_path / "y.npy", counts)
        y = np.load(tmp_path / "y.npy", mmap_mode="r")
    else:
        file = pytest.importorskip("h5py").File(tmp_path / "y.h5", "w")
        y = file.create_dataset("y", data=counts)
    with pytest.warns(jaxglm.FitWarning, match="1 of 60 rows and 1 rows of single models"):
        fit = glm("~ x + arm", samples, "poisson", y=y)
    assert_agrees(fit[2], fit_single_gene(2, slice(1, None)))
    assert_agrees(fit[3], fit_single_gene(3, slice(2, None)))
    assert list(fit.origin.n_dropped) == [1, 1, 1, 2, 1, 1, 1, 1]
