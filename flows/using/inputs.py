"""Opening the images that a trained model is to be run on."""

from collections.abc import Iterator

import numpy as np

from flows.data.options import Split
from flows.data.store import ArrayOptions, ImageSet, open_images
from flows.errors import FlowsError
from flows.files import PathLike
from flows.models.spec import ModelSpec
from flows.settings import Positive, convert

Data = PathLike | ImageSet | np.ndarray

CHUNK = 256  # images in memory at a time


def open_for(spec: ModelSpec, data: Data, split: Split, arrays: ArrayOptions) -> ImageSet:
    """`data` as a set of images, if the model of `spec` can score them."""
    convert("--split", split, Split)
    if arrays.implied_bits not in (None, spec.bits):
        raise FlowsError(
            f"--dataset or --pixel-range asks for {arrays.implied_bits} bits, but the model has {spec.bits}: "
            f"use a {arrays.implied_bits}-bit model, or 8-bit data without that flag"
        )
    if not isinstance(data, ImageSet | np.ndarray):
        return open_images(data, split, arrays, spec.shape)
    images = data if isinstance(data, ImageSet) else ImageSet.from_array(data, arrays)
    if images.shape != spec.shape:
        raise FlowsError(f"the images have shape {images.shape}, but the model takes {spec.shape}")
    return images


def first_rows(images: ImageSet, limit: int | None) -> ImageSet:
    return images if limit is None else images.subset(0, convert("--limit", limit, Positive))


def chunks(count: int, size: int = CHUNK) -> Iterator[range]:
    return (range(start, min(start + size, count)) for start in range(0, count, size))
