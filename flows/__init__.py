"""Normalizing flows on images: train them, measure their bits/dim, draw samples.

The names in `__all__` are the public interface. Each is imported on first use, so that importing this
package does not load TensorFlow.
"""

import importlib
from typing import Any

from flows.version import __version__

_HOMES = {
    # Using models
    "runs.load": ["load"],
    "runs.importers": ["import_checkpoint"],
    "ingest.prepare": ["prepare"],
    "errors": ["FlowsError"],
    "evaluation.run": ["evaluate"],
    "reports.compare": ["compare"],
    "training.run": ["train"],
    "models.model": ["Model"],
    "models.bound": ["build_forward"],
    # Writing a flow
    "models.spec": ["ModelSpec"],
    "models.registry": ["Preset"],
    "models.parts": ["Parts"],
    "models.lifts": ["Lift", "UniformLift", "FlowLift", "GaussianLift"],
    "models.densities": ["Density", "StandardNormal", "StandardLogistic"],
    "bijections.base": ["Bijection", "Chain", "CompiledChain", "Parallel"],
    "bijections.coupling": ["Coupling", "Elementwise", "Affine", "stage"],
    "bijections.mixture": ["LogisticMixture"],
    "bijections.spline": ["Spline"],
    "bijections.linear": ["Norm", "Pointwise", "PointwiseLU"],
    "bijections.partitions": ["Squeeze", "Unsqueeze", "Stripes", "Checkerboard", "Channels", "Merge", "Swap"],
    "bijections.pixels": ["Logit", "Rescale"],
    "nn.module": ["Module"],
    "nn.scope": ["initializing"],
    "nn.layers": ["Linear", "LayerNorm"],
    "nn.transformer": ["Attention", "TransformerBlock"],
    "bijections.context": ["fold_context"],
    "families.common": ["build_lifts", "build_coupling"],
    "nn.gated": ["GatedStyle", "ContextNetwork"],
    "nn.convolutional": ["ConvStyle"],
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names}

__all__ = ["__version__", "testing", *_MODULE_OF]  # noqa: F822


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("flows.testing")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'flows' has no attribute {name!r}")
    return getattr(importlib.import_module(f"flows.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
