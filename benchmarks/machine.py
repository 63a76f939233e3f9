"""The hardware and the library versions."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

import jax

from benchmarks import memory, rlang

_PACKAGES = ["jax", "numpy", "statsmodels", "glmax", "scikit-learn", "glum", "rustystats", "pandas"]


def describe_machine() -> str:
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    cpu = platform.processor()
    if memory.HAS_GLIBC:
        match = re.search(r"model name\s*:\s*(.*)", Path("/proc/cpuinfo").read_text())
        cpu = match[1] if match else platform.machine()
        cpu += f", {memory.read_proc_bytes('MemTotal', '/proc/meminfo') / 2**30:.0f} GiB"
    return (
        f"{cpu}, {os.cpu_count()} cores, {platform.system()}; "
        f"JAX device: {jax.devices()[0].device_kind}\n"
        f"Python {platform.python_version()}, {versions}\n{rlang.get_versions()}"
    )
