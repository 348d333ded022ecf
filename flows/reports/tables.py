"""The table of many runs as plain text, Markdown, LaTeX and CSV. A name stays text in each."""

import csv
import dataclasses
import datetime
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from flows.reports.groups import Group

_MARK = "Written by flows compare"
_CSV_COLUMNS = [field.name for field in dataclasses.fields(Group) if field.name != "settings"]
_LATEX = {
    **{character: rf"\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # they would continue the \\ of the row above
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


@dataclass(frozen=True)
class Table:
    groups: list[Group]
    warnings: list[str]

    def summary(self) -> str:
        rows = self._cells(str)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
        return "\n".join(line.rstrip() for line in lines)

    def markdown(self) -> str:
        def escape(text: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text)

        head, *rows = self._cells(escape)
        lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] + ["---:"] * (len(head) - 1), *rows)]
        sources = [f"- Row {n}: {', '.join(group.runs)}" for n, group in enumerate(self.groups, 1)]
        below = [escape(_one_line(text)) for text in (*sources, *(f"- Warning: {w}" for w in self.warnings))]
        return "\n".join([*lines, "", *below, "", f"<!-- {_MARK} -->", ""])

    _repr_markdown_ = markdown  # for a notebook

    def latex(self) -> str:
        def escape(text: str) -> str:
            return text.translate(str.maketrans(_LATEX))

        head, *rows = (" & ".join(row) + r" \\" for row in self._cells(escape))
        begin = rf"\begin{{tabular}}{{l{'r' * (len(self._cells(str)[0]) - 1)}}}"
        comments = [
            f"% {escape(_one_line(text))}" for text in (*(f"Warning: {w}" for w in self.warnings), _MARK)
        ]
        return "\n".join(
            [begin, r"\hline", head, r"\hline", *rows, r"\hline", r"\end{tabular}", *comments, ""]
        )

    def csv(self) -> str:
        """With every digit. A spreadsheet would run text that begins like a formula, so that gets a quote."""

        def cell(value: object) -> object:
            value = "; ".join(map(str, value)) if isinstance(value, list) else value
            return re.sub(r"^(?=\s*[=+\-@])", "'", _one_line(value)) if isinstance(value, str) else value

        rows = ([cell(getattr(group, name)) for name in _CSV_COLUMNS] for group in self.groups)
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows([_CSV_COLUMNS, *rows])
        return text.getvalue()

    def _cells(self, escape: Callable[[str], str]) -> list[list[str]]:
        """The heading, and a row for each group. A column that is empty throughout is left out."""
        is_conditional = any(group.likelihood != "p(x)" for group in self.groups)
        rows = [
            {
                "model": group.name,
                "of": group.likelihood * is_conditional,
                "runs": str(len(group.runs)),
                "bits/dim": f"{group.bpd:.4f}",
                "sd (seeds)": _shown(group.bpd_seed_sd),
                "se (images)": _shown(group.bpd_stderr),
                "estimate within": _shown(group.bpd_tolerance),
                "difference": _shown(group.difference, "+.4f"),
                "± seeds": _shown(group.difference_seed_stderr),
                "± images": _shown(group.difference_stderr),
                "parameters": _shown(group.parameters, ","),
                "training": _shown(
                    group.training_seconds and str(datetime.timedelta(0, round(group.training_seconds))), ""
                ),
                "K": str(group.iw_samples or "exact"),
            }
            for group in self.groups
        ]
        names = [name for name in rows[0] if any(row[name] for row in rows)]
        return [
            [escape(_one_line(text)) for text in row]
            for row in (names, *([r[n] for n in names] for r in rows))
        ]


FORMATS = {".md": Table.markdown, ".tex": Table.latex, ".csv": Table.csv}


def is_table(path: Path) -> bool:
    """Whether `flows compare` wrote this file, and nothing has been put around it."""
    text = path.read_text("utf-8") if path.stat().st_size < 2**24 else ""
    is_marked = text.startswith(("| model |", r"\begin{tabular}")) and _MARK in text.splitlines()[-1]
    return is_marked or text.startswith(",".join(_CSV_COLUMNS[:4]))


def _shown(value: object, form: str = ".4f") -> str:
    return "" if value is None else format(value, form)


def _one_line(text: str) -> str:
    """Without control characters, and without the stray bytes that a path may have."""
    return "".join(character if character.isprintable() else " " for character in text)
