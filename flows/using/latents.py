"""From images to latents and back, for whole files and for walks between two images."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from flows.data.arrays import map_array, read_header
from flows.data.store import ImageSet
from flows.errors import FlowsError, file_errors
from flows.meter import Meter
from flows.models.model import Model
from flows.using.inputs import chunks
from flows.using.outputs import check_array, check_images, write_array, write_images


def encode_file(
    model: Model,
    images: ImageSet,
    path: Path,
    seed: int = 0,
    label: int | None = None,
    overwrite: bool = False,
) -> list[int]:
    """Write the latents [N, latent_size] of `images`. Returns the rows that do not decode to their pixels."""
    shape = (len(images), model.latent_size)
    inexact: list[int] = []

    def holds_latents(found: np.ndarray) -> bool:
        """Only latents decode to the very centres of bins."""
        first = found[:1]
        return len(first) > 0 and np.allclose(model.encode(model.decode(first), seed), first, atol=1e-6)

    def encoded() -> Iterator[np.ndarray]:
        for rows in _metered(len(images)):
            pixels = images.read(rows)
            latents = _finite(model, model.encode(pixels, seed, rows.start, label))
            exact = (model.to_levels(model.decode(latents, label)) == model.to_levels(pixels)).all(
                axis=(1, 2, 3)
            )
            inexact.extend(np.array(rows)[~exact].tolist())
            yield latents

    check_array(path, "latents", 8 * math.prod(shape), _inputs(model, images.path), overwrite, holds_latents)
    write_array(path, "latents", encoded(), shape, np.float64)
    return inexact


def decode_file(
    model: Model,
    latents: np.ndarray,
    source: Path,
    path: Path,
    columns: int | None = None,
    label: int | None = None,
    overwrite: bool = False,
) -> None:
    """Write the images of `latents`, which were opened from `source`."""
    if latents.shape[1] != model.latent_size:
        raise FlowsError(
            f"{source} has {latents.shape[1]} latents per image, but this model has {model.latent_size}: "
            "decode with the checkpoint that encoded them"
        )
    shape = (len(latents), *model.shape)
    check_images(path, shape, _inputs(model, source), overwrite)

    def decoded() -> Iterator[np.ndarray]:
        for rows in _metered(len(latents)):
            chunk = latents[rows.start : rows.stop]
            if len(bad := np.flatnonzero(~np.isfinite(chunk).all(axis=1))):
                raise FlowsError(f"row {rows[bad[0]]} of {source} is not finite: mend or remove that row")
            yield model.decode(chunk, label)

    write_images(path, decoded(), shape, columns)


def interpolate(
    model: Model, first: np.ndarray, last: np.ndarray, steps: int, seed: int = 0, label: int | None = None
) -> np.ndarray:
    """`steps` images [steps, H, W, C] on the arc between the latents of two images, both ends included."""
    start, end = _finite(model, model.encode(np.stack([first, last]), seed, labels=label))
    return model.decode(arc(start, end, np.linspace(0, 1, steps)), label)


def write_walks(
    model: Model,
    images: ImageSet,
    pairs: Sequence[tuple[int, int]],
    path: Path,
    steps: int,
    seed: int = 0,
    label: int | None = None,
    overwrite: bool = False,
) -> None:
    """Write one walk for each pair of rows of `images`; in a grid, one walk to a row."""
    if outside := [row for pair in pairs for row in pair if not 0 <= row < len(images)]:
        raise FlowsError(f"--pairs names row {outside[0]}, but {images.path} has rows 0 to {len(images) - 1}")
    shape = (len(pairs) * steps, *model.shape)
    check_images(path, shape, _inputs(model, images.path), overwrite)
    walks = (interpolate(model, first, last, steps, seed, label) for first, last in map(images.read, pairs))
    write_images(path, walks, shape, columns=steps)


def arc(start: np.ndarray, end: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Points [T, D] of the straight line from `start` to `end`, scaled so that their norm changes evenly.

    A Gaussian's mass lies on a thin shell. The plain line cuts through the inside, and would give a
    washed-out middle.
    """
    times = times[:, None]
    line = (1 - times) * start + times * end
    wanted = (1 - times) * np.linalg.norm(start) + times * np.linalg.norm(end)
    return line * (wanted / np.maximum(np.linalg.norm(line, axis=1, keepdims=True), 1e-30))


def open_latents(path: Path) -> np.ndarray:
    """The floats [N, latents] in a .npy file, memory-mapped."""
    with file_errors("read", path, "`flows encode` writes latents"), path.open("rb") as file:
        header = read_header(file, path)
        if header.dtype.kind != "f" or len(header.shape) != 2 or 0 in header.shape:
            raise FlowsError(
                f"{path} holds {header.dtype} {list(header.shape)}, but latents are "
                "floats with one row per image, as `flows encode` writes them"
            )
        return map_array(file, header, path)


def _finite(model: Model, latents: np.ndarray) -> np.ndarray:
    if broken := int((~np.isfinite(latents)).any(1).sum()):
        raise FlowsError(
            f"the latents of {broken} of {len(latents)} images are not finite: {model.why_not_finite()}"
        )
    return latents


def _inputs(model: Model, data: Path | None) -> list[Path | None]:
    return [data, model.source and model.source.path]


def _metered(count: int) -> Iterator[range]:
    with Meter(0, count, "images") as meter:
        for rows in chunks(count):
            yield rows
            meter.advance(len(rows))
