"""`flows evaluate`, `compare`, `ood` and `report`."""

import functools
import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import tyro

from flows.cli.model_flags import ModelFlags
from flows.distributed import EXIT_STOPPED, ClusterOptions, Group, StopSignals, job
from flows.errors import FlowsError
from flows.evaluation.inputs import ood_outputs, open_ood_sets, open_scored, result_outputs
from flows.evaluation.options import EvaluationOptions, ReportOptions, ScoringOptions, WatchOptions
from flows.gate import Output, guard
from flows.ingest.image_files import find_images, is_image_files
from flows.run_layout import Run
from flows.runs.checkpoints import Checkpoint, bundled, find_checkpoint, read_checkpoint
from flows.using.inputs import Scored, files_of

if TYPE_CHECKING:
    from flows.evaluation.result import Evaluation

log = logging.getLogger("flows")


@dataclass(frozen=True, kw_only=True)
class Evaluate(ModelFlags):
    """Score a model on held-out images. After a stop or a kill, the same command continues."""

    more: tyro.conf.Positional[tuple[Path, ...]] = ()
    """More run folders. Without --json, a run's result goes into its folder, where `compare` finds it."""
    data: Path
    """An array file, or a folder that holds valid_HxW.npy; or image files of any sizes, or their folder."""
    labels: bool = True
    """Score a model that has classes as p(x | y), with the labels beside the data; without them, as p(x)."""
    condition: Path | None = None
    """A .npy file with the condition of each image, for a model that was trained with one."""
    evaluation: EvaluationOptions = field(default_factory=EvaluationOptions)
    watching: WatchOptions = field(default_factory=WatchOptions)
    cluster: ClusterOptions = field(default_factory=ClusterOptions)

    @property
    def _more_images(self) -> list[Path]:
        """`--data *.png` leaves all files but the first among the positional arguments."""
        return [path for path in self.more if not path.is_dir() and is_image_files(path)]

    @property
    def _checkpoints(self) -> list[Path]:
        return [self.checkpoint, *(path for path in self.more if path not in self._more_images)]

    @property
    def _source(self) -> Path | list[Path]:
        return [self.data, *self._more_images] if self._more_images else self.data

    def _images_for(self, stored: Checkpoint) -> Scored:
        return open_scored(stored, self._source, self.evaluation, self.labels, self.condition)

    def check_paths(self) -> None:
        options, run, has_several = self.evaluation, self.checkpoint, len(self._checkpoints) > 1
        if has_several and (options.json or options.per_image or self.watching.watch):
            raise FlowsError(
                "--json, --per-image and --watch are for one run; with several, each result goes into its "
                "run's folder"
            )
        if self.watching.watch and (run.is_file() or (str(run) in bundled() and not run.exists())):
            raise FlowsError(f"--watch needs a run folder, and {run} is a file")
        if not self.data.exists():
            raise FlowsError(f"--data {self.data} does not exist")
        inputs = [self.condition, *(Run(run).checkpoints() if self.watching.watch else [])]
        has_files = is_image_files(self._source)
        inputs += find_images(self._source).values() if has_files else [self.data]
        for path in [] if self.watching.watch else self._checkpoints:
            stored = read_checkpoint(find_checkpoint(path, quiet=True), groups=())
            inputs += [stored.path, *([] if has_files else files_of(self._images_for(stored)))]
            if has_several and path.is_dir():
                guard([Output("the result in", path / ".result")])
        guard(result_outputs(options), inputs, options.overwrite)

    def execute(self) -> int:
        with StopSignals() as stop, job(self.cluster) as group:
            from flows.evaluation.run import Stopped
            from flows.evaluation.watch import watch

            def show(result: "Evaluation", heading: str = "") -> None:
                if group.is_chief:
                    print(heading + result.summary(), flush=True)

            if group.size > 1:  # under mpiexec nothing has checked them yet
                group.on_chief(self.check_paths)
            try:
                if self.watching.watch:
                    what = self.checkpoint, self._images_for, self.evaluation, self.watching
                    watch(group, stop, *what, show, self.weights, self.code)
                    return 0
                for path in self._checkpoints:
                    result = self._evaluate(group, stop, path).require_finite()
                    show(result, f"{path}: " if len(self._checkpoints) > 1 else "")
            except Stopped:
                return EXIT_STOPPED
            return 0

    def _evaluate(self, group: Group, stop: StopSignals, path: Path) -> "Evaluation":
        from flows.evaluation.run import EvaluationJob
        from flows.evaluation.saved import file_in_run
        from flows.models.load import load_shared

        options = self.evaluation
        model, stored = load_shared(group, path, self.weights, self.code, options.precision)
        work = EvaluationJob(group, model, stored, self.weights, self._images_for(stored), options)
        if not options.json and group.on_chief(lambda: path.is_dir() and os.access(path, os.W_OK)):
            file = file_in_run(path, self.data, work.audit, options.iw_samples)
            work.options = replace(work.options, json=file)
            group.on_chief(functools.partial(log.info, "the result goes to %s", file))
        return work.run(stop)


@dataclass(frozen=True)
class Compare:
    """The paired difference of two evaluations, second minus first; or a table of more, over seeds."""

    results: tyro.conf.Positional[tuple[Path, ...]]
    """Run folders, or the --json or --per-image files of evaluations."""
    names: tuple[str, ...] = ()
    """What to call the rows of the table: one name for each row, or for each result."""
    confidence: float = 0.95
    """Of the interval between two."""
    json: Path | None = None
    """Write the comparison to this file."""
    table: Path | None = None
    """Write the table to this file: .tex for a paper, .md, or .csv with every column."""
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
    condition: Path | None = None
    """The condition of each image of --data, for a model that was trained with one."""
    other_condition: Path | None = None
    """The same for --other."""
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

    def _sets_for(self, stored: Checkpoint) -> dict[str, Scored]:
        conditions = self.condition, self.other_condition
        return open_ood_sets(stored, (self.data, self.other), conditions, self.scoring)

    def check_paths(self) -> None:
        files = [find_checkpoint(path, quiet=True) for path in (self.checkpoint, self.reference) if path]
        sets = self._sets_for(read_checkpoint(files[0], groups=()))
        inputs = [
            *files,
            *files_of(sets["data"]),
            *files_of(sets["other"]),
            self.condition,
            self.other_condition,
        ]
        guard(ood_outputs(self.scoring), inputs, self.scoring.overwrite)

    def execute(self) -> int:
        with job(self.cluster) as group:
            from flows.evaluation.ood import detect_with
            from flows.models.code import Code
            from flows.models.load import load_shared

            if group.size > 1:  # under mpiexec nothing has checked them yet
                group.on_chief(self.check_paths)
            parts = self.reference_model, self.reference_coupling, self.reference_conditioner
            named = [(self.checkpoint, self.code), (self.reference, Code(*parts, self.check, self.edited))]
            precision = self.scoring.precision
            loaded = [load_shared(group, path, self.weights, code, precision) for path, code in named if path]
            result = detect_with(group, loaded, self.weights, self._sets_for(loaded[0][1]), self.scoring)
            if group.is_chief:
                print(result.summary())
        return 0


@dataclass(frozen=True)
class Report:
    """One self-contained HTML page about a run: curves, the bound, images, samples, config and provenance."""

    run: tyro.conf.Positional[Path]
    """A run folder, or the output of `flows import`."""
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

    def check_paths(self) -> None:
        from flows.reports.sources import report_sources

        report_sources(self.run, self.page)

    def execute(self) -> int:
        from flows.models.code import Code
        from flows.reports.report import write_report

        code = Code(self.model, self.coupling, self.conditioner, self.check, self.edited)
        print(f"wrote {write_report(self.run, self.page, code)}")
        return 0
