"""Rows as Markdown, LaTeX or CSV. A user's text is escaped, so that it stays text in each format."""

import csv
import io
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import common

Row = dict[str, Any]  # a cell is text, a number, or a dict with "mean" and with "ci95", "sd" or both
LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"±": r"$\pm$", "Δ": r"$\Delta$", "[": "{[}", "*": "{*}", "-": "-{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"|": r"\textbar{}", "<": r"\textless{}", ">": r"\textgreater{}"},
}


class Verbatim(str):
    """Markup that the user declared as such, and that is not escaped."""


def format_cell(value: Any) -> str:
    if isinstance(value, dict):
        text = f"{round(value['mean'], 1) + 0:.1f}"  # adding 0 turns -0.0 into 0.0
        if "ci95" in value:
            text += f" ± {value['ci95']:.1f}"
        if "sd" in value:
            text += f" (sd {value['sd']:.1f})" if "ci95" in value else f" ± {value['sd']:.1f}"
        return text
    if isinstance(value, float):
        return f"{value:.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def format_cells(rows: Sequence[Row], escape: Callable[[str], str], bold_template: str) -> list[list[str]]:
    """The header, and then the cells of each row, as single-line text. A cell with a true "best" is set in bold."""

    def format_text(value: Any) -> str:
        text = " ".join(format_cell(value).split())
        text = text if isinstance(value, Verbatim) else escape(text)
        return bold_template.format(text) if isinstance(value, dict) and value.get("best") else text

    columns = list(dict.fromkeys(name for row in rows for name in row))
    return [list(map(format_text, columns)), *([format_text(row.get(name)) for name in columns] for row in rows)]


def escape_markdown(text: str) -> str:
    """An underscore inside a word has no meaning in Markdown, so it is not escaped."""
    return re.sub(r"[\\|$*`<>\[\]&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def format_markdown(rows: Sequence[Row]) -> str:
    header, *lines = format_cells(rows, escape_markdown, "**{}**")
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def escape_latex(text: str) -> str:
    """A hyphen keeps its {} only before another one, with which it would form a dash."""
    return re.sub(r"-\{\}(?!-)", "-", text.translate(str.maketrans(LATEX_ESCAPES)))


def format_latex(rows: Sequence[Row], rules: Sequence[str] = (r"\hline", r"\hline", r"\hline")) -> str:
    """A tabular with the top, middle and bottom `rules`. The default needs no package."""
    cells = format_cells(rows, escape_latex, r"\textbf{{{}}}")
    header, *lines = (" & ".join(line) + r" \\" for line in cells)
    begin = f"\\begin{{tabular}}{{{'l' * len(cells[0])}}}"
    return "\n".join([begin, rules[0], header, rules[1], *lines, rules[2], r"\end{tabular}"])


def escape_spreadsheet(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from reading a name as a formula, a number or a date."""
    return f"'{text}" if re.match(r"\s*[=+@-]|[\d\s.,:/eE%+-]+$", text) else text


def format_csv(rows: Sequence[Row]) -> str:
    """CSV with a separate column for each number of a cell."""
    flat_rows = []
    for row in rows:
        flat_row: Row = {}
        for name, value in row.items():
            if isinstance(value, dict):
                for key, number in value.items():
                    flat_row[escape_spreadsheet(f"{name} {key}".removesuffix(" mean"))] = round(number, 4)
            else:
                flat_row[escape_spreadsheet(name)] = escape_spreadsheet(value) if isinstance(value, str) else value
        flat_rows.append(flat_row)
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, dict.fromkeys(name for row in flat_rows for name in row), lineterminator="\n")
    writer.writeheader()
    writer.writerows(flat_rows)
    return buffer.getvalue().rstrip("\n")


FORMATTERS: dict[str, Callable[[Sequence[Row]], str]] = {
    "markdown": format_markdown,
    "csv": format_csv,
    "latex": format_latex,
    "booktabs": partial(format_latex, rules=(r"\toprule", r"\midrule", r"\bottomrule")),
}
LATEX_FORMATS = ("latex", "booktabs")


def print_table(text: str) -> None:
    """Print with ASCII signs, which every terminal and pipe accepts."""
    common.say(text.replace("±", "+-").replace("Δ", "delta"), file=sys.stdout)


def print_notes(notes: Sequence[str], table_format: str) -> None:
    """Print lines below a table: as a list in Markdown, as comments in LaTeX, and to stderr for CSV."""
    for index, note in enumerate(" ".join(note.split()) for note in notes):
        if table_format == "csv":
            common.say(note)
        elif table_format in LATEX_FORMATS:
            print_table(f"% {note}")
        else:
            print_table(f"- {escape_markdown(note)}" if index else f"\n- {escape_markdown(note)}")
