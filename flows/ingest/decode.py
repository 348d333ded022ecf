"""From an image file's bytes to the pixels that a viewer would show: uint8 [H, W, 1 or 3]."""

import contextlib
import io
import re
import struct
import threading
import zlib

import cv2
import numpy as np
from PIL import Image, ImageOps

from flows.data.options import MAX_PIXELS

# Group names are Pillow's. It is offered no other format: some of its plugins start programs.
_SIGNATURES = re.compile(
    rb"(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<JPEG>\xff\xd8\xff)|(?P<GIF>GIF8[79]a)|(?P<BMP>BM.{4}\0{4})"
    rb"|(?P<TIFF>II[*+]\0|MM\0[*+])|(?P<WEBP>RIFF.{4}WEBP)|(?P<AVIF>.{4}ftypavi[fs])"
    rb"|(?P<JPEG2000>\0\0\0\x0cjP  |\xff\x4f\xff\x51)|(?P<PPM>P[1-6]\s+(?:#[^\n]*\n\s*)*\d+\s+\d+\s)",
    re.DOTALL,
)
_PLAIN_CHUNKS = {b"IHDR", b"IDAT", b"IEND", b"gAMA", b"cHRM", b"sRGB", b"pHYs", b"tIME", b"bKGD", b"tEXt"}
_LARGE_PIXELS = 4_000_000
_large = threading.Lock()  # large images are decoded one at a time, so memory does not grow with the cores


class BrokenImage(Exception):
    """Why one image cannot be read, worded to follow its name."""


def image_format(head: bytes) -> str | None:
    match = _SIGNATURES.match(head)
    return match.lastgroup if match else None


def decode(data: bytes) -> np.ndarray:
    """Grey stays one channel and all else becomes RGB: upright, over white, the high byte of 16 bits."""
    kind = image_format(data)
    if kind is None:
        raise BrokenImage("is not in a known image format" if data else "is empty")
    if kind == "PNG" and _check_png(data):  # OpenCV is several times quicker than Pillow on small files
        return _plain_png(data)
    try:
        with Image.open(io.BytesIO(data), formats=[kind]) as image:
            _check_size(*image.size)
            with _large if image.width * image.height > _LARGE_PIXELS else contextlib.nullcontext():
                ImageOps.exif_transpose(image, in_place=True)
                return _as_shown(image)
    except (BrokenImage, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise BrokenImage(f"has more than the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise BrokenImage("has a damaged header") from error
    except Exception as error:  # Pillow's decoders raise many types on damaged files
        raise BrokenImage(f"cannot be decoded ({error})") from error


def _plain_png(data: bytes) -> np.ndarray:
    colour_type = data[25]
    mode = getattr(cv2, "IMREAD_COLOR_RGB", cv2.IMREAD_COLOR) if colour_type else cv2.IMREAD_GRAYSCALE
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), mode)
    if pixels is None:
        raise BrokenImage("is damaged")
    if mode == cv2.IMREAD_COLOR:  # an older OpenCV, which only gives BGR
        return pixels[..., ::-1]
    return pixels if colour_type else pixels[..., None]


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BrokenImage(f"is {height}x{width}, more than the limit of {MAX_PIXELS:,} pixels")


def _check_png(data: bytes) -> bool:
    """Verify a PNG's checksums, as Pillow does not. True if it is small, plain 8-bit grey or RGB."""
    try:
        width, height, depth, colour = struct.unpack_from(">IIBB", data, 16)
        _check_size(width, height)
        plain = depth == 8 and colour in (0, 2) and 0 < width * height <= _LARGE_PIXELS
        start, chunk = 8, b""
        while chunk != b"IEND":
            length, chunk = struct.unpack_from(">I4s", data, start)
            end = start + 8 + length
            if struct.unpack_from(">I", data, end)[0] != zlib.crc32(data[start + 4 : end]):
                raise BrokenImage("is damaged (it fails its checksum)")
            plain = plain and chunk in _PLAIN_CHUNKS
            start = end + 4
    except struct.error as error:
        raise BrokenImage("is cut off") from error
    return plain


def _as_shown(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        values = np.asarray(image)  # Pillow's own conversion would clip these at 255
        grey = (values >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return grey[..., None]
    if image.mode in ("I", "F"):
        raise BrokenImage("has signed or 32-bit samples, which have no agreed black and white")
    if image.mode == "CMYK" and image.info.get("icc_profile"):
        image = _through_profile(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    return np.atleast_3d(np.asarray(image))


def _through_profile(image: Image.Image) -> Image.Image:
    """Inks as sRGB by the file's own colour profile; unchanged if that profile is unusable."""
    from PIL import ImageCms

    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(image.info["icc_profile"]))
        return (
            ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
            or image
        )
    except (ImageCms.PyCMSError, OSError):
        return image
