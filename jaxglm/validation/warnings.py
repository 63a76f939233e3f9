"""FitWarning, and how one is issued."""

import inspect
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class FitWarning(UserWarning):
    """The `UserWarning` that reports statuses other than `CONVERGED`, and suspicious data."""


_collected_warnings: ContextVar[list[str] | None] = ContextVar("collected_warnings", default=None)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Collect this thread's FitWarning messages. `warnings.catch_warnings` is process-wide."""
    collected: list[str] = []
    token = _collected_warnings.set(collected)
    try:
        yield collected
    finally:
        _collected_warnings.reset(token)


def warn(message: str) -> None:
    """Issue a FitWarning that points at the caller's line, unless warnings are being collected."""
    if (collected := _collected_warnings.get()) is not None:
        collected.append(message)
        return
    package = os.path.dirname(os.path.dirname(__file__)) + os.sep
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)
