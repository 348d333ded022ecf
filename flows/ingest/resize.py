"""Changing the size and channels of uint8 images."""

import cv2
import numpy as np

from flows.data.options import Size

METHOD = "centre crop, then area resize"


def crop_and_resize(image: np.ndarray, size: Size) -> np.ndarray:
    """The largest centred part of `image` [H, W, C] with the proportions of `size`, averaged by area."""
    height, width, channels = image.shape
    scale = min(height / size[0], width / size[1])
    kept_height, kept_width = (max(1, round(side * scale)) for side in size)
    top, left = (height - kept_height) // 2, (width - kept_width) // 2
    crop = image[top : top + kept_height, left : left + kept_width]
    return cv2.resize(crop, size[::-1], interpolation=cv2.INTER_AREA).reshape(*size, channels)


def is_grey(images: np.ndarray) -> bool:
    """Whether all channels of `images` [n, H, W, C] are equal."""
    return all(np.array_equal(images[..., 0], images[..., c]) for c in range(1, images.shape[3]))


def with_channels(images: np.ndarray, channels: int) -> np.ndarray:
    """Grey as three copies, or RGB as luma: 0.299 R + 0.587 G + 0.114 B, rounded."""
    if images.shape[3] == channels:
        return images
    if channels == 3:
        return np.repeat(images, 3, axis=3)
    luma = (images @ np.array([299, 587, 114], np.int32) + 500) // 1000
    return luma.astype(np.uint8)[..., None]
