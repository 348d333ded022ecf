"""The package as a newcomer meets it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import cv2
import pytest

import flows
from examples import my_flow
from flows.cli.main import COMMANDS, main
from tests.helpers import smooth_images, write_dataset

ROOT = Path(__file__).parents[1]


def test_help_never_imports_tensorflow():
    program = f"""
import contextlib, sys
from flows.cli.main import main
for name in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
assert "tensorflow" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert all(f"flows {name}" in done.stdout for name in COMMANDS) and "{None}" not in done.stdout


def test_every_public_name_resolves():
    assert all(getattr(flows, name) for name in flows.__all__)


@pytest.mark.slow
def test_the_demo_learns_and_leaves_a_grid(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path), "--steps", "40"]) == 0
    assert "bits/dim" in capsys.readouterr().out
    assert 2 < json.loads((tmp_path / "evaluation.json").read_text())["bpd"] < 5
    assert cv2.imread(str(tmp_path / "samples.png")).shape[0] >= 8 * 32


def test_the_example_flow(tmp_path):
    flows.testing.check_bijection(my_flow.SinhArcsinh(), (2, 2, 3))
    data, run, name = write_dataset(tmp_path / "data"), tmp_path / "run", "examples.my_flow:construct"
    assert main(["train", "--model", name, "--data", str(data), "--logdir", str(run), "--steps", "150"]) == 0
    with pytest.raises(flows.FlowsError, match="not a preset"):
        flows.load(run)
    model, images = flows.load(run, flow_constructor=my_flow.construct), smooth_images(8, seed=5)
    assert model.bits_per_dim(images, 4).mean() < 6.5
    assert (model.decode(model.encode(images)) == images).all()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda p: p.name
)
def test_links_in_the_docs_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
