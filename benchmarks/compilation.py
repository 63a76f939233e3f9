"""Print the trace, lower and compile seconds and the StableHLO lines of each solver program.

Each family is fitted in a new process, to gene counts of which some are separated, so that both
solver tiers compile. Each program that has a loop gets a row, in compilation order; the last two
are the tiers.
"""

import argparse
import collections
import re
import tempfile
from pathlib import Path

import jax
import numpy as np

from benchmarks.revisions import start_worker

_GENE_COUNT = 38_694
_EVENTS = [
    f"/jax/core/compile/{stage}_duration"
    for stage in ("jaxpr_trace", "jaxpr_to_mlir_module", "backend_compile")
]


def _normalize_name(name: str) -> str:
    """JAX calls one program "f" when tracing, "jit(f)" when compiling and "jit_f" in a dump."""
    return re.sub(r"^jit[_(]|[^\w]", "", name).strip("_")


def _fit_counts(family: str, gene_count: int) -> None:
    """Four blocks with two treatments each. Every fifth gene is zero in the last block."""
    import jaxglm
    from benchmarks.data import sample_response

    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(8), np.eye(4)[:, 1:].repeat(2, axis=0), np.arange(8) % 2])
    coef = rng.normal([4, 0, 0, 0, 0], [1.5, 0.3, 0.3, 0.3, 0.3], (gene_count, 5))
    y = sample_response(rng, "negative_binomial", np.exp(coef @ X.T))
    y[::5, -2:] = 0
    jaxglm.fit(X, y, family, progress=False)


def measure_programs(family: str, gene_count: int) -> list[tuple[str, list[float]]]:
    """Each solver program's name and columns, in compilation order, then the sum of the others."""
    spans = collections.defaultdict(list)

    def record_span(event: str, start: float, end: float, fun_name: str = "", **_: object) -> None:
        spans[event, _normalize_name(fun_name)].append((start, end))

    jax.monitoring.register_event_time_span_listener(record_span)
    with tempfile.TemporaryDirectory() as directory:
        jax.config.update("jax_enable_compilation_cache", False)
        jax.config.update("jax_include_debug_info_in_dumps", False)
        jax.config.update("jax_dump_ir_to", directory)
        _fit_counts(family, gene_count)
        modules = [path.read_text() for path in sorted(Path(directory).glob("*_compile.mlir"))]

    rows, other_totals = [], np.zeros(4)
    # In reverse, so that each stage is the last one of its name to end before the next begins.
    for module in reversed(modules):
        name = _normalize_name(re.search(r"module @(\S+)", module)[1].strip('"'))
        columns, next_start = [len(module.splitlines())], np.inf
        for event in reversed(_EVENTS):
            if earlier := [span for span in spans[event, name] if span[1] <= next_start]:
                spans[event, name].remove(earlier[-1])
                next_start, end = earlier[-1]
            columns.insert(0, end - next_start if earlier else 0)
        if "stablehlo.while" in module:
            rows.insert(0, (name, columns))
        else:
            other_totals += columns
    if not rows or not all(columns[2] for _, columns in rows):
        raise RuntimeError(f"JAX reported no solver program, or no {_EVENTS[2]} event for one")
    labelled = [(f"program {i} (`{name}`)", columns) for i, (name, columns) in enumerate(rows, 1)]
    return [*labelled, (f"{len(modules) - len(rows)} other programs", list(other_totals))]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compilation", description=__doc__)
    parser.add_argument("revision", nargs="?", help="a git revision; by default the working tree")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the gene count")
    options = parser.parse_args()
    gene_count = max(round(_GENE_COUNT * options.scale), 8)
    print(f"{options.revision or 'Working tree'}, {gene_count:,} x 8 x 5, JAX {jax.__version__}\n")
    print("| Program | Trace | Lower | Compile | StableHLO lines |\n|---|---|---|---|---|")
    for family in ("poisson", "negative_binomial"):
        with start_worker(options.revision) as worker:
            rows = worker.submit(measure_programs, family, gene_count).result()
        for label, (*seconds, line_count) in rows:
            cells = [f"{family}, {label}", *(f"{x:.2f}" for x in seconds), f"{line_count:,.0f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
