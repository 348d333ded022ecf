"""The flags of every command that runs a trained model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import tyro

from flows.data.options import ArrayOptions
from flows.settings import Checked

if TYPE_CHECKING:
    from flows.models.code import Code


@dataclass(frozen=True, kw_only=True)
class ModelFlags(Checked):
    checkpoint: tyro.conf.Positional[Path]
    """A checkpoint file, a run folder (its best checkpoint), an import's folder, or swift-cifar10."""
    weights: Literal["ema", "raw"] = "ema"
    """The moving average of the weights, or the last ones."""
    model: str | None = None
    """module:function that builds the model, if it is not a preset."""
    coupling: str | None = None
    """module:Class of the model's coupling, if it is your own."""
    conditioner: str | None = None
    """module:function of the model's conditioner, if it is your own."""
    check: bool = True
    """Check your own code before it is evaluated."""
    edited: bool = False
    """Go on although the code no longer computes what it did when the checkpoint was saved."""

    @property
    def code(self) -> "Code":
        from flows.models.code import Code  # it loads TensorFlow, which --help does not wait for

        return Code(self.model, self.coupling, self.conditioner, self.check, self.edited)


@dataclass(frozen=True, kw_only=True)
class DataFlags:
    data: Path
    """One file of images, or a folder that holds valid_HxW.npy."""
    split: Literal["train", "valid"] = "valid"
    """Which file of a folder."""
    arrays: ArrayOptions = field(default_factory=ArrayOptions)
