"""A study's tables as LaTeX floats, none of them taller or wider than a page."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from co_jax.studies.report.tables import Sheet, Table, one_line

ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "]": "{]}", "*": "{*}", "–": "--"},
    **{"±": r"$\pm$", "≤": r"$\leq$", "≥": r"$\geq$", "∞": r"$\infty$", "²": "$^2$"},
    **{"ε": r"$\epsilon$", "α": r"$\alpha$", "λ": r"$\lambda$", "δ": r"$\delta$"},
}
# At \scriptsize, with room to spare on the article class's page.
FLOAT_LINES, NOTE_CHARACTERS, CELL_CHARACTERS = 60, 80, 40
HEADING_LINES = 5  # a table's title, header and rules
PREAMBLE = (
    r"\scriptsize\setlength{\tabcolsep}{3pt}\raggedright",
    r"\providecommand{\resizebox}[3]{#3}% graphicx's shrinks a wide table to fit",
)


class Block(NamedTuple):
    source: str
    lines: int  # on the page


def to_latex(sheet: Sheet) -> str:
    first, *others = sheet.tables
    blocks = list(_tabulars(first, titled=False))
    blocks += [block for table in others for block in _tabulars(table, titled=True)]
    for note in [*sheet.warnings, *sheet.notes]:
        blocks.append(Block(rf"{_escape(note)}\par", len(textwrap.wrap(note, NOTE_CHARACTERS))))
    title, lines = _escape(_caption(first.title)), []
    for index, page in enumerate(_packed(blocks, FLOAT_LINES)):
        heading = rf"{title}, continued\par\medskip" if index else rf"\caption{{{title}}}"
        sources = [block.source for block in page]
        lines += [r"\begin{table}", *PREAMBLE, heading, *sources, r"\end{table}"]
    return "\n".join(lines) + "\n"


def _escape(text: str) -> str:
    return "".join(ESCAPES.get(character, character) for character in one_line(text))


def _caption(title: str) -> str:
    """LaTeX puts a number of its own in front."""
    title = re.sub(r"^(Table \d+): (.*)", r"\2, after Kang and Moosavi-Dezfooli's \1", title)
    return title[0].upper() + title[1:]


def _tabulars(table: Table, *, titled: bool) -> Iterator[Block]:
    for rows in _packed(map(_row, table.rows), FLOAT_LINES - HEADING_LINES):
        lines = [
            *([rf"{_escape(table.title)}\par"] if titled else []),
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{'l' * len(table.header)}}}",
            *(r"\toprule", _row(table.header).source, r"\midrule"),
            *(row.source for row in rows),
            *(r"\bottomrule", r"\end{tabular}}\par\medskip"),
        ]
        yield Block("\n".join(lines), HEADING_LINES + sum(row.lines for row in rows))


def _row(texts: Sequence[str]) -> Block:
    cells = [_cell(text) for text in texts]
    return Block(" & ".join(cell.source for cell in cells) + r" \\", max(c.lines for c in cells))


def _cell(text: str) -> Block:
    """A long list gets a line for each item."""
    if len(text) <= CELL_CHARACTERS:
        return Block(_escape(text), 1)
    items = [_escape(item) for item in text.split(", ")]
    stacked = r",\\".join(items)
    return Block(rf"\begin{{tabular}}[t]{{@{{}}l@{{}}}}{stacked}\end{{tabular}}", len(items))


def _packed(blocks: Iterable[Block], most_lines: int) -> list[list[Block]]:
    pages: list[list[Block]] = []
    for block in blocks:
        if not pages or sum(each.lines for each in pages[-1]) + block.lines > most_lines:
            pages.append([])
        pages[-1].append(block)
    return pages
