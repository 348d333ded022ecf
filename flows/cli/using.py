"""`flows sample`, `encode`, `decode`, `interpolate`, `heatmap` and `export`."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import tyro
from annotated_types import Interval

from flows.cli.model_flags import DataFlags, ModelFlags
from flows.data.options import ArrayOptions
from flows.distributed import ClusterOptions, job
from flows.errors import FlowsError
from flows.settings import Amount, Count, Positive, Seed, convert


@dataclass(frozen=True, kw_only=True)
class OutFlags:
    overwrite: bool = False
    """Replace a file at --out that is not an earlier output of this kind, or a folder that is one."""


@dataclass(frozen=True, kw_only=True)
class LatentFlags(OutFlags):
    label: Count | None = None
    """The class of the images, for a model that was trained with --labels. By default they have none."""


@dataclass(frozen=True, kw_only=True)
class SamplingFlags(OutFlags):
    guidance: Amount = 0.0
    """For TarFlow: how far samples are pushed away from a pass with no label; try 1 to 3."""
    attention_temperature: Annotated[float, Interval(gt=0)] = 1.0
    """Divides the attention scores of that pass. Other than 1, it also guides a model with no classes."""

    @property
    def guided(self) -> dict[str, Any]:
        return {"guidance": self.guidance, "attention_temperature": self.attention_temperature}


@dataclass(frozen=True, kw_only=True)
class Sample(SamplingFlags, ModelFlags):
    """Draw images from a checkpoint."""

    out: Path
    """A .png grid, a .npy array of uint8 [N, H, W, C], or a new folder for one PNG per image."""
    count: Annotated[int, Interval(ge=1, le=10**8)] | None = None
    """How many images: by default 64, or 8 of each class with --label all."""
    label: Annotated[str | None, tyro.conf.arg(metavar="N|all")] = None
    """The class to draw, or all for a row of each. The model must have been trained with --labels."""
    temperature: Amount = 1.0
    """Multiplies the latents; below 1 gives smoother images."""
    seed: Seed = 0
    """Keys the noise, together with each sample's number."""
    columns: Positive | None = None
    """Images per row of a grid; by default it is square."""
    size: Annotated[str | None, tyro.conf.arg(metavar="HxW")] = None
    """Draw images of another size, with a model whose weights do not depend on it."""
    cluster: ClusterOptions = field(default_factory=ClusterOptions)

    def execute(self) -> int:
        label: Any = self.label
        if label not in (None, "all"):
            label = convert("--label, unless it is all,", label, Count, parse=True)
        size = ArrayOptions(size=self.size).wanted_size
        with job(self.cluster) as group:
            from flows.runs.load import load_shared
            from flows.using.sampling import write_samples

            model, _ = load_shared(group, self.checkpoint, self.weights, self.code)
            model = model.at_size(*size) if size else model
            asked = self.count, self.temperature, self.seed, self.columns, label, self.overwrite
            count = write_samples(model, group, self.out, *asked, **self.guided)
            if group.is_chief:
                print(f"wrote {count} samples to {self.out}")
        return 0


@dataclass(frozen=True, kw_only=True)
class Encode(LatentFlags, DataFlags, ModelFlags):
    """Turn images into latents, from which `flows decode` gives back the same pixels."""

    out: Path
    """The .npy file for the latents, one row per image."""
    limit: Positive | None = None
    """Encode only the first rows of the data."""
    seed: Seed = 0
    """Keys the augmented dimensions, which only VFlow models have."""

    def execute(self) -> int:
        from flows.runs.load import load
        from flows.using.inputs import first_rows, fitted
        from flows.using.latents import encode_file

        model, images = fitted(
            load(self.checkpoint, self.weights, self.code), self.data, self.split, self.arrays
        )
        images = first_rows(images, self.limit)
        if inexact := encode_file(model, images, self.out, self.seed, self.label, self.overwrite):
            message = "%d images, the first in row %d, will not decode to their exact pixels"
            logging.getLogger("flows").warning(message, len(inexact), inexact[0])
        print(f"wrote {len(images)} rows of {model.latent_size} latents to {self.out}")
        return 0


@dataclass(frozen=True, kw_only=True)
class Decode(LatentFlags, ModelFlags):
    """Turn latents into images."""

    latents: Path
    """A .npy file with one row of latents per image, as `flows encode` writes it."""
    out: Path
    """A .png grid, a .npy array of uint8 [N, H, W, C], or a new folder for one PNG per image."""
    columns: Positive | None = None
    """Images per row of a grid; by default it is square."""
    size: Annotated[str | None, tyro.conf.arg(metavar="HxW")] = None
    """The size of the images that were encoded, if it is not the model's own."""

    def execute(self) -> int:
        from flows.runs.load import load
        from flows.using.latents import decode_file, open_latents

        latents, size = open_latents(self.latents), ArrayOptions(size=self.size).wanted_size
        model = load(self.checkpoint, self.weights, self.code)
        model = model.at_size(*size) if size else model
        decode_file(model, latents, self.latents, self.out, self.columns, self.label, self.overwrite)
        print(f"wrote {len(latents)} images to {self.out}")
        return 0


@dataclass(frozen=True, kw_only=True)
class Interpolate(LatentFlags, DataFlags, ModelFlags):
    """Walk from one image to another through the model's latents."""

    out: Path
    """A .png grid with one walk per row, a .npy array, or a new folder for one PNG per image."""
    pairs: tuple[int, ...] = (0, 1)
    """Rows of the data, two for each walk: FROM TO [FROM TO ...]."""
    steps: Annotated[int, Interval(ge=2, le=10_000)] = 8
    """Images per walk, both ends included."""
    seed: Seed = 0
    """Keys the augmented dimensions, which only VFlow models have."""

    def execute(self) -> int:
        if not self.pairs or len(self.pairs) % 2:
            raise FlowsError("--pairs takes two rows for each walk, such as --pairs 0 1 7 12")
        from flows.runs.load import load
        from flows.using.inputs import fitted
        from flows.using.latents import write_walks

        model, images = fitted(
            load(self.checkpoint, self.weights, self.code), self.data, self.split, self.arrays
        )
        pairs = list(zip(self.pairs[::2], self.pairs[1::2], strict=True))
        write_walks(model, images, pairs, self.out, self.steps, self.seed, self.label, self.overwrite)
        print(f"wrote {len(pairs)} x {self.steps} images to {self.out}")
        return 0


@dataclass(frozen=True, kw_only=True)
class Heatmap(LatentFlags, DataFlags, ModelFlags):
    """Show where images surprise a model: the bits that each pixel costs. The model must be a swift."""

    out: Path
    """A .png with each image beside its map, or a .npy array of bits, float32 [N, H, W, C]."""
    limit: Positive | None = None
    """Only the first rows of the data. Default: 32 for a .png, and all for a .npy."""

    def execute(self) -> int:
        from flows.runs.load import load
        from flows.using.heatmap import write_heatmap
        from flows.using.inputs import fitted

        model, images = fitted(
            load(self.checkpoint, self.weights, self.code), self.data, self.split, self.arrays
        )
        print(write_heatmap(model, images, self.out, self.limit, self.label, self.overwrite))
        return 0


@dataclass(frozen=True, kw_only=True)
class Export(SamplingFlags, ModelFlags):
    """Write a TensorFlow SavedModel that scores and samples without this package."""

    out: Path
    """A new folder."""

    def execute(self) -> int:
        from flows.runs.load import load
        from flows.using.export import export

        model = load(self.checkpoint, self.weights, self.code)
        functions = export(model, self.out, self.overwrite, **self.guided)
        print(f"wrote {self.out}, with the functions {', '.join(functions)}")
        return 0
