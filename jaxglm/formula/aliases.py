"""Python identifiers that stand for arbitrary text in the source of an expression.

An alias is the hexadecimal encoding of its text, so two texts never share one.
"""

import ast
import keyword
import re
import unicodedata
from typing import Literal

# "quoted" is a name that is not an identifier, "string" a literal and "code" a whole expression.
# The others are names that `scope.py` has resolved.
AliasKind = Literal["quoted", "string", "code", "column", "constant", "transform"]

ALIAS_PATTERN = re.compile(r"_(quoted|string|code|column|constant|transform)_([0-9a-f]*)_")


def encode_alias(kind: AliasKind, text: str) -> str:
    return f"_{kind}_{text.encode().hex()}_"


def decode_alias(identifier: str, kind: AliasKind | None = None) -> str | None:
    """The text of an alias, or None if `identifier` is not an alias of this kind."""
    match = ALIAS_PATTERN.fullmatch(identifier)
    return bytes.fromhex(match[2]).decode() if match and kind in (None, match[1]) else None


def quote_name(name: str) -> str:
    """`name` itself if Python's parser preserves it, or else an alias."""
    is_preserved = name.isidentifier() and unicodedata.is_normalized("NFKC", name)
    return name if is_preserved and not keyword.iskeyword(name) else encode_alias("quoted", name)


def unquote_name(identifier: str) -> str:
    name = decode_alias(identifier, "quoted")
    return identifier if name is None else name


def format_source(source: str | ast.AST) -> str:
    """Source as a user would write it: no aliases, and backticks where they are needed."""

    def format_alias(match: re.Match[str]) -> str:
        text = bytes.fromhex(match[2]).decode()
        if match[1] in ("quoted", "column"):
            return text if text.isidentifier() and not keyword.iskeyword(text) else f"`{text}`"
        return format_source(text) if match[1] == "code" else text

    text = source if isinstance(source, str) else ast.unparse(source)
    return ALIAS_PATTERN.sub(format_alias, text)
