"""`flows evaluate`, `compare`, `ood` and `report`."""

import dataclasses
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import tyro

from flows.cli.model_flags import DataFlags, ModelFlags
from flows.data.options import ArrayOptions
from flows.distributed import EXIT_STOPPED, ClusterOptions, StopSignals, job
from flows.errors import FlowsError
from flows.evaluation.options import EvaluationOptions, require_not_negative, whole_number
from flows.files import write_json


@dataclass(frozen=True, kw_only=True)
class Evaluate(DataFlags, ModelFlags):
    """Importance-weighted bits/dim of a checkpoint. After a stop or a kill, the same command continues."""

    watch: bool = False
    """Score each checkpoint of a run folder as it appears, until the run ends."""
    watch_timeout: float = 3600.0
    """With --watch, end after this many seconds without a new checkpoint."""
    watch_dir: Path | None = None
    """With --watch, write evaluations/ and tensorboard/ here instead of in the run folder."""
    evaluation: EvaluationOptions = field(default_factory=EvaluationOptions)
    cluster: ClusterOptions = field(default_factory=ClusterOptions)

    def execute(self) -> int:
        options = self.evaluation.checked()
        with StopSignals() as early, job(self.cluster) as group:
            from flows.evaluation.run import Stopped, evaluate
            from flows.evaluation.watch import watch

            if any(group.allgather(early.received)):
                return EXIT_STOPPED
            source: dict = {"weights": self.weights, "flow_constructor": self.model}
            source |= {"split": self.split, "arrays": self.arrays}
            try:
                if self.watch:
                    watch(
                        self.checkpoint,
                        self.data,
                        options,
                        timeout=self.watch_timeout,
                        folder=self.watch_dir,
                        on_result=lambda result: print(result.summary(), flush=True),
                        **source,
                    )
                    return 0
                result = evaluate(self.checkpoint, self.data, **dataclasses.asdict(options), **source)
            except Stopped:
                return EXIT_STOPPED
            if group.is_chief:
                print(result.summary(), flush=True)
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
class Ood(DataFlags, ModelFlags):
    """How well a model tells foreign images (--other) from held-out ones of its own kind (--data)."""

    other: Path
    """The foreign images, of the same shape: a file or a folder, as for --data."""
    reference: Path | None = None
    """A second checkpoint, trained on more general images, for the likelihood ratio."""
    reference_model: str | None = None
    """module:function that builds the second model, if it is not a preset."""
    iw_samples: int = 1
    """Importance samples per image."""
    limit: int | None = None
    """Score only the first rows of each set."""
    seed: int = 0
    """Keys the noise, as in `flows evaluate`."""
    precision: Literal["float32", "float64"] = "float32"
    """Of the networks."""
    json: Path | None = None
    """Write the result to this file."""
    per_image: Path | None = None
    """Write each image's scores to this CSV file."""
    cluster: ClusterOptions = field(default_factory=ClusterOptions)

    def execute(self) -> int:
        with job(self.cluster) as group:
            from flows.evaluation.ood import detect

            result = detect(
                self.checkpoint,
                self.data,
                self.other,
                reference=self.reference,
                iw_samples=self.iw_samples,
                limit=self.limit,
                seed=self.seed,
                weights=self.weights,
                precision=self.precision,
                json=self.json,
                per_image=self.per_image,
                flow_constructor=self.model,
                reference_constructor=self.reference_model,
                split=self.split,
                arrays=self.arrays,
            )
            if group.is_chief:
                print(result.summary())
        return 0


MAX_COUNT = 1024


@dataclass(frozen=True)
class Report:
    """One self-contained HTML page about a run: curves, the bound, images, samples, config and provenance."""

    run: tyro.conf.Positional[Path]
    """A run folder, or the output of import-tf1."""
    out: Path | None = None
    """The .html file. Default: report.html in the run folder."""
    evaluation: Path | None = None
    """The --json file of an evaluation. Default: the newest in the run folder."""
    data: Path | None = None
    """The evaluated images, if they have moved; or the images for a quick evaluation, if there is none."""
    iw_samples: int = 16
    """K of the quick evaluation, which is made when there is none with K above 1."""
    limit: int = 64
    """Images in the quick evaluation."""
    temperatures: tuple[float, ...] = (0.5, 0.7, 0.85, 1.0)
    """One grid of samples for each."""
    count: int = 16
    """Samples per grid."""
    model: str | None = None
    """module:function that builds the model, if it is not a preset."""
    arrays: ArrayOptions = field(default_factory=ArrayOptions)

    def execute(self) -> int:
        quick = EvaluationOptions(self.iw_samples, self.limit).checked()
        whole_number("--count", self.count, 1, MAX_COUNT)
        for temperature in self.temperatures:
            require_not_negative("--temperatures", temperature)
        if not self.run.is_dir():
            raise FlowsError(f"{self.run} is not a folder: give the --logdir of a run")
        out = self.out or self.run / "report.html"
        if out.suffix.lower() not in (".html", ".htm"):
            raise FlowsError(f"--out {out} must end in .html")
        from flows.reports.report import write_report

        write_report(
            self.run,
            out,
            evaluation=self.evaluation,
            data=self.data,
            quick=quick,
            temperatures=self.temperatures,
            count=self.count,
            flow_constructor=self.model,
            arrays=self.arrays,
        )
        print(f"wrote {out}")
        return 0
