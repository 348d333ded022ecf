"""`flows sample`, `encode`, `decode`, `interpolate`, `heatmap` and `export`.

Each `execute` imports what loads TensorFlow, so that flags and paths are checked before that wait.
"""

import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import tyro
from annotated_types import Interval

from flows.cli.model_flags import DataFlags, ModelFlags
from flows.data.options import ArrayOptions, show_shape
from flows.data.store import ImageSet, choose_rows
from flows.density.spec import ModelSpec
from flows.distributed import ClusterOptions, job
from flows.errors import FlowsError
from flows.ingest.image_files import find_images, is_image_files
from flows.runs.checkpoints import read_checkpoint
from flows.settings import Amount, Count, Positive, Seed
from flows.using.file_set import FileSet
from flows.using.inputs import (
    Conditions,
    Scored,
    files_of,
    open_conditions,
    open_for,
    open_latents,
    shapes_of,
)
from flows.using.outputs import check_export, check_output, output_format

log = logging.getLogger("flows")

HEATMAPS_IN_A_GRID = 32


@dataclass(frozen=True, kw_only=True)
class OutFlags(ModelFlags):
    overwrite: bool = False
    """Let --out replace any file, or a folder that this command wrote."""

    def stored_spec(self) -> ModelSpec:
        return read_checkpoint(self.checkpoint, groups=()).spec

    def load(self) -> Any:
        from flows.models.load import load

        return load(self.checkpoint, self.weights, self.code)


@dataclass(frozen=True, kw_only=True)
class LatentFlags(OutFlags):
    label: Count | None = None
    """The class of the images, for a model that was trained with --labels. By default they have none."""
    condition: Path | None = None
    """For a model that was trained with --condition: a file with a row for each image, or one for all."""


@dataclass(frozen=True, kw_only=True)
class LatentDataFlags(LatentFlags, DataFlags):
    def open(self, spec: ModelSpec) -> tuple[ImageSet, Conditions]:
        images = open_for(spec, self.data, self.split, self.arrays)
        conditions = open_conditions(spec.resized(images.shape), self.label, self.condition)
        conditions.require_rows(len(images), f"images in {images.name}")
        return images, conditions


@dataclass(frozen=True, kw_only=True)
class SamplingFlags(OutFlags):
    guidance: Amount = 0.0
    """For TarFlow: the strength of classifier-free guidance; try 1 to 3."""
    attention_temperature: Annotated[float, Interval(gt=0)] = 1.0
    """Divides the attention scores of guidance's unconditional pass, so it also guides without a label."""

    @property
    def guided(self) -> dict[str, Any]:
        return {"guidance": self.guidance, "attention_temperature": self.attention_temperature}


def _at_size(spec: ModelSpec, size: str | None) -> ModelSpec:
    sides = ArrayOptions(size=size).wanted_size
    return spec.resized((*sides, spec.shape[2])) if sides else spec


@dataclass(frozen=True, kw_only=True)
class Sample(SamplingFlags):
    """Draw images from a model."""

    out: Path
    """A .png grid, a .npy array [N, H, W, C], or a new folder for one PNG per image."""
    count: Annotated[int, Interval(ge=1, le=10**8)] | None = None
    """How many images. Default: 64, or 8 of each class with --label all, or one per row of --condition."""
    label: Annotated[str | None, tyro.conf.arg(metavar="N|all")] = None
    """The class to draw, or all for a row of each. The model must have been trained with --labels."""
    condition: Path | None = None
    """For a model that was trained with --condition: sample i gets row i of this file, going round."""
    temperature: Amount = 1.0
    """Multiplies the latents; below 1 gives smoother images."""
    seed: Seed = 0
    """Another seed gives other samples."""
    columns: Positive | None = None
    """Images per row of a grid; by default it is square."""
    size: Annotated[str | None, tyro.conf.arg(metavar="HxW")] = None
    """Draw images of another size, with a model whose weights do not depend on it."""
    cluster: ClusterOptions = field(default_factory=ClusterOptions)

    def conditions(self, spec: ModelSpec) -> Conditions:
        text = "0" if self.label == "all" else self.label
        if text is not None and not text.isdecimal():
            raise FlowsError(f"--label must be a whole number from 0, or all; not {text!r}")
        label = None if text is None else int(text)
        return open_conditions(_at_size(spec, self.size), label, self.condition)

    def check_paths(self) -> None:
        self.conditions(self.stored_spec())
        check_output(self.out, "images", [self.checkpoint, self.condition], self.overwrite)

    def execute(self) -> int:
        with job(self.cluster) as group:
            from flows.models.load import load_shared
            from flows.using.sampling import row_per_class, write_samples

            model, _ = load_shared(group, self.checkpoint, self.weights, self.code)
            group.require_same("--label", self.label)
            conditions, count, columns = self.conditions(model.spec), self.count, self.columns
            if self.label == "all":
                conditions, count, columns = row_per_class(model.spec.classes, count, columns)
            model = model.for_shape(_at_size(model.spec, self.size).shape)
            asked = count, self.temperature, self.seed, columns, conditions, self.overwrite
            count = write_samples(model, group, self.out, *asked, **self.guided)
            if group.is_chief:
                print(f"wrote {count} samples to {self.out}")
        return 0


@dataclass(frozen=True, kw_only=True)
class Encode(LatentDataFlags):
    """Map images to latents, from which `flows decode` gives the images back."""

    out: Path
    """The .npy file for the latents, one row per image."""
    limit: Positive | None = None
    """Encode only this many images: a fixed random sample, in the order of the file."""
    seed: Seed = 0
    """For the random extra channels of an augmented model, such as VFlow."""

    def check_paths(self) -> None:
        if self.out.suffix.lower() != ".npy":
            raise FlowsError(f"--out {self.out} must end in .npy")
        images, _ = self.open(self.stored_spec())
        check_output(self.out, "latents", [self.checkpoint, images.path, self.condition], self.overwrite)

    def execute(self) -> int:
        from flows.evaluation.latents import write_latents

        model = self.load()
        images, conditions = self.open(model.spec)
        model, chosen = model.for_shape(images.shape), images.sample(self.limit)
        write_latents(model, chosen, conditions, self.out, self.seed, self.overwrite)
        print(f"wrote {len(chosen)} rows of {model.latent_size} latents to {self.out}")
        if len(chosen) < len(images):
            rows = ", ".join(map(str, chosen.rows[:16])) + ", …" * (len(chosen) > 16)
            print(f"they are a fixed sample of the {len(images):,} images: rows {rows}")
        return 0


@dataclass(frozen=True, kw_only=True)
class Decode(LatentFlags):
    """Map latents to images."""

    latents: Path
    """A .npy file with one row of latents per image, as `flows encode` writes it."""
    out: Path
    """A .png grid, a .npy array [N, H, W, C], or a new folder for one PNG per image."""
    columns: Positive | None = None
    """Images per row of a grid; by default it is square."""
    size: Annotated[str | None, tyro.conf.arg(metavar="HxW")] = None
    """The size of the images that were encoded, if it is not the model's own."""
    limit: Positive | None = None
    """The --limit of `flows encode`, if it had one. It picks the same rows of --condition."""

    def open(self, spec: ModelSpec) -> tuple[np.ndarray, Conditions]:
        latents = open_latents(self.latents)
        whole = open_conditions(_at_size(spec, self.size), self.label, self.condition)
        conditions = whole
        if self.limit and whole.length:
            rows = choose_rows(np.arange(whole.length), self.limit)
            conditions = Conditions(lambda n: whole.read(rows[n % len(rows)]), len(rows), whole.path)
        conditions.require_rows(len(latents), "latents (if they were encoded with --limit, pass it again)")
        return latents, conditions

    def check_paths(self) -> None:
        self.open(self.stored_spec())
        check_output(self.out, "images", [self.checkpoint, self.latents, self.condition], self.overwrite)

    def execute(self) -> int:
        from flows.evaluation.latents import write_decoded

        model = self.load()
        latents, conditions = self.open(model.spec)
        model = model.for_shape(_at_size(model.spec, self.size).shape)
        write_decoded(model, latents, self.latents, conditions, self.out, self.columns, self.overwrite)
        print(f"wrote {len(latents)} images to {self.out}")
        return 0


@dataclass(frozen=True, kw_only=True)
class Interpolate(LatentDataFlags):
    """Blend one image into another through the model's latents."""

    out: Path
    """A .png grid with a row for each pair, a .npy array, or a new folder for one PNG per image."""
    pairs: tuple[int, ...] = (0, 1)
    """Rows of the data, in pairs: FROM TO [FROM TO ...]."""
    steps: Annotated[int, Interval(ge=2, le=10_000)] = 8
    """Images for each pair, both ends included."""
    seed: Seed = 0
    """For the random extra channels of an augmented model, such as VFlow."""

    def check_paths(self) -> None:
        if not self.pairs or len(self.pairs) % 2:
            raise FlowsError("--pairs takes rows in pairs, such as --pairs 0 1 7 12")
        images, _ = self.open(self.stored_spec())
        if outside := [row for row in self.pairs if not 0 <= row < len(images)]:
            raise FlowsError(
                f"--pairs names row {outside[0]}, but {images.name} has rows 0 to {len(images) - 1}"
            )
        check_output(self.out, "images", [self.checkpoint, images.path, self.condition], self.overwrite)

    def execute(self) -> int:
        from flows.evaluation.latents import write_interpolations

        model = self.load()
        images, conditions = self.open(model.spec)
        model, pairs = model.for_shape(images.shape), np.reshape(self.pairs, (-1, 2))
        write_interpolations(
            model, images, conditions, pairs, self.out, self.steps, self.seed, self.overwrite
        )
        print(f"wrote {len(pairs)} x {self.steps} images to {self.out}")
        return 0


@dataclass(frozen=True, kw_only=True)
class Heatmap(LatentFlags, DataFlags):
    """Show how many bits each pixel of an image costs. The model must be a swift."""

    data: Path
    """An image file, a folder of image files of any sizes, or prepared data. Nothing is resized."""
    out: Path
    """A .png of each image beside its map, a new folder for one such PNG each, or a .npy array of bits."""
    limit: Positive | None = None
    """Only this many images: a fixed random sample. Default: 32 for a .png, and otherwise all."""

    def open(self, spec: ModelSpec) -> tuple[Scored, Conditions]:
        limit = self.limit or (HEATMAPS_IN_A_GRID if output_format(self.out) == "grid" else None)
        images: Scored
        if is_image_files(self.data):
            images = FileSet(self.data, spec.shape[2], self.arrays.pixel_range, limit)
        else:
            images = open_for(spec, self.data, self.split, self.arrays).sample(limit)
        spec = spec.resized(tuple(shapes_of(images)[0].tolist()))
        conditions = open_conditions(spec, self.label, self.condition)
        conditions.require_rows(images.total, f"images in {self.data}")
        return images, conditions

    def check_paths(self) -> None:
        spec = self.stored_spec()
        # Opening image files decodes them all, so here they are only listed.
        files = find_images(self.data).values() if is_image_files(self.data) else files_of(self.open(spec)[0])
        check_output(self.out, "bits", [self.checkpoint, *files, self.condition], self.overwrite)

    def execute(self) -> int:
        from flows.using.heatmap import write_heatmap

        model = self.load()
        images, conditions = self.open(model.spec)
        scores = write_heatmap(model, images, conditions, self.out, self.overwrite)
        if isinstance(images, FileSet):
            for warning in images.content_warnings():
                log.warning(warning)
            for score in scores:
                print(f"{score.bpd:.4f}  {show_shape(score.shape[:2]):>9}  {score.name}")
        mean = np.average([s.bpd for s in scores], weights=[math.prod(s.shape) for s in scores])
        print(f"{mean:.4f} bits/dim over all pixels of {len(scores):,} of the {images.total:,} images")
        print(f"wrote {self.out}")
        return 0


@dataclass(frozen=True, kw_only=True)
class Export(SamplingFlags):
    """Write a TensorFlow SavedModel that scores and samples without flowbits."""

    out: Path
    """A new folder."""

    def check_paths(self) -> None:
        self.stored_spec()
        check_export(self.out, self.overwrite)

    def execute(self) -> int:
        from flows.using.export import export

        functions = export(self.load(), self.out, self.overwrite, **self.guided)
        print(f"wrote {self.out}, with the functions {', '.join(functions)}")
        return 0
