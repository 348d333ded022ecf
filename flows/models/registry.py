"""Models by name. The families fill the registry; a user's own is named as "module:function"."""

import dataclasses
import importlib
from collections.abc import Callable, Mapping
from typing import Any

from flows.errors import FlowsError, unknown
from flows.models.spec import ModelSettings, ModelSpec
from flows.settings import find_function, flag

Constructor = Callable[..., Any]

DEFAULT_PRESET = "swift"
MAX_DIMS = 2**24  # values per image: 2048 × 2048 × 4


@dataclasses.dataclass(frozen=True)
class Preset:
    """A flow constructor with its defaults. It may stand wherever a plain constructor does."""

    construct: Constructor
    summary: str = ""
    settings: ModelSettings | None = None
    """The model flags that it takes, with their defaults; the others are refused. None: it takes any."""
    recipe: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Defaults for the settings of `flows.train`."""
    shape: tuple[int, int, int] | None = None
    """The images that it was published for."""
    earlier: tuple["Preset", ...] = ()
    """What its name has meant before, oldest first. A spec without an `edition` is of the first."""

    def edition(self, number: int | None) -> "Preset":
        """That edition, or for None the newest."""
        editions = (*self.earlier, self)
        if self.earlier and number and number > len(editions):
            raise FlowsError(f"there is no --edition {number}: this version knows {len(editions)}")
        return editions[number - 1] if self.earlier and number else self

    def __call__(self, spec: ModelSpec, **args: Any) -> Any:
        return self.construct(spec, **args)


_presets: dict[str, Preset] = {}


def register(presets: Mapping[str, Preset]) -> None:
    _presets.update(presets)


def presets() -> Mapping[str, Preset]:
    """The built-in models. The first call loads them, and with them TensorFlow."""
    importlib.import_module("flows.families")
    return _presets


def find_preset(model: str | Constructor) -> Preset:
    """The preset of a name, a "module:function" or a constructor.

    This imports code, so a name must never come from a checkpoint unless it is in `presets()`.
    """
    if isinstance(model, str):
        if ":" not in model and model not in presets():
            raise unknown("--model", model, presets())
        model = find_function(model, "model") if ":" in model else presets()[model]
    return model if isinstance(model, Preset) else Preset(model)


def resolve_spec(
    name: str, shape: tuple[int, ...], settings: ModelSettings | None = None, preset: Preset | None = None
) -> ModelSpec:
    """The full description of model `name` on images of `shape`: its defaults, overridden by `settings`.

    A "module:function" is not imported here, so its defaults count only if its `preset` is given.
    """
    given, defaults = settings.given() if settings else {}, ModelSettings(bits=8, dropout_p=0.0).given()
    if not given.get("noise_std", True):
        del given["noise_std"]
    if preset is None and ":" not in name:
        preset = find_preset(name)
    if preset and preset.earlier:
        preset = preset.edition(given.pop("edition", None))
    if preset and preset.settings:
        defaults |= preset.settings.given()
        for setting in given.keys() - defaults.keys() - {"conditioner", "noise_std"}:  # the model says
            raise FlowsError(f"{flag(setting)} does not apply to {name}: leave it out")
    height, width, channels = map(int, shape)
    if not 0 < height * width * channels <= MAX_DIMS:
        raise FlowsError(f"images of shape {shape} are past the limit of {MAX_DIMS:,} values each")
    return ModelSpec(name=name, shape=(height, width, channels), **(defaults | given))
