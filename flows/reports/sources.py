"""Which result and checkpoint a report is about. Finding them does not load TensorFlow."""

from pathlib import Path

from flows.errors import FlowsError
from flows.evaluation.options import ReportOptions
from flows.evaluation.saved import SavedEvaluation, read_evaluation, results_in
from flows.gate import Output, guard
from flows.run_layout import Run
from flows.runs.checkpoints import Checkpoint, find_checkpoint, read_checkpoint


def report_sources(folder: Path, options: ReportOptions) -> tuple[Path, SavedEvaluation | None, Checkpoint]:
    """The page's file, once it may be written; the result that it shows, if any; and the checkpoint."""
    run = Run(folder)
    out = options.out or run.report
    if not folder.is_dir():
        raise FlowsError(f"{folder} is not a folder: give the --logdir of a run")
    if out.suffix.lower() not in (".html", ".htm"):
        raise FlowsError(f"--out {out} must end in .html")
    for flag, path in ("--data", options.data), ("--condition", options.condition):
        if path and not path.exists():
            raise FlowsError(f"{flag} {path} does not exist")
    if options.evaluation:
        saved: SavedEvaluation | None = read_evaluation(options.evaluation)
    else:
        saved = next(iter(results_in(run, run.evaluation_folder)), None)
    if saved and "curve" not in saved.fields:
        raise FlowsError(f"--evaluation {saved.path} lacks what a report shows: give the --json file")
    stored = read_checkpoint(_checkpoint_for(run, saved), groups=())
    inputs = [stored.path, saved.path if saved else None, options.data, options.condition]
    guard([Output("--out", out, "report")], inputs, options.overwrite)
    return out, saved, stored


def _checkpoint_for(run: Run, saved: SavedEvaluation | None) -> Path:
    """The checkpoint that was evaluated, if the run still has it; otherwise its best."""
    evaluated = Path(str(saved.fields["checkpoint"])).parts if saved else ()
    for path in run.checkpoints():
        within = path.relative_to(run.path).parts
        if evaluated[-len(within) :] == within:
            return path
    return find_checkpoint(run.path)
