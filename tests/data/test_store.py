import json
import os
import tracemalloc

import numpy as np
import pytest

from flows.data.options import ArrayOptions
from flows.data.store import ImageSet, has_split, open_images
from flows.errors import FlowsError
from tests.ingest.builders import assert_same, noise, npy, npz, planar, write_file, write_folder

CLEAN = noise(12, (8, 10, 3))
SQUARE = noise(12)


def everything(images):
    return images.read(range(len(images)))


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (npy(CLEAN), {}),
        (npy(CLEAN.transpose(0, 3, 1, 2).copy()), {}),
        (npy(np.asfortranarray(CLEAN)), {}),
        *[(npy(CLEAN.astype(dtype)), {}) for dtype in ("i8", ">i4", "u2", "f2", "f4", "f8")],
        (npz(images=CLEAN, labels=np.arange(12)), {}),
        (npz(np.savez_compressed, x=np.asfortranarray(CLEAN), y=np.eye(64)[:12]), {}),
        (npz(x_train=CLEAN, x_test=CLEAN[:2]), {}),
        (npz(a=CLEAN[:2], b=CLEAN), {"array_key": "b"}),
        *[(npy((CLEAN / 255).astype(dtype)), {"pixel_range": "unit"}) for dtype in ("f2", "f4")],
        (npy(CLEAN / 256), {"pixel_range": "unit"}),
        (npy((CLEAN + 0.5) / 256), {"pixel_range": "unit"}),
        (npy(CLEAN / 127.5 - 1), {"pixel_range": "signed"}),
        (npy(CLEAN / 128 - 1), {"pixel_range": "signed"}),
        (npy((CLEAN - 127.5) / 128), {"pixel_range": "signed"}),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else str(value),
)
def test_arrays_as_people_save_them_equal_the_clean_one(tmp_path, content, flags):
    images = open_images(write_file(tmp_path / "x", content), "train", ArrayOptions(**flags))
    assert_same(images.read([5, 0, 5]), CLEAN[[5, 0, 5]])
    assert images.read([1, 2]).flags.c_contiguous
    assert images.identity() == ImageSet.from_array(CLEAN).identity()


@pytest.mark.parametrize(
    ("array", "flags", "expected"),
    [
        (CLEAN[..., 0], {}, CLEAN[..., :1]),
        (CLEAN[:, None, :, :, 0], {}, CLEAN[..., :1]),
        (planar(SQUARE), {"layout": "nchw"}, SQUARE),
        (SQUARE.reshape(12, -1), {"layout": "nhwc"}, SQUARE),
        (CLEAN >> 3, {"pixel_range": "5bit"}, CLEAN & 0xF8),
        (CLEAN >> 3, {"pixel_range": "8bit"}, CLEAN >> 3),
        (CLEAN > 99, {"pixel_range": "unit"}, (CLEAN > 99) * np.uint8(255)),
        (CLEAN + 0.3, {"pixel_range": "8bit"}, CLEAN),
        (CLEAN * 0, {}, CLEAN * 0),
    ],
)
def test_other_readings(array, flags, expected):
    assert_same(everything(ImageSet.from_array(array, ArrayOptions(**flags))), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(CLEAN / 255), "--pixel-range unit"),
        (npy(CLEAN / 127.5 - 1), "--pixel-range signed"),
        (npy(CLEAN >> 3), "probably 5-bit already: pass --pixel-range 5bit"),
        (npy(CLEAN * 0.9), "not whole numbers"),
        (npy(CLEAN.astype(int) * 257), "outside 0 to 255"),
        (npy(CLEAN * np.nan), "NaN"),
        (npy(planar(SQUARE)), "--layout nchw"),
        (npy(CLEAN[0]), "single image"),
        (npy(noise(3, (8, 8, 4))), "without alpha"),
        (npy(np.arange(5)), r"shape \(5,\)"),
        (npy(CLEAN[:0]), "no images"),
        (npy(np.array([{}, {}])), "dtype object"),
        (npy(CLEAN)[:-1], "cut off"),
        (npy(CLEAN)[:30], "damaged"),
        (npz(x=CLEAN)[:-30], "damaged or cut off"),
        (npz(a=CLEAN, b=CLEAN), r"\(a, b\): pick one with --array-key"),
        (b"", "is empty"),
        (b"some text", "flows prepare"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_a_doubtful_file_is_refused_by_name_with_the_way_out(tmp_path, content, message):
    with pytest.raises(FlowsError, match=f"mine.npy.*{message}"):
        open_images(write_file(tmp_path / "mine.npy", content), "train")


def test_a_bad_value_outside_the_sample_is_refused_when_it_is_read():
    array = noise(3000, (2, 2, 3)).astype(np.int32)
    array[1, 0, 0, 0] = 256
    images = ImageSet.from_array(array)
    with pytest.raises(FlowsError, match="to 256"):
        images.read([0, 1])


def test_a_folder_of_several_sizes_needs_a_flag_or_a_model(tmp_path):
    small, large = npy(noise(2, (32, 32, 3))), npy(noise(3, (64, 64, 3)))
    write_folder(
        tmp_path, {"train_32x32.npy": small, "imagenet64-train.npy": large, "valid_32x32.npy": small}
    )
    for split in ("train", "valid"):
        with pytest.raises(FlowsError, match=r"several sizes \(32x32, 64x64\).*--size"):
            open_images(tmp_path, split)
    for flags, count in [
        ({"size": "32"}, 2),
        ({"dataset": "imagenet32"}, 2),
        ({"dataset": "imagenet64_5bit"}, 3),
    ]:
        assert len(open_images(tmp_path, "train", ArrayOptions(**flags))) == count
    assert len(open_images(tmp_path, "train", shape=(64, 64, 3))) == 3
    assert not has_split(tmp_path, "valid", ArrayOptions(dataset="imagenet64"))
    with pytest.raises(FlowsError, match="has no valid_64x64.npy"):
        open_images(tmp_path, "valid", ArrayOptions(size="64x64"))
    with pytest.raises(FlowsError, match="32x32x3 images, but the model takes 32x32x1"):
        open_images(tmp_path, "train", shape=(32, 32, 1))
    with pytest.raises(FlowsError, match="--dataset imagenet64 says 64x64"):
        open_images(tmp_path / "train_32x32.npy", "train", ArrayOptions(dataset="imagenet64"))


def test_flags_that_fix_the_bits():
    assert (
        ArrayOptions(dataset="imagenet64_5bit").implied_bits
        == ArrayOptions(pixel_range="5bit").implied_bits
        == 5
    )
    assert ArrayOptions(dataset="imagenet64").implied_bits is None


def test_a_lone_array_is_never_its_own_validation_set(tmp_path):
    write_folder(
        tmp_path, {"a.npy": npy(CLEAN), "b.npz": npz(x=CLEAN), "c.npz": npz(train=CLEAN, test=CLEAN[:2])}
    )
    assert [has_split(tmp_path / name, "valid") for name in ("a.npy", "b.npz", "c.npz")] == [
        False,
        False,
        True,
    ]
    assert len(open_images(tmp_path / "c.npz", "valid")) == 2


def test_changes_to_a_callers_copy_on_write_mapping_survive(tmp_path):
    array = np.load(write_file(tmp_path / "x.npy", npy(CLEAN)), mmap_mode="c")
    array[0] = 99
    assert (ImageSet.from_array(array).read([0]) == 99).all()


def test_subsets_renumber_their_rows():
    part = ImageSet.from_array(CLEAN).select(range(2, 12)).select([1, 2, 3])
    assert_same(everything(part), CLEAN[3:6])
    assert part.rows.tolist() == [3, 4, 5] and json.loads(json.dumps(part.identity()))["count"] == 3


def test_opening_a_file_of_imagenet64s_size_copies_only_a_sample(tmp_path):
    path = tmp_path / "train_64x64.npy"
    array = np.lib.format.open_memmap(path, "w+", np.uint8, (1_281_149, 64, 64, 3))
    array[-1] = last = noise(1, (64, 64, 3))[0]
    del array
    tracemalloc.start()
    try:
        images = open_images(tmp_path, "train")
        assert len(images) == 1_281_149
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()
        os.unlink(path)
    assert_same(images.read([1_281_148])[0], last)


@pytest.mark.parametrize("bits", [9, 12, 16])
def test_deep_values_give_their_top_bits(bits):
    deep = (CLEAN.astype(np.uint16) << (bits - 8)) + (2 ** (bits - 8) - 1)
    for values in (deep, deep.astype(np.float32)):
        assert_same(everything(ImageSet.from_array(values, ArrayOptions(pixel_range=f"{bits}bit"))), CLEAN)
    for values in (deep.astype(int) * 2, CLEAN, CLEAN / 255):
        with pytest.raises(FlowsError, match="do not fit"):
            ImageSet.from_array(values, ArrayOptions(pixel_range=f"{bits}bit"))


LABELS = np.arange(12) % 5


def test_labels_follow_their_images(tmp_path):
    write_folder(tmp_path, {"train.npy": npy(CLEAN), "train.labels.npy": npy(LABELS.astype(np.uint8))})
    keras = npz(x_train=CLEAN[:2], y_train=[7, 7], x_test=CLEAN, y_test=LABELS[:, None])
    for images in (
        open_images(tmp_path, "train"),
        open_images(write_file(tmp_path / "k.npz", keras), "valid"),
        ImageSet.from_array(CLEAN, labels=list(LABELS)),
    ):
        part = images.select(range(2, 12)).select([3, 4, 5])
        assert_same(part.labels(), LABELS[5:8])
        assert (part.classes, part.class_names) == (5, None)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "train.labels.npy is missing"),
        (LABELS[1:], "11 labels for 12 images"),
        (LABELS - 1, "negative label -1"),
        (LABELS << 40, "out of the range"),
        (LABELS / 2, "not integers"),
        (LABELS.astype(str), "not integers"),
        (np.eye(5)[LABELS], "one-hot"),
    ],
)
def test_bad_labels_are_refused(tmp_path, labels, message):
    write_folder(
        tmp_path, {"train.npy": npy(CLEAN)} | ({} if labels is None else {"train.labels.npy": npy(labels)})
    )
    with pytest.raises(FlowsError, match=message):
        open_images(tmp_path, "train").labels()
