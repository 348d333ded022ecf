import signal
import subprocess
import time

import numpy as np
import pytest

from flows.evaluation.run import evaluate
from flows.runs.load import load
from tests.evaluation.toys import BELL, ROOT, noise_images, read_json, save_bell
from tests.helpers import command, run


@pytest.fixture
def again(bell, data, tmp_path):
    """Evaluate into one folder, check the result against the model, and say how many draws were reused."""

    def reused(iw_samples, checkpoint=bell, seed=0, weights="ema", flow_constructor=BELL, **options):
        settings = {"seed": seed, "weights": weights, "flow_constructor": flow_constructor, **options}
        result = evaluate(checkpoint, data, iw_samples=iw_samples, json=tmp_path / "r.json", **settings)
        model, images = load(checkpoint, weights, flow_constructor), np.load(data)[: result.num_images]
        np.testing.assert_allclose(
            result.per_image["bpd"], model.bits_per_dim(images, iw_samples, seed), atol=1e-5
        )
        for point in result.curve:
            assert point["bpd"] == pytest.approx(model.bits_per_dim(images, point["iw_samples"], seed).mean())
        return result.audit["reused_draws"]

    return reused


def test_other_numbers_of_images_and_draws_reuse_what_is_done(again):
    assert again(6, limit=4) == 0
    assert again(6, limit=9) == 4 * 6
    assert again(20, limit=2) == 2 * 6
    assert again(5, limit=3) == 3 * 4
    assert again(18) == 2 * 16 + 7 * 6
    assert again(20) == 2 * 20 + 9 * 18
    assert again(6) == 9 * 6 + 2 * 4


def test_progress_for_anything_else_is_not_reused_and_not_lost(again, data, tmp_path):
    assert again(2) == 0
    assert again(2, seed=1) == 0
    assert again(2, weights="raw") == 0
    assert again(2, precision="float64") == 0
    assert again(2, checkpoint=save_bell(tmp_path / "other", bits=4)) == 0
    assert again(2) == 22
    np.save(data, noise_images(11, seed=1))
    assert again(2) == 0


def test_an_edited_constructor_starts_again(again, caplog):
    again(2)
    assert again(2, flow_constructor="tests.evaluation.toys:edited_bell") == 0
    assert "no longer gives the numbers" in caplog.text


def test_a_changed_row_that_the_fingerprint_misses_is_scored_again(again, data):
    images = noise_images(4000)
    np.save(data, images)
    again(2, limit=5)
    images[1] = 0
    np.save(data, images)
    assert again(2, limit=5) == 4 * 2


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:1500] + b"??" + b[1502:]]
)
def test_damaged_progress_is_reported_and_replaced(again, tmp_path, caplog, damage):
    again(4)
    (file,) = tmp_path.glob("*.progress")
    file.write_bytes(damage(file.read_bytes()))
    assert again(4) == 0 and "starting again" in caplog.text
    assert again(4) == 44


def test_a_kill_and_a_signal_and_other_ranks_give_the_same_result(bell, data, tmp_path):
    out = tmp_path / "out" / "r.json"
    flags = [
        "evaluate",
        bell,
        "--data",
        data,
        "--model",
        BELL,
        "--json",
        out,
        "--save-every",
        0,
        "--limit",
        2,
    ]

    def saves():
        return [path.stat().st_mtime_ns for path in out.parent.glob("*.progress")]

    for ranks, how, code in (1, signal.SIGKILL, -9), (2, signal.SIGUSR1, 75):
        before = saves()
        process = subprocess.Popen(command(*flags, "--iw-samples", 2**24, ranks=ranks), cwd=ROOT)
        try:
            while saves() == before and process.poll() is None:
                time.sleep(0.01)
            process.send_signal(how)
            assert process.wait(120) == code and not out.exists()
        finally:
            process.kill()

    (file,) = out.parent.glob("*.progress")
    with np.load(file) as saved:
        done = saved["0"]["draws"]
    iw_samples = int(done.max()) + 5
    run(*flags[:-1], 3, "--iw-samples", iw_samples, ranks=2, cwd=ROOT)
    result, expected = read_json(out), load(bell, "ema", BELL).bits_per_dim(np.load(data)[:3], iw_samples)
    assert done.min() > 0 and result["reused_draws"] == done.sum() and result["ranks"] == 2
    np.testing.assert_allclose(result["per_image"]["bpd"], expected, atol=1e-6)


def test_fewer_images_than_ranks(bell, data, tmp_path):
    flags = ["--model", BELL, "--limit", 1, "--iw-samples", 5, "--json", tmp_path / "r.json", "--ranks", 2]
    done = run("evaluate", bell, "--data", data, *flags, cwd=ROOT)
    (expected,) = load(bell, "ema", BELL).bits_per_dim(np.load(data)[:1], 5)
    assert read_json(tmp_path / "r.json")["bpd"] == pytest.approx(expected)
    assert done.stdout.count("bits/dim") == 1
