"""A function of one model, in a form on which compiled code can be keyed."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Task(NamedTuple):
    """A module-level function with hashable keyword options."""

    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, function: Callable[..., Any], **options: Any) -> "Task":
        return cls(function, tuple(options.items()))

    def __call__(self, *args: Any) -> Any:
        return self.function(*args, **dict(self.options))
