"""`flows report`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tyro

from flows.cli.parse import parse
from flows.data.options import ArrayOptions
from flows.errors import FlowsError
from flows.evaluation.options import EvaluationOptions, require_not_negative, whole_number

MAX_COUNT = 1024


@dataclass(frozen=True)
class Flags:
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


def main(argv: Sequence[str]) -> int:
    flags = parse(Flags, "report", argv)
    quick = EvaluationOptions(flags.iw_samples, flags.limit).checked()
    whole_number("--count", flags.count, 1, MAX_COUNT)
    for temperature in flags.temperatures:
        require_not_negative("--temperatures", temperature)
    if not flags.run.is_dir():
        raise FlowsError(f"{flags.run} is not a folder: give the --logdir of a run")
    out = flags.out or flags.run / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise FlowsError(f"--out {out} must end in .html")
    from flows.evaluation.report import write_report

    write_report(
        flags.run,
        out,
        evaluation=flags.evaluation,
        data=flags.data,
        quick=quick,
        temperatures=flags.temperatures,
        count=flags.count,
        flow_constructor=flags.model,
        arrays=flags.arrays,
    )
    print(f"wrote {out}")
    return 0
