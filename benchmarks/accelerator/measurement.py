"""Timing of one workload in a process of its own."""

import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.accelerator import kernels, workloads
from benchmarks.harness import compare_results
from benchmarks.timing import Result, Timer


class TimingLock:
    """Waits until `process_count` processes have compiled, then admits one at a time."""

    def __init__(self, manager: Any, process_count: int) -> None:
        self.barrier, self.lock = manager.Barrier(process_count), manager.Lock()

    def __enter__(self) -> None:
        self.barrier.wait()
        self.lock.acquire()

    def __exit__(self, *error: object) -> None:
        self.lock.release()


def configure_process(environment: dict[str, str]) -> None:
    # Several processes may share the GPU, so none reserves its memory.
    os.environ.update(environment, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS"))
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")


def describe_device() -> tuple[str, str, float, float]:
    """The platform, the name, the memory in bytes, and the bytes read and written per second."""
    device = jax.devices()[0]
    byte_count = 2**28 if device.platform == "cpu" else 2**31
    increment, arrays = jax.jit(lambda x: x + 1, donate_argnums=0), [jnp.zeros(byte_count // 8)]

    def update_in_place() -> Result:
        for _ in range(4):
            arrays[0] = increment(arrays[0])
        return {"array": arrays[0]}

    memory = (device.memory_stats() or {}).get("bytes_limit", np.inf)
    bandwidth = 8 * byte_count / Timer(update_in_place).time_warm_calls().median_seconds
    return device.platform, f"{device.device_kind}, JAX {jax.__version__}", memory, bandwidth


def _format_verdict(is_met: bool, check_targets: bool) -> str:
    return ("met" if is_met else "MISSED") if check_targets else "not checked"


def _describe_loops() -> list[str]:
    """The iterations of the solver loops that were compiled for the default device."""
    executables = jax.devices()[0].client.live_executables()
    programs = (module.to_string() for x in executables for module in x.hlo_modules())
    loops = {x for hlo in programs for x in kernels.measure_iterations(hlo)}
    return [
        f"  {loop.scope}: {loop.launch_count} kernel launches and {loop.byte_count / 1e6:,.0f} MB "
        "per iteration of a block"
        for loop in sorted(loops)
        if loop.byte_count >= max(loop.byte_count for loop in loops) / 20
    ]


def measure_workload(
    name: str, scale: float, bandwidth: float, check_targets: bool, timing_lock: TimingLock
) -> tuple[str, bool]:
    """The report, and whether the results agree. Warm calls are timed inside `timing_lock`."""
    workload = workloads.WORKLOADS[name](scale)
    timer = Timer(workload.call)
    baseline = Timer(workload.baseline) if workload.baseline else None
    with timing_lock:
        seconds = timer.time_warm_calls().median_seconds
        baseline_seconds = baseline and baseline.time_warm_calls().median_seconds
    lines = [
        workload.title,
        f"  jaxglm: {seconds:.3g} s, first call {timer.first_seconds:.1f} s; "
        f"{seconds * bandwidth / workload.input_bytes:,.0f}x the time of one read of the input",
        *_describe_loops(),
    ]
    if workload.max_seconds:
        verdict = _format_verdict(seconds <= workload.max_seconds, check_targets)
        lines.append(f"  target {workload.max_seconds} s: {verdict}")
    if baseline_seconds:
        baseline_seconds /= workload.baseline_share
        speedup = baseline_seconds / seconds
        lines.append(
            f"  {workload.baseline_name}: {baseline_seconds:.3g} s, first call "
            f"{baseline.first_seconds:.1f} s; jaxglm is {speedup:.2f}x as fast; target "
            f"{workload.min_speedup:.2g}x: "
            + _format_verdict(speedup >= workload.min_speedup, check_targets)
        )
    difference, _ = compare_results(timer.result, baseline.result if baseline else {})
    is_correct = difference <= 1e-4 and all(np.isfinite(x).all() for x in timer.result.values())
    if difference or not is_correct:
        verdict = "agree" if is_correct else "DIFFER OR ARE NOT FINITE"
        lines.append(f"  the results {verdict}: relative difference {difference:.0e}")
    return "\n".join(lines), is_correct


def measure_numpy_jobs(scale: float, timing_lock: TimingLock) -> dict[str, tuple[float, float]]:
    """The seconds of each job's first call, and its warm median."""
    timers = {title: Timer(call) for title, call in workloads.build_numpy_jobs(scale).items()}
    with timing_lock:
        return {
            title: (timer.first_seconds, timer.time_warm_calls().median_seconds)
            for title, timer in timers.items()
        }
