"""From images to latents and back, for whole files and for interpolation between two images."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flows.data.store import ImageSet
from flows.errors import FlowsError
from flows.meter import Meter
from flows.models.model import Model
from flows.using.inputs import Conditions, chunks
from flows.using.outputs import check_images, check_output, write_array, write_images

log = logging.getLogger("flows")


def interpolate(
    model: Model,
    first: np.ndarray,
    last: np.ndarray,
    steps: int,
    seed: int = 0,
    label: int | None = None,
    condition: Any = None,
) -> np.ndarray:
    """`steps` images [steps, H, W, C] on the arc between the latents of two images, both ends included.

    `condition` is one for both images, or one for each. Two vectors or images are blended linearly.
    """
    ends = model.encode(np.stack([first, last]), seed, labels=label, condition=condition)
    times = np.linspace(0, 1, steps)
    if condition is not None and model.conditioning.is_required:
        before, after = model.checked_condition(condition, 2)
        condition = np.multiply.outer(1 - times, before) + np.multiply.outer(times, after)
    start, end = _finite(model, ends)
    return model.decode(arc(start, end, times), label, condition=condition)


def arc(start: np.ndarray, end: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Points [T, D] of the straight line from `start` to `end`, scaled so that their norm changes evenly.

    A Gaussian's mass lies on a thin shell. The plain line cuts through the inside, and would give a
    washed-out middle.
    """
    times = times[:, None]
    line = (1 - times) * start + times * end
    wanted = (1 - times) * np.linalg.norm(start) + times * np.linalg.norm(end)
    return line * (wanted / np.maximum(np.linalg.norm(line, axis=1, keepdims=True), 1e-30))


def write_latents(
    model: Model, images: ImageSet, conditions: Conditions, path: Path, seed: int, overwrite: bool
) -> None:
    """Write the latents [N, latent_size] of `images`, and warn of any that do not decode to their image."""
    shape, space = (len(images), model.latent_size), model.space
    inexact: list[int] = []

    def encoded() -> Iterator[np.ndarray]:
        for positions in _with_progress(len(images)):
            x, condition = images.read(positions), conditions.read(images.rows[positions])
            latents = _finite(model, model.encode(x, seed, positions.start, condition=condition))
            back, x = model.decode(latents, condition=condition), space.from_model(space.to_model(x))
            # Within float32's rounding, which for pixels means equal.
            same = np.isclose(back, x, rtol=1e-6, atol=1e-5 * x.std())
            inexact.extend(images.rows[positions][~same.all((1, 2, 3))])
            yield latents

    check_output(path, "latents", _inputs(model, conditions, images.path), overwrite, 8 * math.prod(shape))
    write_array(path, "latents", encoded(), shape, np.float64)
    if inexact:
        log.warning("%d images, the first in row %d, will not decode exactly", len(inexact), inexact[0])


def write_decoded(
    model: Model,
    latents: np.ndarray,
    source: Path,
    conditions: Conditions,
    path: Path,
    columns: int | None,
    overwrite: bool,
) -> None:
    """Write the images of `latents`, which were opened from `source`."""
    if latents.shape[1] != model.latent_size:
        raise FlowsError(
            f"{source} has {latents.shape[1]} latents per image, but this model has {model.latent_size}: "
            "decode with the checkpoint that encoded them"
        )

    def decoded() -> Iterator[np.ndarray]:
        for rows in _with_progress(len(latents)):
            chunk = latents[rows.start : rows.stop]
            if len(bad := np.flatnonzero(~np.isfinite(chunk).all(axis=1))):
                raise FlowsError(f"row {rows[bad[0]]} of {source} is not finite: mend or remove that row")
            yield model.decode(chunk, condition=conditions.read(np.array(rows)))

    shape = (len(latents), *model.shape)
    check_images(path, shape, model.space, _inputs(model, conditions, source), overwrite)
    write_images(path, decoded(), shape, model.space, columns)


def write_interpolations(
    model: Model,
    images: ImageSet,
    conditions: Conditions,
    pairs: np.ndarray,
    path: Path,
    steps: int,
    seed: int,
    overwrite: bool,
) -> None:
    """Write `steps` images for each of the `pairs` [P, 2] of rows. In a grid each pair fills a row."""

    def between(pair: np.ndarray) -> np.ndarray:
        first, last = images.read(pair)
        return interpolate(model, first, last, steps, seed, condition=conditions.read(pair))

    shape = (len(pairs) * steps, *model.shape)
    check_images(path, shape, model.space, _inputs(model, conditions, images.path), overwrite)
    write_images(path, map(between, pairs), shape, model.space, columns=steps)


def _finite(model: Model, latents: np.ndarray) -> np.ndarray:
    if broken := int((~np.isfinite(latents)).any(1).sum()):
        raise FlowsError(
            f"the latents of {broken} of {len(latents)} images are not finite: {model.why_not_finite()}"
        )
    return latents


def _inputs(model: Model, conditions: Conditions, data: Path | None) -> Sequence[Path | None]:
    return [data, conditions.path, model.source and model.source.path]


def _with_progress(count: int) -> Iterator[range]:
    with Meter(0, count, "images") as meter:
        for rows in chunks(count):
            yield rows
            meter.advance(len(rows))
