import dataclasses
import os
import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from flows.errors import FlowsError
from flows.models.model import Model
from flows.models.registry import resolve_spec
from flows.runs import checkpoints as store
from flows.runs.checkpoints import Checkpoint, find_checkpoint, read_checkpoint, save_checkpoint
from flows.runs.layout import Run
from flows.runs.load import load

SPEC = resolve_spec("flowpp-tiny", (4, 4, 3))


def small(step=7):
    matrix = np.arange(6, dtype=np.float32).reshape(2, 3)
    raw = {"flow/W": matrix.T, "flow/s": np.array(2, np.float32)}
    return Checkpoint(
        SPEC, step, {"raw": raw, "optimizer/m": {"flow/W": -matrix}}, {"count": 3}, None, {"t": 1}
    )


def test_round_trip_in_a_plain_safetensors_file(tmp_path):
    path = save_checkpoint(tmp_path, small())
    stored = read_checkpoint(tmp_path)
    assert (stored.spec, stored.step, stored.data, stored.state, stored.path) == (
        SPEC,
        7,
        {"count": 3},
        {"t": 1},
        path,
    )
    np.testing.assert_equal(stored.tensors, small().tensors)
    assert stored.tensors["raw"]["flow/s"].shape == () and read_checkpoint(path, groups=()).tensors == {}
    assert load_file(path)["raw:flow/W"].tolist() == [[0, 3], [1, 4], [2, 5]]
    (tmp_path / "plain").touch()
    assert (
        os.listdir(path.parent) == [path.name] and path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    )


def test_no_changed_or_missing_byte_goes_unnoticed(tmp_path):
    path = save_checkpoint(tmp_path, small())
    content = path.read_bytes()
    flipped = [content[:i] + bytes([content[i] ^ 1]) + content[i + 1 :] for i in range(len(content))]
    for damaged in [*flipped, *(content[:size] for size in range(0, len(content), 13))]:
        path.write_bytes(damaged)
        with pytest.raises(store.DamagedCheckpoint, match=path.name):
            read_checkpoint(path)


def test_other_files_are_refused(tmp_path):
    save_file({"x": np.zeros(1)}, tmp_path / "foreign")
    (tmp_path / "pickled").write_bytes(pickle.dumps({"x": 1}))
    (tmp_path / "model-5.index").touch()
    messages = {"foreign": "no flowbits metadata", "pickled": "not a checkpoint", "model-5": "import-tf1"}
    for name, message in (messages | {"absent": "does not exist", ".": "holds no checkpoint"}).items():
        with pytest.raises(FlowsError, match=message):
            read_checkpoint(tmp_path / name)


def test_a_later_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(store, "FORMAT_VERSION", 2)
        save_checkpoint(tmp_path, small())
    with pytest.raises(FlowsError, match="format version 2.*upgrade"):
        read_checkpoint(tmp_path)


def test_order_is_by_stage_then_step(tmp_path):
    places = [("stage-2", 99_999_999), ("stage-2", 100_000_000), ("stage-10", 5)]
    paths = [save_checkpoint(tmp_path / stage, small(step)) for stage, step in places]
    (paths[-1].parent / ".step-00000009.safetensors.1.partial").touch()
    assert Run(tmp_path).checkpoints() == paths and find_checkpoint(tmp_path) == paths[-1]


def test_load_gives_the_weights_asked_for(tmp_path):
    layout = Model(SPEC).layout
    flats = {"raw": np.arange(layout.size, dtype=np.float32), "ema": np.ones(layout.size, np.float32)}
    save_checkpoint(
        tmp_path, Checkpoint(SPEC, 0, {name: layout.unpack(flat) for name, flat in flats.items()})
    )
    assert np.array_equal(load(tmp_path).weights, flats["ema"])
    assert np.array_equal(load(tmp_path, "raw").weights, flats["raw"])
    with pytest.raises(FlowsError, match="does not fit the model"):
        load(save_checkpoint(tmp_path, small()), "raw")


def test_a_name_in_a_checkpoint_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    spec = dataclasses.replace(SPEC, name="planted:model")
    with pytest.raises(FlowsError, match="--model module:function"):
        load(save_checkpoint(tmp_path, dataclasses.replace(small(), spec=spec)), "raw")
