import numpy as np
import pytest

from flows.data.store import ImageSet
from flows.training.batches import Batches, TrainingExamples
from flows.training.config import Inputs


def numbered(count, side):
    """Image i is i + 50 all over, but for a white left column."""
    images = np.tile(np.arange(50, 50 + count, dtype=np.uint8).reshape(-1, 1, 1, 1), (1, side, side, 3))
    images[:, :, 0] = 255
    return ImageSet.from_array(images)


def read(images, indices, total_bs=7, positions=range(7), seed=0, **inputs):
    batches = Batches(TrainingExamples(images, Inputs(**inputs), seed), total_bs, positions)
    try:
        return np.stack([batches[index].x for index in indices])
    finally:
        batches.close()


@pytest.mark.parametrize(("count", "side"), [(30, 128), (5, 32)])
def test_each_epoch_is_a_fresh_permutation(count, side):
    epochs = read(numbered(count, side), range(count))[:, :, 0, 1, 0].reshape(7, count) - 50
    assert (np.sort(epochs) == np.arange(count)).all()
    assert len({epoch.tobytes() for epoch in epochs}) > 5


def noisy_crop(x, condition, rng):
    return x[:8, :8] ^ rng.integers(256, size=(8, 8, 1), dtype=np.uint8), condition


@pytest.mark.parametrize("inputs", [{"flip": True}, {"shift": 0.2, "transform": noisy_crop}])
def test_a_batch_depends_on_seed_and_step_alone(inputs):
    images = numbered(30, 128)
    whole = read(images, range(12), **inputs)
    assert np.array_equal(read(images, [11, 2, 3], **inputs), whole[[11, 2, 3]])
    parts = [read(images, range(12), positions=p, **inputs) for p in (range(4), range(4, 7), range(7, 7))]
    assert np.array_equal(np.concatenate(parts, 1), whole)
    assert not np.array_equal(read(images, range(12), seed=1, **inputs), whole)


def test_a_transform_gets_fresh_random_numbers_for_each_example():
    examples = read(numbered(1, 8), range(20), transform=noisy_crop).reshape(140, -1)
    assert len(np.unique(examples, axis=0)) == 140


def test_shifts_and_flips_move_a_smaller_condition_with_its_image():
    small = np.random.default_rng(0).integers(256, size=(9, 8, 8, 1), dtype=np.uint8)
    images = ImageSet.from_array(small.repeat(2, 1).repeat(2, 2)).with_condition(small)
    batch = Batches(TrainingExamples(images, Inputs(flip=True, shift=0.25), 0), 200, range(200))[0]
    assert np.array_equal(batch.x, batch.condition.repeat(2, 1).repeat(2, 2))
    assert len(np.unique(batch.x, axis=0)) > 100


def test_shifts_reach_the_given_fraction_and_repeat_the_edge():
    ramp = np.tile(np.arange(100, 120, dtype=np.uint8).reshape(1, 1, 20, 1), (1, 20, 1, 1))
    rows = read(ImageSet.from_array(ramp), range(30), shift=0.1).reshape(-1, 20, 20)[:, 0].astype(int)
    offsets = rows[:, 10] - 110
    assert set(offsets) == {-2, -1, 0, 1, 2}
    assert np.array_equal(rows, np.clip(np.arange(100, 120) + offsets[:, None], 100, 119))


def test_labels_follow_their_images_and_a_tenth_is_dropped_whoever_reads_them():
    def read_both(positions):
        source = TrainingExamples(numbered(30, 2).with_labels(np.arange(30)), Inputs(flip=True), 0)
        batches = list(map(Batches(source, 7, positions).__getitem__, range(300)))
        return np.stack([batch.x for batch in batches]), np.stack([batch.condition for batch in batches])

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
