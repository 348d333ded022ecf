"""The programs that a GPU would run, read as StableHLO."""

import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.slow
def test_only_the_networks_of_a_training_step_multiply_in_a_narrow_type(tmp_path):
    command = [sys.executable, "-m", "benchmarks.export", tmp_path, "--models", "doctor"]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    programs = json.loads(str(np.load(tmp_path / "doctor.npz")["about"]))["programs"]

    def products(name):
        """How many there are of each type. A GPU takes a float32 product in TF32 unless it says HIGHEST."""
        lines = re.findall(
            r"stablehlo\.(?:dot|convolution)(.*)-> tensor<[\dx]*(\w+)>", programs[name]["text"]
        )
        return Counter("tf32" if kind == "f32" and "HIGHEST" not in rest else kind for rest, kind in lines)

    for name in ("float32", "evaluation", "sampling"):
        assert set(products(name)) == {"f32"}
    in_networks, in_maps = products("bfloat16")["bf16"], products("bfloat16")["f32"]
    assert in_networks and in_maps and products("tf32") == {"tf32": in_networks, "f64": in_maps}
