"""Compiled code on disk. Expected estimates are closed forms of intercept-only models."""

import errno
import functools
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from helpers import read_output, record_compilations, start_python
from jax.experimental.compilation_cache import compilation_cache
from numpy.testing import assert_allclose

import jaxglm
from jaxglm.families.probing.traits import probe_density
from jaxglm.runtime import cache_keys, disk_cache
from jaxglm.runtime.executables import get_host_program

X, Y = np.ones((4, 1)), np.array([1.0, 2, 3, 6])
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX permissions")


def clear_memory_caches():
    get_host_program.cache_clear()
    probe_density.cache_clear()


def set_jax_cache_directory(directory):
    jax.config.update("jax_compilation_cache_dir", directory)
    compilation_cache.reset_cache()


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXGLM_CACHE_DIR", str(tmp_path / "cache"))
    jax_directory = jax.config.jax_compilation_cache_dir
    set_jax_cache_directory(None)
    yield tmp_path / "cache"
    set_jax_cache_directory(jax_directory)
    clear_memory_caches()


def count_compilations(family="poisson", expected=3, **options):
    """Fit as a new process would, and check the fitted mean."""
    clear_memory_caches()
    with record_compilations() as events:
        fit = jaxglm.fit(X, Y, family, **options)
    assert_allclose(np.exp(fit.coef), [expected], rtol=1e-7)
    return len(events)


def build_power_poisson(power):
    """A Poisson likelihood whose mean is mu ** power."""
    return jaxglm.Family(lambda y, mu: jax.scipy.stats.poisson.logpmf(y, mu**power), "log", "count")


SCRIPT = """
import json, jax, numpy as np, pandas as pd, jaxglm

traced = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, fun_name="", **__: "trace" in event and traced.append(fun_name)
)
settings = dict(jax.config.values)
frame = pd.DataFrame({"y": [0, 1, 1, 1, 0, 0, 1, 0], "arm": list("aaaabbbb")})
fit = jaxglm.glm("y ~ arm", frame, "binomial")
str(fit.summary()), fit.to_frame()
# Over 32 columns, the programs call LAPACK. The last model needs the second tier.
counts = np.tile([[2.0], [5.0], [0.0]], 40)
wide = jaxglm.fit(np.eye(40), counts, "poisson")
print(json.dumps({
    "coef": [*fit.coef, *wide.coef[:2, 0]], "status": int(wide.status[2]),
    "traced": [name for name in traced if name != "cholesky"],
    "changed": [key for key, value in settings.items() if jax.config.values[key] != value],
}))
"""


@pytest.mark.slow
def test_concurrent_processes_fill_a_cache_from_which_the_next_traces_nothing():
    processes = [start_python(SCRIPT) for _ in range(2)]
    runs = [json.loads(read_output(process)) for process in processes]
    runs.append(json.loads(read_output(start_python(SCRIPT))))
    for run in runs:
        assert_allclose(run["coef"], np.log([3, 1 / 9, 2, 5]), rtol=1e-7)
        assert (run["status"], run["changed"]) == (jaxglm.Status.SEPARATED, [])
    assert runs[0]["traced"] or runs[1]["traced"]
    assert runs[2]["traced"] == []


def test_a_likelihood_is_keyed_on_what_it_computes():
    for power in (1.0, 2.0):
        expected = Y.mean() ** (1 / power)
        assert count_compilations(build_power_poisson(power), expected) > 0
        assert count_compilations(build_power_poisson(power), expected) == 0


def test_a_link_is_keyed_on_the_present_value_of_its_arrays():
    exponent = np.array(1.0)
    link = jaxglm.Link(lambda eta: jnp.exp(exponent * eta))
    family = jaxglm.Family(lambda y, mu: y * jnp.log(mu) - mu, link, "count")
    assert count_compilations(family) > 0
    exponent[...] = 2
    assert count_compilations(family, expected=np.sqrt(Y.mean())) > 0
    assert count_compilations(family, expected=np.sqrt(Y.mean())) == 0


def test_the_cache_works_beside_the_persistent_cache_of_jax(tmp_path):
    set_jax_cache_directory(str(tmp_path / "jax"))
    min_seconds = jax.config.jax_persistent_cache_min_compile_time_secs
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        assert count_compilations() > 0
        assert count_compilations() == 0
        jaxglm.clear_cache()
        # The first of these loads from JAX's cache, and must leave no entry that breaks the second.
        assert count_compilations() > 0
        count_compilations()
    finally:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", min_seconds)


def test_options_are_in_the_key():
    count_compilations()
    assert count_compilations(tol=1e-10) > 0
    assert count_compilations() == 0


@pytest.mark.parametrize("change", ["source", "jax", "cpu", "flags", "setting"])
def test_the_environment_is_in_the_key(change, monkeypatch):
    describe = cache_keys._describe_installation.__wrapped__
    monkeypatch.setattr(cache_keys, "_describe_installation", describe)
    compute_key = functools.partial(cache_keys.compute_key, jax.devices()[0], "program")
    key = compute_key()
    assert compute_key() == key
    if change == "source":
        monkeypatch.setattr(cache_keys, "_SOURCE_DIGEST", "other")
    elif change == "jax":
        monkeypatch.setattr(jax, "__version__", "0.0.1")
    elif change == "cpu":
        monkeypatch.setattr(cache_keys, "_describe_cpu", lambda: "flags: sse2")
    elif change == "flags":
        monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    with jax.default_matmul_precision("bfloat16" if change == "setting" else None):
        assert compute_key() != key


def test_the_source_digest_covers_every_file_and_an_upgrade_stops_writes(tmp_path, monkeypatch):
    module = tmp_path / "package" / "nested" / "module.py"
    module.parent.mkdir(parents=True)
    module.write_text("VALUE = 1")
    monkeypatch.setattr(cache_keys, "_PACKAGE_DIRECTORY", tmp_path / "package")
    monkeypatch.setattr(cache_keys, "_SOURCE_DIGEST", cache_keys._compute_source_digest())
    disk_cache.write_entry("before", b"payload")
    module.write_text("VALUE = 2")
    disk_cache.write_entry("after", b"payload")
    assert (disk_cache.read_entry("before"), disk_cache.read_entry("after")) == (b"payload", None)


def test_values_without_a_portable_description_have_no_key():
    scale = 2
    disguised = functools.wraps(jnp.exp)(lambda x: scale * x)
    for value in (lambda x: x, disguised, functools.partial(jnp.add, 1), np.ones(2), object()):
        assert cache_keys.compute_key(jax.devices()[0], ("options", value)) is None


def test_a_design_behind_callbacks_is_never_loaded_from_another_fit(cache_directory):
    for scale in (1, 2):
        clear_memory_caches()
        design = scipy.sparse.csr_array(scale * np.eye(400).repeat(50, axis=0))
        fit = jaxglm.fit(design, np.tile([0.0, 0, 0, 0, 0, 0, 0, 1, 2, 3], 2000), "poisson")
        assert_allclose(fit.coef, np.log(0.6) / scale, rtol=1e-6)
    assert not any(b"cpu_callback" in path.read_bytes() for path in cache_directory.iterdir())


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped", "swapped"])
def test_a_damaged_entry_is_compiled_again_and_replaced(damage, cache_directory):
    count_compilations()
    entries = {path: path.read_bytes() for path in cache_directory.iterdir()}
    assert len(entries) > 1
    for (path, data), other in zip(entries.items(), np.roll([*entries], 1), strict=True):
        flipped = data[:-40] + bytes([data[-40] ^ 1]) + data[-39:]
        damaged = {"empty": b"", "truncated": data[:-9], "flipped": flipped}
        path.write_bytes(damaged.get(damage, entries[other]))
    assert count_compilations() > 0
    assert count_compilations() == 0


@pytest.mark.parametrize(
    ("function", "code"), [("mkdir", errno.EROFS), ("open", errno.EROFS), ("replace", errno.ENOSPC)]
)
def test_a_read_only_or_full_disk_leaves_the_fit_intact_and_no_file(
    function, code, cache_directory, monkeypatch
):
    original = getattr(os, function)

    def fail_in_cache(path, *args, **options):
        if str(path).startswith(str(cache_directory)):
            raise OSError(code, os.strerror(code))
        return original(path, *args, **options)

    monkeypatch.setattr(os, function, fail_in_cache)
    assert count_compilations() > 0
    assert not list(cache_directory.glob("*"))


@posix_only
@pytest.mark.parametrize("exposure", ["group", "others", "file", "owner"])
def test_only_a_private_directory_is_used(exposure, cache_directory, monkeypatch):
    disk_cache.write_entry("key", b"payload")
    assert disk_cache.read_entry("key") == b"payload"
    (path,) = cache_directory.iterdir()
    assert (cache_directory.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)
    if exposure == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    elif exposure == "file":
        path.chmod(0o666)
    else:
        cache_directory.chmod(0o770 if exposure == "group" else 0o707)
    assert disk_cache.read_entry("key") is None
    disk_cache.write_entry("other", b"payload")
    assert len(list(cache_directory.iterdir())) == 1 + (exposure == "file")


def test_the_least_recently_used_entries_are_evicted(cache_directory, monkeypatch):
    monkeypatch.setattr(disk_cache, "_MAX_BYTES", 3500)
    for seconds, key in enumerate("abc"):
        disk_cache.write_entry(key, bytes(1000))
        os.utime(next(cache_directory.glob(f"{key}.*")), (seconds, seconds))
    disk_cache.read_entry("a")
    disk_cache.write_entry("d", bytes(1000))
    assert [key for key in "abcd" if disk_cache.read_entry(key)] == ["a", "c", "d"]


def test_a_reader_sees_only_whole_entries_during_writes():
    payloads = [bytes([value]) * 2**20 for value in range(4)]

    def write_and_read(index):
        disk_cache.write_entry("key", payloads[index % 4])
        return disk_cache.read_entry("key") in payloads

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(40)))


def test_clear_cache_keeps_other_files(cache_directory):
    disk_cache.write_entry("key", b"payload")
    (cache_directory / "notes.txt").write_text("kept")
    jaxglm.clear_cache()
    assert [path.name for path in cache_directory.iterdir()] == ["notes.txt"]


def test_the_default_directory_and_the_empty_value(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAXGLM_CACHE_DIR", "")
    count_compilations()
    jaxglm.clear_cache()
    assert not list(tmp_path.iterdir())
    monkeypatch.delenv("JAXGLM_CACHE_DIR")
    count_compilations()
    assert list((tmp_path / "jaxglm").iterdir())
