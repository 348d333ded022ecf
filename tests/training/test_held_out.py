"""Which images a run validates and closes on, and what it keeps about those that it trained on."""

import getpass
import json

import numpy as np
import pytest

import flows
from flows.data.provenance import image_hash
from flows.errors import FlowsError
from flows.runs.hashes import trained_on, validated_on
from flows.training.datasets import held_out_images
from tests.helpers import smooth_images
from tests.training import toys

SHAPE = (4, 4, 3)


def hashes(images):
    return {image_hash(image) for image in images}


def sorted_by_class(count, seed):
    """Smooth images first and noise last, which costs twice the bits."""
    noise = np.random.default_rng(seed).integers(256, size=(count // 2, *SHAPE), dtype=np.uint8)
    return np.concatenate([smooth_images(count // 2, SHAPE, seed), noise])


def test_figures_on_a_sorted_file_are_fair_and_the_closing_one_is_of_other_images(fit, tmp_path):
    valid, file = sorted_by_class(2000, 1), tmp_path / "valid.npy"
    np.save(file, valid)
    result = fit(steps=10, total_bs=40, valid_data=file, iw_samples=1)
    scores = flows.load(result.best, flow_constructor=toys.linear).bits_per_dim(valid, 1)
    assert abs(scores[:256].mean() - scores.mean()) > 10 * result.stderr  # the first rows would mislead
    assert (result.valid_images, result.images) == (256, 400)
    assert abs(result.bpd - scores.mean()) < 3 * result.stderr
    assert abs(result.valid_bpd - scores.mean()) < 3 * scores.std() / 16

    held_out, chosen_on = held_out_images(tmp_path / "run"), validated_on(tmp_path / "run")
    assert len(held_out) == 2000 - 256 and not set(held_out.hashes()) & set(chosen_on)
    assert result.bpd == pytest.approx(scores[held_out.sample(400).rows].mean(), abs=1e-5)


def test_a_holdout_is_a_random_sample_without_copies_of_training_images(fit, tmp_path, caplog):
    images, run = smooth_images(300, SHAPE), tmp_path / "run"
    images[250:] = images[:50]
    np.save(tmp_path / "all.npy", images)
    result = fit(steps=1, data=tmp_path / "all.npy", holdout=60, valid_limit=60)
    held_out = held_out_images(run)
    assert len(trained_on(run)) == 240 and not set(trained_on(run)) & set(held_out.hashes())
    assert set(trained_on(run)) | set(held_out.hashes()) == hashes(images)
    assert result.valid_images == len(held_out) < 60 and f"{60 - len(held_out)} of the 60" in caplog.text
    assert held_out.rows.min() < 100 and held_out.rows.max() > 200
    assert fit(steps=2, data=tmp_path / "all.npy", holdout=60, valid_limit=60).step == 2


def test_validation_leaves_out_what_any_ancestor_trained_on(fit, data, tmp_path):
    first, others = np.load(data / "train_4x4.npy"), smooth_images(30, SHAPE, 8)
    fit("first", steps=1)
    fit("second", steps=2, data=others[:10], valid_limit=0, restore_checkpoint=tmp_path / "first")
    settings = {"data": others[24:], "valid_data": np.concatenate([first[:2], others[5:25]])}
    fit(steps=1, **settings, init_from=tmp_path / "second")
    assert set(validated_on(tmp_path / "run")) == hashes(others[10:24])
    (tmp_path / "second").rename(tmp_path / "gone")
    assert fit(steps=2, **settings).valid_images == 14


def test_a_resume_finds_one_changed_row_and_ignores_a_touch(fit, data):
    file, images = data / "train_4x4.npy", smooth_images(5000, SHAPE)
    np.save(file, images)
    fit(steps=1)
    file.touch()
    assert fit(steps=2).step == 2
    images[4321, 0, 0, 0] ^= 1
    np.save(file, images)
    with pytest.raises(FlowsError, match="row 4321"):
        fit(steps=3)


def test_checkpoints_and_the_closing_result_name_no_path(fit, tmp_path):
    source = fit("source", steps=1).best
    result = fit(steps=1, init_from=source, mirror=tmp_path / "copy", iw_samples=1)
    for file in (result.best, tmp_path / "run/evaluation.json"):
        assert tmp_path.name.encode() not in file.read_bytes()
        assert f"/{getpass.getuser()}".encode() not in file.read_bytes()
    assert json.loads((tmp_path / "run/config.json").read_text())["init_from"] == str(source)
