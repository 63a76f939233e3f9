"""`load`: from a file of `Fit.save` to a Fit."""

import os
from collections.abc import Mapping
from typing import Any

from jaxglm import families
from jaxglm.api.result import Fit
from jaxglm.api.saving.archive import Record, read_archive, report_damage
from jaxglm.api.saving.fit_record import ABSORBED, decode_fields, decode_fit
from jaxglm.families import Family


def load(
    path: str | os.PathLike[str],
    family: Family | str | None = None,
    context: Mapping[str, Any] | None = None,
) -> Fit:
    """Read a fit that `Fit.save` wrote, in this release or any earlier one.

    Neither loading nor predicting runs code that the file chose: a saved formula may call only
    built-in transforms and the functions in `context`.

    Args:
        path: the file.
        family: the fit's `Family`, if that has a log-likelihood, a variance or a link of your own.
            The values of fixed parameters come from the file.
        context: the formula's own functions, by the names that it uses, such as `"special.expit"`.

    Returns:
        The fit, as if it had been made with `keep_data=False`.

    Raises:
        ValueError: if the file is truncated, damaged or from a newer format version, a function or
            the family is not supplied, or `family` is not the fitted one.
        TypeError: if `context` is not a mapping.
    """
    if not isinstance(context, Mapping | None):
        raise TypeError(
            f"context must be a dict of functions by name, not {type(context).__name__}"
        )
    given = None if family is None else families.resolve(family)
    record = read_archive(path)
    with report_damage(path):
        return _build_fit(record, decode_fit(record, given), context or {})


def _build_fit(record: Record, fields: dict[str, Any], context: Mapping[str, Any]) -> Fit:
    """The imports are local, so that a fit from arrays loads without pandas and formulaic."""
    fit_class: type[Fit] = Fit
    if absorbed := record["absorbed"]:
        from jaxglm.api.absorbed.factors import Factor
        from jaxglm.api.absorbed.result import AbsorbedFit
        from jaxglm.engine.absorbed.solver import Absorbed

        factors = tuple(Factor(x["name"], x["levels"]) for x in absorbed["factors"])
        effects, fit_class = Absorbed(**decode_fields(ABSORBED, absorbed)), AbsorbedFit
        fields |= {"factors": factors, "absorbed": effects, "panel": None}
    if record["formula"]:
        from jaxglm.formula.absorbed import AbsorbedFormulaFit
        from jaxglm.formula.grouped import GroupedFit
        from jaxglm.formula.records import decode_origin
        from jaxglm.formula.result import FormulaFit

        fields["origin"] = origin = decode_origin(record["formula"], context)
        is_grouped = origin.by and fields["solution"].status.ndim
        fit_class = AbsorbedFormulaFit if absorbed else GroupedFit if is_grouped else FormulaFit
    return fit_class(**fields)
