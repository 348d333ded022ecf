"""`flows evaluate`, `compare`, `ood` and `report`."""

import dataclasses
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path

import tyro

from flows.cli.model_flags import ModelFlags
from flows.distributed import EXIT_STOPPED, ClusterOptions, StopSignals, job
from flows.evaluation.options import EvaluationOptions, ReportOptions, ScoringOptions, WatchOptions
from flows.evaluation.result import Evaluation
from flows.files import write_json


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
                        self.model,
                    )
                    return 0
                model, stored = load_shared(
                    group, self.checkpoint, self.weights, self.model, options.precision
                )
                result = EvaluationJob(group, model, stored, self.weights, self.data, options).run(stop)
            except Stopped:
                return EXIT_STOPPED
            show(result)
            return 0 if math.isfinite(result.bpd) else 1


@dataclass(frozen=True)
class Compare:
    """The paired difference between two evaluations of the same images, second minus first."""

    first: tyro.conf.Positional[Path]
    """The --json or --per-image file of an evaluation, or a run folder with an evaluation.json."""
    second: tyro.conf.Positional[Path]
    """Another such file or folder."""
    confidence: float = 0.95
    """Of the interval."""
    json: Path | None = None
    """Write the comparison to this file."""

    def execute(self) -> int:
        from flows.evaluation.compare import compare
        from flows.evaluation.result import result_file
        from flows.using.outputs import check_files

        check_files({"--json": self.json}, [result_file(self.first), result_file(self.second)])
        comparison = compare(self.first, self.second, self.confidence)
        for warning in comparison.warnings:
            logging.getLogger("flows").warning("%s", warning)
        print(comparison.summary())
        if self.json:
            write_json(self.json, dataclasses.asdict(comparison))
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
    scoring: ScoringOptions = ScoringOptions(iw_samples=1)
    cluster: ClusterOptions = field(default_factory=ClusterOptions)

    def execute(self) -> int:
        with job(self.cluster) as group:
            from flows.evaluation.ood import tell_apart
            from flows.runs.load import load_shared

            named = [(self.checkpoint, self.model), (self.reference, self.reference_model)]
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
    page: ReportOptions = field(default_factory=ReportOptions)

    def execute(self) -> int:
        from flows.reports.report import write_report

        print(f"wrote {write_report(self.run, self.page, self.model)}")
        return 0
