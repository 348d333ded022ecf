"""Images side by side, as PNG."""

import math

import cv2
import numpy as np

from flows.errors import FlowsError
from flows.files import PathLike, atomic

GAP = 2  # white pixels between images
_TO_OPENCV = {1: [0], 3: [2, 1, 0], 4: [2, 1, 0, 3]}  # OpenCV keeps blue first


def make_grid(images: np.ndarray, columns: int | None = None) -> np.ndarray:
    """Tile uint8 `images` [N, H, W, C] row by row, by default in a square."""
    count, height, width, channels = images.shape
    columns = min(columns or math.ceil(math.sqrt(count)), count)
    rows = math.ceil(count / columns)
    grid = np.full((rows * (height + GAP) - GAP, columns * (width + GAP) - GAP, channels), 255, np.uint8)
    for number, image in enumerate(images):
        top, left = number // columns * (height + GAP), number % columns * (width + GAP)
        grid[top : top + height, left : left + width] = image
    return grid


def encode_png(image: np.ndarray) -> bytes:
    """A lossless PNG of a uint8 grey, RGB or RGBA `image` [H, W, C]."""
    channels = image.shape[-1]
    if channels not in _TO_OPENCV:
        raise FlowsError(f"a PNG cannot hold {channels} channels: write a .npy file instead")
    encoded, buffer = cv2.imencode(".png", np.ascontiguousarray(image[..., _TO_OPENCV[channels]]))
    if not encoded:
        raise FlowsError(f"an image of shape {image.shape} is too large for a PNG: write a .npy file instead")
    return buffer.tobytes()


def write_grid(path: PathLike, images: np.ndarray, columns: int | None = None) -> None:
    with atomic(path) as partial:
        partial.write_bytes(encode_png(make_grid(images, columns)))
