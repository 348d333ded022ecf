"""`compare`: two results against each other, or many as a table and a plot."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from flows.errors import FlowsError
from flows.evaluation.compare import Comparison, paired
from flows.evaluation.result import Evaluation
from flows.evaluation.saved import SavedEvaluation, choose_results, read_evaluation
from flows.files import PathLike, atomic, write_json, write_text
from flows.gate import Output, guard
from flows.reports import charts
from flows.reports.groups import ScoredRun, group_by_settings
from flows.reports.rows import table_notes, table_rows, table_warnings
from flows.reports.tables import FORMATS, Table
from flows.run_layout import Run
from flows.training.state import TrainResult

log = logging.getLogger("flows")

MAX_RESULTS = 1000
Result = PathLike | Evaluation | TrainResult


def compare(
    results: Iterable[Result] | Result,
    *more: Result,
    names: Sequence[str] = (),
    confidence: float = 0.95,
    json: PathLike | None = None,
    table: PathLike | None = None,
    plot: PathLike | None = None,
    overwrite: bool = False,
) -> Comparison | Table:
    """The paired difference of two results, or a table of more, in which a row is a mean over seeds.

        flows.compare(["runs/flowpp", "runs/vflow"], names=["Flow++", "VFlow"], table="table.tex")

    A result is a file of `flows evaluate`, a run folder, or what `evaluate` or `train` returned. `names` has
    one name for each row, or for each result. `table` is a .md, .tex or .csv file, and `plot` a .png or .pdf
    file of the validation curves.
    """
    given = (
        [results, *more]
        if isinstance(results, str | os.PathLike | Evaluation | TrainResult)
        else [*results, *more]
    )
    if not 2 <= len(given) <= MAX_RESULTS:
        raise FlowsError(f"compare takes from 2 to {MAX_RESULTS:,} results, not {len(given):,}")
    if not 0 < confidence < 1:
        raise FlowsError(f"--confidence must lie between 0 and 1, such as 0.95, not {confidence}")
    table_kind, plot_kind = _suffix("--table", table, FORMATS), _suffix("--plot", plot, (".png", ".pdf"))
    saved = _read_all(given)
    if other := next((result for result in saved if result.unit != saved[0].unit), None):
        raise FlowsError(
            f"{saved[0].name} is in {saved[0].unit} and {other.name} in {other.unit}: the probability of "
            "pixels does not compare with a density of continuous data"
        )
    outputs = [Output("--json", json, "comparison"), Output("--table", table, "table")]
    guard([*outputs, Output("--plot", plot, "plot")], [result.path for result in saved], overwrite)

    names = [names] if isinstance(names, str) else list(names)
    pair = paired(saved[0], saved[1], confidence, names * (len(names) == 2)) if len(saved) == 2 else None
    if not pair or table or plot or names:
        rows, groups = _table(saved, names)
    if plot:
        runs = [
            (row.name, [run.stages for run in group]) for row, group in zip(rows.groups, groups, strict=True)
        ]
        picture = charts.validation_curves(runs, saved[0].unit, plot_kind[1:])
        with atomic(plot) as partial:
            partial.write_bytes(picture)
    if table:
        write_text(table, FORMATS[table_kind](rows))
    found = pair or rows
    if json:
        write_json(json, found.to_json())
    for warning in found.warnings:
        log.warning("%s", warning)
    return found


def _table(saved: list[SavedEvaluation], names: list[str]) -> tuple[Table, list[list[ScoredRun]]]:
    is_one_each = len(names) == len(saved)
    groups, warnings = group_by_settings(saved, names if is_one_each else ())
    rows = table_rows(groups)
    if names and not is_one_each:
        if len(names) != len(rows):
            raise FlowsError(
                f"--names has {len(names)} names: give one for each of the {len(saved)} results, or for each "
                f"of the {len(rows)} rows ({'; '.join(row.name for row in rows)})"
            )
        rows = [dataclasses.replace(row, name=name) for row, name in zip(rows, names, strict=True)]
    return Table(rows, warnings + table_warnings(groups), table_notes(groups)), groups


def _suffix(flag: str, path: PathLike | None, known: Iterable[str]) -> str:
    if path is not None and Path(path).suffix.lower() not in known:
        raise FlowsError(f"{flag} {path} must end in {' or '.join(known)}")
    return Path(path or "").suffix.lower()


def _read_all(given: list[Result]) -> list[SavedEvaluation]:
    """The result of a run folder depends on what the other folders hold, so those are chosen together."""
    sources = [_source(result) for result in given]
    chosen = iter(choose_results([source for source in sources if isinstance(source, Path)]))
    return [next(chosen) if isinstance(source, Path) else source for source in sources]


def _source(result: Result) -> Path | SavedEvaluation:
    """A run folder as it is; anything else as its result."""
    if isinstance(result, Evaluation):
        return SavedEvaluation.from_json(result.to_json())
    if isinstance(result, TrainResult):
        return read_evaluation(Run(result.checkpoint.parents[1]).evaluation)
    return Path(result) if Path(result).is_dir() else read_evaluation(result)
