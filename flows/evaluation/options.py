"""The settings of an evaluation. The commands read them without loading TensorFlow."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Interval

from flows.data.options import ArrayOptions, Split
from flows.settings import Amount, Checked, Positive, Seed

MAX_IW_SAMPLES = 2**24
Draws = Annotated[int, Interval(ge=1, le=MAX_IW_SAMPLES)]


@dataclass(frozen=True)
class ScoringOptions(Checked):
    """What to measure, and where to write it."""

    iw_samples: Draws = 1024
    """Importance samples per image, K."""
    limit: Positive | None = None
    """Score only the first rows of the data."""
    seed: Seed = 0
    """Keys the noise, together with each image's row and the number of the draw."""
    precision: Literal["float32", "float64"] = "float32"
    """Of the networks. Sums over draws are always float64."""
    json: Path | None = None
    """Write the result to this file."""
    per_image: Path | None = None
    """Write each image's result to this CSV file."""
    overwrite: bool = False
    """Replace those files even if they are not earlier results of this kind."""
    split: Split = "valid"
    """Which file of a folder."""
    arrays: ArrayOptions = field(default_factory=ArrayOptions)


@dataclass(frozen=True)
class EvaluationOptions(ScoringOptions):
    """What to measure, and where to write it."""

    tolerance: Annotated[float, Interval(gt=0)] | None = None
    """Estimate the bound to within this many bits/dim (95%), such as 0.001, taking few images to K."""
    labels: bool = True
    """Score a conditional model with the labels beside the data, as p(x | y); without them, as p(x)."""
    save_every: Amount = 60.0
    """Seconds between saves of the progress, which lies beside the result."""
    micro_batch: Annotated[int, Interval(ge=1, le=1024)] | None = None
    """Draws per pass through the model; lower it if memory runs out. Default: chosen by model size."""


@dataclass(frozen=True)
class WatchOptions(Checked):
    """Following a run as it trains."""

    watch: bool = False
    """Score each checkpoint of a run folder as it appears, until the run ends."""
    watch_timeout: Amount = 3600.0
    """With --watch, end after this many seconds without a new checkpoint."""
    watch_dir: Path | None = None
    """With --watch, write evaluations/ and tensorboard/ here instead of in the run folder."""


@dataclass(frozen=True)
class ReportOptions(Checked):
    """What the page shows."""

    out: Path | None = None
    """The .html file. Default: report.html in the run folder."""
    evaluation: Path | None = None
    """The --json file of an evaluation. Default: the newest in the run folder."""
    data: Path | None = None
    """The evaluated images, if they have moved; or the images for a quick evaluation, if there is none."""
    iw_samples: Draws = 16
    """K of the quick evaluation, which is made when there is none with K above 1."""
    limit: Positive = 64
    """Images in the quick evaluation."""
    temperatures: tuple[Amount, ...] = (0.5, 0.7, 0.85, 1.0)
    """One grid of samples for each."""
    count: Annotated[int, Interval(ge=1, le=1024)] = 16
    """Samples per grid."""
    overwrite: bool = False
    """Replace --out even if it is not an earlier report."""
    arrays: ArrayOptions = field(default_factory=ArrayOptions)
