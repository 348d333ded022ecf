"""Images side by side, as PNG."""

import math
import zlib

import cv2
import numpy as np

from flows.errors import FlowsError
from flows.files import PathLike, atomic

GAP = 2  # white pixels between images
PNG_CHANNELS = {1: [0], 3: [2, 1, 0], 4: [2, 1, 0, 3]}  # in OpenCV's order, which has blue first
_HEADER = 33  # bytes of a PNG's signature and its first chunk


def visible(image: np.ndarray) -> np.ndarray:
    """A grey, RGB or RGBA `image` [H, W, C] as it is. Any other becomes a grey tile for each channel."""
    channels = image.shape[-1]
    if channels in PNG_CHANNELS:
        return image
    return make_grid(np.moveaxis(image, -1, 0)[..., None], channels if channels <= 8 else None, gap=0)


def make_grid(images: np.ndarray, columns: int | None = None, gap: int = GAP) -> np.ndarray:
    """Tile uint8 `images` [N, H, W, C] row by row, by default in a square."""
    count, (height, width, channels) = len(images), visible(images[0]).shape
    columns = min(columns or math.ceil(math.sqrt(count)), count)
    rows = math.ceil(count / columns)
    grid = np.full((rows * (height + gap) - gap, columns * (width + gap) - gap, channels), 255, np.uint8)
    for number, image in enumerate(images):
        top, left = number // columns * (height + gap), number % columns * (width + gap)
        grid[top : top + height, left : left + width] = visible(image)
    return grid


def encode_png(image: np.ndarray, kind: str | None = None) -> bytes:
    """A lossless PNG of a uint8 `image` [H, W, C], made `visible`. `kind` is for the overwrite rule."""
    image = visible(image)
    encoded, buffer = cv2.imencode(".png", np.ascontiguousarray(image[..., PNG_CHANNELS[image.shape[-1]]]))
    if not encoded:
        raise FlowsError(f"an image of shape {image.shape} is too large for a PNG: write a .npy file instead")
    png = buffer.tobytes()
    return png[:_HEADER] + _mark(kind) + png[_HEADER:] if kind else png


def write_grid(path: PathLike, images: np.ndarray, columns: int | None = None, kind: str = "images") -> None:
    with atomic(path) as partial:
        partial.write_bytes(encode_png(make_grid(images, columns), kind))


def _mark(kind: str) -> bytes:
    """A text chunk that names the kind. `flows.gate` looks for it right after the header."""
    chunk = f"tEXtflowbits\0{kind}".encode()
    return (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4)
