"""Which held-out images a model can score, when a transform has given it another shape than theirs."""

import logging

import numpy as np

from flows.data.examples import Examples
from flows.data.options import show_shape
from flows.data.store import ImageSet
from flows.errors import FlowsError
from flows.models.model import Model
from flows.training.datasets import as_image_set

log = logging.getLogger("flows")


def can_score(model: Model, images: ImageSet) -> bool:
    """Whether the model takes these images and their conditions as they are, at their own size."""
    if images.shape != model.shape:
        try:
            model.require_any_size(model.shape, images.shape)
        except FlowsError:
            return False
    return model.spec.resized(images.shape).condition_shape == images.condition_shape


def scorable(model: Model, images: ImageSet) -> ImageSet:
    """The images as they are if the model can score them, or else the centre of each."""
    if can_score(model, images):
        return images
    found, wanted = (images.shape, images.condition_shape), (model.shape, model.spec.condition_shape)
    if not all(map(_contains, found, wanted)):
        has, takes = (
            " with conditions of ".join(show_shape(s) for s in pair if s) for pair in (found, wanted)
        )
        raise FlowsError(
            f"{images.name} has images of {has}, but the model takes {takes}: give --valid-data and "
            "--valid-condition of that shape"
        )
    log.info("validation scores the central %s of each image", show_shape(model.shape[:2]))
    whole = images.examples(np.arange(len(images)))
    condition = whole.condition
    if condition is not None and condition.ndim == 4:
        condition = _centre(condition, wanted[1] or ())
    return as_image_set(Examples(_centre(whole.x, model.shape), condition), images.continuous)


def _contains(large: tuple[int, ...] | None, small: tuple[int, ...] | None) -> bool:
    """Whether an array of the first shape can be cropped to the second, along its height and width."""
    if not (large and small and len(large) == len(small) == 3):
        return large == small
    return large[0] >= small[0] and large[1] >= small[1] and large[2] == small[2]


def _centre(images: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    top, left = ((images.shape[axis + 1] - shape[axis]) // 2 for axis in (0, 1))
    return images[:, top : top + shape[0], left : left + shape[1]]
