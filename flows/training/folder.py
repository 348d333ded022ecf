"""The run folder, which rank 0 alone touches: whose it is, its records, and which checkpoints stay."""

import contextlib
import datetime
import importlib.metadata
import json
import logging
import os
import platform
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flows.data.store import same_data
from flows.errors import FlowsError
from flows.files import read_json, write_json, write_text
from flows.runs.checkpoints import Checkpoint, DamagedCheckpoint, read_checkpoint, save_checkpoint
from flows.runs.layout import Run, step_of
from flows.runs.mirror import Mirror
from flows.settings import flag
from flows.training.settings import GROUP_OF
from flows.training.state import State

log = logging.getLogger("flows")

Record = dict[str, Any]

# What a resume may change. Images are compared by content and the model by its spec, not by their flags.
_FREE_GROUPS = ("limits", "saving", "monitoring", "execution", "cluster", "arrays", "architecture")
_FREE_NAMES = ("logdir", "data", "valid_data", "test_data", "spec", "images")
_PACKAGES = ("flowbits", "tensorflow", "tensorflow-cpu", "numpy", "mpi4py", "horovod", "safetensors")


class RunFolder:
    def __init__(self, path: Path, mirror: str | None = None) -> None:
        self.path = path
        self.mirror = Mirror(mirror) if mirror else None
        self._metrics = path / "metrics.jsonl"
        self._warned: set[Path] = set()

    def stored_record(self) -> Record | None:
        """The config of the run that is here; None if there is none, or it left nothing worth keeping."""
        if [stage.path for stage in Run(self.path).stages()]:
            raise FlowsError(
                f"{self.path} holds a run in stages: give its stages, or choose another --logdir"
            )
        checkpoints = Run(self.path).checkpoints()
        record = read_json(self.path / "config.json")
        for path in reversed(checkpoints):  # a run copied back from its mirror has only these
            with contextlib.suppress(DamagedCheckpoint):
                record = record or read_checkpoint(path, groups=()).config
        has_results = checkpoints or (self._metrics.is_file() and self._metrics.stat().st_size)
        if record and {"spec", "images"} <= record.keys():
            return record if has_results else None
        if has_results or (self.path / "config.json").exists():
            raise FlowsError(
                f"{self.path} holds files that are not from `flows train`: choose another --logdir "
                "(to go on from an imported checkpoint, name it with --restore-checkpoint)"
            )
        return None

    def require_same_run(self, stored: Record, record: Record) -> None:
        """Refuse, by name, any change that a resume may not make."""
        gives_origin = record["restore_checkpoint"] or record["init_from"]
        free = (*_FREE_GROUPS, *(() if gives_origin else ("origin",)))
        fixed = [n for n in record if n in stored and n not in _FREE_NAMES and GROUP_OF.get(n) not in free]
        changes = differences(stored, record, fixed)
        if stored["model"] == record["model"]:
            settings = (stored["spec"].keys() | record["spec"].keys()) - {"name", "shape"}
            changes += differences(stored["spec"], record["spec"], settings)
        else:  # every default differs as well, and says nothing more
            changes = differences(stored, record, ["model"])
        for split, what in (
            ("train", "--data holds other training"),
            ("valid", "there are other validation"),
        ):
            before, now = stored["images"][split], record["images"][split]
            if before and now and not same_data(before, now):
                changes.append(f"{what} images")
        if changes:
            raise FlowsError(
                f"{self.path} belongs to a run with another config: {'; '.join(changes)}. "
                "Give that run's settings to continue it, or choose another --logdir"
            )

    def begin(self, record: Record, ranks: int) -> None:
        """Store the config, and add this launch's command and versions to launches.jsonl."""
        for pattern in (".*.partial", "checkpoints/.*.partial", "checkpoints/.tmp*"):  # left by a kill
            self._delete(self.path.glob(pattern))
        write_json(self.path / "config.json", record)
        versions = {"python": platform.python_version()}
        for package in _PACKAGES:
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                versions[package] = importlib.metadata.version(package)
        launch = {
            "time": datetime.datetime.now().astimezone().isoformat(timespec="seconds"),
            "command": shlex.join(sys.orig_argv),
            "folder": os.getcwd(),
            "host": platform.node(),
            "ranks": ranks,
            "versions": versions,
        }
        self._append(self.path / "launches.jsonl", launch)

    def status(self) -> Record:
        return read_json(self.path / "status.json") or {}

    def set_status(self, status: Record) -> None:
        write_json(self.path / "status.json", status)

    def log_metrics(self, line: Record) -> None:
        self._append(self._metrics, line)

    def seconds_spent(self) -> float:
        """The latest time on record, which after a kill is later than the newest checkpoint's."""
        return max(line.get("seconds") or 0.0 for line in [self.status(), *self._logged()])

    def rewind(self, state: State) -> None:
        """Forget all that came after `state`, since those steps will be taken again."""
        self._remove([path for path in Run(self.path).checkpoints() if step_of(path) > state.step])
        grids = self.path.glob("samples/step-*[0-9].png")
        self._delete(path for path in grids if path.name > self.grid_path(state.step).name)
        if self._metrics.exists():
            validated = -1 if state.validated_step is None else state.validated_step
            kept = [x for x in self._logged() if x["step"] <= (validated if "valid_bpd" in x else state.step)]
            write_text(self._metrics, "".join(json.dumps(line) + "\n" for line in kept))
        self._link_best(state.best_step)

    def grid_path(self, step: int) -> Path:
        return self.path / "samples" / f"step-{step:08d}.png"

    def save(self, checkpoint: Checkpoint) -> None:
        try:
            path = save_checkpoint(self.path, checkpoint)
        except FlowsError as error:
            raise FlowsError(
                f"{error}. Earlier checkpoints are intact: make room, and run the same command again"
            ) from error
        self._link_best(checkpoint.state["best_step"])
        if self.mirror:
            self.mirror.copy(path)

    def prune(self, keep_last: int, best_step: int | None) -> None:
        paths = Run(self.path).checkpoints()
        if keep_last and paths:
            self._remove([path for path in paths[:-keep_last] if step_of(path) != best_step], paths[-1])

    def close(self) -> None:
        if self.mirror:
            self.mirror.close()

    def _remove(self, checkpoints: list[Path], superseded_by: Path | None = None) -> None:
        self._delete(reversed(checkpoints))
        if self.mirror:
            for path in checkpoints:
                self.mirror.remove(path, superseded_by)

    def _link_best(self, step: int | None) -> None:
        link = self.path / "best.safetensors"
        with contextlib.suppress(OSError):  # not every file system has links; status.json names it too
            if link.is_symlink():
                link.unlink()
            if step is not None:
                link.symlink_to(Run("").checkpoint(step))

    def _logged(self) -> list[Record]:
        """The lines of metrics.jsonl, less any that a kill or a full disk cut short."""
        lines = []
        for text in self._metrics.read_bytes().splitlines() if self._metrics.exists() else []:
            with contextlib.suppress(ValueError):
                lines.append(json.loads(text))
        return [line for line in lines if isinstance(line, dict) and "step" in line]

    def _append(self, path: Path, line: Record) -> None:
        try:
            with open(path, "a", encoding="utf-8") as file:
                file.write(json.dumps(line, allow_nan=False) + "\n")
            self._warned.discard(path)
        except OSError as error:
            if path not in self._warned:
                log.warning("cannot write %s (%s); training goes on", path, error.strerror)
            self._warned.add(path)

    @staticmethod
    def _delete(paths: Iterable[Path]) -> None:
        for path in paths:
            try:
                path.unlink(missing_ok=True)
            except OSError as error:
                log.warning("cannot delete %s: %s", path, error.strerror)


def differences(before: Record, now: Record, names: Iterable[str]) -> list[str]:
    changed = sorted(name for name in names if before.get(name) != now.get(name))
    return [f"{name} ({flag(name)}) was {before.get(name)} and is now {now.get(name)}" for name in changed]
