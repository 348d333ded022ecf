"""Continuous data, conditions, and the user's own transform, loss, optimiser and hooks."""

import numpy as np
import pytest

import flows
from flows.errors import FlowsError
from tests.training import toys
from tests.training.toys import metrics, stored_bytes


def test_own_transform_loss_and_optimiser_resume_bit_for_bit_and_are_not_needed_to_load(fit):
    own = {"transform": toys.crop, "loss": toys.penalised, "optimizer": toys.SignMomentum, "flip": True}
    fit(steps=3, **own)
    result = fit(steps=7, **own)
    assert stored_bytes(result.checkpoint) == stored_bytes(fit("whole", steps=7, **own).checkpoint)
    assert flows.load(result.best, flow_constructor=toys.linear).shape == (2, 2, 3)
    for name in own:
        with pytest.raises(FlowsError, match=f"--{name}"):
            fit(steps=8, **own | {name: None})


def test_a_loss_changes_the_weights_but_the_logs_show_the_true_bound(fit, tmp_path):
    plain, penalised = fit("plain", steps=3), fit(steps=3, loss=toys.penalised)
    first, other = metrics(tmp_path / "plain")[0], metrics(tmp_path / "run")[0]
    assert other["bpd"] == pytest.approx(first["bpd"]) and other["grad_norm"] > 2 * first["grad_norm"]
    assert penalised.valid_bpd != plain.valid_bpd


@pytest.mark.slow
def test_a_loss_on_the_latent_works_for_a_multi_scale_model(fit):
    glow = {"model": "glow", "filters": 2, "scales": 2, "steps_per_level": 1, "valid_limit": 0}
    assert fit(steps=1, **glow, loss=toys.penalised).state == "finished"


def test_after_a_crop_validation_takes_whole_images_if_the_model_can_and_else_their_centres(
    fit, data, caplog
):
    valid, settings = np.load(data / "valid_4x4.npy"), {"steps": 2, "transform": toys.crop, "iw_samples": 1}
    result = fit("any", model=toys.per_channel, **settings)
    model = flows.load(result.best, flow_constructor=toys.per_channel)
    assert result.valid_bpd == pytest.approx(model.bits_per_dim(valid, 1).mean()) == result.bpd

    result = fit("fixed", **settings)
    model = flows.load(result.best, flow_constructor=toys.linear)
    assert result.valid_bpd == pytest.approx(model.bits_per_dim(valid[:, 1:3, 1:3], 1).mean())
    assert result.bpd is None and "--test-data" in caplog.text
    assert fit("fixed", **settings, test_data=valid[:, :2, :2]).images == 10


def test_continuous_data_with_a_condition_trains_from_files_as_from_arrays(fit, tmp_path):
    rng, arrays = np.random.default_rng(0), {}
    for prefix, count in [("", 60), ("valid_", 20)]:
        arrays[f"{prefix}condition"] = condition = rng.normal(size=(count, 2)).astype(np.float32)
        arrays[f"{prefix}data"] = 1000 * (condition[:, None, None, :1] + rng.normal(size=(count, 2, 2, 1)))
    files = {name: tmp_path / f"{name}.npy" for name in arrays}
    for name, array in arrays.items():
        np.save(files[name], array)
    settings = {"model": toys.shifted, "continuous": True, "iw_samples": 1, "sample_count": 2}
    fit(steps=2, **settings, **files)
    result = fit(steps=4, **settings, **files)
    assert stored_bytes(result.checkpoint) == stored_bytes(
        fit("arrays", steps=4, **settings, **arrays).checkpoint
    )

    model = flows.load(result.best, flow_constructor=toys.shifted)
    expected = model.nats_per_dim(arrays["valid_data"], condition=arrays["valid_condition"]).mean()
    assert result.nats_per_dim == pytest.approx(expected) == result.valid_nats_per_dim and result.bpd is None
    assert 7.5 < metrics(tmp_path / "run", "nats_per_dim")[-1]["nats_per_dim"] < 10  # about log 1000 + 1.8
    assert (tmp_path / "run/samples/step-00000004.png").exists()
    np.save(files["condition"], -arrays["condition"])
    with pytest.raises(FlowsError, match="other conditions"):
        fit(steps=5, **settings, **files)


def test_hooks_see_the_metrics_that_are_logged(fit, tmp_path):
    seen = []
    fit(steps=5, steps_per_log=2, steps_per_val=4, hooks=lambda trainer: seen.append(trainer.metrics))
    assert [line["step"] for line in seen] == [1, 2, 3, 4, 5] and "valid_bpd" not in seen[2]
    for key in ("bpd", "lr", "grad_norm", "valid_bpd"):
        logged = {line["step"]: line[key] for line in metrics(tmp_path / "run", key)}
        assert len(logged) >= 2 and logged == {step: seen[step - 1][key] for step in logged}
