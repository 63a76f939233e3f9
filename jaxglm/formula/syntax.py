"""From the text of a formula to its terms.

Formulaic does the algebra of terms. It sees identifiers only: quoted names and Python expressions
are replaced by aliases first, and `^`, `&` and `|` in an expression get R's meaning and precedence.
"""

import ast
import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.algos.tokenize import tokenize
from formulaic.parser.types import ASTNode, Token

from jaxglm.formula.aliases import (
    ALIAS_PATTERN,
    decode_alias,
    encode_alias,
    format_source,
    quote_name,
    unquote_name,
)
from jaxglm.formula.r_equivalents import suggest_equivalent

_LEXEME = re.compile(
    r"""(?P<string>[rRbBuUfF]{0,2}(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'))"""
    r"|`(?P<quoted>[^`]*)`|(?P<word>\w+)|\^"
)
_ABSORBED_COLUMN = re.compile(r"(?!\d)([\w.]+)|(?:C|factor|as\.factor)\(\s*([\w.]+)\s*\)")
_PARSER = DefaultFormulaParser()
_ARITHMETIC_HINT = "put arithmetic inside I()"
_BACKTICK_HINT = "a column whose name is a number needs backticks, as in `2`"


class Factor(NamedTuple):
    name: str
    # A Python expression, which may contain aliases.
    source: str


class Term(NamedTuple):
    """`scale` times the product of the factors. The intercept has no factors."""

    name: str
    factors: tuple[Factor, ...]
    scale: float


class ParsedFormula(NamedTuple):
    responses: tuple[Factor, ...]
    terms: tuple[Term, ...]
    offsets: tuple[Factor, ...]
    # Names that occur only after a minus sign.
    removed_names: tuple[str, ...]


@functools.lru_cache(maxsize=256)
def parse_formula(formula: str, available: tuple[str, ...]) -> ParsedFormula:
    """`available` are the columns that a dot stands for, unless the response uses them."""
    try:
        left, right = _split_sides(_LEXEME.sub(_replace_lexeme, formula))
        responses = _parse_left(left)
        used = {name for factor in responses for name in _find_names(factor.source)}
        dot_columns = [quote_name(name) for name in available if name not in used]
        parsed = ParsedFormula(responses, *_parse_right(right, dot_columns))
    except (FormulaicError, SyntaxError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else str(error).partition("\n")[0]
        hint = f"; {_BACKTICK_HINT}" if any(name.isdigit() for name in available) else ""
        if "Unknown operator" in reason:
            hint += "; put arithmetic and comparisons inside I()"
        detail = format_source(reason).rstrip(".") + (suggest_equivalent(formula) or hint)
        raise ValueError(f"cannot evaluate the formula {formula!r}: {detail}") from None
    for term in parsed.terms:
        if len(responses) == 1 and term.factors == responses:
            raise ValueError(f"the response {term.name} is also a term on the right side of ~")
    return parsed


def split_absorbed(formula: str) -> tuple[str, tuple[tuple[str, ...], ...]]:
    """The formula before any `|`, then with an intercept; and each absorbed factor's columns."""
    if not isinstance(formula, str):
        return formula, ()
    # Quoted text is blanked out, so that positions stay those of the formula.
    text = _LEXEME.sub(lambda match: "_" * len(match[0]), formula)
    index = _find_operator(text, "|", _find_operator(text, "~") + 1)
    if index < 0:
        return formula, ()
    regressors = formula[:index].rstrip()
    terms: dict[frozenset[str], tuple[str, ...]] = {}
    for term in _LEXEME.sub(_replace_lexeme, formula[index + 1 :]).split("+"):
        matches = [_ABSORBED_COLUMN.fullmatch(x.strip()) for x in re.split(r"\*\*|:", term)]
        if not all(matches):
            raise ValueError(
                f"cannot absorb {format_source(term.strip())!r} in {formula!r}: after one |, list "
                "columns joined by +, or by ^ for their combinations, as in firm + region^year"
            )
        names = tuple(dict.fromkeys(unquote_name(x[1] or x[2]) for x in matches if x))
        terms.setdefault(frozenset(names), names)
    may_lack_intercept = re.search(r"[~+]\s*0|-\s*1|^\s*0|~$", regressors)
    return regressors + " + 1" * bool(may_lack_intercept), tuple(terms.values())


def get_dotted_name(node: ast.AST) -> str | None:
    """`a.b.c` as text, since that may be the name of a column."""
    if isinstance(node, ast.Name):
        return unquote_name(node.id)
    if isinstance(node, ast.Attribute) and (prefix := get_dotted_name(node.value)):
        return f"{prefix}.{unquote_name(node.attr)}"
    return None


def _find_names(source: str) -> Iterator[str | None]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and get_dotted_name(node.func) == "Q" and node.args:
            yield str(getattr(node.args[0], "value", None))
        yield get_dotted_name(node)


def _replace_lexeme(match: re.Match[str]) -> str:
    if match["string"]:
        return encode_alias("string", match["string"])
    if match["quoted"] is not None:
        return quote_name(match["quoted"])
    if word := match["word"]:
        return word if word.isascii() else quote_name(word)
    return "**"


def _find_operator(text: str, symbol: str, start: int = 0) -> int:
    """The index of the first `symbol` from `start` that is outside all brackets, or -1."""
    depth = 0
    for index, character in enumerate(text[start:], start):
        depth += (character in "([{") - (character in ")]}")
        if character == symbol and not depth:
            return index
    return -1


def _split_sides(text: str) -> tuple[str, str]:
    index = _find_operator(text, "~")
    return text[: max(index, 0)].strip(), text[index + 1 :]


class _ElementwiseLogic(ast.NodeTransformer):
    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        operator = ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr()
        operands = map(self.visit, node.values)
        return functools.reduce(lambda left, right: ast.BinOp(left, operator, right), operands)


def _normalize_code(code: str) -> str:
    """Canonical source in which, as in R, `&` and `|` bind less tightly than comparisons."""

    def restore_strings(text: str) -> str:
        return ALIAS_PATTERN.sub(lambda match: decode_alias(match[0], "string") or match[0], text)

    code = " ".join(code.split())
    if re.search(r"\b(and|or)\b", code):
        return ast.unparse(ast.parse(restore_strings(code), mode="eval"))
    code = restore_strings(code.replace("&", " and ").replace("|", " or "))
    return ast.unparse(_ElementwiseLogic().visit(ast.parse(code, mode="eval")))


def _tokenize(text: str) -> list[Token]:
    """Formulaic's tokens, except that a chain such as `x.rolling(3).mean()` is one token."""
    tokens: list[Token] = []
    for token in tokenize(text):
        if tokens and tokens[-1].kind is Token.Kind.PYTHON and re.match(r"\.[^\W\d]", token.token):
            tokens[-1].token += token.token
        else:
            tokens.append(token)
    return tokens


def _format_token(token: Token) -> str:
    if token.kind is Token.Kind.PYTHON:
        code = _normalize_code(token.token)
        return code if code.isidentifier() else encode_alias("code", code)
    if token.kind is Token.Kind.NAME:
        if decode_alias(token.token, "string"):
            raise SyntaxError(f"{token.token} is a string; quote a column's name with backticks")
        return quote_name(token.token)
    return "%in%" if token.token == "in" else token.token


def _make_factor(identifier: str) -> Factor:
    if code := decode_alias(identifier, "code"):
        return Factor(format_source(code), code)
    return Factor(unquote_name(identifier), identifier)


def _get_arguments(factor: Factor, function_name: str) -> list[Factor] | None:
    """The arguments, if the factor is a call of R's function of that name."""
    if not factor.source.startswith(f"{function_name}("):
        return None
    call = ast.parse(factor.source, mode="eval").body
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        return None
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return [Factor(format_source(node), ast.unparse(node)) for node in arguments]


def _parse_left(text: str) -> tuple[Factor, ...]:
    """`a + b` is two columns. Any other operator is arithmetic, as in R."""
    if text.isdigit():
        raise ValueError(f"the response {text} is a number; {_BACKTICK_HINT}")
    tokens = [token for token in _tokenize(text) if token.token not in ("+", "(", ")")]
    if any(token.token == ":" for token in tokens):
        raise ValueError("the response cannot be an interaction; wrap arithmetic in I()")
    if all(token.kind in (Token.Kind.NAME, Token.Kind.PYTHON) for token in tokens):
        if len(tokens) > text.count("+") + 1:
            raise SyntaxError(f"the response {text} lacks an operator or backticks")
        factors = [_make_factor(_format_token(token)) for token in tokens]
    else:
        factors = [_make_factor(encode_alias("code", _normalize_code(text)))]
    return tuple(
        column for factor in factors for column in _get_arguments(factor, "cbind") or [factor]
    )


def _parse_right(
    text: str, dot_columns: list[str]
) -> tuple[tuple[Term, ...], tuple[Factor, ...], tuple[str, ...]]:
    tokens = _tokenize(text)
    if any("|" in token.token for token in tokens if token.kind is Token.Kind.OPERATOR):
        raise ValueError(
            "there are no random effects, and only the main formula of glm takes |: write "
            '"y ~ x | firm" to absorb a factor, or use by= for a model per group'
        )
    identifiers = list(map(_format_token, tokens))
    context: dict[str, Any] = {"__formulaic_variables_available__": dot_columns}
    parsed_tokens = _PARSER.get_tokens_from_formula("~ " + " ".join(identifiers), context=context)
    tree = _PARSER.get_ast_from_tokens(parsed_tokens, context=context)
    _check_operators(tree, context)

    terms, offsets = [], []
    parsed_terms = _PARSER.get_terms_from_ast(tree, context=context).root
    for term in sorted(parsed_terms, key=lambda term: term.degree):
        literals = [x.expr for x in term.factors if x.eval_method is x.EvalMethod.LITERAL]
        factors = tuple(_make_factor(x.expr) for x in term.factors if x.expr not in literals)
        name = ":".join(_make_factor(factor.expr).name for factor in term.factors)
        arguments = [inner for x in factors if (inner := _get_arguments(x, "offset")) is not None]
        if not arguments:
            terms.append(Term(name, factors, math.prod(map(float, literals))))
        elif len(term.factors) > 1:
            raise ValueError(f"offset() cannot be part of an interaction, as in {name}")
        elif len(arguments[0]) != 1:
            raise ValueError(f"{name} must have one argument")
        else:
            offsets.append(Factor(name, arguments[0][0].source))

    remaining = {factor.expr for term in parsed_terms for factor in term.factors}
    removed_names = [
        unquote_name(identifier)
        for token, identifier in zip(tokens, identifiers, strict=True)
        if token.kind is Token.Kind.NAME and identifier not in remaining
    ]
    return tuple(terms), tuple(offsets), tuple(removed_names)


def _check_operators(tree: Any, context: dict[str, Any]) -> None:
    """Refuse what reads as arithmetic but is discarded by the algebra of terms."""
    nodes = [tree] if isinstance(tree, ASTNode) else []
    for node in nodes:
        nodes += [argument for argument in node.args if isinstance(argument, ASTNode)]
    for node in reversed(nodes):
        arguments, symbol = list(node.args), node.operator.symbol
        if symbol == "-" and isinstance(last := arguments[-1], Token):
            if (text := format_source(last.token)).startswith("offset("):
                raise ValueError(f"{text} cannot be subtracted; put the minus sign inside offset()")
            if last.kind is Token.Kind.VALUE and text not in ("0", "1"):
                raise ValueError(f"{text} is not a term that - can remove; {_ARITHMETIC_HINT}")
        if symbol not in ("**", "*", ":", "/"):
            continue
        left, right = (list(argument.to_terms(context=context)) for argument in arguments)
        if not left or (isinstance(arguments[0], ASTNode) and arguments[0].operator.symbol == "."):
            continue
        base, other = (format_source(" + ".join(map(str, terms))) for terms in (left, right))
        left_sets, right_sets = _get_factor_sets(left), _get_factor_sets(right)
        if symbol == "**":
            if other != "1" and all(a | b in left_sets for a in left_sets for b in left_sets):
                is_single = len(left) == 1 and ":" not in base
                power = f"I({base} ** {other})" if is_single else "I()"
                base = base if len(left) == 1 else f"({base})"
                raise ValueError(
                    f"{base}**{other} is not a power: outside I(), ** and ^ form interactions, so "
                    f"the term would reduce to {base}. Write {power} for the power"
                )
        elif symbol == "/" and not (left_sets and right_sets - left_sets):
            raise ValueError(f"{base}/{other} is not a ratio, since / nests; {_ARITHMETIC_HINT}")
        elif len(left) == len(right) == 1 and set(left[0].factors) & set(right[0].factors):
            raise ValueError(
                f"{base}{symbol}{other} repeats a factor, which an interaction includes only once. "
                f"Write I({base.replace(':', ' * ')} * {other.replace(':', ' * ')}) for the product"
            )


def _get_factor_sets(terms: list[Any]) -> set[frozenset[str]]:
    """The non-constant factors of each formulaic term that has any."""
    factors = (
        [x for x in term.factors if x.eval_method is not x.EvalMethod.LITERAL] for term in terms
    )
    return {frozenset(x.expr for x in entries) for entries in factors if entries}
