"""JAX fixes its devices as it starts, so these tests run in other processes."""

import socket

import jax
import pytest
from helpers import TESTS, read_output, start_python


@pytest.fixture(autouse=True)
def use_cpu_platform(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.jax_compilation_cache_dir)


@pytest.mark.slow
def test_four_devices(monkeypatch, pytestconfig):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    arguments = ["-q", "-p", "no:cacheprovider", str(TESTS / "execution" / "four_device_cases.py")]
    arguments += ["--slow"] if pytestconfig.getoption("--slow") else []
    process = start_python(f"import pytest; raise SystemExit(pytest.main({arguments}))")
    try:
        report, _ = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode == 0, report


@pytest.mark.slow
def test_two_processes(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setenv("JAX_ENABLE_X64", "1")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    processes = [
        start_python(f"from execution.distributed_worker import main; main({port}, {rank})")
        for rank in range(2)
    ]
    try:
        for process in processes:
            assert read_output(process).endswith("fitted")
    finally:
        for process in processes:
            process.kill()


def test_worker_threads_use_the_callers_default_device(monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    code = """
import jax, scipy.sparse
import jaxglm
from helpers import simulate

X, y = simulate(models=(10_007,))
with jax.default_device(jax.devices()[1]):
    jaxglm.fit(X, y, "poisson").deviance
    jaxglm.fit(scipy.sparse.csr_array(X), y[0], "poisson")
executables = jax.devices()[0].client.live_executables()
print({device.id for executable in executables for device in executable.local_devices()})
"""
    assert read_output(start_python(code)) == "{1}"
