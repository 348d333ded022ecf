"""Trains `swift-cifar10`, and writes the file that comes with the package.

    python -m benchmarks.pretrained DIR/train_32x32.npy

The data is all 50,000 training images of CIFAR-10 (Krizhevsky 2009). An interrupted run continues.
"""

import dataclasses
from pathlib import Path
from typing import Any

import tyro

import flows
from flows.models.probe import probe
from flows.runs.checkpoints import BUNDLED, read_checkpoint, write_checkpoint

NAME = "swift-cifar10"
SETTINGS: dict[str, Any] = dict(model="swift", filters=128, blocks=12, components=8)
SETTINGS |= dict(steps=12_500, lr=2.5e-3, warmup_steps=100, valid_limit=0, iw_samples=0, steps_per_log=250)


def main(data: Path, /, logdir: Path = Path("runs", NAME)) -> None:
    """Train, and keep the averaged weights with a record that names no file or folder.

    Args:
        data: The training images.
        logdir: The run folder.
    """
    result = flows.train(data=data, logdir=logdir, **SETTINGS)
    stored, model = read_checkpoint(result.checkpoint, ["ema"]), flows.load(result.checkpoint)
    assert stored.config and stored.data
    config = {k: v for k, v in stored.config.items() if k not in ("logdir", "run_id", "data", "images")}
    record = stored.data["record"] | {"source": ["CIFAR-10, all 50,000 training images"]}
    state = {"seconds": stored.state["seconds"], "probe": {"ema": probe(model, model.weights)}}
    identity = stored.data | {"record": record}
    packed = dataclasses.replace(stored, config=config, data=identity, state=state)
    path = write_checkpoint(BUNDLED / f"{NAME}.safetensors", packed)
    print(f"wrote {path.name}: {path.stat().st_size / 1e6:.2f} MB, {result.seconds / 60:.0f} minutes")


if __name__ == "__main__":
    tyro.cli(main)
