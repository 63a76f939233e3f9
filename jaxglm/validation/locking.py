"""One lock for all work in pandas.

pandas enters `warnings.catch_warnings` in casts and constructors. That context manager replaces a
process-wide list, so two threads that overlap in it leave `warnings.filters` changed for good.
"""

import functools
import threading
from collections.abc import Callable

PANDAS_LOCK = threading.RLock()


def hold_pandas_lock[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorate a function that calls pandas or a function in a formula, and fits no model."""

    @functools.wraps(function)
    def call_with_lock(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with PANDAS_LOCK:
            return function(*args, **kwargs)

    return call_with_lock
