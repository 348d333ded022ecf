"""Whole runs in this process."""

import json
import os
import signal

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import flows
from flows.cli.main import main
from flows.data.store import open_images
from flows.errors import FlowsError
from flows.models.load import load
from flows.runs.checkpoints import read_checkpoint
from flows.runs.lock import FolderLock
from tests.helpers import smooth_images
from tests.training import toys
from tests.training.toys import (
    metrics,
    pass_ten_minutes,
    snapshot,
    status,
    steps_logged,
    steps_saved,
    stored_bytes,
)


def test_a_preset_learns_and_resumes_bit_for_bit(data, tmp_path, capsys):
    def command(name, steps, *more):
        flags = f"--model vflow-tiny --data {data} --logdir {tmp_path / name} --steps {steps} --total-bs 6"
        flags += " --filters 4 --dropout-p 0.2 --flip --steps-per-log 10 --steps-per-val 10"
        assert main(["train", *flags.split(), *more]) == 0

    quiet = ["--sample-count", "0", "--iw-samples", "0", "--valid-limit", "0"]
    command("whole", 30, "--sample-count", "4")
    shown = capsys.readouterr()
    command("parts", 13, *quiet)
    command("parts", 30, *quiet)
    run = tmp_path / "whole"
    assert stored_bytes(run) == stored_bytes(tmp_path / "parts")
    assert steps_logged(tmp_path / "parts") == [10, 13, 20, 30]

    first, *_, last = metrics(run)
    assert last["bpd"] < first["bpd"]
    assert last["bpd"] == pytest.approx(
        last["bpd_flow"] + last["bpd_dequantization"] + last["bpd_augmentation"]
    )
    assert min(last[f"grad_norm_{flow}"] for flow in ("dequant", "posterior", "flow")) > 0
    evaluation = json.loads((run / "evaluation.json").read_text())
    assert evaluation["bpd"] == pytest.approx(metrics(run, "valid_bpd")[-1]["valid_bpd"], abs=1e-5)
    assert f"{evaluation['bpd']:.3f}"[:-1] in shown.out and "chose this checkpoint" in shown.out
    assert (status(run)["state"], status(run)["reason"]) == ("finished", "steps")
    assert "length: 30 steps" in shown.err and "length: 30 steps" in (run / "console.log").read_text()
    assert "tensorflow" in (run / "launches.jsonl").read_text()
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert {"bpd", "valid_bpd", "lr", "grad_norm", "images_per_second"} <= set(events.Tags()["scalars"])
    assert events.Tags()["images"] == ["samples"] and (run / "samples/step-00000030.png").exists()
    assert load(run / "best.safetensors").spec.filters == 4


def test_logged_bits_per_dim_are_those_of_the_model(fit, data, tmp_path):
    result = fit(steps=1, total_bs=40, lr=0, valid_limit=7)
    model = load(result.checkpoint, flow_constructor=toys.linear)
    train_bpd = model.bits_per_dim(np.load(data / "train_4x4.npy"), iw_samples=1).mean()
    assert metrics(tmp_path / "run")[0]["bpd"] == pytest.approx(train_bpd, abs=0.01)  # other noise
    valid = open_images(data, "valid").sample(7, last=True)
    assert result.valid_bpd == pytest.approx(flows.evaluate(model, valid, iw_samples=1).bpd)


def test_a_resume_may_change_limits_but_nothing_else(fit, data, tmp_path):
    run = tmp_path / "run"
    first = fit(steps=2)
    before = snapshot(run)
    assert fit(steps=2) == first
    other = tmp_path / "other.npy"
    np.save(other, smooth_images(40, (4, 4, 3), seed=5))
    for change, message in [
        ({"total_bs": 8, "seed": 1}, r"seed \(--seed\) was 0 and is now 1; total_bs \(--total-bs\) was 6"),
        ({"bits": 5}, "bits .* was 8 and is now 5"),
        ({"flip": True}, "flip"),
        ({"model": "flowpp-tiny"}, "model"),
        ({"data": other, "valid_data": data}, "other training images"),
        ({"valid_data": other}, "other validation images"),
        ({"stages": [{}]}, "a run without stages"),
    ]:
        with pytest.raises(FlowsError, match=message):
            fit(steps=4, **change)
    with FolderLock(run), pytest.raises(FlowsError, match="in use by another job"):
        fit(steps=4)
    assert snapshot(run) == before
    moved = data.rename(tmp_path / "moved")
    assert fit(steps=4, data=moved, micro_batch=2, steps_per_log=2, keep_last=1, recompute=False).step == 4
    assert steps_logged(run) == [1, 2, 4]


def test_a_folder_of_something_else_is_left_alone(fit, tmp_path):
    (tmp_path / "config.json").write_text('{"theme": "dark"}')
    with pytest.raises(FlowsError, match="not from `flows train`"):
        fit(".", steps=1)
    assert (tmp_path / "config.json").read_text() == '{"theme": "dark"}'


def test_a_signal_during_validation_saves_and_the_validation_is_made_up(fit, tmp_path):
    np.save(tmp_path / "valid.npy", smooth_images(100, (4, 4, 3), seed=3))
    settings = {"steps": 8, "steps_per_val": 4, "valid_data": tmp_path / "valid.npy", "valid_limit": 100}

    def signal_at_the_next_read(trainer):
        (reader,) = trainer.datasets.valid.readers
        read = reader.read
        reader.read = lambda rows: (os.kill(os.getpid(), signal.SIGUSR1), read(rows))[1]

    stopped = fit(**settings, hooks=(3, signal_at_the_next_read))
    assert (stopped.state, stopped.step, status(tmp_path / "run")["state"]) == ("stopped", 4, "stopped")
    assert steps_logged(tmp_path / "run", "valid_bpd") == []
    assert stored_bytes(fit(**settings).checkpoint) == stored_bytes(fit("whole", **settings).checkpoint)
    assert steps_logged(tmp_path / "run", "valid_bpd") == [4, 8]


def test_a_signal_during_start_up_saves_step_zero(fit, monkeypatch):
    linear, whole = toys.linear, stored_bytes(fit("whole", steps=2).checkpoint)
    with monkeypatch.context() as patch:
        patch.setattr(toys, "linear", lambda spec: (os.kill(os.getpid(), signal.SIGTERM), linear(spec))[1])
        stopped = fit(steps=2)
    assert (stopped.state, stopped.step) == ("stopped", 0) and stored_bytes(fit(steps=2).checkpoint) == whole


def test_minutes_are_a_total_and_drive_the_schedule(fit, tmp_path):
    settings = {"lr_schedule": "linear", "lr": 0.01, "hooks": pass_ten_minutes}
    result = fit(minutes=60, **settings)
    assert (result.reason, result.step) == ("minutes", 6)
    rates = [line["lr"] for line in metrics(tmp_path / "run")]
    assert rates == pytest.approx([0.005, 0.01, 0.01, 0.0075, 0.005, 0.0025], abs=3e-4)
    assert fit(minutes=80, **settings).step == 8


def test_patience_keeps_and_evaluates_the_best(fit, data, tmp_path):
    np.save(tmp_path / "test.npy", smooth_images(5, (4, 4, 3), seed=9))
    settings = {"steps": 50, "steps_per_val": 2, "steps_per_dump": 1, "keep_last": 2, "ema_decay": 0}
    settings |= {"holdout": 8, "test_data": tmp_path / "test.npy", "iw_samples": 3}
    settings |= {"lr_schedule": lambda step: 0.01 if step <= 4 else 0.0}
    assert fit(**settings | {"steps": 6, "iw_samples": 0}, patience=3).reason == "steps"
    result = fit(**settings, patience=3)
    assert (result.reason, result.step, steps_saved(tmp_path / "run")) == ("patience", 10, [4, 9, 10])
    evaluation = json.loads((tmp_path / "run/evaluation.json").read_text())
    assert (evaluation["step"], evaluation["num_images"], evaluation["iw_samples"]) == (4, 5, 3)
    assert evaluation["bpd"] == result.bpd and "chose this checkpoint" not in json.dumps(evaluation)
    held_out = open_images(data, "train").sample(8, last=True)
    model = load(result.best, flow_constructor=toys.linear)
    assert result.valid_bpd == pytest.approx(flows.evaluate(model, held_out, iw_samples=1).bpd)
    assert read_checkpoint(result.best, groups=()).data["count"] == 32


def test_target_and_hooks_stop_a_run(fit, tmp_path):
    assert fit("target", steps=50, steps_per_val=3, target_bpd=20).step == 3
    assert status(tmp_path / "target")["reason"] == "target_bpd"

    def hook(trainer):
        trainer.record(size=trainer.ema_model().sample(1).size)
        if trainer.step == 4:
            trainer.stop("enough")

    assert fit(steps=50, hooks=[(2, hook)], profile_steps=1).reason == "enough"
    assert [(line["step"], line["size"]) for line in metrics(tmp_path / "run", "size")] == [(2, 48), (4, 48)]
    assert list(tmp_path.glob("run/tensorboard/plugins/profile/*/*.xplane.pb"))


def test_weights_that_a_hook_has_taken_stay_those_of_their_step(fit):
    taken = []
    fit(steps=3, hooks=lambda t: taken.append((t.ema_model().layout, t.ema_model().weights)))
    layout, weights = taken[0]
    assert np.array_equal(
        weights, layout.pack(read_checkpoint(fit("one", steps=1).checkpoint).tensors["ema"])
    )
    assert not np.array_equal(weights, taken[2][1])


def test_untidy_arrays_at_two_paths_train_like_the_clean_folder(fit, data, tmp_path):
    for split in ("train", "valid"):
        np.save(tmp_path / f"{split}.npy", np.load(data / f"{split}_4x4.npy").transpose(0, 3, 1, 2) / 255)
    untidy = {"data": tmp_path / "train.npy", "pixel_range": "unit", "layout": "nchw", "steps": 3}
    with pytest.raises(FlowsError, match="--valid-data FILE.*--holdout"):
        fit("untidy", **untidy)
    results = fit("untidy", **untidy, valid_data=tmp_path / "valid.npy"), fit(steps=3)
    assert stored_bytes(results[0].checkpoint) == stored_bytes(results[1].checkpoint)
    assert results[0].valid_bpd == results[1].valid_bpd
    assert fit("alone", **untidy, valid_limit=0, iw_samples=1).valid_bpd is None


def test_float16_lowers_its_loss_scale_rather_than_skip(fit, tmp_path):
    def overflow(trainer):
        trainer.state.loss_scale = 2.0**22 if trainer.step == 1 else trainer.state.loss_scale

    fit(model="tests.training.toys:narrow", steps=3, precision="float16", hooks=overflow)
    fit("unscaled", model="tests.training.toys:narrow", steps=3)
    lines, unscaled = metrics(tmp_path / "run"), metrics(tmp_path / "unscaled")
    assert len(lines) == 3 and lines[-1]["skipped"] == 0 and 2**12 <= lines[-1]["loss_scale"] <= 2**15
    assert [x["grad_norm"] for x in lines] == pytest.approx([x["grad_norm"] for x in unscaled], rel=1e-3)


def test_soap_resumes_bit_for_bit_between_two_renewals_of_its_bases(fit, tmp_path):
    fit("whole", steps=18, optimizer="soap")
    fit("parts", steps=11, optimizer="soap")
    fit("parts", steps=18, optimizer="soap")
    assert stored_bytes(tmp_path / "whole") == stored_bytes(tmp_path / "parts")
    *_, basis = read_checkpoint(tmp_path / "whole").tensors["optimizer/basis"].values()
    assert (
        np.allclose(basis @ basis.T, np.eye(len(basis)), atol=1e-5)
        and np.abs(basis - np.eye(len(basis))).max() > 0.1
    )
