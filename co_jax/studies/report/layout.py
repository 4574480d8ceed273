"""A table as text in cells, and its forms for a terminal and Markdown."""

import re
import textwrap
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tabulate import tabulate

MISSING = "–"


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # Those that a paper would print have these too.
    spans: Sequence[tuple[str, int]] = ()  # a heading over so many columns, from the left
    bold: Collection[tuple[int, int]] = ()  # rows and columns
    caption: str = ""
    label: str = ""
    names: int = 1  # the columns that say what a row is

    @property
    def headings(self) -> list[str]:
        """Over each column."""
        return [title for title, count in self.spans for _ in range(count)] or [""] * len(
            self.header
        )

    @property
    def flat_header(self) -> list[str]:
        pairs = zip(self.headings, self.header, strict=True)
        return [f"{name} ({heading})" if heading else name for heading, name in pairs]


class Sheet(NamedTuple):
    """All that is said of a study in words and numbers."""

    tables: Sequence[Table]
    warnings: Sequence[str]  # to be read before the numbers
    notes: Sequence[str]
    printed: Sequence[Table] = ()  # for a paper


def one_line(text: str) -> str:
    return " ".join(text.split())


def to_text(sheet: Sheet) -> str:
    def wrapped(text: str) -> str:
        return textwrap.fill(text, 100, subsequent_indent="  ", break_long_words=False)

    blocks = []
    for table in [*sheet.tables, *sheet.printed]:
        firsts = [text for title, count in table.spans for text in [title, *[""] * (count - 1)]]
        header = list(map(one_line, table.header))
        header = [f"{one_line(a)}\n{b}" for a, b in zip(firsts, header, strict=False)] or header
        body = _laid_out(table, header, "simple", one_line, "{} *")
        title = table.title + "; * marks the best" * bool(table.bold)
        blocks.append(f"{title}\n{body}")
    return "\n\n".join([*blocks, "\n".join(map(wrapped, [*sheet.warnings, *sheet.notes]))]) + "\n"


def to_markdown(sheet: Sheet) -> str:
    def escape(text: str) -> str:
        # An underscore inside a word is no markup.
        return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))

    blocks: list[str] = []
    for table in [*sheet.tables, *sheet.printed]:
        heading = f"{'###' if blocks else '##'} {escape(table.title)}"
        body = _laid_out(table, list(map(escape, table.flat_header)), "github", escape, "**{}**")
        blocks += filter(None, [heading, escape(table.caption), body])
    notes = [f"- **{escape(text)}**" for text in sheet.warnings]
    notes += [f"- {escape(text)}" for text in sheet.notes]
    return "\n\n".join([*blocks, "\n".join(notes)]) + "\n"


def _laid_out(
    table: Table, header: Sequence[str], style: str, escape: Callable[[str], str], bold: str
) -> str:
    rows = [
        [
            (bold if (r, c) in table.bold else "{}").format(escape(cell))
            for c, cell in enumerate(row)
        ]
        for r, row in enumerate(table.rows)
    ]
    return tabulate(rows, header, style, disable_numparse=True)
