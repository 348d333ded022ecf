"""The built-in models. Each file is one family, and lists its presets in `PRESETS`."""

import importlib
import pkgutil

from flows.models.registry import register

for _family in pkgutil.iter_modules(__path__):
    register(getattr(importlib.import_module(f"{__name__}.{_family.name}"), "PRESETS", {}))
