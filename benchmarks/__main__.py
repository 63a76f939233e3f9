"""Time jaxglm and its peers, check that the results agree, and check each speed target."""

import argparse
import collections
import itertools
import sys
import time

from benchmarks import machine
from benchmarks.harness import load_workloads, parse_selection, run_workloads
from benchmarks.timing import run_in_new_process

_LEGEND = """\
Seconds from NumPy input to NumPy results, in float64: the median of the warm calls.
Shapes are models x rows x columns. 'difference' is the largest relative difference from jaxglm."""


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--no-peers", action="store_true", help="time jaxglm only")
    parser.add_argument("--tracebacks", action="store_true", help="print tracebacks of failures")
    options, names = parse_selection(parser, load_workloads())
    print(machine.describe_machine(), _LEGEND, sep="\n", flush=True)
    if options.scale != 1:
        print(f"Sizes are scaled by {options.scale}; the targets are set for a scale of 1.")

    started, outcomes = time.perf_counter(), []
    for topic, topic_names in itertools.groupby(names, lambda name: name.partition("/")[0]):
        try:
            outcomes += run_in_new_process(run_workloads, list(topic_names), options)
        except Exception as error:
            outcomes.append(("failed", f"{topic}: {error!r}"))

    counts = collections.Counter(status for status, _ in outcomes)
    totals = ", ".join(f"{counts[k]} {k}" for k in ("met", "missed", "wrong", "failed", "skipped"))
    print(f"\n{totals}, in {time.perf_counter() - started:.0f} s", flush=True)
    for status, text in outcomes:
        if status != "met":
            print(f"  {status:8}{text}")
    return 1 if counts["wrong"] or counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
