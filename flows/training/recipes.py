"""The training defaults of each preset. A model that is not listed gets those of `config`.

The Flow++ and VFlow entries are their authors' recipes (Ho et al. 2019; Chen et al. 2020), with the length
fixed in steps. On ImageNet that is their 16 epochs (2 passes on each of 8 ranks); on CIFAR-10, 400 epochs
is this project's choice.
"""

import math
from typing import Any

DEFAULT_STEPS = 10_000


def _epochs(epochs: int, images: int, total_bs: int) -> dict[str, int]:
    return {"total_bs": total_bs, "init_bs": total_bs, "steps": math.ceil(epochs * images / total_bs)}


def _imagenet(total_bs: int) -> dict[str, int]:
    return _epochs(16, 1_281_149, total_bs)


_PUBLISHED = {"ema_decay": 0.999, "ema_ramp": False}
_DECAYING = _PUBLISHED | {"lr_schedule": "exponential", "decay_start": 50_000, "lr_floor": 3e-4}
_CIFAR10 = _epochs(400, 50_000, 64)
_IMAGENET32 = {
    **_DECAYING,
    **_imagenet(32),
    "lr": 1e-3,
    "warmup_steps": 5000,
    "decay_rate": 0.99995,
    "ema_decay": 0.999222,
}
_IMAGENET64 = {
    **_DECAYING,
    **_imagenet(72),
    "lr": 4e-4,
    "warmup_steps": 10_000,
    "decay_rate": 0.99995,
    "lr_pieces": ("55000:3e-4", "230000-240000:1e-5", "280000-290000:1e-6"),
}

# A constant rate does not depend on the run's length, so extending such a run equals a longer one.
_TINY = {
    "steps": 1000,
    "total_bs": 16,
    "lr": 2e-3,
    "warmup_steps": 20,
    "steps_per_log": 20,
    "steps_per_val": 200,
}
_CLASSIC = {"steps": 200_000, "total_bs": 64, "init_bs": 256, "lr": 1e-3, "warmup_steps": 500}
_TARFLOW = {"optimizer": "adamw", "beta2": 0.95, "weight_decay": 1e-4, "lr_schedule": "cosine"}

RECIPES: dict[str, dict[str, Any]] = {
    "flowpp-cifar10": {**_PUBLISHED, **_CIFAR10, "init_bs": 128, "lr": 3e-4, "warmup_steps": 2000},
    "vflow-cifar10": {**_DECAYING, **_CIFAR10, "lr": 1.2e-3, "warmup_steps": 2000, "decay_rate": 0.99999},
    "flowpp-imagenet32": _IMAGENET32,
    "vflow-imagenet32": _IMAGENET32,
    "flowpp-imagenet64": _IMAGENET64,
    "vflow-imagenet64": _IMAGENET64,
    "flowpp-imagenet64-5bit": {
        **_IMAGENET64,
        **_imagenet(60),
        "decay_rate": 0.9995,
        "lr_pieces": ("110000-130000:1e-5",),
    },
    "flowpp-tiny": _TINY,
    "vflow-tiny": _TINY,
    "realnvp": _CLASSIC,
    "glow": {**_CLASSIC, "optimizer": "adamax"},
    # Optimiser, batch and rate are those of Zhai et al. 2024; the length and the warm-up are ours.
    "tarflow": {**_TARFLOW, **_epochs(200, 1_281_149, 256), "lr": 1e-4, "warmup_steps": 5000},
    "tarflow-tiny": {**_TINY, **_TARFLOW},
    "swift": {
        "steps": 20_000,
        "total_bs": 8,
        "lr": 7e-3,
        "beta2": 0.99,
        "warmup_steps": 100,
        "lr_schedule": "linear",
        "ema_decay": 0.99,
        "steps_per_log": 200,
        "steps_per_val": 2000,
        "steps_per_samples": 50_000,
        "closing_seconds": 8.0,
    },
}
