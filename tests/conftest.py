import gc
import getpass
import os
import tempfile
from pathlib import Path

import jax
import pytest

pytest.register_assert_rewrite("helpers")

# Compiling is most of the suite's time, so it is done cheaply unless XLA_FLAGS says otherwise.
_FLAGS = ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
if jax.config.jax_platforms == "cpu" or not list(Path("/dev").glob("nvidia*")):
    os.environ.setdefault("XLA_FLAGS", " ".join(_FLAGS))
# Workers and child processes share a GPU, so none reserves its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Compiled code is kept for other workers and later runs.
_CACHE = Path(tempfile.gettempdir()) / f"jaxglm-tests-{getpass.getuser()}"
_CACHE.mkdir(mode=0o700, exist_ok=True)
os.environ["JAXGLM_CACHE_DIR"] = ""
if not jax.config.jax_compilation_cache_dir:
    jax.config.update("jax_compilation_cache_dir", str(_CACHE))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    for item in [] if config.getoption("--slow") else items:
        marker, case_id = item.get_closest_marker("slow"), item.name.partition("[")[2]
        if marker and any(text in case_id for text in marker.args or [""]):
            item.add_marker(pytest.mark.skip(reason="slow: pass --slow to run it"))


@pytest.fixture(autouse=True)
def share_disk_cache(request):
    """A test that patches the library must neither read nor write entries under its usual keys."""
    if not ("monkeypatch" in request.fixturenames or request.node.get_closest_marker("uncached")):
        os.environ["JAXGLM_CACHE_DIR"] = str(_CACHE / "executables")
    yield
    os.environ["JAXGLM_CACHE_DIR"] = ""


@pytest.fixture(autouse=True)
def freeze_cached_objects():
    yield
    # JAX's caches hold millions of objects, which every full collection would walk.
    gc.freeze()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield
