"""Which coefficients belong to which predictor, in a fit that has several."""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxglm.families.density import Density


class Selection(NamedTuple):
    """Consecutive coefficients, and the shape that they are reported in."""

    start: int
    shape: tuple[int, ...]

    @property
    def indices(self) -> np.ndarray:
        return self.start + np.arange(np.prod(self.shape)).reshape(self.shape)

    def take(self, values: Any) -> Any:
        """From an array whose last axis runs over all coefficients."""
        values = values[..., self.start : self.start + self.indices.size]
        return values.reshape(values.shape[:-1] + self.shape)


@dataclass(frozen=True)
class Layout:
    """The designs of a fit's X are side by side: that of mu, and then one per parameter."""

    # For mu and each parameter: its name, and the names of its columns.
    designs: tuple[tuple[str, tuple[str, ...]], ...]
    # The designs whose columns had names of their own.
    named_designs: tuple[str, ...] = ()
    classes: tuple[Any, ...] | None = None
    # The classes that have a predictor on the design of mu.
    predictor_classes: tuple[Any, ...] = ()

    @classmethod
    def build(
        cls,
        density: Density,
        names: dict[str, tuple[str, ...] | None],
        classes: tuple[Any, ...] | None,
    ) -> "Layout":
        """`names` has an entry for mu and each parameter with a design, in the density's order."""
        widths = {name: stop - start for name, start, stop in density.predictors}
        designs = tuple(
            (key, x or tuple(f"x{j}" for j in range(widths[key]))) for key, x in names.items()
        )
        count = len(widths) - len(names) + 1
        has_predictors = classes is not None and density.support_name != "ordered"
        predictor_classes = classes[-count:] if classes and has_predictors else ()
        return cls(designs, tuple(key for key, x in names.items() if x), classes, predictor_classes)

    @property
    def entries(self) -> list[tuple[str, str, tuple[str, ...]]]:
        """For each predictor: its name, that of its design, and the names of its columns."""
        (_, names), *others = self.designs
        first = [(str(label), "mu", names) for label in self.predictor_classes]
        return [*(first or [("mu", "mu", names)]), *((key, key, x) for key, x in others)]

    @property
    def names(self) -> tuple[str, ...]:
        """Of all coefficients. Unless they are mu's, they start with their predictor's."""
        return tuple(
            name if key == "mu" else f"{key}:{name}" for key, _, x in self.entries for name in x
        )

    def get_index(self, predictor: str) -> int:
        """The predictor's position. That of mu is the first."""
        return 0 if predictor == "mu" else [entry[0] for entry in self.entries].index(predictor)

    def get_design_name(self, predictor: str | None) -> str:
        return self.entries[self.get_index(predictor or "mu")][1]

    def get_column_names(self, design: str) -> tuple[str, ...] | None:
        return dict(self.designs)[design] if design in self.named_designs else None

    def select(self, predictor: str) -> Selection:
        index, widths = self.get_index(predictor), [len(entry[2]) for entry in self.entries]
        is_stacked = predictor == "mu" and self.predictor_classes
        shape = (len(self.predictor_classes), widths[0]) if is_stacked else (widths[index],)
        return Selection([0, *itertools.accumulate(widths)][index], shape)
