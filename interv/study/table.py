"""A table of estimates, and how it is written."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from interv.study.resampling import Estimate

NUMBER, PERCENT, WHOLE = "{:.2f}", "{:.1%}", "{:,.0f}"


@dataclass(frozen=True, repr=False)
class Table:
    title: str
    note: str
    columns: dict[str, str]  # by name, the format of its numbers
    rows: dict[str, dict[str, Estimate]]

    def __repr__(self) -> str:
        """As Markdown."""
        header = ["", *self.columns]
        body = [[name, *(_cell(row[c], form) for c, form in self.columns.items())] for name, row in self.rows.items()]
        header, *body = ([_plain(cell) for cell in line] for line in (header, *body))
        widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
        lines = [header, ["-" * width for width in widths], *body]
        table = "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
        return f"## {_plain(self.title)}\n\n{table}\n\n{self.note}"

    def _repr_markdown_(self) -> str:
        return repr(self)


def _cell(estimate: Estimate, form: str) -> str:
    def number(value: float) -> str:
        return re.sub(r"^-(?=[0.]*%?$)", "", form.format(value))  # no minus sign on a zero

    if estimate.value is None:
        return "undefined"
    if estimate.interval is None:
        return number(estimate.value)
    return f"{number(estimate.value)} ({number(estimate.interval[0])} to {number(estimate.interval[1])})"


def _plain(text: str) -> str:
    """Users' names for tasks must not be read as markup. An underscore inside a word is none."""
    return re.sub(r"([\\`*|<>\[\]&$~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> object:
        if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
            return f"'{value}"  # a spreadsheet would run it
        return f"{value:.6g}" if isinstance(value, float) else value

    # The writer quotes only the line breaks that its own rows end in, and a bare one would begin a new cell.
    csv.writer(text := io.StringIO(), lineterminator="\r\n").writerows(map(cell, row) for row in rows)
    return text.getvalue()


def long_form(tables: Iterable[Table]) -> str:
    lines: list[Sequence[object]] = [("table", "row", "column", "value", "low", "high", "episodes")]
    lines += [
        (table.title, name, column, each.value, *(each.interval or (None, None)), each.episodes)
        for table in tables
        for name, row in table.rows.items()
        for column, each in row.items()
    ]
    return as_csv(lines)
