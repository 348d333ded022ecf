"""`compare`: two results against each other, or many as a table and a plot."""

import dataclasses
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from flows.errors import FlowsError
from flows.evaluation.compare import Comparison, paired
from flows.evaluation.result import Evaluation
from flows.evaluation.saved import SavedEvaluation, read_evaluation
from flows.files import PathLike, atomic, read_json, write_json, write_text
from flows.gate import Output, guard
from flows.reports import charts
from flows.reports.groups import group_entries, summarise, table_warnings
from flows.reports.tables import FORMATS, Table, is_table
from flows.training.state import TrainResult

log = logging.getLogger("flows")

MAX_RESULTS = 1000
Result = PathLike | Evaluation | TrainResult


def compare(
    results: Iterable[Result] | Result,
    *more: Result,
    confidence: float = 0.95,
    json: PathLike | None = None,
    table: PathLike | None = None,
    plot: PathLike | None = None,
    overwrite: bool = False,
) -> Comparison | Table:
    """The paired difference of two results, or a table of more, in which a row is a mean over seeds.

    A result is a file of `flows evaluate`, a run folder, or what `evaluate` or `train` returned. `table` is
    a .md, .tex or .csv file, and `plot` a .png or .pdf file of the validation curves.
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
    saved = [_read(result) for result in given]
    outputs = [
        Output(
            "--json", json, lambda path: bool({"second_better_on", "groups"} & set(read_json(path) or {}))
        ),
        Output("--table", table, is_table),
        Output("--plot", plot, charts.is_plot),
    ]
    guard(outputs, [result.path for result in saved], overwrite)

    pair = paired(saved[0], saved[1], confidence) if len(saved) == 2 else None
    if not pair or table or plot:
        groups, warnings = group_entries(saved)
        rows = Table(summarise(groups), warnings + table_warnings(groups))
    if plot:
        runs = [
            (row.name, [entry.stages for entry in members])
            for row, members in zip(rows.groups, groups, strict=True)
        ]
        picture = charts.validation_curves(runs, plot_kind[1:])
        with atomic(plot) as partial:
            partial.write_bytes(picture)
    if table:
        write_text(table, FORMATS[table_kind](rows))
    found = pair or rows
    if json:
        write_json(json, dataclasses.asdict(found))
    for warning in found.warnings:
        log.warning("%s", warning)
    return found


def _suffix(flag: str, path: PathLike | None, known: Iterable[str]) -> str:
    if path is not None and Path(path).suffix.lower() not in known:
        raise FlowsError(f"{flag} {path} must end in {' or '.join(known)}")
    return Path(path or "").suffix.lower()


def _read(result: Result) -> SavedEvaluation:
    if isinstance(result, Evaluation):
        return SavedEvaluation.of(result.to_json())
    return read_evaluation(result.checkpoint.parents[1] if isinstance(result, TrainResult) else result)
