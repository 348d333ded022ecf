"""Opening the images that a trained model is to be run on."""

from collections.abc import Iterator

import numpy as np

from flows.data.options import Split
from flows.data.store import ArrayOptions, ImageSet, open_images
from flows.errors import FlowsError
from flows.files import PathLike
from flows.models.model import Model
from flows.models.spec import ModelSpec
from flows.settings import Positive, convert

Data = PathLike | ImageSet | np.ndarray

CHUNK = 256  # images in memory at a time


def fitted(model: Model, data: Data, split: Split, arrays: ArrayOptions) -> tuple[Model, ImageSet]:
    """The model at the size of `data`, if it can be, and `data` as a set of images."""
    images = open_for(model.spec, data, split, arrays)
    return model.for_shape(images.shape), images


def open_for(spec: ModelSpec, data: Data, split: Split, arrays: ArrayOptions) -> ImageSet:
    """`data` as a set of images: of a folder's sizes, that of `spec` if it is there."""
    convert("--split", split, Split)
    if arrays.implied_bits not in (None, spec.bits):
        raise FlowsError(
            f"--dataset or --pixel-range asks for {arrays.implied_bits} bits, but the model has {spec.bits}: "
            f"use a {arrays.implied_bits}-bit model, or 8-bit data without that flag"
        )
    if not isinstance(data, ImageSet | np.ndarray):
        return open_images(data, split, arrays, spec.shape, any_size=True)
    return data if isinstance(data, ImageSet) else ImageSet.from_array(data, arrays)


def first_rows(images: ImageSet, limit: int | None) -> ImageSet:
    return images if limit is None else images.subset(0, convert("--limit", limit, Positive))


def chunks(count: int, size: int = CHUNK) -> Iterator[range]:
    return (range(start, min(start + size, count)) for start in range(0, count, size))
