"""`flows info`."""

import json
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import tyro

from flows.data.options import ArrayOptions, Split, show_shape
from flows.data.provenance import version_of
from flows.data.store import has_split, open_images
from flows.errors import FlowsError, unknown
from flows.files import read_json
from flows.models.registry import presets, resolve_spec
from flows.runs.checkpoints import find_checkpoint, read_checkpoint
from flows.runs.layout import Run
from flows.training.settings import GROUP_OF, configure, flatten, recipe

Facts = dict[str, Any]


@dataclass(frozen=True)
class Info:
    """Describe a preset, a checkpoint, a run folder or data. With no argument, list the presets."""

    what: Annotated[str | None, tyro.conf.Positional, tyro.conf.arg(metavar="PRESET|PATH")] = None
    """A preset's name, a checkpoint, a run folder, a data file or a data folder."""
    json: bool = False
    """Print JSON."""
    arrays: ArrayOptions = field(default_factory=ArrayOptions)

    def execute(self) -> int:
        facts = _describe(self.what, self.arrays)
        print(json.dumps(facts, indent=2) if self.json else "\n".join(_lines(facts)))
        return 0


def _describe(what: str | None, arrays: ArrayOptions) -> Facts:
    if what is None:
        return {name: preset.summary for name, preset in presets().items()}
    if what in presets():
        return _preset(what, arrays)
    path = Path(what)
    if not path.exists() and what.replace("-", "").isalnum():
        raise unknown("preset or path", what, presets())
    is_run = path.is_dir() and ((path / "status.json").exists() or Run(path).checkpoints())
    if is_run or (not path.is_dir() and not _is_array_file(path)):
        return _run(path)
    splits: list[Split] = [split for split in ("train", "valid") if has_split(path, split, arrays)]
    if not splits:
        raise FlowsError(f"{path} holds neither checkpoints nor train_HxW.npy or valid_HxW.npy")
    found = {split: open_images(path, split, arrays) for split in splits}
    facts = {
        split: {"file": str(images.path), **_images(images.identity())} for split, images in found.items()
    }
    return facts["train"] if path.is_file() and splits == ["train"] else {str(k): v for k, v in facts.items()}


def _is_array_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz") or zipfile.is_zipfile(path)


def _preset(name: str, arrays: ArrayOptions) -> Facts:
    from flows.models.model import Model

    preset = presets()[name]
    shape = (*arrays.wanted_size, 3) if arrays.wanted_size else preset.shape or (32, 32, 3)
    spec = resolve_spec(name, shape)
    settings = flatten(configure({"model": name}))
    shown = [
        k for k in settings if k in recipe(name) or GROUP_OF.get(k) in ("schedule", "update") or "_bs" in k
    ]
    return {
        "preset": name,
        "summary": preset.summary,
        "images": show_shape(shape),
        "parameters": Model(spec).layout.size,
        "model": spec.given(),
        "training": {key: settings[key] for key in shown},
    }


def _run(path: Path) -> Facts:
    facts: Facts = {}
    if path.is_dir():
        status = read_json(path / "status.json") or {}
        facts = {"run": {key: value for key, value in status.items() if key != "summary"}}
        facts["run"]["checkpoints"] = [str(file.relative_to(path)) for file in Run(path).checkpoints()]
        if status and not facts["run"]["checkpoints"]:
            return facts
    file = find_checkpoint(path)
    stored = read_checkpoint(file, groups=())
    for group in stored.groups:  # one at a time, to verify a large file in little memory
        read_checkpoint(file, [group])
    return facts | {
        "checkpoint": str(file),
        "step": stored.step,
        "images": show_shape(stored.spec.shape),
        "parameters": stored.parameters,
        "holds": list(stored.groups),
        "valid_bpd": stored.state.get("valid_bpd"),
        "validated_step": stored.state.get("validated_step"),
        "model": {"name": stored.spec.name, **stored.spec.given()},
        "trained_on": _images(stored.data) if stored.data else None,
        "training": {
            key: value
            for key, value in (stored.config or {}).items()
            if GROUP_OF.get(key) != "architecture" and not isinstance(value, dict)
        },
    }


def _images(identity: Facts) -> Facts:
    return {
        "count": identity["count"],
        "shape": identity["shape"] and show_shape(identity["shape"]),
        "fingerprint": identity["fingerprint"],
        "version": version_of(identity),
        "record": identity["record"],
    }


def _lines(facts: Facts, indent: str = "") -> list[str]:
    """An indented table of the facts that have a value."""
    facts = {name: value for name, value in facts.items() if value not in (None, [], {})}
    width, lines = max(map(len, facts), default=0), []
    for name, value in facts.items():
        if isinstance(value, dict):
            lines += [indent + name, *_lines(value, indent + "  ")]
        else:
            text = ", ".join(map(str, value)) if isinstance(value, list) else value
            lines.append(f"{indent}{name:<{width}}  {f'{text:,}' if name == 'parameters' else text}")
    return lines
