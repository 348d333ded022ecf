import os
import shutil

import cv2
import numpy as np
import pytest
import skimage.data

from flows.data import store
from flows.data.audit import content_warnings, count_seen
from flows.data.provenance import declared_identity
from flows.data.store import ArrayOptions, DataChanged, ImageSet, open_images
from tests.ingest.builders import assert_same, noise, npy, npz, write_file

TRAIN, OTHER = noise(3000, (2, 2, 3)), noise(50, (2, 2, 3), seed=1)  # row 1 of TRAIN is not sampled


@pytest.fixture
def path(tmp_path):
    path = write_file(tmp_path / "data/train.npy", npy(TRAIN))
    os.utime(path, (0, 0))
    return path


def zero_row_1(path):
    """In place, and leaving the file's date as it was."""
    array = np.load(path, mmap_mode="r+")
    array[1] = 0
    array.flush()
    os.utime(path, (0, 0))


@pytest.mark.parametrize("new", [TRAIN[::-1], TRAIN[:5], None], ids=["as long", "shorter", "empty"])
def test_a_file_that_is_saved_over_is_noticed_at_the_next_read(path, new):
    images = open_images(path, "train").subset(2000, 3000)
    path.write_bytes(b"" if new is None else npy(new))
    with pytest.raises(DataChanged, match="train.npy was changed"):
        images.read([999])


def test_an_image_that_reads_differently_is_noticed_whatever_the_date(path):
    images = open_images(path, "train")
    images.read([1])
    zero_row_1(path)
    with pytest.raises(DataChanged, match="train.npy"):
        images.read([1])


@pytest.mark.parametrize("array", [TRAIN, np.asfortranarray(TRAIN)], ids=["C", "Fortran"])
def test_a_file_that_is_renamed_over_still_reads_as_it_was(path, array):
    images = open_images(write_file(path, npy(array)), "train")
    write_file(path.with_name("new"), npy(OTHER)).replace(path)
    assert_same(images.read([1, 2, 3, -1, 7]), TRAIN[[1, 2, 3, -1, 7]])


@pytest.mark.parametrize("quick_bytes", [1 << 30, 0], ids=["at once", "in the background"])
def test_a_full_identity_covers_the_rows_that_are_not_sampled(path, monkeypatch, quick_bytes):
    monkeypatch.setattr(store, "QUICK_BYTES", quick_bytes)
    images = open_images(path, "train").subset(0, 2900)
    images.checksums(wait=60)
    full, old = images.full_identity(), images.identity()
    ImageSet.from_array(TRAIN * 1.0).subset(0, 2900).verify(full)
    zero_row_1(path)
    edited = open_images(path, "train").subset(0, 2900)
    edited.verify(old)
    with pytest.raises(DataChanged, match="images of .*train.npy have changed"):
        edited.verify(full)


def test_a_full_identity_covers_labels_in_use():
    labels = np.arange(50)
    stored = ImageSet.from_array(OTHER, labels=labels).full_identity()
    ImageSet.from_array(OTHER, labels=labels.astype(np.uint8)).verify(stored)
    with pytest.raises(DataChanged, match="labels"):
        ImageSet.from_array(OTHER, labels=labels[::-1]).verify(stored)


def test_trained_images_are_counted_exactly(path):
    train = open_images(path, "train").subset(0, 2900)
    scored = ImageSet.from_array(np.concatenate([OTHER, TRAIN[[2899, 1, 1, 2900, 2999]]]))
    for known in (train, train.full_identity()):
        assert count_seen([known], scored) == (3, 55, 3, None)
    assert "3 of the 55 scored images" in count_seen([train], scored).warning()
    assert count_seen([train, ImageSet.from_array(OTHER[:7])], scored).count == 10
    assert count_seen([train], ImageSet.from_array(OTHER)).warning() is None


def test_the_training_file_is_found_again_or_the_count_is_unknown(path, tmp_path):
    images = open_images(path, "train")
    full, old, scored = images.full_identity(), images.identity(), ImageSet.from_array(TRAIN[:9])
    moved = shutil.copytree(path.parent, tmp_path / "moved")
    zero_row_1(path)
    assert "gone or has changed" in count_seen([full], scored).warning()
    assert count_seen([full], scored).count is None is count_seen([declared_identity("oord")], scored).count
    beside = open_images(write_file(moved / "valid.npy", npy(TRAIN[:9])), "valid")
    for known in (full, old):
        assert count_seen([known], beside).count == count_seen([known], scored, places=[moved]).count == 9
    assert "at least 4 of the 9" in count_seen([None, ImageSet.from_array(TRAIN[:4])], scored).warning()


def test_the_training_file_is_read_again_as_it_was_read(tmp_path):
    path = write_file(tmp_path / "x.npz", npz(a=OTHER, b=TRAIN / 255))
    known = open_images(path, "train", ArrayOptions(pixel_range="unit", array_key="b")).full_identity()
    assert count_seen([known], ImageSet.from_array(TRAIN[5:9])).count == 4


def test_each_kind_of_easy_image_is_counted():
    def warnings(array, **more):
        return " ".join(content_warnings(ImageSet.from_array(array), **more))

    clean = noise(20)
    grey = clean[..., :1].repeat(3, axis=3)
    grey[0, 0, 0] = (255, 0, 0)
    assert warnings(clean) == warnings(clean & 0xF8, bits=5) == ""
    assert "19 of the 20 images are grey" in warnings(grey) and "--channels 1" in warnings(grey)
    assert "only 32 of the 256 levels" in warnings(clean & 0xF8)
    assert "1 of the 21 images are constant" in warnings(np.concatenate([clean, clean[:1] * 0]))
    assert "3 of the 3,003 images are duplicates" in warnings(np.concatenate([TRAIN, TRAIN[[1, 1, 2]]]))


def test_thumbnails_are_told_from_other_views():
    def shrunk(image, side):
        return cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)

    photo = skimage.data.astronaut()
    views = [photo[top : top + 300, top : top + 300] for top in range(0, 200, 20)]
    images = [shrunk(view, 32) for view in views]
    assert content_warnings(ImageSet.from_array(images)) == []
    images += [shrunk(shrunk(view, 100), 32) for view in views[:4]]
    (warning,) = content_warnings(ImageSet.from_array(images))
    assert "4 of the 14 images are near copies" in warning
