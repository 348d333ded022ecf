"""The settings of an evaluation, and the limits on what a user may ask for."""

import dataclasses
import math
import numbers
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from flows.errors import FlowsError, unknown

MAX_IW_SAMPLES = 2**24
MAX_MICRO_BATCH = 1024
MAX_SEED = 2**63 - 1


def whole_number(flag: str, value: object, low: int, high: int | None = None) -> int:
    """`value` as a plain int, if it is a whole number from `low` to `high`."""
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= (high or math.inf):
        allowed = f"from {low} to {high:,}" if high else f"of at least {low}"
        raise FlowsError(f"{flag} must be a whole number {allowed}, not {value!r}")
    return int(value)


def require_not_negative(flag: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise FlowsError(f"{flag} must be a finite number of at least 0, not {value!r}")


@dataclass(frozen=True)
class EvaluationOptions:
    """What to measure, and where to write it."""

    iw_samples: int = 1024
    """Importance samples per image, K."""
    limit: int | None = None
    """Score only the first rows of the data."""
    seed: int = 0
    """Keys the noise, together with each image's row and the number of the draw."""
    precision: Literal["float32", "float64"] = "float32"
    """Of the networks. Sums over draws are always float64."""
    json: Path | None = None
    """Write the result to this file. Progress is saved beside it."""
    per_image: Path | None = None
    """Write each image's result to this CSV file."""
    save_every: float = 60.0
    """Seconds between saves of the progress."""
    micro_batch: int | None = None
    """Draws per pass through the model; lower it if memory runs out. Default: chosen by model size."""

    def checked(self) -> "EvaluationOptions":
        """These options with plain ints and paths; an error if one is out of range."""
        if self.precision not in ("float32", "float64"):
            raise unknown("precision for evaluation", self.precision, ["float32", "float64"])
        require_not_negative("--save-every", self.save_every)
        if self.micro_batch is not None:
            whole_number("--micro-batch", self.micro_batch, 1, MAX_MICRO_BATCH)
        return dataclasses.replace(
            self,
            iw_samples=whole_number("--iw-samples", self.iw_samples, 1, MAX_IW_SAMPLES),
            limit=None if self.limit is None else whole_number("--limit", self.limit, 1),
            seed=whole_number("--seed", self.seed, 0, MAX_SEED),
        )
