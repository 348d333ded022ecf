import functools
import gzip
import os
import random
import struct
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest

from flows.data import options
from flows.errors import FlowsError
from tests.ingest.builders import (
    assert_same,
    encode,
    noise,
    pngs,
    prepared,
    write_file,
    write_folder,
    write_tar,
    write_zip,
)

LONG = "z" * 90
NAMES = ["a/2.png", "a/10.PNG", "a b/1.png", "B/img.png", "B/img9.png", "B/IMG010.jpg", "c/no_suffix"]
NAMES += [f"{LONG}/{LONG}.png", "é/ü.png", "猫/写真.png"]
STRAYS = {
    ".DS_Store": b"\0\0\0\1Bud1",
    "__MACOSX/a/._2.png": b"\0\5\x16\7",
    "a/._2.png": b"\0\5\x16\7",
    ".cache/copy.png": encode(noise(1)[0]),
    "labels.csv": b"BMW,1\n",
    "empty": b"",
}
WRITERS = {
    "folder": write_folder,
    "pax": functools.partial(write_tar, format=tarfile.PAX_FORMAT, pax_headers={"comment": "x"}),
    "gnu": functools.partial(write_tar, format=tarfile.GNU_FORMAT),
    "ustar": functools.partial(write_tar, format=tarfile.USTAR_FORMAT),
    **{kind: functools.partial(write_tar, mode=f"w:{kind}") for kind in ("gz", "bz2", "xz")},
    "zip": write_zip,
    "stored": functools.partial(write_zip, compression=zipfile.ZIP_STORED),
}


@pytest.mark.parametrize("side", [8, 80])  # within the head that is read to recognise a file, and past it
@pytest.mark.parametrize("kind", WRITERS)
def test_every_container_gives_the_same_rows_in_natural_order(tmp_path, kind, side):
    images = noise(len(NAMES), (side, side, 3))
    files = [*zip(NAMES, map(encode, images), strict=True), *STRAYS.items()]
    random.Random(kind).shuffle(files)
    actual, record = prepared(WRITERS[kind](tmp_path / "source", dict(files)))
    assert_same(actual, images)
    assert record["passed_over"] == len(STRAYS) and record["resizing"] is None


def test_zip64(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 10)  # makes zipfile write the records of a large archive
        archive = write_zip(tmp_path / "a.zip", pngs(noise(5)))
    assert b"PK\x06\x06" in archive.read_bytes()
    assert_same(prepared(archive)[0], noise(5))


def test_archives_within_archives(tmp_path):
    images = noise(4, (80, 80, 3))
    inner = {
        "n10.zip": write_zip(tmp_path / "z", pngs(images[2:])).read_bytes(),
        "n9.tar": write_tar(tmp_path / "t", pngs(images[:2])).read_bytes(),
    }
    assert_same(prepared(write_tar(tmp_path / "all.tgz", inner, "w:gz"))[0], images)


def test_links_in_a_folder_are_followed_but_not_in_circles(tmp_path):
    folder = write_folder(tmp_path / "source", pngs(noise(2)))
    (folder / "loop").symlink_to(folder)
    (folder / "more").symlink_to(write_folder(tmp_path / "elsewhere", pngs(noise(3)[2:])))
    os.mkfifo(folder / "pipe")
    assert_same(prepared(folder)[0], noise(3))


def test_a_link_in_a_tar_is_not_dropped_silently(tmp_path):
    folder = write_folder(tmp_path / "source", pngs(noise(1)))
    os.link(folder / "0.png", folder / "1.png")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(folder, ".")
    with pytest.raises(FlowsError, match="a.tar/1.png is a link"):
        prepared(tmp_path / "a.tar")


@pytest.mark.parametrize("kind", ["gnu", "gz", "bz2", "xz", "zip"])
def test_a_cut_off_archive_never_gives_a_shorter_set(tmp_path, kind):
    data = WRITERS[kind](tmp_path / "whole", pngs(noise(30))).read_bytes()
    for length in [2048, 2100, len(data) // 2] + [len(data) - 12] * (kind != "gnu"):
        with pytest.raises(FlowsError, match="part.* is damaged or cut off"):
            prepared(write_file(tmp_path / "part", data[:length]), skip_broken=True)
    assert list((tmp_path / "out").iterdir()) == []


def test_a_tar_with_a_wiped_header_is_refused(tmp_path):
    data = write_tar(tmp_path / "a.tar", pngs(noise(3))).read_bytes()
    for filler in (b"\0", b"7"):
        with pytest.raises(FlowsError, match="damaged"):
            prepared(write_file(tmp_path / "a.tar", data[:1024] + filler * 512 + data[1536:]))


def test_a_damaged_zip_member_is_a_broken_image(tmp_path):
    files = {f"{number}.bmp": encode(image, "BMP") for number, image in enumerate(noise(3))}
    data = WRITERS["stored"](tmp_path / "a.zip", files).read_bytes()
    archive = write_file(tmp_path / "a.zip", data.replace(files["1.bmp"][-8:], bytes(8)))
    with pytest.raises(FlowsError, match="a.zip/1.bmp is damaged"):
        prepared(archive)
    assert_same(prepared(archive, skip_broken=True)[0], noise(3)[[0, 2]])


def test_a_zip_that_claims_gigabytes_is_refused_unread(tmp_path):
    data = bytearray(write_zip(tmp_path / "a.zip", pngs(noise(1))).read_bytes())
    struct.pack_into("<I", data, data.index(b"PK\x01\x02") + 24, 3 << 30)
    with pytest.raises(FlowsError, match="a.zip unpacks to more than the limit"):
        prepared(write_file(tmp_path / "a.zip", data))


def test_compression_and_nesting_are_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(options, "FREE_EXPANSION", 1 << 20)
    with pytest.raises(FlowsError, match="unpacks to more than the limit"):
        prepared(write_tar(tmp_path / "a.tgz", {"zeros": bytes(4 << 20)}, "w:gz"))
    onion = functools.reduce(lambda data, _: gzip.compress(data), range(7), encode(noise(1)[0]))
    with pytest.raises(FlowsError, match="limit of 6"):
        prepared(write_file(tmp_path / "onion", onion))


def test_memory_does_not_grow_with_the_members_of_a_tar(tmp_path):
    def peak(count):
        files = pngs(noise(1)) | dict.fromkeys(map("{}.txt".format, range(count)), b"cat")
        archive = WRITERS["gnu"](tmp_path / "archive", files)
        tracemalloc.start()
        try:
            assert prepared(archive)[1]["passed_over"] == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1100) + 200_000 > peak(3100)  # keeping the headers would add about a megabyte


def test_many_batches_keep_their_order_and_late_colour_counts(tmp_path):
    images = np.repeat(noise(1300, (2, 2, 1)), 3, axis=3)
    images[0, 0, 0] = (1, 2, 3)
    assert_same(prepared(write_tar(tmp_path / "a.tar", dict(reversed(pngs(images).items()))))[0], images)
