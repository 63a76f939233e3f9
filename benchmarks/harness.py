"""Selection, agreement and targets. A workload is a function that takes a `Benchmark`."""

import argparse
import importlib
import pkgutil
import traceback
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks import memory, topics
from benchmarks.timing import Call, Result, Timer


class Benchmark:
    """Times jaxglm with `time_jaxglm`, then compares each other implementation with it."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self.options = name, options
        self.outcomes: list[tuple[str, str]] = []
        self.result: Result = {}
        self.seconds = self.peak_bytes = float("nan")
        self._rng = np.random.default_rng([options.seed, *name.encode()])

    def draw_sizes(self, *nominal_sizes: int) -> list[int]:
        """Each size times a seeded factor from 0.7 to 1.4, so that no shape is tuned for."""
        factors = 2 ** self._rng.uniform(-0.5, 0.5, len(nominal_sizes)) if self.options.seed else 1
        return np.rint(np.multiply(nominal_sizes, factors)).astype(int).tolist()

    def scale_size(self, full_size: int, minimum: int = 8) -> int:
        return max(round(full_size * self.options.scale), minimum)

    def simulate(self, family: str, shape: tuple[int, int, int], *features: str) -> Any:
        """A `Problem` drawn around `shape` (models, rows, columns), with the models scaled."""
        from benchmarks.data import simulate_problem  # imports jaxglm; see `start_worker`

        model_count, *design_shape = self.draw_sizes(*shape)
        return simulate_problem(family, self.scale_size(model_count), *design_shape, features)

    def time_jaxglm(self, description: str, call: Call) -> None:
        print(f"\n{self.name}: {description}", flush=True)
        if timer := self._try_timing("jaxglm", call):
            self.result, self.seconds, note = timer.result, timer.median_seconds, ""
            if "seconds" not in self.result:
                self.peak_bytes = memory.measure_peak_resident_increase(call)
                note = f"first call {timer.first_seconds:.3g} s, "
                note += f"peak memory +{self.peak_bytes / 1e6:.0f} MB"
            print_row("jaxglm", f"{self.seconds:.3g} s", note)

    def time_peer(self, label: str, call: Call, rtol: float = 1e-4, **options: Any) -> None:
        """`time_baseline` for another library, which `--no-peers` skips."""
        if not self.options.no_peers:
            self.time_baseline(label, call, rtol, **options)

    def time_baseline(
        self,
        label: str,
        call: Call,
        rtol: float = 1e-6,
        *,
        min_speedup: float | None = None,
        max_time_ratio: float | None = None,
        sample: tuple[int, int] | None = None,
    ) -> None:
        """With `sample=(k, total)`, `call` fits the first k models and its time is extrapolated."""
        if not (timer := self._try_timing(label, call)):
            return
        seconds = timer.median_seconds * (sample[1] / sample[0] if sample else 1)
        if np.isnan(self.seconds):
            notes = []
        elif max_time_ratio:
            ratio = self.seconds / seconds
            notes = [f"time ratio {ratio:.2f}x", self._check_target(label, ratio, max_time_ratio)]
        else:
            ratio = seconds / self.seconds
            notes = [f"speedup {ratio:.2f}x", self._check_target(label, ratio, min_speedup, ">=")]
        notes.append(self._check_agreement(label, timer.result, rtol))
        if sample:
            notes.append(f"extrapolated from {sample[0]:,} of {sample[1]:,}")
        print_row(label, f"{seconds:.3g} s", ", ".join(filter(None, notes)))

    def check_result(self, label: str, expected: Result, rtol: float = 1e-6) -> None:
        print_row(label, "", self._check_agreement(label, expected, rtol))

    def check_limit(self, label: str, value: float, maximum: float) -> None:
        print_row(label, f"{value:.3g}", self._check_target(label, value, maximum))

    def record_outcome(self, status: str, label: str, text: str) -> None:
        self.outcomes.append((status, f"{self.name}, {label}: {text}"))

    def report_error(self, label: str, error: Exception) -> None:
        status, text = classify_error(error)
        if self.options.tracebacks:
            traceback.print_exception(error)
        self.record_outcome(status, label, text)
        print_row(label, status, text)

    def _try_timing(self, label: str, call: Call) -> Timer | None:
        try:
            return Timer(call).time_warm_calls()
        except Exception as error:
            self.report_error(label, error)
            return None

    def _check_target(
        self, label: str, value: float, target: float | None, operator: str = "<="
    ) -> str:
        if target is None or np.isnan(value):
            return ""
        is_met = value >= target if operator == ">=" else value <= target
        text = f"target {operator} {target:g}"
        self.record_outcome("met" if is_met else "missed", label, f"{value:.3g}, {text}")
        return f"{text} {'met' if is_met else 'MISSED'}"

    def _check_agreement(self, label: str, expected: Result, rtol: float) -> str:
        difference, key = compare_results(self.result, expected)
        if difference <= rtol:
            return key and f"difference {difference:.0e}"
        self.record_outcome("wrong", label, f"{key} differs by {difference:.1e}, rtol {rtol:g}")
        return f"RESULTS DIFFER: {key} by {difference:.1e}"


def load_workloads() -> dict[str, Callable[[Benchmark], None]]:
    """Every workload of `benchmarks.topics`, by "topic/name"."""
    return {
        f"{topic}/{name}": workload
        for _, topic, _ in pkgutil.iter_modules(topics.__path__)
        for name, workload in importlib.import_module(
            f".{topic}", topics.__name__
        ).WORKLOADS.items()
    }


def run_workloads(names: list[str], options: argparse.Namespace) -> list[tuple[str, str]]:
    warnings.simplefilter("ignore")  # a failed fit is detected as a difference between results
    outcomes, workloads = [], load_workloads()
    for name in names:
        benchmark = Benchmark(name, options)
        try:
            workloads[name](benchmark)
        except Exception as error:
            print(f"\n{name}")
            benchmark.report_error("workload", error)
        outcomes += benchmark.outcomes
    return outcomes


def parse_selection(
    parser: argparse.ArgumentParser, names: Collection[str], default: Sequence[str] = ()
) -> tuple[argparse.Namespace, list[str]]:
    """Adds the common arguments to `parser`, and returns the options and the selected names."""
    parser.add_argument("filters", nargs="*", help="workload names, or substrings of names")
    parser.add_argument("--list", action="store_true", help="print the selected names and exit")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the problem sizes")
    parser.add_argument("--seed", type=int, default=1, help="draws the shapes; 0 for round ones")
    options = parser.parse_intermixed_args()
    selected = []
    for pattern in options.filters or default or names:
        matches = [pattern] if pattern in names else [name for name in names if pattern in name]
        if not matches:
            parser.error(f"no workload matches {pattern!r}; --list prints the names")
        selected += [name for name in matches if name not in selected]
    if options.list:
        print("\n".join(selected))
        parser.exit()
    return options, selected


def classify_error(error: Exception) -> tuple[str, str]:
    """The status, "skipped" for a missing peer and otherwise "failed", and a message."""
    is_missing = isinstance(error, ModuleNotFoundError) and "jaxglm" not in str(error.name)
    return "skipped" if is_missing else "failed", f"{type(error).__name__}: {error!s:.300}"


def compare_results(actual: Result, expected: Result) -> tuple[float, str]:
    """The largest relative difference over the common keys, and its key."""

    def compute_difference(key: str) -> float:
        values, reference = np.atleast_1d(np.asarray(actual[key]), np.asarray(expected[key]))
        # A sampled peer has only the first models.
        difference = np.abs(values[: len(reference)] - reference)
        # The mean in the denominator stops entries near zero from dominating.
        denominator = np.abs(reference) + np.mean(np.abs(reference)) + np.finfo(float).tiny
        return float(np.nan_to_num(difference / denominator, nan=np.inf).max())

    keys = (actual.keys() & expected.keys()) - {"seconds"}
    return max(((compute_difference(key), key) for key in keys), default=(0.0, ""))


def call_in_float64(function: Callable[..., Result], *args: Any) -> Result:
    with jax.enable_x64(True):
        return function(*args)


def get_estimates(fit: Any) -> Result:
    return {"coef": fit.coef, "se": fit.se, **fit.params}


def format_shape(*sizes: int) -> str:
    return " x ".join(f"{size:,}" for size in sizes)


def print_row(label: str, value: str, note: str = "") -> None:
    print(f"  {label:34}{value:>12}   {note}", flush=True)
