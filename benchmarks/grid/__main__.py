"""Time the public calls over many shapes and inputs, each against its fastest peers."""

import argparse
import collections
import sys
import time
import warnings
from pathlib import Path

import jax

from benchmarks import machine
from benchmarks.grid.cells import CELLS, Cell
from benchmarks.grid.jaxglm_contender import create_jaxglm_contender
from benchmarks.grid.peer_contenders import create_peer_contender
from benchmarks.harness import classify_error, compare_results, parse_selection

_LEGEND = """\
Median warm milliseconds; shapes are models x rows x columns. 'speedup' is the fastest peer's time
over jaxglm's. 'diff' is the largest relative difference from any peer. lbfgs and newton are
scikit-learn's solvers; they and glum give no standard errors. numpy is a closed form.
"""
_MIN_SUMMARY_ROWS = 12


def run_cell(cell: Cell, options: argparse.Namespace, notes: dict[str, list]) -> None:
    problem = cell.simulate(options.scale)
    result, seconds = create_jaxglm_contender(cell, problem).measure()
    times, differences = {}, []
    for peer in () if options.no_peers else cell.peers.split():
        try:
            expected, times[peer] = create_peer_contender(peer, cell, problem).measure()
        except Exception as error:
            status, text = classify_error(error)
            notes[status].append(f"{cell.name}, {peer}: {text}")
            continue
        difference, key = compare_results(result, expected)
        differences.append(difference)
        if difference > cell.rtol:
            notes["wrong"].append(f"{cell.name}, {peer}: {key} differs by {difference:.1e}")
    line = f"{cell.name:52}{seconds * 1e3:9.2f}"
    if times:
        speedup = min(times.values()) / seconds
        peer_times = ", ".join(f"{p} {times[p] * 1e3:,.2f}" for p in sorted(times, key=times.get))
        line += f"{speedup:8.2f}{max(differences):7.0e}  {peer_times}"
        if seconds >= 1e-3:
            notes["speedups"].append((speedup, line))
    print(line, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.grid", description=__doc__)
    parser.add_argument("--no-peers", action="store_true", help="time jaxglm only")
    cells = {cell.name: cell for cell in CELLS}
    options, names = parse_selection(parser, cells)

    # Only warm calls are reported, and compilation would be most of each run.
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".jax_cache"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)

    print(machine.describe_machine(), _LEGEND, sep="\n")
    print(f"{'cell':52}{'jaxglm':>9}{'speedup':>8}{'diff':>7}  peers")
    started, notes = time.perf_counter(), collections.defaultdict(list)
    for name in names:
        try:
            # A failed fit is detected as a difference between results.
            with warnings.catch_warnings(action="ignore"):
                run_cell(cells[name], options, notes)
        except Exception as error:
            notes["failed"].append(f"{name}: {error!r:.300}")
            print(f"{name:52}   failed", flush=True)

    print(f"\n{len(names)} cells in {time.perf_counter() - started:.0f} s")
    for status in ("skipped", "failed", "wrong"):
        for text in notes[status]:
            print(f"  {status:8}{text}")
    if speedups := sorted(notes["speedups"], reverse=True):
        slower_count = sum(speedup < 1 for speedup, _ in speedups)
        print(f"\njaxglm is slower in {slower_count} of the {len(speedups)} cells of 1 ms or more:")
        print("\n".join(line for _, line in speedups[-max(_MIN_SUMMARY_ROWS, slower_count) :]))
    return 1 if notes["wrong"] or notes["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
