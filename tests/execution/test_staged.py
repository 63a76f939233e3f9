"""A batch that is already on a device is processed in blocks, on that device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxglm.execution import staged
from jaxglm.execution.blocks import BlockSize

# No number of blocks divides the first; the second broadcasts.
SHAPES = [((1009,), (1009,)), ((7, 1), (1, 144))]


def compute_products(a, b):
    shape = np.broadcast_shapes(a.shape[:-1], b.shape[:-1])
    return staged.run(
        lambda a, b: (a * b).sum(), (a, b), shape, (), size=BlockSize(16, 16)
    ).reshape(shape)


def make_operands(shapes):
    return [np.random.default_rng(i).normal(size=(*s, 500)) for i, s in enumerate(shapes)]


@pytest.mark.parametrize("shapes", SHAPES)
def test_the_batch_is_not_copied(shapes, x64):
    a, b = make_operands(shapes)
    compiled = jax.jit(compute_products).lower(a, b).compile()
    assert_allclose(compiled(a, b), (a * b).sum(-1), atol=1e-10)
    assert compiled.memory_analysis().temp_size_in_bytes < (a * b).nbytes / 10


@pytest.mark.parametrize("shapes", SHAPES)
def test_derivatives_count_each_model_once(shapes, x64):
    def compute_derivatives(function, a, b):
        gradient = jax.grad(lambda a: (function(a, b) ** 2).sum())
        return jax.jvp(gradient, (a,), (jnp.ones_like(a),))

    a, b = make_operands(shapes)
    actual = jax.jit(compute_derivatives, static_argnums=0)(compute_products, a, b)
    assert_allclose(actual, compute_derivatives(lambda a, b: (a * b).sum(-1), a, b), atol=1e-8)


def test_a_gradient_does_not_write_to_the_whole_batch_for_each_block(x64):
    gradient = jax.jit(jax.grad(lambda a, b: (compute_products(a, b) ** 2).sum()))
    assert "scatter" not in gradient.lower(*make_operands(SHAPES[0])).as_text()
