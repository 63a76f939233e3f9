"""Evaluate the expressions of a formula on a table, at the fit and again for new rows.

An expression is evaluated node by node. Each node keeps what it learns at the fit under its own
key in the expression's state, so repeated calls do not share state. Missing values propagate as
in R: a node has no value in a row where an operand has none.
"""

import ast
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from jaxglm.formula import calls, groups, replay
from jaxglm.formula.aliases import format_source
from jaxglm.formula.arithmetic import apply_operator, call_on_real_numbers, get_operation
from jaxglm.formula.calls import RowFunction
from jaxglm.formula.columns import convert_column, infer_column_type
from jaxglm.formula.outliers import find_outliers
from jaxglm.formula.rowdata import (
    RowData,
    convert_result,
    find_null_rows,
    require_rows,
    select_rows,
)
from jaxglm.formula.scope import evaluate_node, find_columns, get_column_name, get_transform_name
from jaxglm.formula.transforms import MAX_LEARNABLE, TRANSFORMS, lag_values
from jaxglm.validation.table import Table, infer_kind, normalize_dtype
from jaxglm.validation.text import NonNumericError, describe_non_numeric
from jaxglm.validation.warnings import warn


@dataclass(eq=False)
class Expression:
    name: str
    # Resolved by `scope.py`.
    source: str
    # By node key: the constants of transforms and reductions, and what probing found.
    state: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The keys of calls that probing found to depend on the order of the rows.
    sequential_keys: list[str] = field(default_factory=list)
    # By node key: values from the fitted rows. Without them, predictions from a function of the
    # caller's are not checked, and those from a function of all rows are refused.
    samples: dict[str, Any] = field(default_factory=dict)
    fitted_rows: dict[str, Any] = field(default_factory=dict)

    @property
    def tree(self) -> ast.expr:
        return calls.parse_expression(self.source)

    def find_required_columns(self) -> list[str]:
        return calls.find_required_columns(self.tree, self.sequential_keys)

    def clear_state(self) -> None:
        self.state, self.samples, self.fitted_rows = {}, {}, {}


class SequentialCallFound(Exception):
    """A call must see every row, so the rows to be dropped have to be determined again."""


class ReplayError(ValueError):
    """An expression cannot be applied to new rows."""


class Evaluator:
    def __init__(
        self,
        table: Table,
        columns: Mapping[str, Any],
        namespace: dict[str, Any],
        by: Sequence[str],
        is_fitting: bool,
    ) -> None:
        self.null_rows = {name: find_null_rows(values) for name, values in columns.items()}
        self._table, self._columns, self._namespace = table, columns, namespace
        self._by = by if all(name in table for name in by) else ()
        self._is_fitting = is_fitting
        self.row_count = len(table)
        self._all_rows = np.ones(len(table), bool)

    def evaluate(self, expression: Expression, mask: np.ndarray) -> RowData:
        """The values in the rows of `mask`, from which any transform learns. Some may lack one."""
        try:
            with np.errstate(all="ignore"):
                result = self._evaluate(expression, expression.tree, mask)
        except (SequentialCallFound, ReplayError, MemoryError):
            raise
        except Exception as error:
            raise self._explain_error(expression, error) from error
        if isinstance(result, RowData):
            return result
        if not isinstance(result, int | float | np.number):
            raise ValueError(f"{expression.name} must have a value for each of the data's rows")
        return RowData(pd.Series(np.full(np.count_nonzero(mask), float(result))), mask)

    def _explain_error(self, expression: Expression, error: Exception) -> ValueError:
        message = f"cannot evaluate {expression.name}: {error}"
        if "truth value" in str(error):
            message = (
                f"cannot evaluate {expression.name}: and, or, not, if, min, max and chained "
                "comparisons need scalars. For columns use &, |, ~, np.where or np.minimum"
            )
        elif not isinstance(error, NonNumericError | ValueError):
            for name in find_columns(expression.tree):
                values = self._read_column(name, self._all_rows).data
                if values.ndim == 1 and len(values) and infer_kind(values) == "categorical":
                    message += f". If {name} is used as a number, it must hold numbers, "
                    return NonNumericError(message + describe_non_numeric(values))
        return (NonNumericError if isinstance(error, NonNumericError) else ValueError)(message)

    def _evaluate(self, expression: Expression, node: Any, mask: np.ndarray) -> Any:
        """A RowData, or any other value if the node is constant."""
        if (name := get_column_name(node)) is not None:
            return self._read_column(name, mask)
        if operation := get_operation(node):
            operands = [self._evaluate(expression, operand, mask) for operand in operation[1]]
            return _apply_by_row(functools.partial(apply_operator, operation[0]), operands)
        if not find_columns(node):
            return evaluate_node(node, self._namespace)
        if isinstance(node, ast.Call) and node.args and not find_columns(node.func):
            function, name = evaluate_node(node.func, self._namespace), get_transform_name(node)
            if name == "I" and len(node.args) == 1:
                return self._evaluate(expression, node.args[0], mask)
            if name in ("lag", "diff"):
                return self._evaluate_lag(expression, node, mask)
            if isinstance(function, np.ufunc) or function is TRANSFORMS["exp10"]:
                # NumPy would take an extra argument as the output array, and ignore its values.
                if len(node.args) > (input_count := getattr(function, "nin", 1)):
                    hint = "; for a base b, write I(log(x) / log(b))" * (function is np.log)
                    raise ValueError(
                        f"expected {input_count} argument(s), not {len(node.args)}{hint}"
                    )
                is_elementwise = not getattr(function, "signature", None) and not node.keywords
                if is_elementwise and not calls.is_null_aware(node):
                    arguments = [self._evaluate(expression, x, mask) for x in node.args]
                    return _apply_by_row(lambda *x: call_on_real_numbers(function, x), arguments)
            elif name or getattr(function, "__is_stateful_transform__", False):
                return self._evaluate_transform(expression, node, function, mask)
        return self._evaluate_call(expression, node, mask)

    def _read_column(self, name: str, mask: np.ndarray) -> RowData:
        values = self._columns[name]
        if (is_dropped := self.null_rows[name] & mask).any():
            mask = mask & ~is_dropped
        values = values if mask.all() else select_rows(values, mask)
        return RowData(normalize_dtype(values) if values.ndim == 1 else values, mask)

    def _evaluate_parameters(
        self, expression: Expression, node: ast.Call, mask: np.ndarray, allows_rows: bool = False
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of a call after the first, and its keyword arguments."""

        def evaluate_parameter(parameter: ast.expr) -> Any:
            value = self._evaluate(expression, parameter, mask)
            if isinstance(value, RowData) and not allows_rows:
                raise ValueError(f"{format_source(parameter)} must not have a value for each row")
            return value

        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = evaluate_parameter(keyword.value)
            keywords |= {keyword.arg: value} if keyword.arg else value
        return list(map(evaluate_parameter, node.args[1:])), keywords

    def _evaluate_transform(
        self, expression: Expression, node: ast.Call, function: Any, mask: np.ndarray
    ) -> Any:
        is_custom = getattr(function, "__is_stateful_transform__", False)
        data = self._evaluate(expression, node.args[0], mask)
        arguments, keywords = self._evaluate_parameters(expression, node, mask, is_custom)
        if is_stateful := is_custom or getattr(function, "takes_state", False):
            state = expression.state.setdefault(calls.get_node_key(node), {})
            keywords["_state" if is_custom else "state"] = state

        def call_transform(*values: Any) -> Any:
            count = 1 + len(arguments)
            return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

        values = [data, *arguments, *keywords.values()]
        if is_custom and isinstance(data, RowData) and data.data.dtype.kind in "biuf":
            values[0] = data._replace(data=data.data.astype(float))
        is_learning = is_stateful and isinstance(data, RowData)
        if is_learning and (is_outlier := self._find_outliers(data.data)).any():
            # This call fills the state, which the next one only reads.
            regular_rows = data.mask.copy()
            regular_rows[data.mask] = ~is_outlier
            _apply_by_row(call_transform, [values[0].restrict(regular_rows), *values[1:]])
            _warn_of_outliers(expression, is_outlier)
        return _apply_by_row(call_transform, values)

    def _find_outliers(self, values: Any) -> np.ndarray:
        """The rows to exclude from constants that the groups of `by` share."""
        if not (self._by and self._is_fitting and values.dtype.kind in "iuf"):
            return np.zeros(len(values), bool)
        columns = np.atleast_2d(np.asarray(values, float).T)
        return np.any([find_outliers(column) for column in columns], 0)

    @functools.cached_property
    def _group_codes(self) -> np.ndarray:
        return groups.number_groups([self._table[name] for name in self._by])[0]

    def _evaluate_lag(self, expression: Expression, node: ast.Call, mask: np.ndarray) -> RowData:
        if fitted := self._replay_fitted_rows(expression, node):
            return fitted.restrict(mask)
        values = self._evaluate(expression, node.args[0], self._all_rows)
        arguments, keywords = self._evaluate_parameters(expression, node, mask)
        # Shifting indices, and not values, preserves every dtype.
        indices = pd.Series(np.where(values.mask, np.cumsum(values.mask) - 1, np.nan))
        grouped = indices.groupby(self._group_codes) if self._by else indices
        indices = lag_values(grouped, *arguments, **keywords).to_numpy()
        has_value = ~np.isnan(indices)
        lagged = select_rows(values.data, indices[has_value].astype(np.intp))
        result = RowData(lagged, has_value, values.encoding)
        if get_transform_name(node) == "diff":
            result = _apply_by_row(functools.partial(apply_operator, ast.Sub), [values, result])
        self._record_fitted_rows(expression, node, result)
        return result.restrict(mask)

    def _evaluate_call(self, expression: Expression, node: ast.expr, mask: np.ndarray) -> Any:
        """Any other node: a method, a subscript, or a function of a library or of the caller."""
        key = calls.get_node_key(node)
        state = expression.state.setdefault(key, {})
        if "constant" in state:
            return state["constant"]
        if fitted := self._replay_fitted_rows(expression, node):
            return fitted.restrict(mask)
        if state.get("dependence") == "global":
            raise ReplayError(
                f"cannot predict from {expression.name}: the result of {format_source(node)} for "
                "one row depends on the other rows, so new rows would not be transformed as the "
                "fitted ones were. Compute it as a column of the data, or use a transform that "
                "keeps its constants, such as center, scale, poly, bs or ns"
            )

        call = calls.compile_call(node, state.get("takes_columns", False))
        is_sequential = call.is_sequential or key in expression.sequential_keys
        rows = self._all_rows if is_sequential else mask
        arguments = [self._evaluate(expression, argument, rows) for argument in call.arguments]
        compiled = eval(call.code, self._namespace)
        function = RowFunction(compiled, arguments, call.matches_literals, is_sequential)
        if not any(isinstance(argument, RowData) for argument in arguments):
            result = function.call([])
            null_rows = np.logical_or.reduce([self.null_rows[x] for x in find_columns(node)])
            complete_count = int((rows & ~null_rows).sum())
            if not self._is_fitting or convert_result(result, complete_count) is None:
                state["constant"] = result
                return result
            # As in np.arange(len(x)), rows were rebuilt from something that is no constant.
            for argument in call.arguments:
                expression.state.pop(calls.get_node_key(argument), None)
            state["takes_columns"] = True
            return self._evaluate_call(expression, node, mask)

        for argument, value in zip(call.arguments, arguments, strict=True):
            is_required = not call.is_null_aware or argument is calls.get_condition(node)
            if isinstance(value, RowData) and is_required and not is_sequential:
                rows = rows & value.mask
        if not rows.any():
            return RowData(pd.Series(np.empty(0)), rows)
        inputs = [value.expand(rows) for value in arguments if isinstance(value, RowData)]

        output = None
        if self._is_fitting:
            output = self._learn_call(expression, node, function, inputs)
            if "constant" in state:
                return state["constant"]
            if call.uses_caller and state["dependence"] in ("row", "window"):
                expression.samples[key] = replay.record_sample(function, inputs)
        elif (sample := expression.samples.get(key)) and replay.has_changed(function, sample):
            raise ReplayError(
                f"cannot predict from {expression.name}: {format_source(node)} no longer gives "
                "the results that it gave at the fit. Restore the variables that it reads, or refit"
            )
        if is_sequential and self._by:
            output = self._call_by_group(function, inputs)
        elif output is None and state["dependence"] == "affine":
            output = convert_result(replay.apply_affine(state, inputs[0]), len(inputs[0]))
        data, encoding = output or function.call_on_rows(inputs)
        # Categories may come from the data, and a later call may use their codes.
        if self._is_fitting and isinstance(data.dtype, pd.CategoricalDtype):
            state["type"] = infer_column_type(data, rows)
        elif "type" in state:
            data = convert_column(format_source(node), data, state["type"])
        result = RowData.drop_nulls(data, rows, encoding)
        if state["dependence"] in ("window", "global"):
            self._record_fitted_rows(expression, node, result)
        return result.restrict(mask)

    def _learn_call(
        self, expression: Expression, node: ast.expr, function: RowFunction, inputs: list[Any]
    ) -> Any:
        """Fill the node's state. Returns the output, if that was computed for all of `inputs`."""
        key, is_sequential = calls.get_node_key(node), function.is_sequential
        is_infinite, is_outlier = np.zeros((2, len(inputs[0])), bool)
        for values in () if is_sequential else inputs:
            is_outlier |= self._find_outliers(values)
            if values.dtype.kind == "f" and values.ndim == 1:
                is_infinite |= np.abs(np.asarray(values, float)) >= MAX_LEARNABLE
        is_excluded = is_infinite | is_outlier
        if is_subset := is_excluded.any() and not is_excluded.all():
            inputs = [select_rows(values, ~is_excluded) for values in inputs]
        result = function.call(inputs)
        if (output := convert_result(result, len(inputs[0]))) is None:
            expression.state[key]["constant"] = result
            _warn_of_outliers(expression, is_outlier)
            return None
        learned = replay.classify_function(function, inputs, output[0])
        if not is_sequential and learned["dependence"] == "global":
            if function.has_labelled_constant:
                raise ValueError("a Series among its variables is not labelled by the data's rows")
            if replay.depends_on_order(function, inputs):
                expression.sequential_keys.append(key)
                raise SequentialCallFound
        expression.state[key].update(learned)
        if learned["dependence"] == "affine":
            _warn_of_outliers(expression, is_outlier)
        return None if is_subset else output

    def _call_by_group(self, function: RowFunction, inputs: list[Any]) -> tuple[Any, Any]:
        order = np.argsort(self._group_codes, kind="stable")
        boundaries = np.flatnonzero(np.diff(self._group_codes[order])) + 1
        outputs = [
            function.call_on_rows([select_rows(values, indices) for values in inputs])
            for indices in np.split(order, boundaries)
        ]
        parts = [data for data, _ in outputs]
        joined = pd.concat(parts) if parts[0].ndim == 1 else np.concatenate(parts)
        return select_rows(joined, np.argsort(order)), outputs[0][1]

    def _get_index(self) -> pd.Index:
        return pd.RangeIndex(len(self._table)) if self._table.index is None else self._table.index

    def _record_fitted_rows(self, expression: Expression, node: ast.expr, result: RowData) -> None:
        if self._is_fitting:
            columns = {name: self._columns[name] for name in find_columns(node)}
            expression.fitted_rows[calls.get_node_key(node)] = self._get_index(), columns, result

    def _replay_fitted_rows(self, expression: Expression, node: ast.expr) -> RowData | None:
        """The fit's results, if the rows are among the fitted ones."""
        record = None if self._is_fitting else expression.fitted_rows.get(calls.get_node_key(node))
        if record is None:
            return None
        index, columns, result = record
        positions = replay.find_fitted_rows(index, columns, self._get_index(), dict(self._columns))
        if positions is None:
            return None
        mask = result.mask[positions]
        indices = (np.cumsum(result.mask) - 1)[positions[mask]]
        return RowData(select_rows(result.data, indices), mask, result.encoding)


def _warn_of_outliers(expression: Expression, is_outlier: np.ndarray) -> None:
    if count := np.count_nonzero(is_outlier):
        warn(
            f"the constants of {expression.name}, which all groups share, were computed without "
            f"{count:,} extreme value(s) that would destroy the precision of the other rows"
        )


def _apply_by_row(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """`function(*arguments)`, in the rows where every argument has a value."""
    masks = [argument.mask for argument in arguments if isinstance(argument, RowData)]
    if not masks:
        return function(*arguments)
    mask = functools.reduce(lambda first, other: first if first is other else first & other, masks)
    if not (row_count := int(np.count_nonzero(mask))):
        return RowData(pd.Series(np.empty(0)), mask)
    result = function(*(x.restrict(mask).data if isinstance(x, RowData) else x for x in arguments))
    data, encoding = require_rows(result, row_count)
    return RowData.drop_nulls(data, mask, encoding)
