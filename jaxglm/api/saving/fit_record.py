"""A fit as the record of the file format, whose keys stay the same when the classes change."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxglm.api.saving.archive import Record, write_archive
from jaxglm.api.saving.family_record import decode_family, encode_family
from jaxglm.families import Family
from jaxglm.inference.dispersions import Moderation
from jaxglm.inference.effective_df import EffectiveDf
from jaxglm.inference.estimates import Estimates
from jaxglm.numerics.precision import is_traced
from jaxglm.objective.model import Settings
from jaxglm.objective.solution import Solution
from jaxglm.runtime.devices import is_readable
from jaxglm.validation.labels import Labels

# From a key in the file to the attribute that has its value.
type Schema = Mapping[str, str]


def build_schema(same_names: str, **renamed: str) -> Schema:
    return {name: name for name in same_names.split()} | renamed


_SOLUTION = build_schema(
    "coef parameter_status covariance_factor dispersion n_obs n_iter status",
    parameter_eta="auxiliary_eta",
)
_SETTINGS = build_schema("max_iter tol aux_names mean_is_mu", is_observed="observed")
_OPTIONS = build_schema(
    "names small_sample has_offset penalty_kind is_shrunk robust_kind robust_factor cluster_count "
    "predictor"
)
_EFFECTIVE_DF = build_schema("df_model dispersion")
_MODERATION = build_schema("parameter mean raw trend posterior prior_df df")
ABSORBED = build_schema(
    "effects null_effects null_coef rank dropped_group_count dropped_row_count singleton_count"
)
# The fields of a fit that the rest of a record covers, or that hold its data.
_OTHER_FIELDS = {
    "solution", "family", "layout", "settings", "saved_effective_df", "moderation",
    "saved_divergence", "axis_labels", "origin", "factors", "absorbed", "retained_batch", "panel",
}  # fmt: skip


def encode_fields(schema: Schema, instance: Any) -> Any:
    return None if instance is None else {key: getattr(instance, x) for key, x in schema.items()}


def decode_fields(schema: Schema, record: Record) -> dict[str, Any]:
    return {name: record[key] for key, name in schema.items()}


def save_fit(fit: Estimates, path: str | os.PathLike[str], formula: Record | None = None) -> None:
    path = os.fspath(path)
    if is_traced((fit.solution, fit.family)):
        raise TypeError("a traced fit has no values to save; return it from the trace first")
    if not is_readable(fit.solution.status):
        raise ValueError("cannot save a fit whose models are spread over several processes")
    known = {*_OPTIONS.values(), *_OTHER_FIELDS}
    if unknown := [x.name for x in dataclasses.fields(fit) if x.name not in known]:
        raise ValueError(f"cannot save this fit: the file format has no entry for its {unknown}")
    fit = fit if fit.retained_batch is None else fit.drop_data()
    record = {
        "estimates": encode_fields(_SOLUTION, fit.solution),
        "family": encode_family(fit),
        "settings": encode_fields(_SETTINGS, fit.settings),
        **encode_fields(_OPTIONS, fit),
        "model_labels": fit.axis_labels.models,
        "effective_df": encode_fields(_EFFECTIVE_DF, fit.saved_effective_df),
        "moderation": encode_fields(_MODERATION, fit.moderation),
        "absorbed": encode_fields(ABSORBED, getattr(fit, "absorbed", None)),
        "formula": formula,
    }
    if fit.saved_divergence is not None:
        statistic, finite_coef = fit.saved_divergence
        record["moderation"] |= {"statistic": statistic, "finite_coef": finite_coef}
    if factors := getattr(fit, "factors", ()):
        record["absorbed"]["factors"] = [{"name": x.name, "levels": x.levels} for x in factors]
    write_archive(path, record)


def decode_fit(record: Record, given_family: Family | None) -> dict[str, Any]:
    """The arguments of `Fit`."""
    family, layout = decode_family(record["family"], given_family)
    solution = Solution(**decode_fields(_SOLUTION, record["estimates"]))
    _check_shapes(solution, len(family.shapes))
    fields = decode_fields(_OPTIONS, record) | {"solution": solution, "family": family}
    if entry := record["effective_df"]:
        fields["saved_effective_df"] = EffectiveDf(**decode_fields(_EFFECTIVE_DF, entry))
    if entry := record["moderation"]:
        fields["moderation"] = Moderation(**decode_fields(_MODERATION, entry))
        fields["saved_divergence"] = entry["statistic"], entry["finite_coef"]
    if solution.coef.dtype == np.float32:
        # NumPy arrays would select float64, and with it tolerances that these cannot meet.
        fields = jax.tree.map(lambda x: jnp.asarray(x) if type(x) is np.ndarray else x, fields)
    return fields | {
        "retained_batch": None,
        "settings": Settings(**decode_fields(_SETTINGS, record["settings"])),
        "axis_labels": Labels(models=record["model_labels"]),
        "layout": layout,
    }


def _check_shapes(solution: Solution, parameter_count: int) -> None:
    shape, width = solution.status.shape, solution.coef.shape[-1] + parameter_count
    has_batch_axes = all(part.shape[: len(shape)] == shape for part in solution)
    if not (has_batch_axes and solution.parameter_status.shape == (*shape, width)):
        raise ValueError("the shapes of the estimates do not match")
