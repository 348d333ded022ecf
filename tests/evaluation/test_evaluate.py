import csv
import tracemalloc

import numpy as np
import pytest

from flows.data.store import ImageSet, declared_identity
from flows.evaluation.run import evaluate
from flows.runs.load import load
from tests.evaluation.toys import BELL, flows, noise_images, read_json, save_bell, true_bpd


def test_the_bound_falls_with_k_to_the_true_likelihood(bell, data):
    result = evaluate(bell, data, iw_samples=512, flow_constructor=BELL)
    truth = true_bpd(np.load(data), gain=2, bits=3)
    np.testing.assert_allclose(result.per_image["bpd"], truth, atol=0.01)
    assert [point["iw_samples"] for point in result.curve] == [2**power for power in range(10)]
    assert abs(result.bpd - truth.mean()) < 1e-3 < 0.01 < result.elbo_bpd - truth.mean()
    assert 1 < result.ess < 512


def test_the_files_agree_with_the_model_and_with_each_other(bell, data, tmp_path, capsys):
    out, table = tmp_path / "new" / "result.json", tmp_path / "rows.csv"
    flags = ["--iw-samples", 6, "--limit", 9, "--seed", 3, "--weights", "raw", "--model", BELL]
    flags += ["--micro-batch", 5]
    flows("evaluate", bell, "--data", data, *flags, "--json", out, "--per-image", table)
    model, images = load(bell, "raw", BELL), np.load(data)[:9]
    expected, result = model.bits_per_dim(images, iw_samples=6, seed=3), read_json(out)
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [int(row["index"]) for row in rows] == list(range(9))
    np.testing.assert_allclose([float(row["bpd"]) for row in rows], expected, atol=1e-6)
    assert result["bpd"] == pytest.approx(expected.mean())
    assert result["bpd_stderr"] == pytest.approx(expected.std(ddof=1) / 3)
    for point in result["curve"]:
        assert point["bpd"] == pytest.approx(model.bits_per_dim(images, point["iw_samples"], seed=3).mean())
    audit = {"iw_samples": 6, "num_images": 9, "seed": 3, "step": 7, "weights": "raw", "precision": "float32"}
    assert {name: result[name] for name in audit} == audit
    assert result["weights_hash"] == model.weights_hash() and result["data"]["count"] == 11
    assert f"{expected.mean():.4f} ± " in capsys.readouterr().out


def test_a_real_model_scores_as_in_python_and_its_terms_add_up(vflow):
    model, checkpoint, data = vflow
    result, images = evaluate(checkpoint, data, iw_samples=3, seed=1), np.load(data)
    np.testing.assert_allclose(result.per_image["bpd"], model.bits_per_dim(images, 3, seed=1), atol=1e-5)
    terms = model.draw_terms(images, np.arange(5), range(3), 1)
    for name, value in result.elbo_terms.items():
        assert value == pytest.approx(-getattr(terms, name).mean() / 48 / np.log(2)) and value != 0
    assert sum(result.elbo_terms.values()) == pytest.approx(result.elbo_bpd)
    assert "still falling" in result.notes[0]


def test_one_image_has_no_standard_error_and_a_tight_bound_says_so(tmp_path, monkeypatch):
    checkpoint = save_bell(tmp_path, bits=8, gain=0.01)
    monkeypatch.chdir(tmp_path)
    result = evaluate(checkpoint, noise_images(1), iw_samples=8, flow_constructor=BELL)
    assert result.to_json()["bpd_stderr"] is None
    assert len(result.notes) == 1 and "--iw-samples 1 gives the same" in result.notes[0]
    assert result.ess == pytest.approx(8)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoints"]


def test_float64_agrees_with_float32_but_is_not_the_same(bell, data):
    single, double = (
        evaluate(bell, data, iw_samples=2, precision=precision, flow_constructor=BELL).bpd
        for precision in ("float32", "float64")
    )
    assert 0 < abs(single - double) < 1e-5


def test_a_non_finite_weight_names_its_image_and_spoils_the_mean(tmp_path, capsys):
    images = noise_images(6)
    images[4, 0, 0, 0] = 255
    np.save(data := tmp_path / "images.npy", images)
    flags = [
        "--model",
        "tests.evaluation.toys:poisoned_bell",
        "--iw-samples",
        4,
        "--json",
        tmp_path / "r.json",
    ]
    flows("evaluate", save_bell(tmp_path, bits=8), "--data", data, *flags, expect=1)
    result = read_json(tmp_path / "r.json")
    assert result["bpd"] is None and result["non_finite"] == [4] and result["num_images"] == 6
    assert [value is None for value in result["per_image"]["bpd"]] == [False] * 4 + [True, False]
    assert "non-finite weights for image 4" in capsys.readouterr().err


def test_warnings_about_the_data(tmp_path):
    train, valid, test = (ImageSet.from_array(noise_images(8, seed)) for seed in range(3))
    state = {"selected_on": valid.identity(), "best_step": 7}
    checkpoint = save_bell(tmp_path, data=train.identity(), state=state)

    def remarks(images, limit=None, checkpoint=checkpoint):
        result = evaluate(checkpoint, images, iw_samples=1, limit=limit, flow_constructor=BELL)
        return result.warnings + result.notes

    assert remarks(test) == []
    assert remarks(valid, checkpoint=save_bell(tmp_path, step=8, state=state)) == []
    for limit in None, 3:
        assert "training data" in remarks(train, limit)[0]
        assert "these very images chose this checkpoint" in remarks(valid, limit)[0]


def test_the_other_imagenet_warns(tmp_path, data, capsys):
    checkpoint = save_bell(tmp_path, data=declared_identity("van den Oord"))
    flows("prepare", data, "--out", tmp_path / "valid_4x4.npy", "--data-version", "chrabaszcz")
    flows("evaluate", checkpoint, "--data", tmp_path, "--model", BELL, "--json", tmp_path / "r.json")
    result = read_json(tmp_path / "r.json")
    assert result["data"]["record"]["version"] == "chrabaszcz"
    assert "not comparable" in result["warnings"][0] and "not comparable" in capsys.readouterr().err


def test_arrays_as_people_save_them_score_like_the_clean_file(bell, data, tmp_path):
    np.save(odd := tmp_path / "odd.npy", np.load(data).transpose(0, 3, 1, 2) / 255)
    flags = ["--pixel-range", "unit", "--layout", "nchw", "--iw-samples", 2, "--json", tmp_path / "r.json"]
    flows("evaluate", bell, "--data", odd, "--model", BELL, *flags)
    assert (
        read_json(tmp_path / "r.json")["bpd"] == evaluate(bell, data, iw_samples=2, flow_constructor=BELL).bpd
    )


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--iw-samples 0", "--iw-samples"),
        ("--iw-samples 99999999999", "--iw-samples"),
        ("--limit 0", "--limit"),
        ("--seed -1", "--seed"),
        ("--json images.npy", "an input"),
        ("--json run/checkpoints/step-00000007.safetensors", "an input"),
        ("--json a --per-image a", "is also --json"),
        ("--json run", "folder"),
        ("--json images.npy/result.json", "cannot write"),
        ("--pixel-range 5bit", "the model has 3"),
        ("--data missing.npy", "missing.npy"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(bell, data, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    flows("evaluate", bell, "--data", data, "--model", BELL, *flags.split(), expect=1)
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_memory_does_not_grow_with_k(bell, data):
    def peak(iw_samples):
        tracemalloc.start()
        evaluate(bell, data, iw_samples=iw_samples, limit=1, flow_constructor=BELL)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    small, large = peak(1024), peak(16384)
    assert large - small < 16384 * 3 * 8  # what keeping the terms would take
