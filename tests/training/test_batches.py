import numpy as np
import pytest

from flows.data.store import ImageSet
from flows.training.batches import Batches


def numbered(count, side):
    """Image i is i + 50 all over, but for a white left column."""
    images = np.tile(np.arange(50, 50 + count, dtype=np.uint8).reshape(-1, 1, 1, 1), (1, side, side, 3))
    images[:, :, 0] = 255
    return ImageSet.from_array(images)


def read(images, indices, total_bs=7, positions=range(7), seed=0, flip=False):
    batches = Batches(images, total_bs, positions, seed, flip)
    try:
        return np.stack([batches[index].images for index in indices])
    finally:
        batches.close()


@pytest.mark.parametrize(("count", "side"), [(30, 128), (5, 32)])
def test_each_epoch_is_a_fresh_permutation(count, side):
    epochs = read(numbered(count, side), range(count))[:, :, 0, 1, 0].reshape(7, count) - 50
    assert (np.sort(epochs) == np.arange(count)).all()
    assert len({epoch.tobytes() for epoch in epochs}) > 5


def test_a_batch_depends_on_seed_and_step_alone():
    images = numbered(30, 128)
    whole = read(images, range(12), flip=True)
    assert np.array_equal(read(images, [11, 2, 3], flip=True), whole[[11, 2, 3]])
    parts = [read(images, range(12), positions=p, flip=True) for p in (range(4), range(4, 7), range(7, 7))]
    assert np.array_equal(np.concatenate(parts, 1), whole)
    assert not np.array_equal(read(images, range(12), seed=1, flip=True), whole)


def test_labels_follow_their_images_and_a_tenth_is_dropped_whoever_reads_them():
    def read_both(positions):
        batches = Batches(numbered(30, 2), 7, positions, 0, True, labels=np.arange(30))
        return [np.stack(column) for column in zip(*(batches[i] for i in range(300)), strict=True)]

    images, labels = read_both(range(7))
    kept = labels >= 0
    assert np.array_equal(images.min(axis=(2, 3, 4))[kept] - 50, labels[kept]) and 0.88 < kept.mean() < 0.92
    assert np.array_equal(read_both(range(4, 7))[1], labels[:, 4:])


def test_flips_mirror_about_half_and_keep_the_order():
    images = numbered(30, 32)
    plain, mixed = (read(images, range(40), flip=flip).reshape(-1, 32, 32, 3) for flip in (False, True))
    flipped = mixed[:, 0, 0, 0] != 255
    assert (plain[:, :, 0] == 255).all() and 0.4 < flipped.mean() < 0.6
    assert np.array_equal(mixed, np.where(flipped[:, None, None, None], plain[:, :, ::-1], plain))
