"""Generalized linear models on JAX: any log-likelihood, thousands of fits at once."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxglm import families, links, penalties
from jaxglm.api.fitting import fit
from jaxglm.api.result import Fit
from jaxglm.families import Family, Parameter
from jaxglm.links import Link
from jaxglm.objective.solution import Status
from jaxglm.runtime.disk_cache import clear_cache
from jaxglm.validation.warnings import FitWarning

if TYPE_CHECKING:
    from jaxglm import plots as plots
    from jaxglm.formula.cross_validation import cross_validate
    from jaxglm.formula.fitting import glm
    from jaxglm.inference.multiplicity import adjust_p
    from jaxglm.loading import load
    from jaxglm.procedures import bootstrap
    from jaxglm.procedures.comparison import compare
    from jaxglm.procedures.screening import screen
    from jaxglm.procedures.size_factors import estimate_size_factors

__all__ = [
    "Family",
    "Fit",
    "FitWarning",
    "Link",
    "Parameter",
    "Status",
    "adjust_p",
    "bootstrap",
    "clear_cache",
    "compare",
    "cross_validate",
    "estimate_size_factors",
    "families",
    "fit",
    "glm",
    "links",
    "load",
    "penalties",
    "screen",
]

# Loaded on first use, so that importing jaxglm costs little more than importing JAX.
_LAZY = {
    "adjust_p": "inference.multiplicity",
    "bootstrap": "procedures",
    "compare": "procedures.comparison",
    "cross_validate": "formula.cross_validation",
    "estimate_size_factors": "procedures.size_factors",
    "glm": "formula.fitting",
    "load": "loading",
    "screen": "procedures.screening",
}


def __getattr__(name: str) -> Any:
    if name == "plots":
        return importlib.import_module("jaxglm.plots")
    if name not in _LAZY:
        raise AttributeError(f"module 'jaxglm' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxglm.{_LAZY[name]}"), name)
