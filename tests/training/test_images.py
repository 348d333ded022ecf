"""Arrays, labels, noisy images and changed files."""

import json
import re

import cv2
import numpy as np
import pytest

from flows.data.arrays import DataChanged
from flows.errors import FlowsError
from flows.models.load import load
from flows.runs.checkpoints import read_checkpoint
from tests.helpers import smooth_images
from tests.training import toys
from tests.training.toys import metrics, status, steps_saved, stored_bytes

SHAPE = (4, 4, 3)


def test_arrays_train_and_resume_like_their_files(fit, data):
    train, valid = (np.load(data / f"{split}_4x4.npy") for split in ("train", "valid"))
    fit(data=train, valid_data=valid, steps=2)
    result, files = fit(data=train, valid_data=list(valid), steps=4, iw_samples=1), fit("files", steps=4)
    assert stored_bytes(result.checkpoint) == stored_bytes(files.checkpoint)
    assert result.bpd == pytest.approx(files.valid_bpd)
    with pytest.raises(FlowsError, match="other training images"):
        fit(data=train[::-1], valid_data=valid, steps=5)


def test_labels_condition_training_validation_and_the_grid(fit, data, tmp_path):
    sets = {}
    for split, count in [("train", 40), ("valid", 10)]:  # class 0 is dark, and class 1 bright
        labels = np.arange(count) % 2
        images = smooth_images(count, SHAPE, count) // 8 + (40 + 140 * labels).astype(np.uint8).reshape(
            -1, 1, 1, 1
        )
        np.save(data / f"{split}_4x4.npy", images), np.save(data / f"{split}_4x4.labels.npy", labels)
        sets[split] = images, labels
    settings = {"model": toys.shifted, "lr": 0.05, "ema_decay": 0.5, "steps": 60}
    result = fit(**settings, labels=True, sample_count=64, iw_samples=1)
    model, (images, labels) = load(result.best, flow_constructor=toys.shifted), sets["valid"]
    given, swapped = (model.bits_per_dim(images, 1, labels=y).mean() for y in (labels, 1 - labels))
    assert result.valid_bpd == pytest.approx(given) == result.bpd and swapped > given + 1
    grid = cv2.imread(str(tmp_path / "run/samples/step-00000060.png"))
    assert grid[::6, ::12].mean() + 60 < grid[::6, 6::12].mean()  # a column for each class in turn

    arrays = {"data": sets["train"][0], "labels": sets["train"][1], "valid_data": images}
    assert fit("arrays", **settings, **arrays, valid_labels=labels).valid_bpd == result.valid_bpd
    with pytest.raises(FlowsError, match="validation images have the label 2"):
        fit("beyond", **settings, **arrays, valid_labels=labels + 1)
    with pytest.raises(FlowsError, match="--labels"):
        fit(**settings)
    np.save(data / "train_4x4.labels.npy", 1 - sets["train"][1])
    with pytest.raises(FlowsError, match="other labels"):
        fit(**settings, labels=True)


def test_the_loss_of_a_noisy_model_is_never_called_bits_per_dim(fit, data, tmp_path, caplog):
    settings = {"noise_std": 0.1, "iw_samples": 1, "lr": 0, "total_bs": 40}
    fit(**settings, steps=1)
    result, run = fit(**settings, steps=2), tmp_path / "run"
    model = load(run, flow_constructor=toys.linear)
    assert result.valid_loss == pytest.approx(-model.log_weight(np.load(data / "valid_4x4.npy")).mean() / 48)
    on_train = -model.log_weight(np.load(data / "train_4x4.npy")).mean() / 48
    assert metrics(run, "loss")[-1]["loss"] == pytest.approx(on_train, abs=0.1)  # other noise
    texts = [caplog.text, *(path.read_text() for path in run.glob("*.[jl]*"))]
    texts.append(json.dumps(read_checkpoint(run, groups=()).state))
    assert (
        not re.findall(r'bits/dim|bpd\w*": [^n]', "".join(texts)) and not (run / "evaluation.json").exists()
    )


def test_a_file_that_changes_stops_the_run_and_then_its_resume(fit, data, tmp_path):
    file, images = data / "train_4x4.npy", smooth_images(3000, SHAPE)
    np.save(file, images)
    with pytest.raises(DataChanged, match="train_4x4.npy was changed.*saved at step"):
        fit(steps=40, hooks=(3, lambda trainer: np.save(file, images[:10])))
    assert status(tmp_path / "run")["state"] == "failed" and 3 <= steps_saved(tmp_path / "run")[-1] < 40
    edited = images.copy()
    edited[1] = 0
    np.save(file, edited)
    with pytest.raises(FlowsError, match="train_4x4.npy holds other training images.*row 1"):
        fit(steps=40)
    np.save(file, images)
    assert stored_bytes(fit(steps=40).checkpoint) == stored_bytes(fit("whole", steps=40).checkpoint)


def test_replaced_test_images_are_scored_anew(fit, tmp_path):
    file = tmp_path / "test.npy"
    for seed in (5, 6):
        np.save(file, smooth_images(6, SHAPE, seed))
        result = fit(steps=2, test_data=file, iw_samples=1)
        model = load(result.best, flow_constructor=toys.linear)
        assert result.bpd == pytest.approx(model.bits_per_dim(np.load(file), 1).mean())


def test_misleading_images_are_named_and_any_channels_get_a_grid(fit, tmp_path, caplog):
    images = smooth_images(20, (4, 4, 7))
    images[:2] = np.array([0, 9], np.uint8).reshape(2, 1, 1, 1)
    fit(steps=1, data=images, valid_limit=0, layout="nhwc", sample_count=2)
    assert re.search("training images: 2 of the 20 .*constant", caplog.text)
    assert (tmp_path / "run/samples/step-00000001.png").exists()
