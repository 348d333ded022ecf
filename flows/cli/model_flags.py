"""The flags of every command that runs a trained model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import tyro

from flows.data.options import ArrayOptions


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    checkpoint: tyro.conf.Positional[Path]
    """A checkpoint file, a run folder (its newest checkpoint), or the output of import-tf1."""
    weights: Literal["ema", "raw"] = "ema"
    """The moving average of the weights, or the last ones."""
    model: str | None = None
    """module:function that builds the model, if it is not a preset."""


@dataclass(frozen=True, kw_only=True)
class DataFlags:
    data: Path
    """One file of 8-bit images, or a folder that holds valid_HxW.npy."""
    split: Literal["train", "valid"] = "valid"
    """Which file of a folder."""
    arrays: ArrayOptions = field(default_factory=ArrayOptions)
