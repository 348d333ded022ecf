"""Writing results: the gate before the work begins, and arrays and images in constant memory.

A file of samples looks like a file of data. So each output carries a mark inside it, by which the gate tells
an earlier output, which it may replace, from somebody's data.
"""

import csv
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from flows.data.arrays import map_array, read_header
from flows.errors import FlowsError, file_errors
from flows.files import PathLike, atomic
from flows.gate import Output, guard, guard_folder
from flows.runs.layout import Run
from flows.using.grids import PNG_CHANNELS, encode_png, is_marked, is_unmarked_grid, visible, write_grid

MAX_GRID_PIXELS = 2**26

Inputs = Iterable[PathLike | None]
Proof = Callable[[np.ndarray], bool]
"""Whether an array with no mark, as release 0.1.0 wrote them, came from this very model."""


def check_array(
    path: Path, kind: str, size: int, inputs: Inputs, overwrite: bool, proof: Proof | None = None
) -> None:
    """Refuse a `path` that may not become an array of this `kind` and of `size` bytes."""

    def is_earlier(path: Path) -> bool:
        with path.open("rb") as file:
            if _comment(kind) in file.read(256):
                return True
            file.seek(0)
            header = read_header(file, path)
            return bool(proof and header.dtype.kind in "uf" and proof(map_array(file, header, path)))

    if path.suffix.lower() != ".npy":
        raise FlowsError(f"--out {path} must end in .npy")
    guard([Output("--out", path, is_earlier, size)], inputs, overwrite)


def check_images(
    path: Path,
    shape: tuple[int, ...],
    inputs: Inputs = (),
    overwrite: bool = False,
    proof: Proof | None = None,
) -> None:
    """Refuse a `path` that `write_images` could not, or may not, fill with images of `shape` [N, H, W, C]."""

    def is_earlier_grid(path: Path) -> bool:
        is_a_runs = path.resolve() in Run(path.resolve().parent.parent).grids()
        return not is_a_runs and (is_marked(path) or is_unmarked_grid(path, shape[1:]))

    kind = _kind(path)
    if kind == "array":
        check_array(path, "images", math.prod(shape), inputs, overwrite, proof)
    elif kind == "folder":
        if shape[-1] not in PNG_CHANNELS:
            raise FlowsError(
                f"a PNG cannot hold {shape[-1]} channels: give --out a .npy file, or a .png grid to look at"
            )
        check_folder(
            path,
            lambda entry: entry.stem.isdigit() and entry.is_file() and is_marked(entry),
            overwrite,
            math.prod(shape),
        )
    elif shape[0] > (most := MAX_GRID_PIXELS // visible(np.zeros(shape[1:], np.uint8))[..., 0].size):
        raise FlowsError(f"a grid holds at most {most:,} of these images: give --out a .npy file or a folder")
    else:
        guard([Output("--out", path, is_earlier_grid)], inputs, overwrite)


def check_folder(path: Path, is_ours: Callable[[Path], bool], overwrite: bool, size: int = 0) -> None:
    """Refuse a `path` that is not new or empty. With `overwrite`, it may hold an earlier output alone."""
    with file_errors("read", f"--out {path}"):
        is_earlier = path.is_dir() and any(path.iterdir()) and all(map(is_ours, path.rglob("*")))
    if is_earlier and not overwrite:
        raise FlowsError(f"--out {path} is not an empty folder: pass --overwrite to replace the output in it")
    guard_folder("--out", _aside(path) if is_earlier else path, size)


def write_images(
    path: Path, chunks: Iterable[np.ndarray], shape: tuple[int, ...], columns: int | None = None
) -> None:
    """Write uint8 images, `shape` in all, as a .npy array, a .png grid or a folder of numbered PNGs."""
    kind = _kind(path)
    if kind == "array":
        write_array(path, "images", chunks, shape, np.uint8)
    elif kind == "grid":
        write_grid(path, np.concatenate(list(chunks)), columns)
    else:
        digits = max(6, len(str(shape[0] - 1)))
        with atomic_folder(path) as folder:
            for number, image in enumerate(image for chunk in chunks for image in chunk):
                (folder / f"{number:0{digits}d}.png").write_bytes(encode_png(image, "images"))


def write_array(
    path: Path, kind: str, chunks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: DTypeLike
) -> None:
    """Write a .npy file chunk by chunk. A memory map would keep every written page resident."""
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(map(int, shape))}
    text = repr(header).encode() + _comment(kind)
    text += b" " * (-(len(text) + 11) % 64) + b"\n"  # with the 10 bytes before it, a multiple of 64
    with atomic(path) as partial, partial.open("wb") as file:
        file.write(np.lib.format.magic(1, 0) + len(text).to_bytes(2, "little") + text)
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
    """Yield a hidden folder, which takes the place of `path` if the block succeeds. See `check_folder`."""
    path = path.resolve()
    was_filled = path.is_dir() and any(path.iterdir())
    with atomic(path) as partial:
        partial.mkdir()
        try:
            yield partial
            if was_filled:
                path.rename(_aside(path))
        except BaseException:
            shutil.rmtree(partial, ignore_errors=True)
            raise
    shutil.rmtree(_aside(path), ignore_errors=True)


def _aside(path: Path) -> Path:
    return path.resolve().with_name(f".{path.resolve().name}.{os.getpid()}.replaced")


def _comment(kind: str) -> bytes:
    """The mark of an array. A .npy header is a Python literal, so it may end in a comment."""
    return f" # flowbits {kind} ".encode()


def _kind(path: Path) -> str:
    suffix = "" if os.path.isdir(path) else path.suffix.lower()
    if suffix[1:].isalpha() and suffix not in (".npy", ".png"):  # a folder may be called samples-0.8
        raise FlowsError(f"--out {path}: give a .png grid, a .npy array, or a folder for one PNG per image")
    return {".npy": "array", ".png": "grid"}.get(suffix, "folder")
