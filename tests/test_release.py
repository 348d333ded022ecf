"""What release 0.1.0 offered and stored. The files in stored/ were written by it, and are never rewritten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import flows
from flows.cli.main import main

STORED = Path(__file__).parent / "stored"
DATA = STORED / "format-1-data"


@pytest.mark.parametrize("stored", sorted(STORED.glob("*.safetensors")), ids=lambda path: path.stem)
def test_a_checkpoint_of_each_family_scores_and_samples_the_same(stored):
    expected, model = json.loads(stored.with_suffix(".json").read_text()), flows.load(stored)
    images = np.reshape(expected["images"], (-1, *model.shape))
    np.testing.assert_allclose(model.bits_per_dim(images, 2, seed=0), expected["bits_per_dim"], atol=1e-4)
    if "sample" in expected:
        np.testing.assert_allclose(model.sample(2, seed=1).ravel().astype(int), expected["sample"], atol=1)


def test_a_half_finished_run_continues_to_the_same_score_and_hooks_see_the_same_trainer(tmp_path):
    expected, seen = json.loads((STORED / "format-1-run.json").read_text()), []
    run = shutil.copytree(STORED / "format-1-run", tmp_path / "run")

    def hook(trainer):
        assert trainer.group.is_chief and (trainer.group.rank, trainer.group.size) == (0, 1)
        config = trainer.config
        assert (config.total_bs, config.limits.steps, config.schedule.lr) == (4, 12, 0.01)
        assert trainer.state.step == trainer.step and trainer.state.best_step is not None
        trainer.record(size=trainer.ema_model().layout.size)
        seen.append(trainer.step)
        if trainer.step == 12:
            trainer.stop("enough")

    result = flows.train(data=DATA, logdir=run, hooks=[(1, hook)], **expected["settings"])
    assert seen == list(range(7, 13)) and result.step == expected["step"]
    assert result.bpd == pytest.approx(expected["bpd"], abs=1e-4)
    assert '"size"' in (run / "metrics.jsonl").read_text()


def test_a_result_opens_and_comes_out_again(tmp_path):
    folder = shutil.copytree(STORED / "format-1-result", tmp_path / "result")
    checkpoint = STORED / "format-1-flowpp-tiny.safetensors"
    again = flows.evaluate(checkpoint, DATA, iw_samples=4, json=folder / "again.json")
    assert again.bpd == pytest.approx(json.loads((folder / "result.json").read_text())["bpd"], abs=1e-5)
    assert again.audit["reused_draws"] == 40
    for old in ("result.json", "result.csv"):
        out = tmp_path / f"{old}-difference.json"
        assert main(["compare", str(folder / old), str(folder / "again.json"), "--json", str(out)]) == 0
        assert json.loads(out.read_text())["difference"] == pytest.approx(0, abs=1e-5)


def test_a_run_that_starts_from_an_old_swift_keeps_its_edition(tmp_path):
    old = STORED / "format-1-run" / "checkpoints" / "step-00000006.safetensors"
    quick = dict(steps=0, valid_limit=0, sample_count=0, iw_samples=0)
    model = flows.load(flows.train(data=DATA, logdir=tmp_path, init_from=old, **quick).checkpoint)
    assert model.spec == flows.load(old).spec and np.array_equal(model.weights, flows.load(old).weights)
    assert json.loads((tmp_path / "config.json").read_text())["optimizer"] == "adam"
