"""One of two processes that fit together. `test_devices.py` starts both."""

import jax
import numpy as np
import pytest
from helpers import assert_solves_score_equations, simulate
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxglm
from jaxglm import Status


def main(port, rank):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    sharding = NamedSharding(Mesh(jax.devices(), "hosts"), P("hosts"))

    def get_local_shard(array):
        return np.split(array, 2)[rank]

    def shard_array(array):
        return jax.make_array_from_process_local_data(sharding, get_local_shard(array))

    # Only the second process holds a bad model, and both must warn of it.
    X, y = simulate(models=(6,))
    y[5, 7] = -1
    with pytest.warns(jaxglm.FitWarning, match="(?s)1 of 6 .* in model 5, y .* is -1 in row 7"):
        fit = jaxglm.fit(X, shard_array(y), "poisson")
    assert not fit.coef.is_fully_addressable
    coef, se, status = (member.addressable_data(0) for member in (fit.coef, fit.se, fit.status))
    assert status.tolist() == get_local_shard(np.array([0] * 5 + [Status.INVALID_INPUT])).tolist()
    assert_solves_score_equations(
        np.asarray(coef)[1], se[1], X, get_local_shard(y)[1], "poisson", "log"
    )
    if rank == 0:
        # A process may read a fit without the other.
        assert "batch shape (6,)" in repr(fit)

    fit = jaxglm.fit(shard_array(X), shard_array(y[0]), "poisson")
    assert_solves_score_equations(*map(np.asarray, (fit.coef, fit.se)), X, y[0], "poisson", "log")
    print("fitted")
