"""`flows evaluate`, `compare`, `ood` and `report`."""

from dataclasses import dataclass, field
from pathlib import Path

import tyro

from flows.cli.model_flags import ModelFlags
from flows.distributed import EXIT_STOPPED, ClusterOptions, StopSignals, job
from flows.evaluation.options import EvaluationOptions, ReportOptions, ScoringOptions, WatchOptions
from flows.models.code import Code


@dataclass(frozen=True, kw_only=True)
class Evaluate(ModelFlags):
    """Importance-weighted bits/dim of a checkpoint. After a stop or a kill, the same command continues."""

    data: Path
    """One file of 8-bit images, or a folder that holds valid_HxW.npy."""
    evaluation: EvaluationOptions = field(default_factory=EvaluationOptions)
    watching: WatchOptions = field(default_factory=WatchOptions)
    cluster: ClusterOptions = field(default_factory=ClusterOptions)

    def execute(self) -> int:
        options = self.evaluation
        with StopSignals() as stop, job(self.cluster) as group:
            from flows.evaluation.result import Evaluation
            from flows.evaluation.run import EvaluationJob, Stopped
            from flows.evaluation.watch import watch
            from flows.runs.load import load_shared

            def show(result: Evaluation) -> None:
                if group.is_chief:
                    print(result.summary(), flush=True)

            try:
                if self.watching.watch:
                    watch(
                        group,
                        stop,
                        self.checkpoint,
                        self.data,
                        options,
                        self.watching,
                        show,
                        self.weights,
                        self.code,
                    )
                    return 0
                model, stored = load_shared(
                    group, self.checkpoint, self.weights, self.code, options.precision
                )
                result = EvaluationJob(group, model, stored, self.weights, self.data, options).run(stop)
            except Stopped:
                return EXIT_STOPPED
            show(result.require_finite())
            return 0


@dataclass(frozen=True)
class Compare:
    """The paired difference of two evaluations, second minus first; or a table of more, over seeds."""

    results: tyro.conf.Positional[tuple[Path, ...]]
    """The --json or --per-image files of evaluations, or run folders with an evaluation.json."""
    confidence: float = 0.95
    """Of the interval between two."""
    json: Path | None = None
    """Write the comparison to this file."""
    table: Path | None = None
    """Write the table to this .md, .tex or .csv file."""
    plot: Path | None = None
    """Draw the runs' validation curves in this .png or .pdf file."""
    overwrite: bool = False
    """Replace those files even if they are not earlier outputs of this kind."""

    def execute(self) -> int:
        from flows.reports.compare import compare

        print(compare(**vars(self)).summary())
        return 0


@dataclass(frozen=True, kw_only=True)
class Ood(ModelFlags):
    """How well a model tells foreign images (--other) from held-out ones of its own kind (--data)."""

    data: Path
    """Held-out images of the model's own kind: one file, or a folder that holds valid_HxW.npy."""
    other: Path
    """The foreign images, of the same shape: a file or a folder, as for --data."""
    reference: Path | None = None
    """A second checkpoint, trained on more general images, for the likelihood ratio."""
    reference_model: str | None = None
    """module:function that builds the second model, if it is not a preset."""
    reference_coupling: str | None = None
    """module:Class of the second model's coupling, if it is your own."""
    reference_conditioner: str | None = None
    """module:function of the second model's conditioner, if it is your own."""
    scoring: ScoringOptions = ScoringOptions(iw_samples=1)
    cluster: ClusterOptions = field(default_factory=ClusterOptions)

    def execute(self) -> int:
        with job(self.cluster) as group:
            from flows.evaluation.ood import tell_apart
            from flows.runs.load import load_shared

            parts = self.reference_model, self.reference_coupling, self.reference_conditioner
            named = [(self.checkpoint, self.code), (self.reference, Code(*parts, self.check, self.edited))]
            precision, sets = self.scoring.precision, {"data": self.data, "other": self.other}
            loaded = [load_shared(group, path, self.weights, code, precision) for path, code in named if path]
            result = tell_apart(group, loaded, self.weights, {**sets}, self.scoring)
            if group.is_chief:
                print(result.summary())
        return 0


@dataclass(frozen=True)
class Report:
    """One self-contained HTML page about a run: curves, the bound, images, samples, config and provenance."""

    run: tyro.conf.Positional[Path]
    """A run folder, or the output of import-tf1."""
    model: str | None = None
    """module:function that builds the model, if it is not a preset."""
    coupling: str | None = None
    """module:Class of the model's coupling, if it is your own."""
    conditioner: str | None = None
    """module:function of the model's conditioner, if it is your own."""
    check: bool = True
    """Check your own code before the quick evaluation."""
    edited: bool = False
    """Go on although the code no longer computes what it did when the checkpoint was saved."""
    page: ReportOptions = field(default_factory=ReportOptions)

    def execute(self) -> int:
        from flows.reports.report import write_report

        code = Code(self.model, self.coupling, self.conditioner, self.check, self.edited)
        print(f"wrote {write_report(self.run, self.page, code)}")
        return 0
