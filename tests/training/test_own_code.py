"""Training a user's own code: its settings, its check, and edits to it. Also the dry run."""

import json

import pytest

import flows
from flows.cli.main import main
from flows.errors import FlowsError
from flows.runs.checkpoints import read_checkpoint
from tests.training import toys
from tests.training.toys import snapshot, steps_logged


def test_model_args_are_typed_stored_and_compared(fit, data, tmp_path):
    (tmp_path / "run.toml").write_text('model = "tests.training.toys:shifted"\n[model_args]\nby = 1\n')
    flags = f"train --config {tmp_path / 'run.toml'} --data {data} --steps 1 --sample-count 0 --iw-samples 0"
    flags += " --no-check --plain --logdir"
    assert main([*flags.split(), str(tmp_path / "file")]) == 0
    assert main([*flags.split(), str(tmp_path / "flag"), "--model-arg", "by=7", "--model-arg", "by=2"]) == 0
    assert [read_checkpoint(tmp_path / n).spec.model_args for n in ("file", "flag")] == [{"by": 1}, {"by": 2}]
    fit(model=toys.shifted, steps=1, model_args={"by": 3})
    with pytest.raises(FlowsError, match="--model-arg by was 3.0 and is now 0.0"):
        fit(model=toys.shifted, steps=2)
    assert fit(model=toys.shifted, steps=2, model_args={"by": "3"}).step == 2


def test_a_keyword_that_is_newer_than_the_run_may_keep_its_default(fit, monkeypatch):
    shifted, name = toys.shifted, "tests.training.toys:shifted"
    monkeypatch.setattr(toys, "shifted", lambda spec: shifted(spec))
    assert not read_checkpoint(fit(model=name, steps=1).checkpoint).spec.model_args
    monkeypatch.undo()
    with pytest.raises(FlowsError, match="--model-arg by was not given and is now 1"):
        fit(model=name, steps=2, model_args={"by": 1})
    assert fit(model=name, steps=2).step == 2


def test_edited_code_is_refused_unless_it_was_meant(fit, tmp_path, monkeypatch):
    settings = {"model": toys.shifted, "steps": 2, "iw_samples": 1}
    first = fit(**settings)
    monkeypatch.setattr(toys.Shift, "_amount", lambda self, context: 1.0)
    for name, origin in [("run", None), ("a", "init_from"), ("b", "restore_checkpoint")]:
        with pytest.raises(FlowsError, match="toys:shifted no longer computes.*--edited"):
            fit(name, **settings, **({origin: first.best} if origin else {}))
    result = fit(**settings, edited=True)
    assert result.bpd == pytest.approx(result.valid_bpd) and result.bpd > first.bpd + 0.3
    assert steps_logged(tmp_path / "run", "valid_bpd") == [2] and fit(**settings | {"steps": 3}).step == 3


def test_a_wrong_layer_is_caught_before_training_unless_unchecked(fit, tmp_path, monkeypatch):
    monkeypatch.setattr(toys.Shift, "forward", lambda self, x, context=None: (2 * x, toys.per_image(x)))
    with pytest.raises(FlowsError, match="flow/shift"):
        fit(model=toys.shifted, steps=1, check=True)
    assert not (tmp_path / "run").exists()
    fit(model=toys.shifted, steps=1)
    assert json.loads((tmp_path / "run/config.json").read_text())["check"] is False


class Own(flows.Affine):
    pass


def test_a_coupling_may_be_an_object_and_is_never_imported_from_a_checkpoint(fit, tmp_path):
    settings = {"model": "realnvp", "filters": 2, "blocks": 1, "scales": 1, "steps_per_level": 1, "steps": 0}
    source = fit(**settings, coupling=Own, valid_limit=0).checkpoint
    assert read_checkpoint(source).spec.coupling.endswith("test_own_code:Own")
    with pytest.raises(FlowsError, match="name it again with --coupling"):
        fit("more", model=None, steps=1, init_from=source)


def test_a_dry_run_writes_nothing_and_foretells_the_run(fit, tmp_path):
    before = snapshot(tmp_path)
    plan = fit(n_epochs=3, dry_run=True, steps_per_dump=4, keep_last=0, micro_batch=2)
    assert snapshot(tmp_path) == before and not (tmp_path / "run").exists()
    rows = dict(line.split(maxsplit=1) for line in plan.summary.splitlines()[1:])
    assert (plan.state, plan.step, rows["epochs"], rows["micro-batch"]) == ("planned", 20, "3", "2")
    stored = read_checkpoint(fit(steps=2).checkpoint)
    assert rows["parameters"] == str(stored.parameters) and "6 checkpoints" in rows["disk"]
    before = snapshot(tmp_path)
    assert "of which 2 are done" in fit(steps=9, dry_run=True).summary
    assert fit("staged", stages=["steps=2", "minutes=1"], dry_run=True).summary.count("dry run of") == 2
    assert snapshot(tmp_path) == before
