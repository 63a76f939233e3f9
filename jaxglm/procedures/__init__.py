"""The bootstrap and cross-validation: batches of fits that differ only in their frequencies."""

from jaxglm.procedures.bootstrapping import Bootstrap, bootstrap
from jaxglm.procedures.cross_validation import CrossValidation

__all__ = ["Bootstrap", "CrossValidation", "bootstrap"]
