"""Worker processes that import jaxglm from a git revision or from the working tree."""

import contextlib
import io
import subprocess
import sys
import tarfile
import tempfile
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.timing import SPAWN_CONTEXT

_REPOSITORY = Path(__file__).resolve().parent.parent


@contextlib.contextmanager
def start_worker(revision: str | None) -> Iterator[ProcessPoolExecutor]:
    """A pool of one process. `revision=None` selects the working tree.

    The worker imports the main module first, so that module must import jaxglm lazily.
    """
    with tempfile.TemporaryDirectory() as directory:
        if revision:
            command = ["git", "archive", "--end-of-options", revision, "jaxglm"]
            process = subprocess.run(command, cwd=_REPOSITORY, capture_output=True)
            if process.returncode:
                sys.exit(f"cannot export revision {revision!r}: {process.stderr.decode().strip()}")
            with tarfile.open(fileobj=io.BytesIO(process.stdout)) as archive:
                archive.extractall(directory, filter="data")
        source_directory = Path(directory) if revision else _REPOSITORY
        with ProcessPoolExecutor(1, SPAWN_CONTEXT, _import_jaxglm, (source_directory,)) as pool:
            yield pool


def _import_jaxglm(source_directory: Path) -> None:
    sys.path.insert(0, str(source_directory))
    import jaxglm

    if not Path(jaxglm.__file__).is_relative_to(source_directory):
        raise ImportError(f"expected jaxglm in {source_directory}, but got {jaxglm.__file__}")
    warnings.simplefilter("ignore")
