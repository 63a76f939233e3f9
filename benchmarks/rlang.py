"""Times a peer inside R, which excludes start-up and file transfer."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

_MISSING_PACKAGE_STATUS = 3
_SCRIPT = """
if (!requireNamespace("{package}", quietly = TRUE)) quit(status = {missing})
suppressMessages(library({package}))
{inputs}
{setup}
seconds <- c()
while (length(seconds) < 2 || (length(seconds) < 6 && sum(seconds[-1]) < 3)) {{
  started <- Sys.time()
  result <- local({{ {code} }})
  seconds <- c(seconds, as.numeric(Sys.time() - started, units = "secs"))
}}
result$seconds <- seconds
for (key in names(result)) {{
  value <- as.array(result[[key]])
  writeBin(as.double(c(length(dim(value)), dim(value), value)), paste0(key, ".out"))
}}
"""


def time_script(package: str, code: str, setup: str = "", **arrays: np.ndarray) -> dict:
    """Times R code that ends in a named list of arrays. `arrays` become R variables."""
    if not shutil.which("Rscript"):
        raise ModuleNotFoundError("R is not installed")
    with tempfile.TemporaryDirectory() as directory:
        inputs = []
        for name, array in arrays.items():
            np.asarray(array, float).ravel("F").tofile(Path(directory, name))
            values = f'readBin("{name}", "double", {array.size})'
            matrix = f"matrix({values}, {len(array)})"
            inputs.append(f"{name} <- {matrix if array.ndim == 2 else values}")
        script = _SCRIPT.format(
            package=package,
            missing=_MISSING_PACKAGE_STATUS,
            inputs="\n".join(inputs),
            setup=setup,
            code=code,
        )
        Path(directory, "run.R").write_text(script)
        process = subprocess.run(
            ["Rscript", "run.R"], cwd=directory, capture_output=True, text=True
        )
        if process.returncode == _MISSING_PACKAGE_STATUS:
            raise ModuleNotFoundError(f"the R package {package} is not installed")
        if process.returncode:
            raise RuntimeError(process.stderr[-300:])
        result = {path.stem: _read_array(path) for path in Path(directory).glob("*.out")}
    return {**result, "seconds": result["seconds"].tolist()}


def get_versions() -> str:
    if not shutil.which("Rscript"):
        return "R is not installed"
    script = """cat("R", format(getRversion()))
    for (p in c("MASS", "survival", "edgeR", "glmGamPoi", "glmnet"))
      if (nzchar(system.file(package = p))) cat(",", p, format(packageVersion(p)))
    cat("; BLAS:", basename(extSoftVersion()[["BLAS"]]))"""
    return subprocess.run(["Rscript", "-e", script], capture_output=True, text=True).stdout


def _read_array(path: Path) -> np.ndarray:
    values = np.fromfile(path)
    start = int(values[0]) + 1
    return values[start:].reshape(values[1:start].astype(int), order="F")
