import json

import cv2
import numpy as np
import pytest

from flows.cli.main import main


@pytest.fixture
def info(capsys):
    def info(*args):
        capsys.readouterr()
        assert main(["info", "--json", *map(str, args)]) == 0
        return json.loads(capsys.readouterr().out)

    return info


def test_presets(info):
    assert "flowpp-tiny" in info()
    facts = info("flowpp-cifar10")
    assert (facts["parameters"], facts["model"]["filters"], facts["training"]["lr"]) == (31_443_440, 96, 3e-4)


def test_data_and_runs(info, fit, data, tmp_path, capsys):
    assert {split: facts["count"] for split, facts in info(data).items()} == {"train": 40, "valid": 10}
    file = info(data / "train_4x4.npy")
    checkpoint = fit(steps=2).checkpoint
    facts = info(tmp_path / "run")
    assert (facts["step"], facts["parameters"], facts["run"]["state"]) == (2, 2 * 48 + 9, "finished")
    assert facts["trained_on"]["digest"] == file["digest"] and file["shape"] == "4x4x3"
    assert main(["info", str(checkpoint)]) == 0 and "toys:linear" in capsys.readouterr().out

    checkpoint.write_bytes(checkpoint.read_bytes()[:-4] + b"flip")
    for what, message in [(checkpoint, "damaged"), ("flowpp-cifar", "did you mean"), (tmp_path, "neither")]:
        assert main(["info", str(what)]) == 1 and message in capsys.readouterr().err


def test_data_is_looked_at(info, data, tmp_path, capsys):
    train = np.load(data / "train_4x4.npy")
    np.save(data / "valid_4x4.npy", train[[0, 1, 1]])
    np.save(data / "train_4x4.labels.npy", np.arange(40) % 3)
    facts = info(data, "--grid", tmp_path / "grid.png")
    assert (facts["train"]["classes"], facts["valid"]["classes"]) == (3, None)
    assert np.array_equal(cv2.imread(str(tmp_path / "grid.png"))[:4, 6:10, ::-1], train[1])
    assert main(["info", str(data), "--grid", str(tmp_path / "grid.png")]) == 0
    printed = capsys.readouterr().out
    assert "1 of the 3 images are duplicates" in printed and "3 of the 3 validation images" in printed
