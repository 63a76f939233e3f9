"""The formula of a saved fit, as a record of the file format and back."""

import functools
import types
from collections.abc import Mapping
from typing import Any

import narwhals as nw
from formulaic.transforms.contrasts import Contrasts

from jaxglm.api.saving.archive import Record, UnresolvedError
from jaxglm.api.saving.fit_record import build_schema, decode_fields, encode_fields
from jaxglm.api.saving.values import encode_value
from jaxglm.formula import allowlist
from jaxglm.formula.aliases import format_source
from jaxglm.formula.columns import ColumnType
from jaxglm.formula.design import Design, DesignTerm
from jaxglm.formula.encoder import FactorType
from jaxglm.formula.evaluation import Expression
from jaxglm.formula.origin import Origin
from jaxglm.formula.scope import Scope
from jaxglm.validation.locking import hold_pandas_lock

_ORIGIN = build_schema(
    "by offset_column has_offset_argument aux_columns response_note missing_note data_notes "
    "level_columns labels label_rows n_dropped",
    text="formula",
    parameter_texts="formulas",
)
_TERM = build_schema("name factor_indices scale blocks columns")
_FACTOR_TYPE = build_schema("kind labels")
_COLUMN_TYPE = build_schema("kind categories is_ordered")
_EXPRESSION = build_schema("name source sequential_keys")


@hold_pandas_lock
def encode_origin(origin: Origin) -> Record:
    designs = {"mu": origin.design, **origin.parameter_designs}
    return encode_fields(_ORIGIN, origin) | {
        "library": origin.library.value,
        "designs": {name: _encode_design(design) for name, design in designs.items()},
    }


@hold_pandas_lock
def decode_origin(record: Record, context: Mapping[str, Any]) -> Origin:
    entries = record["designs"]
    required = dict.fromkeys(name for entry in entries.values() for name in entry["functions"])
    if absent := [format_source(name) for name in required if format_source(name) not in context]:
        example = ", ".join(f'"{name}": {name}' for name in absent)
        raise UnresolvedError(
            f"its formula uses {' and '.join(absent)}, which a file cannot hold; pass "
            f"context={{{example}}}"
        )
    designs = {name: _decode_design(entry, context) for name, entry in entries.items()}
    return Origin(
        design=designs.pop("mu"),
        parameter_designs=designs,
        library=nw.Implementation(record["library"]),
        **decode_fields(_ORIGIN, record),
    )


def _is_function(value: Any) -> bool:
    return callable(value) or isinstance(value, Contrasts)


def _is_constant(value: Any) -> bool:
    try:
        encode_value(value, (), lambda keys, array: "")
    except ValueError:
        return False
    return True


def _encode_design(design: Design) -> Record:
    scope, functions = design.scope, []
    constants = {name: value for name, value in scope.variables.items() if _is_constant(value)}
    modules = {alias: name for alias, name in scope.modules.items() if name in allowlist.MODULES}
    namespace = scope.build_namespace()
    for expression in (*design.factors, *design.offsets):
        try:
            for name in allowlist.find_external_names(expression.tree, constants, modules):
                root, *attributes = name.split(".")
                if root in namespace and _is_function(
                    functools.reduce(getattr, attributes, namespace[root])
                ):
                    functions.append(name)
                elif root in namespace or name not in allowlist.BUILTINS:
                    raise allowlist.NotAllowedError(format_source(name))
        except allowlist.NotAllowedError as error:
            raise ValueError(
                f"cannot save this fit: the term {expression.name} uses {error}, which a saved "
                "formula may not. Move that code into a function of your own, which load takes "
                "in context=, or compute it as a column of the data, and fit again"
            ) from None
    return {
        "column_names": list(design.column_names),
        "is_sparse": design.is_sparse,
        "terms": [encode_fields(_TERM, term) for term in design.design_terms],
        "factors": [
            _encode_expression(factor) | encode_fields(_FACTOR_TYPE, factor_type)
            for factor, factor_type in zip(design.factors, design.factor_types, strict=True)
        ],
        "offsets": list(map(_encode_expression, design.offsets)),
        "columns": {x: encode_fields(_COLUMN_TYPE, design.column_types[x]) for x in scope.columns},
        "constants": dict(sorted(constants.items())),
        "modules": modules,
        "functions": list(dict.fromkeys(functions)),
    }


def _decode_design(record: Record, context: Mapping[str, Any]) -> Design:
    constants, modules, functions = record["constants"], record["modules"], record["functions"]
    factors, offsets = (tuple(map(_decode_expression, record[x])) for x in ("factors", "offsets"))
    try:
        names = [name for name in modules.values() if name not in allowlist.MODULES]
        for expression in (*factors, *offsets):
            external = allowlist.find_external_names(expression.tree, constants, modules)
            names += [x for x in external if x not in functions and x not in allowlist.BUILTINS]
        if names:
            raise allowlist.NotAllowedError(names[0])
    except allowlist.NotAllowedError as error:
        raise UnresolvedError(f"its formula uses {error}, which a saved formula may not") from None
    types_by_column = {x: _decode_column_type(entry) for x, entry in record["columns"].items()}
    return Design(
        factors=factors,
        factor_types=tuple(FactorType(**decode_fields(_FACTOR_TYPE, x)) for x in record["factors"]),
        offsets=offsets,
        design_terms=tuple(DesignTerm(**decode_fields(_TERM, x)) for x in record["terms"]),
        column_names=tuple(record["column_names"]),
        scope=Scope(
            tuple(types_by_column), _bind_functions(functions, context) | constants, modules
        ),
        column_types=types_by_column,
        is_sparse=record["is_sparse"],
    )


def _bind_functions(names: list[str], context: Mapping[str, Any]) -> dict[str, Any]:
    """A namespace in which each name, dotted or not, reaches its entry of `context` only."""
    variables: dict[str, Any] = {}
    for name in names:
        key = format_source(name)
        if not _is_function(function := context[key]):
            raise UnresolvedError(f"context[{key!r}] must be a function, not {function!r}")
        *owners, last = name.split(".")
        namespace = variables
        for owner in owners:
            if (
                type(entry := namespace.setdefault(owner, types.SimpleNamespace()))
                is not types.SimpleNamespace
            ):
                raise UnresolvedError(f"its formula uses both {owner} and {key}")
            namespace = vars(entry)
        namespace[last] = function
    return variables


def _decode_column_type(record: Record) -> ColumnType:
    return ColumnType(**decode_fields(_COLUMN_TYPE, record))


def _convert_types(state: Record, convert: Any) -> Record:
    """The state of an expression, with the type of each categorical result converted."""
    return {
        key: entry | {"type": convert(entry["type"])}
        if {"type", "dependence"} <= entry.keys()
        else entry
        for key, entry in state.items()
    }


def _encode_expression(expression: Expression) -> Record:
    """Without the values that it has kept from the fitted rows."""
    state = _convert_types(expression.state, functools.partial(encode_fields, _COLUMN_TYPE))
    return encode_fields(_EXPRESSION, expression) | {"state": state}


def _decode_expression(record: Record) -> Expression:
    state = _convert_types(record["state"], _decode_column_type)
    return Expression(**decode_fields(_EXPRESSION, record), state=state)
