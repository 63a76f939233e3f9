"""Time the GPU targets on JAX's default device. Each workload runs in a new process."""

import argparse
import sys
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

from benchmarks.accelerator import measurement
from benchmarks.accelerator.workloads import WORKLOADS
from benchmarks.timing import SPAWN_CONTEXT

# The GPU memory that the largest workload needs at full size.
_FULL_SIZE_BYTES = 24e9
_CPU_SCALE = 0.01
# Timings of the same job differ by about this factor.
_NOISE_FACTOR = 1.1


def start_process(function: Callable[..., Any], *args: Any, **environment: str) -> Future:
    pool = ProcessPoolExecutor(1, SPAWN_CONTEXT, measurement.configure_process, (environment,))
    future = pool.submit(function, *args)
    pool.shutdown(wait=False)
    return future


def print_numpy_jobs(visible: dict, hidden: dict) -> None:
    print(f"\n{'From NumPy: warm ms (first call s)':48}{'GPU visible':>18}{'GPU hidden':>18}")
    for title in visible:
        cells = (
            f"{1e3 * warm:.3g} ({first:.1f})" for first, warm in (visible[title], hidden[title])
        )
        speedup = hidden[title][1] / visible[title][1]
        verdict = "met" if speedup * _NOISE_FACTOR >= 1 else "MISSED"
        print(f"  {title:46}{''.join(cell.rjust(18) for cell in cells)}  {speedup:.2f}x {verdict}")


def main() -> int:
    names = [*WORKLOADS, "numpy-jobs"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accelerator", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}")
    parser.add_argument("--scale", type=float, help="the fraction of the full sizes to run")
    parser.add_argument(
        "--parallel",
        action="store_true",
        help="compile concurrently; this inflates first-call times",
    )
    args = parser.parse_args()
    if unknown := set(args.names) - set(names):
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    names = args.names or names

    platform, device, memory, bandwidth = start_process(measurement.describe_device).result()
    scale = args.scale or (_CPU_SCALE if platform == "cpu" else min(memory / _FULL_SIZE_BYTES, 1))
    check_targets = platform != "cpu" and scale == 1
    print(f"{device}, memory bandwidth {bandwidth / 1e9:,.0f} GB/s, {scale:.0%} of the full sizes")
    print(
        "Float64, with standard errors. Warm times are medians; shapes are models x rows x columns."
    )
    sys.stdout.flush()

    with SPAWN_CONTEXT.Manager() as manager:
        timing_lock = measurement.TimingLock(
            manager, len(names) + ("numpy-jobs" in names) if args.parallel else 1
        )

        def start_measurement(
            function: Callable[..., Any], *inputs: Any, **environment: str
        ) -> Future:
            future = start_process(function, *inputs, timing_lock, **environment)
            if args.parallel:
                # A process that fails never reaches the barrier.
                future.add_done_callback(
                    lambda done: done.exception() and timing_lock.barrier.abort()
                )
            else:
                future.result()
            return future

        def start_workload(name: str) -> list[Future]:
            if name in WORKLOADS:
                return [
                    start_measurement(
                        measurement.measure_workload, name, scale, bandwidth, check_targets
                    )
                ]
            environments = {}, {"JAX_PLATFORMS": "cpu"}
            return [
                start_measurement(measurement.measure_numpy_jobs, scale, **x) for x in environments
            ]

        started, is_correct = map(start_workload, names), True
        for name, futures in zip(names, list(started) if args.parallel else started, strict=True):
            results = [future.result() for future in futures]
            if name in WORKLOADS:
                print(f"\n{results[0][0]}")
                is_correct &= results[0][1]
            else:
                print_numpy_jobs(*results)
            sys.stdout.flush()
    return 0 if is_correct else 1


if __name__ == "__main__":
    sys.exit(main())
