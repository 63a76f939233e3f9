"""Speed targets (`python -m benchmarks`) and a correctness sweep (`python -m benchmarks.sweep`)."""

import os

# These select older OpenBLAS kernels, which would slow the peers. NumPy reads them on import.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)
# A first call then includes its compilation. The `scripts` topic times a filled cache.
os.environ["JAXGLM_CACHE_DIR"] = ""
