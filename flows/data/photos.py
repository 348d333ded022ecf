"""The demo's data: patches of the photographs that come with scikit-image, so nothing is downloaded.

astronaut (NASA) and rocket (SpaceX) are in the public domain; chelsea (Stefan van der Walt) and coffee
(Rachel Michetti) are CC0.
"""

from pathlib import Path

import numpy as np
import skimage.data
from numpy.lib.stride_tricks import sliding_window_view

from flows.files import PathLike, atomic

SIDE = 32
_STRIDES = {"train": 8, "valid": SIDE}


def split_patches(photo: np.ndarray) -> dict[str, np.ndarray]:
    """Patches [n, 32, 32, C] of a photograph [H, W, C], with no pixel in both splits.

    Of every 160 columns, the first 128 give overlapping training patches and the last 32 give validation
    patches that do not overlap. So both splits see all parts of the picture.
    """
    starts = range(0, photo.shape[1], 5 * SIDE)
    columns = {"train": (0, 4 * SIDE), "valid": (4 * SIDE, 5 * SIDE)}
    patches = {}
    for split, (left, right) in columns.items():
        strips = [photo[:, start + left : start + right] for start in starts]
        tiles = [_tile(strip, _STRIDES[split]) for strip in strips if strip.shape[1] >= SIDE]
        patches[split] = np.concatenate(tiles)
    return patches


def _tile(strip: np.ndarray, stride: int) -> np.ndarray:
    shape = (SIDE, SIDE, strip.shape[2])
    return sliding_window_view(strip, shape)[::stride, ::stride].reshape(-1, *shape)


def write_demo_data(folder: PathLike) -> Path:
    """Write train_32x32.npy and valid_32x32.npy, with the patches of all the photographs shuffled.

    Files that are there already are kept, since a run may have been trained on them.
    """
    photos = [skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee(), skimage.data.rocket()]
    patches = [split_patches(photo) for photo in photos]
    for split in _STRIDES:
        if (path := Path(folder) / f"{split}_{SIDE}x{SIDE}.npy").exists():
            continue
        images = np.concatenate([of_photo[split] for of_photo in patches])
        images = images[images.any(axis=(1, 2, 3))]  # black ones would be in both splits
        order = np.random.RandomState(0).permutation(len(images))  # the same in every numpy version
        with atomic(path) as partial, open(partial, "wb") as file:
            np.save(file, images[order])
    return Path(folder)
