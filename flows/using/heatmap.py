"""Where images surprise a model: the bits that each of their values costs."""

import math
from pathlib import Path

import matplotlib
import numpy as np

from flows.data.store import ImageSet
from flows.errors import FlowsError
from flows.gate import Output, guard
from flows.models.model import Model
from flows.using.grids import is_marked, write_grid
from flows.using.inputs import chunks, first_rows
from flows.using.outputs import MAX_GRID_PIXELS, check_array, write_array

SHOWN = 32
VALUES_AT_ONCE = 2**22


def write_heatmap(
    model: Model, images: ImageSet, path: Path, limit: int | None, label: int | None, overwrite: bool
) -> str:
    """Write a .png of each image beside its map, or the bits themselves as .npy. Returns a line about it."""
    model.require_factors("a heat map")
    is_picture = path.suffix.lower() == ".png"
    most = max(1, MAX_GRID_PIXELS // (2 * math.prod(model.shape[:2])))
    images = first_rows(images, limit or (min(SHOWN, most) if is_picture else None))
    shape, inputs = (len(images), *model.shape), [model.source and model.source.path, images.path]
    bits = (
        model.bits_per_pixel(images.read(rows), label, "8bit")
        for rows in chunks(len(images), max(1, VALUES_AT_ONCE // model.dims))
    )
    if not is_picture:
        check_array(path, "bits", 4 * math.prod(shape), inputs, overwrite)
        write_array(path, "bits", bits, shape, np.float32)
        return f"wrote the bits of {len(images)} images to {path}"

    if len(images) > most:
        raise FlowsError(
            f"a .png holds at most {most:,} of these images: lower --limit, or write a .npy file"
        )
    guard([Output("--out", path, lambda path: is_marked(path, "bits"))], inputs, overwrite)
    costs, top = np.concatenate([chunk.mean(-1) for chunk in bits]), math.log2(model.levels)
    maps = matplotlib.colormaps["inferno"](costs / top, bytes=True)[..., :3]
    pixels = images.read(range(len(images)))
    pictures = (
        pixels if model.shape[2] == 3 else pixels.mean(-1, keepdims=True).astype(np.uint8).repeat(3, -1)
    )
    write_grid(path, np.concatenate([pictures, maps], 2), math.ceil(math.sqrt(len(images) / 2)), "bits")
    return f"wrote {len(images)} maps to {path}: black is 0 bits a value, and pale yellow {top:g} or more"
