"""What a prediction is of, and the design of the rows that it is for."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from jaxglm.api.predictors import join_designs
from jaxglm.execution.task import Task
from jaxglm.families.probing.traits import Traits
from jaxglm.inference import bands
from jaxglm.inference.estimates import Estimates
from jaxglm.inference.layout import Layout
from jaxglm.inference.prediction import predict_means, predict_rows
from jaxglm.links import Link
from jaxglm.validation import arrays
from jaxglm.validation.labels import Labels, align_axis, get_axis_labels


class Target(NamedTuple):
    # Set for an E[y] other than mu, and for the probabilities of classes.
    traits: Traits | None
    # Otherwise a predictor, or None for that of each class; and its link, or None for eta.
    index: int | None  # type: ignore[assignment]
    link: Link | None
    # The designs that it depends on.
    design_names: tuple[str, ...]

    @classmethod
    def choose(cls, fit: Estimates, scale: str) -> "Target":
        layout, family = fit.layout, fit.family
        if layout and fit.predictor not in (None, "mu"):
            index, name = layout.get_index(fit.predictor), layout.get_design_name(fit.predictor)
            if name == "mu" and scale != "link":
                raise ValueError(
                    'the predictor of one class has only scale="link"; the whole fit predicts '
                    "the probabilities"
                )
            link = None if scale == "link" else family.density.parameters[name].link
            return cls(None, index, link, (name,))
        is_mean = scale == "response" and not fit.settings.mean_is_mu
        if is_mean or (fit.classes and scale == "mu"):
            names = tuple(dict(layout.designs)) if layout else ("mu",)
            return cls(family.get_traits(fit.settings.aux_names), 0, None, names)
        has_class_predictors = layout and layout.predictor_classes
        link = None if scale == "link" else family.link
        return cls(None, None if has_class_predictors else 0, link, ("mu",))

    @property
    def estimate_task(self) -> Task:
        if self.traits is not None:
            return Task.of(predict_means, traits=self.traits)
        return Task.of(predict_rows, link=self.link, index=self.index)

    @property
    def interval_task(self) -> Task:
        if self.traits is not None:
            return Task.of(bands.compute_mean_interval, traits=self.traits)
        return Task.of(bands.compute_link_interval, link=self.link, index=self.index)

    @property
    def has_classes(self) -> bool:
        return self.index is None or bool(self.traits and self.traits.density.class_count)

    def arrange(self, results: Any) -> Any:
        """With any axis of classes after that of the rows."""
        return jax.tree.map(lambda x: x.mT, results) if self.has_classes else results


def select_columns(name: str, X: Any, expected: tuple[str, ...] | None, width: int) -> Any:
    """The design `name` of new rows, with the fit's columns in their order."""
    names = arrays.get_column_names(X)
    if expected and names and names != expected:
        if not set(expected) <= set(names):
            raise ValueError(f"{name} must have the columns {list(expected)}, not {list(names)}")
        X = arrays.read_design(X, name=name)[..., [names.index(x) for x in expected]]
    X = arrays.read_design(X, True, name)
    if X.shape[-1] != width:
        raise ValueError(f"{name} must have {width} columns, as in the fit, not {X.shape[-1]}")
    return X


def join_new_designs(fit: Estimates, X: Any, designs: Any, needed: tuple[str, ...]) -> Any:
    """X is the design of the fit's own predictor, or all of them side by side."""
    layout = cast(Layout, fit.layout)
    own, widths = layout.get_design_name(fit.predictor), {k: len(x) for k, x in layout.designs}
    if designs is None and len(widths) > 1 and np.shape(X)[-1:] == (sum(widths.values()),):
        return X
    if not isinstance(designs, Mapping | None) or not {*(designs or ())} <= widths.keys() - {own}:
        raise ValueError(f"designs must be a dict with keys among {list(widths)[1:]}")
    given, parts = {**(designs or {}), own: X}, {}
    for key, width in widths.items():
        if key not in needed:
            parts[key] = np.zeros((np.shape(X)[-2] if np.ndim(X) > 1 else 0, width))
        elif key not in given:
            raise ValueError(
                f'the mean of y depends on {key}, so new rows need designs={{"{key}": ...}} too; '
                'scale="mu" gives the inverse link without it'
            )
        else:
            name = "X" if key == own else f"designs[{key!r}]"
            design = align_axis(name, given[key], -2, get_axis_labels(X, -2), "the rows of X")
            columns = select_columns(name, design, layout.get_column_names(key), width)
            parts[key] = design if hasattr(design, "tocsr") else columns
    return join_designs(parts.pop("mu"), parts, Labels(), allow_masked=True)
