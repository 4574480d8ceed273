"""A study's tables as LaTeX floats, none of them taller or wider than a page."""

import itertools
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from co_jax.studies.catalogue import STUDIES
from co_jax.studies.report.layout import Sheet, Table, one_line

ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "]": "{]}", "*": "{*}", "–": "--"},
    **{"±": r"$\pm$", "≤": r"$\leq$", "≥": r"$\geq$", "∞": r"$\infty$"},
    **{
        "−": "$-$",
        "†": r"$^\dagger$",
        "‡": r"$^\ddagger$",
        "×": r"$\times$",
        "→": r"$\rightarrow$",
    },
    **{"ℓ": r"$\ell$", "ϵ": r"$\epsilon$", "≈": r"$\approx$", "∇": r"$\nabla$", "′": "$'$"},
    **{mark: f"$_{digit}$" for digit, mark in enumerate("₀₁₂₃₄₅₆₇₈₉")},
    **{mark: f"$^{digit}$" for digit, mark in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    # By their Unicode names, which spell lambda without its b. Other capitals look Latin.
    **{
        letter: f"$\\{name.title() if letter.isupper() else name}$"
        for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
        for name in [unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")]
    },
}
RESIZE = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
# At \scriptsize, with room to spare on the article class's page.
FLOAT_LINES, NOTE_CHARACTERS, CELL_CHARACTERS = 60, 80, 40
PRINTED_LINES, NARROW_COLUMNS = 36, 6  # at \small; a wider table spans both columns of a page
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


def all_latex(sheets: Sequence[Sheet]) -> str:
    """LaTeX holds back only so many floats, so each study begins a page."""
    return "\\clearpage\n".join(printed_latex(sheet) + to_latex(sheet) for sheet in sheets)


def printed_latex(sheet: Sheet) -> str:
    """Floats with a caption and a label each, which a paper can take as they are."""
    return "".join(map(_printed, sheet.printed))


def _printed(table: Table) -> str:
    kind = "table*" if len(table.header) > NARROW_COLUMNS else "table"
    rows = [
        Block(
            " & ".join(
                _figure(text, (r, c) in table.bold) if c >= table.names else _escape(text)
                for c, text in enumerate(row)
            )
            + r" \\",
            1,
        )
        for r, row in enumerate(table.rows)
    ]
    ends = itertools.accumulate(count for _, count in table.spans)
    rules = [
        rf"\cmidrule(lr){{{end - count + 1}-{end}}}"
        for (title, count), end in zip(table.spans, ends, strict=True)
        if title
    ]
    spans = [rf"\multicolumn{{{count}}}{{c}}{{{_escape(title)}}}" for title, count in table.spans]
    columns = "l" * table.names + "c" * (len(table.header) - table.names)
    caption = _escape(_caption(table.caption)) + " The best is in bold." * bool(table.bold)
    label = re.sub(r"[^A-Za-z0-9_-]", lambda found: f"u{ord(found[0]):x}", table.label)
    lines = []
    for index, page in enumerate(_packed(rows, PRINTED_LINES)):
        lines += [
            rf"\begin{{{kind}}}",
            PREAMBLE[-1],
            rf"\caption{{{caption}}}\label{{tab:{label}}}"
            if not index
            else rf"Table~\ref{{tab:{label}}}, continued\par",
            r"\smallskip\centering\small\setlength{\tabcolsep}{4pt}",
            RESIZE,
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
        ]
        lines += [
            " & ".join(spans) + r" \\",
            "".join(rules),
            _row(table.header).source,
            r"\midrule",
        ]
        lines += [
            *(row.source for row in page),
            r"\bottomrule",
            r"\end{tabular}}",
            rf"\end{{{kind}}}",
        ]
    return "\n".join(lines) + "\n"


def _figure(text: str, is_bold: bool) -> str:
    """With its deviation or interval smaller."""
    mean, space, rest = text.partition(" ")
    shown = rf"\textbf{{{_escape(mean)}}}" if is_bold else _escape(mean)
    return shown + rf"\,{{\scriptsize {_escape(rest.replace('± ', '±'))}}}" * bool(space)


def _escape(text: str) -> str:
    return "".join(ESCAPES.get(character, character) for character in one_line(text)).replace(
        r"L$\infty$", r"L$_\infty$"
    )


def _caption(title: str) -> str:
    """LaTeX puts a number of its own in front."""
    for study in STUDIES.values():
        if (found := re.match(r"(Table \d+): (.*)", study.title)) and title.startswith(study.title):
            title = (
                f"{found[2]}, after Kang and Moosavi-Dezfooli's {found[1]}{title[found.end() :]}"
            )
    return title[0].upper() + title[1:]


def _tabulars(table: Table, *, titled: bool) -> Iterator[Block]:
    for rows in _packed(map(_row, table.rows), FLOAT_LINES - HEADING_LINES):
        lines = [
            *([rf"{_escape(table.title)}\par"] if titled else []),
            RESIZE,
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
