"""The parts of an expression that are not operators or built-in transforms, as Python functions."""

import ast
import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxglm.formula.aliases import decode_alias
from jaxglm.formula.arithmetic import call_on_real_numbers
from jaxglm.formula.levels import factorize_column
from jaxglm.formula.rowdata import RowData, require_rows
from jaxglm.formula.scope import (
    NESTED_SCOPES,
    find_columns,
    get_column_name,
    get_transform_name,
    replace_children,
)

# Methods and library functions whose result depends on the order of the rows. Others are found
# by probing.
_SEQUENTIAL = {"shift", "diff", "pct_change", "rolling", "expanding", "ewm", "roll", "interpolate"}
_SEQUENTIAL |= {"cumsum", "cumprod", "cummax", "cummin", "cumcount", "ffill", "bfill"}
# Those that are meant to see missing values. The condition of `where` and `mask` is not.
_NULL_AWARE = {"isna", "notna", "isnull", "notnull", "isnan"}
_NULL_AWARE |= {"fillna", "nan_to_num", "combine_first", "where", "mask"}
# Those that compare values with literals, which a widened float32 would no longer equal.
_MATCHING = {"eq", "ne", "lt", "le", "gt", "ge", "between", "isin", "map", "replace", "cut"}
# Those that return an intermediate object, which stays attached to the next method.
_INTERMEDIATE = {"groupby", "rolling", "expanding", "ewm", "resample"}


class Call(NamedTuple):
    # A lambda expression with a parameter for each of `arguments`.
    code: CodeType
    arguments: tuple[ast.expr, ...]
    is_sequential: bool
    is_null_aware: bool
    matches_literals: bool
    # Whether it refers to a function or an object of the caller's, which could change.
    uses_caller: bool


@functools.lru_cache(maxsize=1024)
def parse_expression(source: str) -> ast.expr:
    """The tree is shared, and must not be modified."""
    return ast.parse(source, mode="eval").body


def get_node_key(node: ast.AST) -> str:
    """What identifies a node in the state of its expression: its span in the source."""
    return f"{getattr(node, 'col_offset', '')}:{getattr(node, 'end_col_offset', '')}"


def _get_method_name(node: ast.AST) -> str | None:
    return getattr(node.func, "attr", None) if isinstance(node, ast.Call) else None


def get_condition(node: Any) -> ast.expr | None:
    return node.args[0] if _get_method_name(node) in ("where", "mask") and node.args else None


def is_null_aware(node: ast.AST) -> bool:
    return _get_method_name(node) in _NULL_AWARE


def find_required_columns(node: ast.AST, sequential_keys: list[str]) -> list[str]:
    """The columns in which a missing value makes the same row's result missing."""
    if (name := get_column_name(node)) is not None:
        return [name]
    if (
        get_transform_name(node) == "lag"
        or _get_method_name(node) in _SEQUENTIAL
        or get_node_key(node) in sequential_keys
    ):
        return []
    children = [get_condition(node)] if is_null_aware(node) else ast.iter_child_nodes(node)
    return [name for x in children if x for name in find_required_columns(x, sequential_keys)]


@functools.lru_cache(maxsize=1024)
def compile_call(call_node: ast.expr, takes_columns: bool) -> Call:
    """The node as a function of its sub-expressions, or of its columns if `takes_columns`."""
    arguments: list[ast.expr] = []

    def extract_arguments(node: Any, columns_only: bool) -> Any:
        if not find_columns(node):
            return node
        columns_only |= isinstance(node, NESTED_SCOPES)
        structural = ast.Attribute, ast.List, ast.Tuple, ast.Dict, ast.Set, ast.Starred, ast.Slice
        is_inline = (
            node is call_node
            or columns_only
            or isinstance(node, structural)
            or not isinstance(node, ast.expr)
            or isinstance(node, ast.FormattedValue)
            or _get_method_name(node) in _INTERMEDIATE
        )
        if get_column_name(node) is not None or not is_inline:
            arguments.append(node)
            return ast.Name(f"_argument{len(arguments)}", ast.Load())
        node = copy.copy(node)
        replace_children(node, lambda child: extract_arguments(child, columns_only))
        return node

    body = extract_arguments(call_node, takes_columns)
    parameters = [f"_argument{index + 1}" for index in range(len(arguments))]
    methods = set(map(_get_method_name, ast.walk(body)))
    names = {node.id for node in ast.walk(body) if isinstance(node, ast.Name)} - set(parameters)
    return Call(
        compile(f"lambda {', '.join(parameters)}: ({ast.unparse(body)})", "<formula>", "eval"),
        tuple(arguments),
        is_sequential=bool(methods & _SEQUENTIAL),
        is_null_aware=is_null_aware(call_node),
        matches_literals=bool(methods & _MATCHING),
        uses_caller=not all(
            decode_alias(x, "constant") or decode_alias(x, "transform") for x in names
        ),
    )


@dataclass(frozen=True, eq=False)
class RowFunction:
    """A function of the arguments that have a value per row, with the others held fixed."""

    _function: Callable[..., Any]
    _arguments: list[Any]
    _matches_literals: bool
    is_sequential: bool

    @property
    def has_labelled_constant(self) -> bool:
        names = self._function.__code__.co_names
        return any(isinstance(self._function.__globals__.get(x), pd.Series) for x in names)

    def call(self, inputs: Sequence[Any]) -> Any:
        def call_with_constants(*values: Any) -> Any:
            # A copy, since a function may modify its argument.
            rows = (x.copy(deep=False) if isinstance(x, pd.Series) else x.copy() for x in values)
            return self._function(
                *(next(rows) if isinstance(x, RowData) else x for x in self._arguments)
            )

        if self._matches_literals:
            inputs = list(map(_widen_to_decimals, inputs))
        return call_on_real_numbers(call_with_constants, inputs)

    def call_on_rows(self, inputs: Sequence[Any]) -> tuple[Any, Any]:
        return require_rows(self.call(inputs), len(inputs[0]))

    def __call__(self, inputs: Sequence[Any]) -> Any:
        return self.call_on_rows(inputs)[0]


def _widen_to_decimals(values: Any) -> Any:
    """Narrow floats as the float64 values of their shortest decimal representations."""
    if values.ndim > 1 or values.dtype not in (np.float16, np.float32):
        return values
    codes, uniques = factorize_column(values)
    return pd.Series(np.array([*uniques, np.nan])[codes], name=values.name)
