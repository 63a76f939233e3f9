"""The notebooks, the examples and the code in the manual all run."""

import contextlib
import re
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

matplotlib.use("Agg")
ROOT = Path(__file__).resolve().parents[2]
PATTERNS = ("notebooks/*.py", "examples/*.py", "README.md", "docs/*.md")


def extract_code(path):
    """For a page, its blocks fenced as plain `python`, each left on its own line numbers."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".py":
        return text
    code = ""
    for block in re.finditer(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


PATHS = [path for pattern in PATTERNS for path in sorted(ROOT.glob(pattern)) if extract_code(path)]


@pytest.mark.filterwarnings("ignore::jaxglm.FitWarning")
@pytest.mark.parametrize("path", PATHS, ids=lambda path: path.relative_to(ROOT).as_posix())
@pytest.mark.slow(
    "docs/families",
    "docs/penalties",
    "docs/inference",
    "docs/pipelines",
    "docs/screens",
    "notebooks/7",
    "notebooks/2",
    "notebooks/4",
    "notebooks/5",
    "notebooks/8",
    "notebooks/9",
    "/10_",
)
def test_code_runs(path, tmp_path):
    try:
        with contextlib.chdir(tmp_path):
            code = compile(extract_code(path), path, "exec")
            exec(code, {"__name__": "__main__", "__file__": str(path)})
        for number in plt.get_fignums():
            plt.figure(number).draw_without_rendering()
    finally:
        plt.close("all")
