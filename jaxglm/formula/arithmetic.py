"""Operators and calls in a formula, computed as on real numbers whatever the dtype.

An integer result is kept where it is exact, so `C(age // 10)` has integer levels and large
identifiers stay distinct. Otherwise the result is float64.
"""

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.validation.table import infer_kind
from jaxglm.validation.text import NonNumericError, describe_non_numeric

_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_LOGIC: dict[type, Callable[..., Any]] = {
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.Invert: operator.invert,
}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# Slightly below 2**63, which leaves room for the rounding error of the float64 estimate.
_MAX_INT64_ESTIMATE = 9.2e18


def get_operation(node: ast.AST) -> tuple[type, list[ast.expr]] | None:
    """The operator's type and the operands, if `apply_operator` implements the node."""
    operation: tuple[type, list[ast.expr]]
    match node:
        case ast.BinOp(left, symbol, right):
            operation = type(symbol), [left, right]
        case ast.UnaryOp(unary_symbol, operand):
            operation = type(unary_symbol), [operand]
        case ast.Compare(left, [comparison], [right]):
            operation = type(comparison), [left, right]
        case _:
            return None
    is_implemented = any(operation[0] in table for table in (_ARITHMETIC, _LOGIC, _COMPARISONS))
    return operation if is_implemented else None


def apply_operator(symbol: type, *operands: Any) -> Any:
    operands = tuple(x.item() if isinstance(x, np.number | np.bool_) else x for x in operands)
    if symbol in _LOGIC:
        return _apply_logic(symbol, operands)
    _check_text_operands(symbol, operands)
    if symbol in _COMPARISONS:
        # Not widened, so that a float32 column equals the literal that it was read from.
        return _COMPARISONS[symbol](*operands)
    function = _ARITHMETIC[symbol]
    operands = tuple(_cast(widen_dtype(x), np.int64, "b") for x in operands)
    if not all(isinstance(x, int) or _get_dtype_kind(x) in "iu" for x in operands):
        return function(*(_cast(x, np.float64, "iu") for x in operands))
    if all(isinstance(x, int) for x in operands):
        return function(*operands)
    estimate = function(*(float(x) if isinstance(x, int) else x.astype(float) for x in operands))
    has_fractions = symbol is ast.Div or (symbol is ast.Pow and np.min(operands[1]) < 0)
    if has_fractions or not np.abs(np.asarray(estimate)).max(initial=0) < _MAX_INT64_ESTIMATE:
        return estimate
    if all(abs(x) < 2**63 if isinstance(x, int) else x.dtype == np.int64 for x in operands):
        return function(*operands)
    return function(*(_cast(x, object, "iu") for x in operands)).astype(np.int64)


def _apply_logic(symbol: type, operands: Sequence[Any]) -> Any:
    """Logical on booleans and on columns of 0 and 1, and bitwise on other integers."""
    if all(_get_dtype_kind(x) == "b" or np.isin(x, (0, 1)).all() for x in operands):
        operands = [x != 0 if np.ndim(x) else np.bool_(x) for x in operands]
    return _LOGIC[symbol](*operands)


def _check_text_operands(symbol: type, operands: Sequence[Any]) -> None:
    """Python would repeat text for `*`, and find it unequal to every number."""

    def is_text(x: Any) -> bool:
        return infer_kind(x) == "categorical" if isinstance(x, pd.Series) else isinstance(x, str)

    def is_numeric(x: Any) -> bool:
        if isinstance(x, pd.Series):
            return infer_kind(x) in ("boolean", "numerical")
        return isinstance(x, int | float) or _get_dtype_kind(x) in "biuf"

    texts = [x for x in operands if is_text(x)]
    if texts and any(map(is_numeric, operands)):
        problem = "compared with" if symbol in _COMPARISONS else "combined with"
        detail = describe_non_numeric(pd.Series(texts[0]))
        raise NonNumericError(f"an operand that is {problem} numbers must hold numbers, {detail}")


def _get_dtype_kind(value: Any) -> str:
    """NumPy's kind of an array, with "u" for Python integers, or "-" for any other value."""
    if not isinstance(value, pd.Series | np.ndarray) or not isinstance(value.dtype, np.dtype):
        return "-"
    is_object_series = isinstance(value, pd.Series) and value.dtype.kind == "O"
    return "u" if is_object_series and infer_kind(value) == "numerical" else value.dtype.kind


def _cast(value: Any, dtype: Any, kinds: str) -> Any:
    return value.astype(dtype) if _get_dtype_kind(value) in kinds else value


def widen_dtype(value: Any) -> Any:
    """Narrow integers as int64, and narrow floats as float64."""
    kind = _get_dtype_kind(value)
    if kind in "iuf" and value.dtype.itemsize < 8:
        return value.astype(np.float64 if kind == "f" else np.int64)
    return value


def call_on_real_numbers(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """`function(*arguments)`, without the effects of integer overflow or boolean addition.

    The function may need integers, as an index does, or overflow on them. So it is called with
    integers and with floats, and if the results differ, Python's unbounded integers decide.
    """
    arguments = list(map(widen_dtype, arguments))
    if not any(_get_dtype_kind(x) in "biu" for x in arguments):
        return function(*arguments)
    if isinstance(function, np.ufunc) and not any(x[-1] in "?lq" for x in function.types):
        return function(*(_cast(x, np.float64, "biu") for x in arguments))

    def try_call(dtype: Any, kinds: str) -> Any:
        try:
            result = function(*(_cast(x, dtype, kinds) for x in arguments))
        except Exception:
            return None
        return None if _convert_to_floats(result) is None else result

    try:
        integer_result = function(*arguments)
    except Exception:
        if (float_result := try_call(np.float64, "biu")) is None:
            raise
        return float_result
    if (integer_values := _convert_to_floats(integer_result)) is None:
        return integer_result
    # A function that applies `~` or `&` to a boolean argument fails on floats.
    for kinds in ("biu", "iu"):
        if (float_result := try_call(np.float64, kinds)) is not None:
            break
    else:
        return integer_result
    float_values: Any = _convert_to_floats(float_result)
    if float_values.shape != integer_values.shape or np.allclose(
        integer_values, float_values, rtol=1e-12, atol=0, equal_nan=True
    ):
        return integer_result
    exact_result = None if np.isinf(float_values).any() else try_call(object, kinds)
    return float_result if exact_result is None else exact_result


def _convert_to_floats(result: Any) -> np.ndarray | None:
    """None unless the result is a number or an array of numbers."""
    if isinstance(getattr(result, "dtype", None), pd.CategoricalDtype):
        return None
    if not isinstance(result, int | float | list) and not hasattr(result, "__array__"):
        return None
    try:
        values = np.asarray(result)
        is_text = values.dtype.kind == "O" and any(isinstance(x, str) for x in values.flat)
        return None if is_text or values.dtype.kind not in "biufO" else values.astype(float)
    except (TypeError, ValueError, OverflowError):
        return None
