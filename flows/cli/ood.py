"""`flows ood`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from flows.cli.model_flags import DataFlags, ModelFlags
from flows.cli.parse import parse
from flows.cli.ranks import relaunch
from flows.distributed import ClusterOptions, job


@dataclass(frozen=True, kw_only=True)
class Flags(DataFlags, ModelFlags):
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


def main(argv: Sequence[str]) -> int:
    flags = parse(Flags, "ood", argv)
    if (code := relaunch(flags.cluster, "ood", argv)) is not None:
        return code
    with job(flags.cluster) as group:
        from flows.evaluation.ood import detect

        result = detect(
            flags.checkpoint,
            flags.data,
            flags.other,
            reference=flags.reference,
            iw_samples=flags.iw_samples,
            limit=flags.limit,
            seed=flags.seed,
            weights=flags.weights,
            precision=flags.precision,
            json=flags.json,
            per_image=flags.per_image,
            flow_constructor=flags.model,
            reference_constructor=flags.reference_model,
            split=flags.split,
            arrays=flags.arrays,
        )
        if group.is_chief:
            print(result.summary())
    return 0
