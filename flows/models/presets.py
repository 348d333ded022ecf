"""The built-in models by name, with their default settings; and finding a user's own."""

import dataclasses
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any, Literal

from flows.errors import FlowsError, unknown
from flows.models.spec import ModelSettings, ModelSpec, flag

Constructor = Callable[[ModelSpec], Any]
MAX_DIMS = 2**24  # values per image: 2048 × 2048 × 4


@dataclasses.dataclass(frozen=True)
class Preset:
    summary: str
    constructor: str
    settings: ModelSettings
    """The defaults. A setting that is None here means nothing to this model, and is refused."""
    shape: tuple[int, int, int] | None = None
    """The images that it was published for."""
    xla: Literal["blocks", "whole", "none"] = "blocks"
    """What XLA compiles: each distinct block, the whole of a small model, or nothing, for a quick start."""


def _settings(filters: int, blocks: int, components: int, **others: Any) -> ModelSettings:
    common: dict[str, Any] = {
        "bits": 8,
        "dropout_p": 0.0,
        "dequantizer": "uniform",
        "extra_dims": 0,
        "posterior": "flow",
    }
    return ModelSettings(filters=filters, blocks=blocks, components=components, **(common | others))


def _flowpp(summary: str, side: int | None, *sizes: int, **others: Any) -> Preset:
    common: dict[str, Any] = {
        "dequantizer": "variational",
        "coupling": "mixture",
        "split": "stripes",
        "attention": True,
    }
    settings = _settings(*sizes, **(common | others))
    if side is None:
        return Preset(summary, "flowpp:construct", settings, xla="none")
    return Preset(summary, "flowpp:construct", settings, (side, side, 3))


def _multiscale(summary: str, name: str, *sizes: int, **others: Any) -> Preset:
    return Preset(summary, f"multiscale:{name}", _settings(*sizes, coupling="affine", **others))


def _tarflow(summary: str, filters: int, blocks: int, steps: int) -> Preset:
    settings = _settings(filters, blocks, 1, steps_per_level=steps, patch=2)
    return Preset(summary, "tarflow:construct", dataclasses.replace(settings, components=None))


PRESETS = {
    "swift": Preset(
        "an autoregressive flow for the best bits/dim per CPU-minute",
        "swift:construct",
        _settings(64, 4, 4),
        xla="whole",
    ),
    "flowpp-tiny": _flowpp("a small Flow++ for any even-sized images", None, 16, 1, 4),
    "vflow-tiny": _flowpp("a small VFlow for any even-sized images", None, 16, 1, 4, extra_dims=3),
    "flowpp-cifar10": _flowpp("Flow++ for CIFAR-10", 32, 96, 10, 32, dropout_p=0.2),
    "flowpp-imagenet32": _flowpp("Flow++ for ImageNet 32×32", 32, 128, 20, 32),
    "flowpp-imagenet64": _flowpp("Flow++ for ImageNet 64×64", 64, 96, 16, 4),
    "flowpp-imagenet64-5bit": _flowpp("Flow++ for 5-bit ImageNet 64×64", 64, 96, 16, 4, bits=5),
    "vflow-cifar10": _flowpp("VFlow for CIFAR-10", 32, 96, 10, 32, dropout_p=0.2, extra_dims=3),
    "vflow-imagenet32": _flowpp("VFlow for ImageNet 32×32", 32, 128, 20, 32, extra_dims=3),
    "vflow-imagenet64": _flowpp("VFlow for ImageNet 64×64", 64, 96, 16, 4, extra_dims=3),
    "realnvp": _multiscale("RealNVP", "realnvp", 64, 8, 8, steps_per_level=3, scales=2, split="checkerboard"),
    "glow": _multiscale("Glow", "glow", 512, 1, 8, steps_per_level=32, scales=3),
    "tarflow": _tarflow("TarFlow, a transformer autoregressive flow", 768, 8, 8),
    "tarflow-tiny": _tarflow("a small TarFlow", 64, 2, 4),
}
DEFAULT_PRESET = "swift"


def resolve_spec(name: str, shape: tuple[int, ...], settings: ModelSettings | None = None) -> ModelSpec:
    """The full description of model `name` on images of `shape`: its defaults, overridden by `settings`."""
    given = settings.given() if settings else {}
    if name in PRESETS:
        defaults = PRESETS[name].settings.given()
        for setting in given.keys() - defaults.keys():
            raise FlowsError(f"{flag(setting)} does not apply to {name}: leave it out")
    elif ":" in name:
        defaults = {"bits": 8, "dropout_p": 0.0}
    else:
        raise unknown("model", name, PRESETS)
    height, width, channels = map(int, shape)
    if not 0 < height * width * channels <= MAX_DIMS:
        raise FlowsError(f"images of shape {shape} are past the limit of {MAX_DIMS:,} values each")
    return ModelSpec(name=name, shape=(height, width, channels), **(defaults | given))


def is_exact(spec: ModelSpec) -> bool:
    """Whether log w is the log-probability itself, whatever the noise."""
    return spec.name == "swift" and spec.dequantizer == "uniform" and not spec.extra_dims


def find_constructor(name: str) -> Constructor:
    """The constructor of a preset, or the function that the user named as "module:function".

    This imports code, so `name` must never come from a checkpoint unless it is a preset.
    """
    if name in PRESETS:
        module, function = PRESETS[name].constructor.split(":")
        return getattr(importlib.import_module(f"flows.models.{module}"), function)
    if ":" not in name:
        raise unknown("model", name, PRESETS)
    module, _, function = name.partition(":")
    if os.getcwd() not in sys.path:  # as `python -m flows` would have it
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise FlowsError(
            f"--model {name}: {error}. Name a function in a module of this folder or of PYTHONPATH"
        ) from error


def constructor_name(constructor: Constructor) -> str:
    named = constructor if hasattr(constructor, "__qualname__") else type(constructor)
    return f"{named.__module__}:{named.__qualname__}"
