"""A log-likelihood whose terms that are free of mu are evaluated only where they are needed."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from jaxglm.families.density import MEANS, CompositeLoglik, Density, get_arguments
from jaxglm.families.snapshot import Role, is_immutable, take_snapshot
from jaxglm.numerics.types import Scalar


@dataclass(frozen=True)
class SplitLoglik(CompositeLoglik):
    """`kernel(y, mu, ...) + normaliser(y, ...)`."""

    kernel: Callable[..., Scalar]
    normaliser: Callable[..., Scalar]
    parameter_names: tuple[str, ...]

    def __post_init__(self) -> None:
        if not (callable(self.kernel) and callable(self.normaliser)):
            raise TypeError("loglik and normaliser must be functions whose first argument is y")
        known_names = get_arguments(self.kernel).keys() - MEANS
        if unknown := sorted(get_arguments(self.normaliser).keys() - known_names):
            raise ValueError(
                f"normaliser takes {unknown}: after y, each argument must be one that loglik "
                "takes, other than mu, log_mu and log1m_mu"
            )

    @property
    def is_snapshot(self) -> bool:
        return is_immutable(self.kernel) and is_immutable(self.normaliser)

    @property
    def constants(self) -> tuple[float, ...]:
        functions = self.kernel, self.normaliser
        return tuple(dict.fromkeys(x for f in functions for x in getattr(f, "constants", ())))

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.kernel)

    def take_snapshot(self) -> dict[str, Any]:
        role = Role("the log-likelihood", True, True, (*MEANS, *self.parameter_names))
        kernel = take_snapshot(self.kernel, role)
        normaliser = take_snapshot(self.normaliser, role._replace(description="the normaliser"))
        return {"loglik": SplitLoglik(kernel, normaliser, self.parameter_names)}

    def __call__(self, y: Scalar, **values: Scalar) -> Scalar:
        names = values.keys() & get_arguments(self.normaliser).keys()
        return self.kernel(y, **values) + self.normaliser(y, **{x: values[x] for x in names})


def drop_normaliser(density: Density) -> Density:
    """The density up to terms that are free of mu."""
    return _build_kernel_density(density) if type(density.loglik) is SplitLoglik else density


@functools.lru_cache(maxsize=128)
def _build_kernel_density(density: Density) -> Density:
    return dataclasses.replace(density, loglik=cast(SplitLoglik, density.loglik).kernel)
