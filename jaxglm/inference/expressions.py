"""Linear combinations of coefficients, written as text."""

import ast
import re
from collections.abc import Sequence

import numpy as np

from jaxglm.validation.naming import build_unknown_name_error

_PLACEHOLDER = "_coefficient_"


def parse_contrasts(
    text: str | Sequence[str], names: Sequence[str] | None
) -> tuple[np.ndarray, np.ndarray]:
    """A and c of A coef = c, with a row for each comma-separated expression or equation.

    >>> names = ["diet[T.2]", "diet[T.3]", "age"]
    >>> parse_contrasts("diet[T.3] - diet[T.2], 2 * age = -1", names)
    (array([[-1.,  1.,  0.],
           [ 0.,  0.,  2.]]), array([ 0., -1.]))
    """
    if not names:
        raise ValueError(
            "a contrast given as a string needs column names; fit a data frame, or pass a vector"
        )
    text = text if isinstance(text, str) else ", ".join(text)
    # Column names are not Python, so each is replaced by a placeholder, the longest first.
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    code = re.sub(
        rf"`?(?<![\w.])({choices})(?![\w.\[(:])`?",
        lambda match: f"{_PLACEHOLDER}{list(names).index(match[1])}",
        text,
    )
    for token in re.findall(r"(?<![\w.])[^\W\d](?:[\w.:]|\[.*?\]|\(.*?\))*", code):
        if not re.fullmatch(rf"{_PLACEHOLDER}\d+", token):
            unknown_name = re.sub(
                rf"{_PLACEHOLDER}(\d+)", lambda match: names[int(match[1])], token
            )
            raise build_unknown_name_error(unknown_name, "the name of a coefficient", names)
    try:
        equations = [re.sub("=+", "-(", x, count=1) + ")" * ("=" in x) for x in code.split(",")]
        trees = [ast.parse(equation.strip(), mode="eval").body for equation in equations]
        rows = np.array([_evaluate_linear(tree, np.eye(len(names) + 1)) for tree in trees])
    except SyntaxError:
        raise ValueError(f"{text!r} is not a linear combination of coefficients") from None
    return rows[:, :-1] + 0.0, 0.0 - rows[:, -1]


def _evaluate_linear(node: ast.expr, identity: np.ndarray) -> np.ndarray:
    """The multiple of each coefficient, and last the constant."""
    match node:
        case ast.Name(name):
            return identity[int(name.removeprefix(_PLACEHOLDER))]
        case ast.Constant(int(value) | float(value)):
            return value * identity[-1]
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return _evaluate_linear(operand, identity) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left, operator, right):
            a, b = _evaluate_linear(left, identity), _evaluate_linear(right, identity)
            match operator:
                case ast.Add():
                    return a + b
                case ast.Sub():
                    return a - b
                case ast.Mult() if not (a[:-1].any() and b[:-1].any()):
                    return a * b[-1] if a[:-1].any() else a[-1] * b
                case ast.Div() if b[-1] and not b[:-1].any():
                    return a / b[-1]
    raise SyntaxError
