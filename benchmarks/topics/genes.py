"""A whole analysis of gene counts beside edgeR's: size factors, a moderated fit and its table."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import jaxglm
from benchmarks.data import load_paired_counts
from benchmarks.harness import Benchmark, format_shape
from benchmarks.rlang import time_script
from benchmarks.topics.scripts import time_processes

_SAMPLES = {"cell": list("aabbccdd"), "treatment": list("ct" * 4)}
_DESIGN = "design <- model.matrix(~ factor(rep(1:4, each = 2)) + factor(rep(1:2, 4)))"
_EDGER = """
counts <- estimateDisp(calcNormFactors(DGEList(y)), design)
table <- topTags(glmQLFTest(glmQLFit(counts, design, robust = TRUE)), n = Inf, sort.by = "none")
"""
_SCRIPT = f"""
import numpy as np, pandas as pd, jaxglm
counts = pd.read_csv("input.csv", index_col=0)
offset = np.log(jaxglm.estimate_size_factors(counts))
fit = jaxglm.glm("~ cell + treatment", pd.DataFrame({_SAMPLES}, counts.columns),
                 "negative_binomial", y=counts, offset=offset, moderate=True)
print(fit.rank_models("treatment[T.t]"))
"""


def _load_expressed_genes(bench: Benchmark) -> tuple[str, np.ndarray]:
    """A description, and the counts of the genes that pass edgeR's `filterByExpr`."""
    source, counts = load_paired_counts(bench.options.scale)
    is_retained = time_script("edgeR", "list(keep = filterByExpr(y, design))", _DESIGN, y=counts)
    counts = counts[is_retained["keep"] > 0]
    return f"{source}, {format_shape(*counts.shape, 5)}", counts


def _analyse_counts(counts: np.ndarray) -> dict:
    offset = np.log(jaxglm.estimate_size_factors(counts))
    options = {"y": counts, "offset": offset, "moderate": True}
    fit = jaxglm.glm("~ cell + treatment", _SAMPLES, "negative_binomial", **options)
    table = fit.rank_models("treatment[T.t]")
    return {"discoveries": table.label[table.q_value <= 0.05].to_numpy()}


def time_warm_analysis(bench: Benchmark) -> None:
    description, counts = _load_expressed_genes(bench)
    bench.time_jaxglm(
        f"moderated negative binomial, {description}", partial(_analyse_counts, counts)
    )
    peer_result = {}

    def run_edger() -> dict:
        code = _EDGER + "list(q = table$table$FDR)"
        peer_result.update(time_script("edgeR", code, _DESIGN, y=counts))
        return peer_result

    bench.time_peer("edgeR quasi-likelihood", run_edger, min_speedup=5)
    if peer_result and bench.result:
        is_missed = ~np.isin(np.flatnonzero(peer_result["q"] <= 0.05), bench.result["discoveries"])
        bench.check_limit("fraction of its discoveries missed", is_missed.mean(), maximum=0.05)


def time_new_process(bench: Benchmark) -> None:
    description, counts = _load_expressed_genes(bench)
    reading = 'suppressMessages(library(edgeR)); y <- read.csv("input.csv", row.names = 1)'
    with tempfile.TemporaryDirectory() as directory:
        pd.DataFrame(counts).to_csv(Path(directory, "input.csv"))
        Path(directory, "run.R").write_text("\n".join([reading, _DESIGN, _EDGER, "head(table)"]))
        call = partial(time_processes, [sys.executable, "-c", _SCRIPT], directory)
        bench.time_jaxglm(f"CSV to ranked table, filled cache, {description}", call)
        call = partial(time_processes, ["Rscript", "run.R"], directory)
        bench.time_peer("edgeR quasi-likelihood", call, min_speedup=1)


WORKLOADS = {"warm": time_warm_analysis, "new-process": time_new_process}
