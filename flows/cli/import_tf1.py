"""`flows import-tf1`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from flows.cli.parse import parse


@dataclass(frozen=True)
class Flags:
    """Convert a TensorFlow 1 checkpoint of the Flow++ or VFlow programs."""

    prefix: tyro.conf.Positional[Path]
    """The checkpoint without its extension, such as logs/checkpoints/model-1000."""
    out: Path
    """A new folder; `evaluate`, `sample` and `train --restore-checkpoint` take it."""
    model: str | None = None
    """The preset. Needed only for flowpp-imagenet64 and flowpp-imagenet64-5bit, which look alike."""
    data_version: str | None = None
    """The ImageNet that it was trained on, van-den-oord or chrabaszcz; evaluating on the other then warns."""
    step: int | None = None
    """The training step, if the name does not end in it."""


def main(argv: Sequence[str]) -> int:
    flags = parse(Flags, "import-tf1", argv)
    from flows.checkpoints.store import read_checkpoint
    from flows.checkpoints.tf1 import import_tf1

    path = import_tf1(flags.prefix, flags.out, flags.model, flags.data_version, flags.step)
    stored = read_checkpoint(path, groups=())
    spec = stored.spec
    print(
        f"{spec.name} (filters {spec.filters}, blocks {spec.blocks}, components {spec.components}), "
        f"step {stored.step}, {stored.parameters:,} parameters; {', '.join(stored.groups)}\nwrote {path}"
    )
    return 0
