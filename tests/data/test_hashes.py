import os

import numpy as np
import pytest

from flows.data.arrays import DataChanged
from flows.data.provenance import same_data
from flows.data.store import ImageSet, open_images
from flows.runs.hashes import changed_rows, reuse_hashes, save_hashes, trained_on, validated_on
from tests.ingest.builders import assert_same, noise, npy, write_file

TRAIN, OTHER = noise(3000, (2, 2, 3)), noise(50, (2, 2, 3), seed=1)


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
    images = open_images(path, "train")
    images.hashes()
    path.write_bytes(b"" if new is None else npy(new))
    with pytest.raises(DataChanged, match="train.npy"):
        images.read([2999])


def test_a_file_that_is_saved_over_in_another_type_is_noticed_in_rows_that_were_never_read(path):
    images = open_images(path, "train")
    path.write_bytes(npy(TRAIN.astype(np.float32)))
    with pytest.raises(DataChanged, match="train.npy"):
        images.read([1])


def test_changed_pixels_count_and_dates_do_not(path):
    images = open_images(path, "train")
    images.hashes()
    path.touch()
    assert_same(images.read([1, 2]), TRAIN[1:3])
    zero_row_1(path)
    with pytest.raises(DataChanged, match=r"train.npy.*row 1\b"):
        images.read([2, 1])


@pytest.mark.parametrize("array", [TRAIN, np.asfortranarray(TRAIN)], ids=["C", "Fortran"])
def test_a_file_that_is_renamed_over_still_reads_as_it_was(path, array):
    images = open_images(write_file(path, npy(array)), "train")
    write_file(path.with_name("new"), npy(OTHER)).replace(path)
    assert_same(images.read([1, 2, 3, -1, 7]), TRAIN[[1, 2, 3, -1, 7]])


def test_an_identity_covers_every_image_and_its_condition(path):
    images = open_images(path, "train")
    before = images.identity()
    assert same_data(before, ImageSet.from_array(TRAIN * 1.0).identity())
    labels = np.arange(3000) % 7
    conditional = [images.with_labels(labels), images.with_labels(labels[::-1])]
    conditional += [images.with_condition(labels / 2), images.with_condition(labels / 3)]
    assert len({each.identity()["condition_digest"] for each in conditional}) == 4
    zero_row_1(path)
    assert not same_data(before, open_images(path, "train").identity())


def test_a_run_keeps_the_hashes_of_its_images_and_of_its_ancestors(path, tmp_path):
    whole, run = open_images(path, "train"), tmp_path / "run"
    held_out = whole.sample(100, last=True)
    train = whole.without(held_out)
    save_hashes(run, train, held_out, inherited=ImageSet.from_array(OTHER[:7]).hashes())
    checkpoint = write_file(run / "checkpoints" / "step-00000001.safetensors", b"")
    scored = ImageSet.from_array(np.concatenate([OTHER, TRAIN])).hashes()
    expected = np.concatenate([np.arange(7), 50 + train.rows])
    assert_same(np.flatnonzero(np.isin(scored, trained_on(checkpoint, train.identity()))), expected)
    assert_same(validated_on(checkpoint), held_out.hashes())
    assert trained_on(checkpoint, whole.identity()) is None  # a checkpoint of another run, copied in
    assert trained_on(tmp_path) is None


def test_stored_hashes_are_reused_only_for_an_untouched_file(path, tmp_path):
    save_hashes(tmp_path, open_images(path, "train"))
    reuse_hashes(tmp_path, untouched := open_images(path, "train"))
    assert untouched.readers[0].known_hashes.all()
    zero_row_1(path)
    reuse_hashes(tmp_path, edited := open_images(path, "train"))
    assert changed_rows(tmp_path, edited).tolist() == [1]
