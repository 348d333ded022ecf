"""The trained model that comes with the package."""

import json
import re

import numpy as np
import pytest

import flows
from flows.runs.checkpoints import find_checkpoint, read_checkpoint
from tests.helpers import smooth_images

NAME = "swift-cifar10"


@pytest.fixture(scope="module")
def model():
    return flows.load(NAME)


def test_it_is_small_and_its_record_names_the_data_and_the_time_but_no_folder():
    stored = read_checkpoint(NAME)
    assert stored.path.stat().st_size <= 3_000_000 and stored.state["seconds"] > 0
    assert stored.data["count"] == 50_000 and "CIFAR-10" in stored.data["record"]["source"][0]
    assert not re.search(r"[/\\]", json.dumps([stored.config, stored.data, stored.state]))


def test_a_folder_of_the_same_name_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / NAME).mkdir()
    with pytest.raises(flows.FlowsError, match="holds no checkpoint"):
        find_checkpoint(NAME)


def test_all_values_of_one_pixels_channel_sum_to_one_and_change_no_earlier_cost(model):
    """A leak of a value into its own prediction would give a sum above one."""
    images = np.repeat(smooth_images(1, (6, 6, 3)), 256, 0)
    images[:, 3, 3, 1] = np.arange(256)
    bits, place = model.bits_per_pixel(images).reshape(256, -1), (3 * 6 + 3) * 3 + 1
    assert np.exp2(-bits[:, place]).sum() == pytest.approx(1, abs=1e-4)
    assert np.ptp(bits[:, :place], axis=0).max() < 1e-3 and bits[:, place].min() < 6


def test_it_scores_the_first_test_images_as_it_did_when_it_was_trained(model, shared):
    images = np.load(shared / "data/cifar10/valid_32x32.npy")[:32]
    assert model.bits_per_dim(images).mean() == pytest.approx(3.1899, abs=1e-3)
