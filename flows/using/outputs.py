"""Writing results: checks before the work begins, and arrays and images in constant memory."""

import csv
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from flows.errors import FlowsError
from flows.files import PathLike, atomic
from flows.gate import Output, guard, guard_folder
from flows.using.grids import PNG_CHANNELS, encode_png, visible, write_grid

MAX_GRID_PIXELS = 2**26


def check_files(outputs: Mapping[str, PathLike | None], inputs: Iterable[PathLike | None] = ()) -> None:
    """Refuse `outputs` (by flag) that cannot be written, or would replace an input or each other."""
    guard([Output(flag, path, lambda _: True) for flag, path in outputs.items()], inputs)


def check_array(path: Path, shape: tuple[int, ...], itemsize: int, inputs: Iterable[PathLike | None]) -> None:
    if path.suffix.lower() != ".npy":
        raise FlowsError(f"--out {path} must end in .npy")
    guard([Output("--out", path, lambda _: True, math.prod(shape) * itemsize)], inputs)


def check_images(path: Path, shape: tuple[int, ...], inputs: Iterable[PathLike | None] = ()) -> None:
    """Refuse a `path` that `write_images` could not fill with images of `shape` [N, H, W, C]."""
    kind = _kind(path)
    if kind == "array":
        check_array(path, shape, 1, inputs)
        return
    if kind == "folder":
        if shape[-1] not in PNG_CHANNELS:
            raise FlowsError(
                f"a PNG cannot hold {shape[-1]} channels: give --out a .npy file, or a .png grid to look at"
            )
        guard_folder("--out", path, math.prod(shape))
        return
    check_files({"--out": path}, inputs)
    if shape[0] > (most := MAX_GRID_PIXELS // visible(np.zeros(shape[1:], np.uint8))[..., 0].size):
        raise FlowsError(f"a grid holds at most {most:,} of these images: give --out a .npy file or a folder")


def write_images(
    path: Path, chunks: Iterable[np.ndarray], shape: tuple[int, ...], columns: int | None = None
) -> None:
    """Write uint8 images, `shape` in all, as a .npy array, a .png grid or a folder of numbered PNGs."""
    kind = _kind(path)
    if kind == "array":
        write_array(path, chunks, shape, np.uint8)
    elif kind == "grid":
        write_grid(path, np.concatenate(list(chunks)), columns)
    else:
        digits = max(6, len(str(shape[0] - 1)))
        with atomic_folder(path) as folder:
            for number, image in enumerate(image for chunk in chunks for image in chunk):
                (folder / f"{number:0{digits}d}.png").write_bytes(encode_png(image))


def write_array(path: Path, chunks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: DTypeLike) -> None:
    """Write a .npy file chunk by chunk. A memory map would keep every written page resident."""
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(map(int, shape))}
    with atomic(path) as partial, partial.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for chunk in chunks:
            file.write(np.ascontiguousarray(chunk, dtype).data)


def write_columns(path: PathLike, columns: Mapping[str, Iterable]) -> None:
    """Write a CSV file, with every digit of its numbers."""
    with atomic(path) as partial, partial.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(zip(*columns.values(), strict=True))


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden folder, which becomes `path` (new or empty) if the block succeeds."""
    with atomic(path.resolve()) as partial:
        partial.mkdir()
        try:
            yield partial
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise


def _kind(path: Path) -> str:
    suffix = "" if os.path.isdir(path) else path.suffix.lower()
    if suffix[1:].isalpha() and suffix not in (".npy", ".png"):  # a folder may be called samples-0.8
        raise FlowsError(f"--out {path}: give a .png grid, a .npy array, or a folder for one PNG per image")
    return {".npy": "array", ".png": "grid"}.get(suffix, "folder")
