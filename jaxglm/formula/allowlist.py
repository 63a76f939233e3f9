"""What the expressions of a saved formula may contain.

A file is untrusted, so its expressions are checked when it is loaded, and when it is saved so that
it will load. Nothing that is allowed reads or writes a file, imports, or looks up a name by text.
"""

import ast
from collections.abc import Container, Mapping

import numpy as np

from jaxglm.formula.aliases import decode_alias, format_source
from jaxglm.formula.transforms import TRANSFORMS

_NODE_TYPES = (
    ast.Constant, ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.Subscript, ast.Slice,
    ast.List, ast.Tuple, ast.Set, ast.Dict, ast.operator, ast.unaryop, ast.cmpop, ast.Load,
)  # fmt: skip
_BUILTIN_NAMES = "abs bool float int len list max min pow range round str sum"
_NUMPY_NAMES = """mean median std var min max sum quantile percentile nanmean nanmedian nanstd
    nanmin nanmax where select clip round digitize interp isin nan_to_num column_stack float64
    int64"""
_PANDAS_NAMES = "cut isna notna isnull notnull to_datetime to_numeric Timestamp Timedelta"
_CONTRAST_NAMES = "treatment SAS sum helmert diff poly custom"
# Of columns and constants.
_ATTRIBUTE_NAMES = """mean median std var min max sum quantile abs round clip astype between isin
    map replace where mask fillna isna notna isnull notnull eq ne lt le gt ge add sub mul div pow
    values to_numpy iloc loc shift diff pct_change rolling ffill bfill cat codes str lower upper
    title strip lstrip rstrip len slice contains startswith endswith split dt year quarter month
    day hour minute second dayofweek day_of_week weekday dayofyear day_of_year days total_seconds
    date day_name month_name"""

BUILTINS = frozenset(_BUILTIN_NAMES.split())
MODULES = "numpy", "pandas"
_ATTRIBUTES = frozenset(_ATTRIBUTE_NAMES.split())
_UFUNCS = {name for name, value in vars(np).items() if isinstance(value, np.ufunc)}
_MEMBERS = {
    "numpy": {*_UFUNCS, *_NUMPY_NAMES.split()},
    "pandas": {*_PANDAS_NAMES.split()},
    "contr": {*_CONTRAST_NAMES.split()},
}
# Arguments that select a function by its name, or overwrite an array.
_DENIED_KEYWORDS = None, "engine", "win_type", "out", "inplace"


class NotAllowedError(ValueError):
    """Its message is the part of the expression that is not allowed."""


def find_external_names(
    tree: ast.expr, constants: Container[str], modules: Mapping[str, str]
) -> list[str]:
    """The dotted names that `context` must supply. `modules` maps a name to one of `MODULES`."""
    names: list[str] = []

    def check_name(node: ast.AST, root: str, attributes: list[str]) -> None:
        transform = decode_alias(root, "transform")
        owner = {"np": "numpy", "contr": "contr"}.get(transform or "") or modules.get(root)
        if owner:
            is_allowed = len(attributes) == 1 and attributes[0] in _MEMBERS[owner]
        elif transform is not None:
            is_allowed = transform in TRANSFORMS and not attributes
        elif root in constants or decode_alias(root, "column") is not None:
            is_allowed = _ATTRIBUTES.issuperset(attributes)
        else:
            # Only the whole name is looked up, so the file cannot choose an object's attribute.
            is_allowed = not any(part.startswith("__") for part in (root, *attributes))
            names.append(".".join([root, *attributes]))
        if not is_allowed:
            raise NotAllowedError(format_source(node))

    def check_node(node: ast.AST) -> None:
        base: ast.AST = node
        attributes: list[str] = []
        while isinstance(base, ast.Attribute):
            attributes.insert(0, base.attr)
            base = base.value
        if isinstance(base, ast.Name):
            return check_name(node, base.id, attributes)
        is_allowed = isinstance(base, _NODE_TYPES) and _ATTRIBUTES.issuperset(attributes)
        if isinstance(base, ast.keyword):
            is_allowed = base.arg not in _DENIED_KEYWORDS
        elif isinstance(base, ast.Call) and len(base.args) > 3:
            # The fourth argument of `rolling` is `win_type`.
            is_allowed &= getattr(base.func, "attr", None) != "rolling"
        if not is_allowed:
            raise NotAllowedError(format_source(node))
        for child in ast.iter_child_nodes(base):
            check_node(child)

    check_node(tree)
    return list(dict.fromkeys(names))
