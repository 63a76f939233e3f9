"""Lines and a table, laid out for a terminal and for a notebook."""

import html
from collections.abc import Sequence
from typing import Self


class Report(str):
    """Text that shows as it prints, and as HTML in a notebook."""

    html: str

    @classmethod
    def of(
        cls, header: Sequence[str], table: Sequence[Sequence[str]], footer: Sequence[str]
    ) -> Self:
        """The table's first row is its header, and its first column holds names."""
        blocks = ["\n".join(header), _format_text_table(table), "\n".join(footer)]
        report = cls("\n\n".join(filter(None, blocks)))
        parts = _format_paragraph(header), _format_html_table(table), _format_paragraph(footer)
        report.html = f"<div>{''.join(parts)}</div>"
        return report

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def _format_text_table(table: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = (
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table
    )
    return "\n".join(line.rstrip() for line in lines)


def _escape_html(text: str) -> str:
    # A notebook would typeset whatever lies between two dollar signs.
    return html.escape(text).replace("$", "<span>$</span>")


def _format_paragraph(lines: Sequence[str]) -> str:
    return f"<p>{'<br>'.join(map(_escape_html, lines))}</p>"


def _format_html_table(table: Sequence[Sequence[str]]) -> str:
    def format_row(cells: Sequence[str], tag: str) -> str:
        name = f'<th style="text-align:left">{_escape_html(cells[0])}</th>'
        values = (
            f'<{tag} style="text-align:right">{_escape_html(cell)}</{tag}>' for cell in cells[1:]
        )
        return f"<tr>{name}{''.join(values)}</tr>"

    body = "".join(format_row(cells, "td") for cells in table[1:])
    return f"<table><thead>{format_row(table[0], 'th')}</thead><tbody>{body}</tbody></table>"
