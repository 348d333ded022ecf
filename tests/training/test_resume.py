"""What a run keeps when it is continued."""

import json

import pytest

import flows
from flows.errors import FlowsError
from flows.runs.checkpoints import read_checkpoint
from tests.training import toys
from tests.training.toys import metrics, steps_logged, stored_bytes


def test_a_run_keeps_its_recipe_when_the_preset_changes(fit, tmp_path):
    before = flows.Preset(toys.linear, recipe={"steps": 4, "epsilon": 1e-3})
    after = flows.Preset(toys.linear, recipe={"steps": 9, "epsilon": 1e-5, "shift": 0.3, "flip": True})
    assert fit(model=before, hooks=(2, toys.terminate_last_rank)).step == 2
    assert stored_bytes(fit(model=after).checkpoint) == stored_bytes(fit("whole", model=before).checkpoint)
    assert steps_logged(tmp_path / "run") == [1, 2, 3, 4]


def test_a_setting_that_a_stored_config_lacks_had_its_default(fit, tmp_path):
    fit(steps=1)
    file = tmp_path / "run/config.json"
    file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "flip"}))
    with pytest.raises(FlowsError, match="--flip"):
        fit(steps=2, flip=True)
    assert fit(steps=2).step == 2


def test_code_that_a_stored_config_names_is_never_imported(fit, tmp_path):
    fit(steps=1)
    file = tmp_path / "run/config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"transform": "no_such_module:crop"}))
    with pytest.raises(FlowsError, match="--transform.* was no_such_module:crop"):
        fit(steps=2)


def test_a_rewind_drops_later_validations_of_any_unit(fit, tmp_path):
    settings = {"noise_std": 0.1, "steps_per_val": 2, "steps_per_dump": 2}
    fit(steps=2, **settings | {"valid_limit": 0})
    with open(tmp_path / "run/metrics.jsonl", "a") as file:  # as a kill before the checkpoint would leave it
        file.write('{"step": 2, "valid_loss": 9.0, "valid_images": 10}\n')
    fit(steps=4, **settings)
    assert steps_logged(tmp_path / "run", "valid_loss") == [2, 4]


def test_a_folder_means_its_newest_to_continue_and_its_best_to_start_from(fit, tmp_path):
    settings = {"steps_per_val": 2, "ema_decay": 0, "lr_schedule": lambda step: 0.01 if step <= 2 else 0.5}
    overfitted = fit("source", steps=6, **settings)
    assert overfitted.best != overfitted.checkpoint
    started = fit("a", steps=0, init_from=tmp_path / "source")
    assert started.valid_bpd == pytest.approx(overfitted.valid_bpd)
    fit("b", steps=7, restore_checkpoint=tmp_path / "source")
    assert [line["step"] for line in metrics(tmp_path / "b")] == [7]
    assert fit("source", steps=7, **settings).step == 7 and steps_logged(tmp_path / "source") == [
        *range(1, 8)
    ]

    assert read_checkpoint(fit("a", steps=1, init_from=tmp_path / "source").checkpoint).step == 1
    for name, source in [("a", tmp_path / "b"), ("a", overfitted.checkpoint), ("source", tmp_path / "b")]:
        with pytest.raises(FlowsError, match="--init-from"):
            fit(name, steps=9, init_from=source)
