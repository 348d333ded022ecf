import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from flows.distributed import Group, StopSignals
from flows.evaluation import watch as watching
from flows.evaluation.options import EvaluationOptions, WatchOptions
from flows.files import write_json
from flows.runs.events import EventWriter
from flows.runs.layout import Run
from flows.runs.load import load
from flows.using.grids import encode_png
from tests.evaluation import toys
from tests.evaluation.toys import BELL, flows, read_json, save_bell


def watch(run, data, options, timeout, on_result, flow_constructor):
    patience = WatchOptions(watch_timeout=timeout)
    watching.watch(Group(), StopSignals(), run, data, options, patience, on_result, "ema", flow_constructor)


def scalars(folder, tag):
    return {event.step: event.value for event in EventAccumulator(str(folder)).Reload().Scalars(tag)}


def test_it_follows_a_run_to_its_end_past_lost_checkpoints(bell, data, caplog):
    steps, stale = [], []

    def train(result):
        steps.append(result.audit["step"])
        if len(steps) == 1:
            stale.append(save_bell(bell, step=8))
            stale[0].write_bytes(b"cut off")
            save_bell(bell, step=9, gain=1.5)
            Path(result.audit["checkpoint"]).unlink()
        elif len(steps) == 2:
            save_bell(bell, step=10, gain=1.0)
            write_json(bell / "status.json", {"state": "finished"})

    watch(bell, data, EvaluationOptions(iw_samples=2), timeout=600, on_result=train, flow_constructor=BELL)
    assert steps == [7, 9, 10] and f"skipping a checkpoint: {stale[0]}" in caplog.text
    logged = scalars(bell / "tensorboard" / "evaluation", "evaluation/bpd")
    assert list(logged) == steps and len(set(logged.values())) == 3
    expected = load(bell, "ema", BELL).bits_per_dim(np.load(data), 2).mean()
    assert logged[10] == pytest.approx(expected)
    assert read_json(bell / "evaluations" / "step-00000010.json")["bpd"] == pytest.approx(expected)
    assert len(list((bell / "evaluations").iterdir())) == 3


def test_a_checkpoint_may_be_deleted_while_it_is_scored(bell, data):
    def deleting(spec):  # called once the first checkpoint has been read
        for path in Run(bell).checkpoints()[:2]:
            path.unlink()
        return toys.bell(spec)

    save_bell(bell, step=8)
    save_bell(bell, step=9)
    results, options = [], EvaluationOptions(iw_samples=1)
    watch(bell, data, options, timeout=0, on_result=results.append, flow_constructor=deleting)
    assert [result.audit["step"] for result in results] == [7, 9]


def test_it_times_out_and_does_not_score_twice(bell, data, tmp_path, capsys):
    flags = ["--data", data, "--model", BELL, "--watch", "--watch-timeout", 0, "--watch-dir", tmp_path / "w"]
    flows("evaluate", bell, *flags, "--iw-samples", 2, "--json", tmp_path / "newest.json")
    assert "no new checkpoint" in capsys.readouterr().err and read_json(tmp_path / "newest.json")["step"] == 7
    flows("evaluate", bell, *flags, "--iw-samples", 2)
    assert "already scored" in capsys.readouterr().err
    flows("evaluate", bell, *flags, "--iw-samples", 3)
    assert "K = 3" in capsys.readouterr().out
    assert [path.name for path in bell.iterdir()] == ["checkpoints"]
    flows("evaluate", tmp_path / "never", *flags, expect=1)
    assert "no checkpoint came" in capsys.readouterr().err


def test_it_may_start_before_the_run(tmp_path, data, caplog):
    caplog.set_level("INFO", "flows")
    results, options = [], EvaluationOptions(iw_samples=1)
    with ThreadPoolExecutor() as pool:
        settings = {"timeout": 60, "on_result": results.append, "flow_constructor": BELL}
        watcher = pool.submit(watch, tmp_path / "late", data, options, **settings)
        while "waiting" not in caplog.text and not watcher.done():
            time.sleep(0.01)
        save_bell(tmp_path / "late")
        write_json(tmp_path / "late" / "status.json", {"state": "failed"})
        watcher.result()
    assert len(results) == 1 and "the run has failed" in caplog.text


def test_tensorboard_reads_the_events_and_forgets_purged_steps(tmp_path):
    with EventWriter(tmp_path) as events:
        events.hparams({"lr": 0.1, "model": "swift", "freeze": ()})
        events.purge(0)
        events.image(1, "samples", encode_png(np.zeros((4, 6, 3), np.uint8)), (4, 6, 3))
        for step in 1, 2, 3:
            events.scalars(step, {"bpd": step})
    with EventWriter(tmp_path) as events:
        events.purge(2)
        events.scalars(2, {"bpd": 5})
    assert scalars(tmp_path, "bpd") == {1: 1, 2: 5}
    assert EventAccumulator(str(tmp_path)).Reload().Images("samples")[0].width == 6
