import numpy as np
import pytest

from data_prep import cifar10, imagenet, mnist
from flows.data import photos
from flows.data.audit import content_warnings
from flows.data.store import open_images
from flows.ingest import versions
from tests.ingest.builders import assert_same, idx, noise, pngs, python2_batch, write_folder, write_tar


def test_mnist_makes_both_splits(tmp_path):
    digits = np.tile(noise(100, (28, 28, 1)), (600, 1, 1, 1))
    files = {"train-images-idx3-ubyte": idx(digits), "t10k-images-idx3-ubyte": idx(digits[1:10_001])}
    mnist.main([write_folder(tmp_path / "raw", files)], tmp_path / "out")
    assert np.array_equal(np.load(tmp_path / "out/train_28x28.npy"), digits)
    assert np.array_equal(np.load(tmp_path / "out/valid_28x28.npy"), digits[1:10_001])


def test_a_wrong_count_writes_nothing(tmp_path):
    source = write_folder(tmp_path / "cifar", {"test_batch": python2_batch(noise(3, (32, 32, 3)))})
    with pytest.raises(SystemExit, match="found 3 images of 32x32x3.* 10,000"):
        cifar10.main([source], tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == []


def test_imagenet_records_its_version_and_never_resizes(tmp_path, monkeypatch):
    monkeypatch.setitem(versions.COUNTS, "van-den-oord", {"train": 4, "valid": 2})
    images = noise(6, (32, 32, 3))
    sources = [
        write_tar(tmp_path / "train_32x32.tar", pngs(images[:4], "train_32x32/{}.png")),
        write_tar(tmp_path / "valid_32x32.tar", pngs(images[4:], "valid_32x32/{}.png")),
    ]
    imagenet.main(sources, tmp_path / "out", 32, "van-den-oord")
    for split, expected in [("train", images[:4]), ("valid", images[4:])]:
        found = open_images(tmp_path / "out", split)
        assert_same(found.read(range(len(found))), expected)
        assert found.identity()["record"]["version"] == "van-den-oord"
    with pytest.raises(SystemExit, match="holds the set at 32x32"):
        imagenet.main(sources, tmp_path / "out", 64, "van-den-oord")
    with pytest.raises(SystemExit, match="is 8x8, but this set is 32x32"):
        imagenet.main(
            [write_folder(tmp_path / "other", pngs(noise(2)))], tmp_path / "new", 32, "van-den-oord"
        )


def test_the_demos_splits_share_no_pixel():
    patches = photos.split_patches(np.arange(100 * 451).reshape(100, 451, 1))
    assert not np.isin(patches["valid"], patches["train"]).any()
    assert len(np.unique(patches["valid"])) == patches["valid"].size > 0


def test_demo_data(tmp_path):
    photos.write_demo_data(tmp_path)
    train, valid = open_images(tmp_path, "train"), open_images(tmp_path, "valid")
    assert train.shape == valid.shape == (32, 32, 3) and len(train) > 5000 and len(valid) > 100
    assert not np.isin(valid.hashes(), train.hashes()).any() and content_warnings(train) == []
