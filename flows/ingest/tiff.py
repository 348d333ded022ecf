"""TIFF files, which may hold many images of any depth, with their channels as samples, planes or pages."""

import contextlib
import errno
import io
import logging
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from flows.data.arrays import Header, advise, map_array, spool
from flows.data.options import FREE_EXPANSION, MAX_EXPANSION
from flows.ingest.decode import as_broken, by_pillow
from flows.ingest.decoded import BrokenImage, Decoded, check_size

_IN_MEMORY_BYTES = 64 << 20
_PLAIN = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)
_LOST_PAGES = re.compile(
    "page offset|corrupt|failed to reshape|missing|invalid shape|circular|offset to first"
)


def read_tiff(file: IO[bytes], layout: str | None, scratch: Path | None) -> Iterator[Decoded | BrokenImage]:
    """Every image but the previews. `layout` settles a plain three-dimensional array, as for .npy files."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    try:
        with _no_lost_pages():
            tiff = tifffile.TiffFile(file, name="image.tif", _multifile=False)  # OME's may name other files
            every = [series for series in tiff.series if not series.keyframe.is_reduced] or tiff.series
        if tiff.pages.first.is_dng or any(series.keyframe.photometric == PHOTOMETRIC.CFA for series in every):
            raise BrokenImage("is a camera's RAW file", "develop it to TIFF or remove it")
        for series in every:
            sizes = series.sizes
            check_size(sizes["height"], sizes["width"], sizes.get("sample", 1) * sizes.get("channel", 1))
        if sum(series.nbytes for series in every) > max(FREE_EXPANSION, MAX_EXPANSION * size):
            raise BrokenImage("unpacks to more than the limit", "save it uncompressed or remove it")
        for series in every:
            yield from _images(series, file, layout, scratch)
    except BrokenImage as error:
        yield error
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOSPC:
            raise
        yield as_broken(error)


@contextlib.contextmanager
def _no_lost_pages() -> Iterator[None]:
    """Where a file is cut off, tifffile only logs that, and goes on with the pages that it has."""
    logger, heard, thread = logging.getLogger("tifffile"), [], threading.get_ident()

    def hear(record: logging.LogRecord) -> bool:
        if record.thread == thread:
            heard.append(record.getMessage())
        return record.thread != thread

    logger.addFilter(hear)
    try:
        yield
    finally:
        logger.removeFilter(hear)
    if any(map(_LOST_PAGES.search, heard)):
        raise BrokenImage("is damaged or cut off: pages are missing")


def _images(series: Any, file: IO[bytes], layout: str | None, scratch: Path | None) -> Iterator[Decoded]:
    page = series.keyframe
    is_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    if not (page.photometric in _PLAIN or is_jpeg) or page.compression == COMPRESSION.OJPEG:
        for frame in series.pages:  # inks and other colour spaces, which tifffile does not convert
            yield by_pillow(file, "TIFF", frame.index)
        return
    with _no_lost_pages():
        array = _mapped_copy(series, file, scratch) if series.nbytes > _IN_MEMORY_BYTES else series.asarray()
    axes = series.axes
    if axes == "QYX" and layout in ("nchw", "nhwc"):
        axes = "CYX" if layout == "nchw" else "YXC"
        check_size(*(array.shape[axes.index(axis)] for axis in "YXC"))
    elif "S" in axes or layout == "nhw":  # ImageJ's "channels" are then whole images
        axes = axes.replace("C", "Q")
    inner = [axes.index(axis) for axis in "YXCS" if axis in axes]
    array = np.moveaxis(array, inner, range(-len(inner), 0))
    for index in np.ndindex(array.shape[: -len(inner)]):
        image = np.array(array[index], array.dtype.newbyteorder("="))
        advise(array, "MADV_DONTNEED")
        yield _interpret(image.reshape(1, *image.shape[:2], -1), page).upright(
            page.tags.valueof("Orientation")
        )


def _mapped_copy(series: Any, file: IO[bytes], scratch: Path | None) -> np.ndarray:
    if series.dataoffset is not None:  # all in one chunk, for which ImageJ lists only the first page
        file.seek(series.dataoffset)
        with spool(file, scratch) as copy:
            dtype = series.dtype.newbyteorder(series.parent.byteorder)
            return map_array(copy, Header(series.shape, False, dtype), "it")
    with tempfile.TemporaryFile(dir=scratch) as copy:
        copy.writelines(page.asarray().tobytes() for page in series)
        copy.seek(0)
        return map_array(copy, Header(series.shape, False, series.dtype), "it")


def _interpret(values: np.ndarray, page: Any) -> Decoded:
    bits = page.bitspersample if isinstance(page.bitspersample, int) else 8  # RGB 565 comes as 8 bits
    if page.photometric == PHOTOMETRIC.PALETTE and values.shape[3] == 1 and not page.is_imagej:
        colours = page.colormap.T >> 8 if page.colormap.max() > 255 else page.colormap.T
        return Decoded(colours.astype(np.uint8)[values[..., 0].astype(np.intp)])
    extra = tuple(page.extrasamples)
    is_untagged_rgba = page.photometric == PHOTOMETRIC.RGB and not extra  # as OpenCV writes it
    has_alpha = values.shape[3] == page.samplesperpixel and (
        (is_untagged_rgba and values.shape[3] == 4)
        or (len(extra) == 1 and extra[0] != EXTRASAMPLE.UNSPECIFIED)
    )
    if values.dtype.kind not in "bu" or bits > 16:
        if values.dtype.kind == "c":
            raise BrokenImage("holds complex numbers, not pixels")
        return Decoded(values, None, has_alpha)
    if 1 < bits < 8:
        values, bits = np.rint(values * (255 / (2**bits - 1))).astype(np.uint8), 8
    colour, white = values[..., :-1] if has_alpha else values, 2**bits - 1
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        colour[...] = white - colour
    if extra == (EXTRASAMPLE.ASSOCALPHA,):  # the colours are stored times their opacity
        colour[...] = np.rint(colour * (white / np.maximum(values[..., -1:], 1))).clip(0, white)
    return Decoded(values, max(8, bits), has_alpha)
