"""What a run folder says of its past. The run may be alive, so a file may be missing or half written."""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from flows.errors import FlowsError
from flows.evaluation.result import SavedEvaluation, read_evaluation
from flows.runs.layout import Run


def read_status(run: Path) -> dict[str, Any]:
    """The run's `state` and `reason`; empty if it has written none."""
    try:
        return dict(json.loads((run / "status.json").read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return {}


def read_curves(run: Path) -> dict[str, np.ndarray]:
    """Rows of (step, bits/dim) for training and for validation, of each stage if there are several."""
    curves: dict[str, list[tuple[float, float]]] = {}
    for folder in [stage.path for stage in Run(run).stages()] or [run]:
        suffix = "" if folder == run else f", {folder.name}"
        with contextlib.suppress(OSError), (folder / "metrics.jsonl").open("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
                    entry = json.loads(line)
                    for key, label in ("bpd", "training"), ("valid_bpd", "validation"):
                        if entry.get(key) is not None and math.isfinite(entry[key]):
                            curves.setdefault(label + suffix, []).append((float(entry["step"]), entry[key]))
    return {label: np.array(points) for label, points in curves.items()}


def newest_evaluation(run: Path) -> SavedEvaluation | None:
    """The JSON result that was last written to the run folder, by training, `evaluate` or `--watch`."""
    patterns = ("*.json", "evaluations/*.json", "stage-*/evaluation.json")
    files = [file for pattern in patterns for file in run.glob(pattern) if file.is_file()]
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns, reverse=True):
        with contextlib.suppress(FlowsError):  # config.json and the like
            return read_evaluation(file)
    return None
