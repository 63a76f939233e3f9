"""The result of `glm`: a Fit that knows its formula and its labels."""

import dataclasses
import os
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jaxglm.api.new_rows import Target
from jaxglm.api.result import Fit
from jaxglm.engine.batch import Batch
from jaxglm.formula.aliasing import find_redefined_coefficients
from jaxglm.formula.alignment import build_index
from jaxglm.formula.design import Design
from jaxglm.formula.groups import look_up_groups
from jaxglm.formula.origin import Origin
from jaxglm.inference.estimates import cached_member, coefficient_member
from jaxglm.inference.hypotheses import check_choice
from jaxglm.inference.prediction import UNSEEN
from jaxglm.numerics.types import BatchColumns
from jaxglm.objective.solution import Solution
from jaxglm.validation.annotated import is_anndata
from jaxglm.validation.locking import hold_pandas_lock
from jaxglm.validation.naming import format_values
from jaxglm.validation.table import Table, is_frame


def _is_table(X: Any) -> bool:
    return is_frame(X) or isinstance(X, dict) or is_anndata(X)


def recast_fit[FitT: Fit](fit: Fit, fit_class: type[FitT], **changes: Any) -> FitT:
    copied = {entry.name for entry in dataclasses.fields(fit_class)} - changes.keys()
    return fit_class(**{name: getattr(fit, name) for name in copied}, **changes)


def reject_designs(designs: Any) -> None:
    if designs is not None:
        raise ValueError("the fit's formulas make the designs of new rows; leave designs= out")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class FormulaFit(Fit):
    """The result of `glm`: a `Fit` that also has its formula and the labels of its models.

    `predict` and `predict_interval` take a data frame, and repeat the fit's transforms on it.
    Per-row members have a value for each row of the fitted frame, including dropped rows.
    """

    origin: Origin = field(kw_only=True, metadata={"static": True})

    @property
    def formula(self) -> str:
        """The formula, as it was passed to `glm`."""
        return self.origin.formula

    @cached_member
    @hold_pandas_lock
    def labels(self) -> Any:
        """Each model's group or label of `y=`, or None. Several keys make a tuple."""
        if (frame := self.origin.labels) is None:
            return None
        return build_index(frame).to_numpy()[self.origin.label_rows, ...]

    @property
    def groups(self) -> Any:
        """The sorted keys of a fit with `by=`, or None."""
        return self.labels if self.origin.by else None

    def labelled(self, label: Any) -> "FormulaFit":
        """Select a model by label. `fit["north"]` does the same for text.

        Args:
            label: a key of `by=`, as a tuple if there are several, or a label of `y=`.

        Returns:
            The fit of that model.

        Raises:
            KeyError: if no model has the label.
            TypeError: if the fit is not a labelled batch with one axis.
        """
        labels = self.origin.get_model_labels()
        if labels is None or len(self.shape) != 1:
            raise TypeError("this needs a batch of one axis, fitted with by= or a labelled y=")
        key = label if isinstance(label, tuple) else (label,)
        is_complete = len(key) == labels.shape[1]
        if not is_complete or (index := look_up_groups([[x] for x in key], labels)[0]) < 0:
            raise KeyError(
                f"no model is labelled {label!r}; there are {format_values(self.labels)}"
            )
        return self[index]

    def save(self, path: str | os.PathLike[str]) -> None:
        from jaxglm.api.saving.fit_record import save_fit
        from jaxglm.formula.records import encode_origin

        save_fit(self, path, encode_origin(self.origin))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self.labelled(key)
        selected = super().__getitem__(key)
        fit_class = type(self) if selected.shape else FormulaFit
        return recast_fit(selected, fit_class, origin=self.origin.select(key))

    @coefficient_member
    def coef(self) -> BatchColumns:
        is_undefined = self.is_aliased | self._is_redefined
        return self.xp.where(is_undefined, np.nan, self.solution.coef)

    @cached_member
    def _is_redefined(self) -> BatchColumns:
        """Coefficients that would mean something else in this model, which lacks a level."""
        return find_redefined_coefficients(self.solution, self.origin.level_columns)

    def mask_standard_errors(self, se: BatchColumns, diverging: BatchColumns) -> BatchColumns:
        return self.xp.where(
            self._is_redefined, np.nan, super().mask_standard_errors(se, diverging)
        )

    def get_terms(self) -> dict[str, Any]:
        """Internal: the columns that `drop1` excludes together, by term."""
        if self.layout and self.predictor is None:
            return super().get_terms()
        return self._design.droppable_terms

    @property
    def _design(self) -> Design:
        """That of the predictor that the fit shows."""
        name = self.layout.get_design_name(self.predictor) if self.layout else "mu"
        return self.origin.get_design(name)

    def read_covariates(self, scale: str, data: Any, offset: Any, aux: Any) -> Any:
        from jaxglm.formula.covariates import FormulaCovariates

        return FormulaCovariates(self, scale, data, offset, aux)

    def design_matrix(self, X: Any, *, unseen: str = "raise") -> Any:
        if not _is_table(X):
            return super().design_matrix(X, unseen=unseen)
        check_choice("unseen", unseen, UNSEEN)
        return self._design.encode_columns(Table(X), self.origin.by, unseen)

    def prepare_prediction(
        self, X: Any, offset: Any, scale: str, aux: Any, designs: Any = None, unseen: str = "raise"
    ) -> tuple[Batch, Solution]:
        if _is_table(X):
            check_choice("unseen", unseen, UNSEEN)
            reject_designs(designs)
            table, aux = Table(X), self.select_aux(scale, aux)
            X, offset = self.origin.encode_rows(
                table, offset, unseen, Target.choose(self, scale).design_names
            )
            return self.read_prediction_rows(X, offset, self.origin.read_aux(table, aux))
        if X is None and offset is not None and self.origin.design.offsets:
            raise ValueError("offset= is added to the formula's offsets, so pass the data too")
        return super().prepare_prediction(X, offset, scale, aux, designs, unseen)
