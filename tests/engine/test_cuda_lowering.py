"""Without a GPU, exporting shows that a fit lowers for one and stays on it."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxglm
from jaxglm import penalties

# Several of a GPU's blocks, which they do not fill.
MODELS = 200_004
MESH = AbstractMesh((4,), ("gpus",), (AxisType.Explicit,))


def make_abstract_array(*shape, dtype=np.float32, sharded=False):
    sharding = NamedSharding(MESH, P("gpus")) if sharded else None
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


X, Y = make_abstract_array(500, 8), make_abstract_array(MODELS, 500)


def export_for_cuda(function, *args):
    """The exported program, after checking that it has no host callback."""
    exported = jax.export.export(jax.jit(function), platforms=["cuda"])(*args)
    module = exported.mlir_module()
    assert not re.search(r"custom_call @\w*(callback|lapack)", module)
    # A float32 product defaults to TF32 on a GPU, which has three digits.
    products = re.findall(r"stablehlo\.dot_general.*", module)
    assert products
    assert [product for product in products if "HIGHEST" not in product] == []
    return exported


def compute_results(fit):
    return fit.coef, fit.se, fit.p_value, fit.status, fit.deviance


@pytest.mark.parametrize(
    ("family", "arrays", "penalty"),
    [
        pytest.param("weibull", {"X": X, "y": Y}, None, id="shared design"),
        pytest.param(
            "binomial",
            {"X": make_abstract_array(MODELS, 500, 8), "y": Y},
            None,
            id="batched designs",
        ),
        pytest.param(
            "poisson",
            {"X": X, "y": make_abstract_array(500), "frequency": Y},
            None,
            id="frequencies",
        ),
        pytest.param("poisson", {"X": X, "y": Y}, penalties.elastic_net(0.1), id="elastic net"),
        pytest.param("binomial", {"X": X, "y": Y}, penalties.firth(), id="Firth"),
    ],
)
def test_a_batch_lowers(family, arrays, penalty):
    exported = export_for_cuda(
        lambda a: compute_results(jaxglm.fit(family=family, penalty=penalty, **a)), arrays
    )
    assert (exported.out_avals[0].shape, exported.out_avals[0].dtype) == ((MODELS, 8), np.float32)


@pytest.mark.slow
def test_counts_are_widened_a_block_at_a_time(x64):
    exported = export_for_cuda(
        lambda X, y: compute_results(jaxglm.fit(X, y, "negative_binomial")),
        make_abstract_array(500, 8, dtype=np.float64),
        make_abstract_array(MODELS, 500, dtype=np.int16),
    )
    assert exported.out_avals[0].dtype == np.float64
    blocks = map(int, re.findall(r"tensor<(\d+)x500xf64>", exported.mlir_module()))
    assert 10_000 < max(blocks) < MODELS / 2


@pytest.mark.parametrize(
    "arrays",
    [
        pytest.param((X, make_abstract_array(MODELS, 500, sharded=True)), id="models"),
        pytest.param(
            (
                make_abstract_array(10**7, 20, sharded=True),
                make_abstract_array(10**7, sharded=True),
            ),
            id="rows",
        ),
    ],
)
def test_a_sharded_fit_lowers(arrays):
    assert (
        export_for_cuda(
            lambda X, y: compute_results(jaxglm.fit(X, y, "poisson")), *arrays
        ).nr_devices
        == 4
    )


def test_a_gradient_lowers():
    gradient = jax.grad(lambda X, y: jaxglm.fit(X, y, "poisson").statistic.sum())
    assert export_for_cuda(gradient, X, Y).out_avals[0].shape == X.shape


def test_a_screen_lowers():
    def compute_p_values(X, y, candidates):
        return jaxglm.screen(X, y, candidates, "binomial").p_value

    exported = export_for_cuda(
        compute_p_values,
        X,
        make_abstract_array(500),
        make_abstract_array(MODELS, 500, dtype=np.int8),
    )
    assert exported.out_avals[0].shape == (MODELS,)


def test_each_platform_gets_its_own_block_size_from_one_trace():
    traced = jax.jit(lambda X, y: compute_results(jaxglm.fit(X, y, "poisson"))).trace(X, Y)
    largest_blocks = {}
    for platform in ("cpu", "cuda"):
        module = traced.lower(lowering_platforms=(platform,)).as_text()
        sizes = re.findall(r"stablehlo.exponential .*tensor<(\d+)x500xf32>", module)
        largest_blocks[platform] = max(map(int, sizes))
    assert largest_blocks["cpu"] <= 64 and largest_blocks["cuda"] > 30_000
