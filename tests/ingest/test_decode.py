import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from flows.ingest.convert import crop_and_resize
from flows.ingest.decode import BrokenImage, decode, image_format
from tests.ingest.builders import assert_same, encode, noise

RGB = noise(1, (6, 8, 3))[0]
GREY = RGB[..., :1]


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def claiming(width, height):
    png = encode(RGB)
    return png[:8] + chunk(b"IHDR", struct.pack(">II", width, height) + png[24:29]) + png[33:]


@pytest.mark.parametrize("kind", ["PNG", "BMP", "TIFF", "PPM", "JPEG2000"])
@pytest.mark.parametrize("pixels", [RGB, GREY], ids=["rgb", "grey"])
def test_lossless_formats_keep_every_pixel(kind, pixels):
    assert_same(decode(encode(pixels, kind)), pixels)


def test_a_pngs_gamma_changes_no_pixel():
    for pixels in (RGB, GREY):
        png = encode(pixels)
        assert_same(decode(png[:33] + chunk(b"gAMA", struct.pack(">I", 100_000)) + png[33:]), pixels)


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_palettes_give_their_colours(kind):
    palette = noise(1, (256, 3))[0]
    image = Image.fromarray(GREY[..., 0])
    image.putpalette(palette.tobytes())
    assert_same(decode(encode(image, kind)), palette[GREY[..., 0]])


def test_transparency_shows_white():
    alpha = noise(1, (6, 8, 1), seed=1)[0]
    alpha[0], alpha[1] = 0, 255
    for pixels in (RGB, GREY):
        shown = decode(encode(np.concatenate([pixels, alpha], axis=2)))
        assert np.abs(shown - (pixels * (alpha / 255) + (255 - alpha))).max() <= 1
        assert (shown[0] == 255).all() and (shown[1] == pixels[1]).all()
    assert (decode(encode(RGB, transparency=tuple(RGB[0, 0].tolist())))[0, 0] == 255).all()


@pytest.mark.parametrize(
    ("suffix", "pixels"), [(".png", RGB), (".png", GREY), (".tif", GREY), (".pgm", GREY)]
)
def test_16_bits_are_scaled_and_not_clipped(suffix, pixels):
    assert_same(decode(cv2.imencode(suffix, pixels[..., ::-1].astype(np.uint16) * 257)[1].tobytes()), pixels)


def test_magenta_and_yellow_ink_make_red():
    shown = decode(encode(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"))
    assert np.abs(shown - np.array([255, 0, 0])).max() <= 2


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP"])
def test_exif_rotation_is_applied(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # turn a quarter clockwise to view
    assert_same(decode(encode(RGB, kind, exif=exif)), np.rot90(decode(encode(RGB, kind)), -1))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (encode(RGB)[:-20], "cut off"),
        (encode(RGB)[:60] + b"????" + encode(RGB)[64:], "checksum"),
        (encode(noise(1, (64, 64, 3))[0], "JPEG")[:-200], "cannot be decoded"),
        (encode(Image.new("F", (8, 8)), "TIFF"), "32-bit"),
        (claiming(60_000, 60_000), "limit of 128,000,000 pixels"),
        (b"P6 20000 20000 255 ", "limit of 128,000,000 pixels"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_broken_and_oversized_images(capfd, data, message):
    with pytest.raises(BrokenImage, match=message):
        decode(data)
    assert capfd.readouterr().err == ""


def test_text_is_not_taken_for_an_image():
    assert not any(map(image_format, [b"BMW,1\nAudi,2\n", b"P1 cat\n", b"II,III", b"%!PS-Adobe-3.0 EPSF"]))


@pytest.mark.parametrize("channels", [1, 3])
def test_resizing_is_the_mean_over_areas_of_the_centre(channels):
    image = noise(1, (12, 30, channels))[0]
    means = image[:, 6:24].reshape(4, 3, 6, 3, channels).mean((1, 3))
    assert np.abs(crop_and_resize(image, (4, 6)) - means).max() <= 0.5
    assert np.abs(crop_and_resize(image.swapaxes(0, 1), (6, 4)) - means.swapaxes(0, 1)).max() <= 0.5
