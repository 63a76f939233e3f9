"""What the names in a formula refer to: columns, transforms, or the caller's variables.

Resolving an expression rewrites its source. Each column and built-in transform becomes an alias,
and each part that depends on no column is evaluated and copied, so later changes to the caller's
variables cannot reach a prediction. Such a part with a value per row counts as a column.
"""

import ast
import builtins
import contextlib
import copy
import importlib
import numbers
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import narwhals as nw
import numpy as np
import pandas as pd

from jaxglm.formula.aliases import decode_alias, encode_alias, format_source, unquote_name
from jaxglm.formula.alignment import align_row_values
from jaxglm.formula.arithmetic import get_operation, widen_dtype
from jaxglm.formula.r_equivalents import suggest_equivalent
from jaxglm.formula.syntax import Factor, get_dotted_name
from jaxglm.formula.transforms import TRANSFORMS, is_library_version
from jaxglm.validation.naming import build_unknown_name_error
from jaxglm.validation.table import Table, convert_series, is_frame

NESTED_SCOPES = ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp

_TRANSFORM_ALIASES = {encode_alias("transform", name): x for name, x in TRANSFORMS.items()}
# Methods and functions whose further arguments are lookup tables, whatever their length.
_LOOKUP_FUNCTIONS = {"map", "replace", "isin", "cut", "digitize", "interp", "quantile"}

_SEQUENCE_TYPES = list, tuple, range, pd.Index, pd.api.extensions.ExtensionArray, np.ma.MaskedArray

# Whether the position of a sub-expression requires a value per row, allows one, or excludes it.
_Role = Literal["row", "any", "parameter"]


@dataclass(frozen=True, eq=False)
class Scope:
    columns: tuple[str, ...]
    variables: dict[str, Any]
    # Kept by name, since modules cannot be pickled.
    modules: dict[str, str]

    def build_namespace(self) -> dict[str, Any]:
        modules = {alias: importlib.import_module(name) for alias, name in self.modules.items()}
        return _TRANSFORM_ALIASES | self.variables | modules


def get_column_name(node: ast.AST) -> str | None:
    return decode_alias(node.id, "column") if isinstance(node, ast.Name) else None


def find_columns(node: ast.AST) -> list[str]:
    """The columns that a resolved expression uses."""
    names = map(get_column_name, ast.walk(node))
    return list(dict.fromkeys(name for name in names if name is not None))


def get_transform_name(node: ast.AST) -> str | None:
    """The name of the built-in transform that the node calls, if any."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return decode_alias(node.func.id, "transform")
    return None


def evaluate_node(node: ast.expr, namespace: dict[str, Any]) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name) and node.id in namespace:
        return namespace[node.id]
    return eval(ast.unparse(node), namespace)


class Resolver:
    """Resolves the factors of one side of a formula, and collects what they refer to."""

    def __init__(self, table: Table, caller: Mapping[str, Any]) -> None:
        self.columns: dict[str, Any] = {}
        self._table, self._caller = table, caller
        self._namespace = dict(_TRANSFORM_ALIASES)
        self._free_names: set[str] = set()

    def resolve(self, factor: Factor) -> Factor:
        node = ast.parse(factor.source, mode="eval").body
        if isinstance(node, ast.Name) and factor.name in self._table:
            return factor._replace(source=self._add_column(factor.name).id)
        is_bare_name = isinstance(node, ast.Name)
        prefix, *attributes = factor.name.split(".")
        is_prefix_known = prefix in self._table or prefix in self._caller
        if is_bare_name and attributes and is_prefix_known and factor.name not in self._caller:
            # At the top level of a formula, `date.dt.year` is one token.
            with contextlib.suppress(SyntaxError):
                node = ast.parse(factor.name, mode="eval").body
        node = self._resolve_names(node, frozenset())
        try:
            node = self._fold_constants(node, "row")
        except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
            raise ValueError(f"cannot evaluate {factor.name}: {error!r}") from error
        if is_bare_name and not find_columns(node):
            raise build_unknown_name_error(factor.name, "a column of the data", self._table.names)
        self._free_names |= {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}
        return factor._replace(source=ast.unparse(node))

    def build_scope(self) -> Scope:
        variables, modules = {}, {}
        for name in self._free_names & self._namespace.keys() - _TRANSFORM_ALIASES.keys():
            if isinstance(value := self._namespace[name], types.ModuleType):
                modules[name] = value.__name__
            else:
                variables[name] = _copy_variable(value)
        return Scope(tuple(self.columns), variables, modules)

    def _add_column(self, name: str, values: Any = None) -> ast.Name:
        if name not in self.columns:
            self.columns[name] = self._table[name] if values is None else values
        return ast.Name(encode_alias("column", name), ast.Load())

    def _resolve_names(
        self, node: Any, local_names: frozenset[str], is_called: bool = False
    ) -> Any:
        name = get_dotted_name(node)
        if name is not None and name.partition(".")[0] in local_names:
            return node
        if name is not None and name in self._table and not is_called:
            return self._add_column(name)
        if isinstance(node, ast.Name):
            return self._resolve_variable(node, is_called)
        if isinstance(node, ast.Call) and get_dotted_name(node.func) == "Q" and len(node.args) == 1:
            label = self._resolve_names(node.args[0], local_names)
            return self._add_column(str(evaluate_node(label, self._namespace)))
        outer_names = local_names
        if isinstance(node, NESTED_SCOPES):
            for inner in ast.walk(node):
                if isinstance(inner, ast.arg):
                    local_names |= {inner.arg}
                elif isinstance(inner, ast.Name) and isinstance(inner.ctx, ast.Store):
                    local_names |= {inner.id}
        # The first iterable of a comprehension is evaluated in the enclosing scope.
        if generators := getattr(node, "generators", None):
            iterable = self._resolve_names(generators[0].iter, outer_names)
            generators[0].iter = ast.Constant(None)
        function = getattr(node, "func", None)
        replace_children(node, lambda x: self._resolve_names(x, local_names, x is function))
        if generators:
            generators[0].iter = iterable
        return node

    def _resolve_variable(self, node: ast.Name, is_called: bool) -> ast.Name:
        name = unquote_name(node.id)
        if name in self._caller:
            value = self._caller[name]
            if (callable(value) or not is_called) and not is_library_version(name, value):
                self._namespace[node.id] = value
                return node
        if name in TRANSFORMS:
            return ast.Name(encode_alias("transform", name), ast.Load())
        if hasattr(builtins, name):
            return node
        if name.isidentifier() and (hint := suggest_equivalent(name)):
            raise ValueError(f"{name!r} is not a column of the data or a known function{hint}")
        if is_called:
            raise build_unknown_name_error(name, "a known function", TRANSFORMS)
        raise build_unknown_name_error(name, "a column of the data", self._table.names)

    def _fold_constants(self, node: Any, role: _Role) -> Any:
        if isinstance(node, ast.Constant) or get_column_name(node) is not None:
            return node
        if isinstance(node, NESTED_SCOPES) and find_columns(node):
            return node
        is_elementwise = get_operation(node) is not None or self._takes_rows(node)
        parts = node.elts if isinstance(node, ast.Tuple) else [node]
        is_foldable = isinstance(node, ast.expr) and not any(
            isinstance(part, ast.Starred | ast.Slice | ast.FormattedValue) for part in parts
        )
        if is_foldable and not is_elementwise and not find_columns(node):
            value, is_name = evaluate_node(node, self._namespace), isinstance(node, ast.Name)
            name = unquote_name(node.id) if is_name else format_source(node)
            rows = None if role == "parameter" else self._read_rows(name, value, role)
            if rows is None and _is_data(value):
                identifier = encode_alias("constant", name)
                self._namespace[identifier] = _widen_variable(value)
                return ast.Name(identifier, ast.Load())
            if rows is None and (is_name or isinstance(node, NESTED_SCOPES)):
                return node
            if rows is not None and (is_name or not self._has_row_variable(node)):
                return self._add_column(name, rows)

        roles = dict(self._assign_roles(node, role))
        default: _Role = "parameter" if role == "parameter" else "any"
        replace_children(node, lambda x: self._fold_constants(x, roles.get(x, default)))
        return node

    def _takes_rows(self, node: ast.AST) -> bool:
        """Whether the node calls a ufunc, or a built-in transform of a column."""
        if not isinstance(node, ast.Call) or not node.args or find_columns(node.func):
            return False
        if name := get_transform_name(node):
            return name in ("C", "I") or name.islower()
        is_name = get_dotted_name(node.func) is not None
        return is_name and isinstance(evaluate_node(node.func, self._namespace), np.ufunc)

    def _assign_roles(self, node: ast.AST, role: _Role) -> list[tuple[ast.AST, _Role]]:
        if operation := get_operation(node):
            return [(operand, role) for operand in operation[1]]
        if isinstance(node, ast.Subscript) and find_columns(node.slice):
            return [(node.value, "parameter")]
        if not isinstance(node, ast.Call):
            return []
        arguments: list[ast.AST] = [*node.args, *node.keywords]
        if self._takes_rows(node):
            is_ufunc = isinstance(evaluate_node(node.func, self._namespace), np.ufunc)
            others: _Role = role if is_ufunc else "parameter"
            return [(arguments[0], role), *((x, others) for x in arguments[1:])]
        if getattr(node.func, "attr", None) in _LOOKUP_FUNCTIONS:
            is_method = bool(find_columns(node.func))
            return [(x, "parameter") for x in arguments[0 if is_method else 1 :]]
        return []

    def _has_row_variable(self, node: ast.AST) -> bool:
        """Whether a variable in the node already has one value per row, in the table's order."""
        for inner in ast.walk(node):
            value = self._namespace.get(inner.id) if isinstance(inner, ast.Name) else None
            if isinstance(value, pd.Series) and value.index.equals(self._table.index):
                return True
            if isinstance(value, np.ndarray) and value.shape == (len(self._table),):
                return True
        return False

    def _read_rows(self, name: str, value: Any, role: _Role) -> Any:
        """A variable as a column or a matrix in the table's order, or None if it is neither."""
        row_count = len(self._table)
        if isinstance(value, pd.DataFrame) and role == "row":
            columns = [self._read_rows(name, column, role) for _, column in value.items()]
            return np.column_stack(columns).astype(float)
        if isinstance(value, pd.Series):
            try:
                value = align_row_values(name, value, self._table)
            except ValueError:
                if role == "row" or len(value) == row_count:
                    raise
                return None
        if nw.dependencies.is_into_series(value):
            values = convert_series(value)
        elif isinstance(value, _SEQUENCE_TYPES) and getattr(value, "ndim", 1) == 1:
            values = pd.Series(value)
        elif hasattr(value, "__array__") and not is_frame(value) and np.ndim(value) in (1, 2):
            array = np.array(value)
            values = pd.Series(array, copy=False) if array.ndim == 1 else array
        else:
            return None
        if len(values) != row_count and role == "row" and values.size != 1:
            raise ValueError(
                f"{name} has {len(values):,} values, but the data has {row_count:,} rows"
            )
        return values if len(values) == row_count else None


def replace_children(node: ast.AST, replace: Callable[[ast.AST], ast.AST]) -> None:
    """Replace each child of the node by `replace(child)`."""
    for field, value in ast.iter_fields(node):
        if isinstance(value, list):
            setattr(node, field, [replace(x) if isinstance(x, ast.AST) else x for x in value])
        elif isinstance(value, ast.AST):
            setattr(node, field, replace(value))


def _is_data(value: Any) -> bool:
    containers = str, list, tuple, set, dict, numbers.Number
    return not callable(value) and (isinstance(value, containers) or hasattr(value, "dtype"))


def _widen_variable(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64):
        return value.item()
    is_foreign_array = hasattr(value, "__array_namespace__") and not isinstance(value, np.generic)
    return widen_dtype(np.asarray(value) if is_foreign_array else value)


def _copy_variable(value: Any) -> Any:
    """A function, or an object that cannot be copied, is checked by `replay.py` instead."""
    try:
        return copy.deepcopy(value)
    except Exception:
        return value
