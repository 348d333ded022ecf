"""`flows import-tf1`."""

from dataclasses import dataclass
from pathlib import Path

import tyro


@dataclass(frozen=True)
class Import:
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

    def execute(self) -> int:
        from flows.runs.checkpoints import read_checkpoint
        from flows.runs.importers.tf1 import import_tf1

        path = import_tf1(self.prefix, self.out, self.model, self.data_version, self.step)
        stored = read_checkpoint(path, groups=())
        spec = stored.spec
        print(
            f"{spec.name} (filters {spec.filters}, blocks {spec.blocks}, components {spec.components}), "
            f"step {stored.step}, {stored.parameters:,} parameters; {', '.join(stored.groups)}\nwrote {path}"
        )
        return 0
