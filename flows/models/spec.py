"""What a flow constructor is told: image shape, levels and settings. Stored with every checkpoint."""

import dataclasses
from typing import Any, Literal

from flows.errors import FlowsError, unknown

Dequantizer = Literal["uniform", "variational"]
Posterior = Literal["flow", "gaussian"]
CouplingKind = Literal["mixture", "affine", "spline"]
Split = Literal["stripes", "checkerboard"]

RANGES = {
    "bits": (1, 8),
    "filters": (1, 8192),
    "blocks": (1, 256),
    "components": (1, 1024),
    "steps_per_level": (1, 256),
    "scales": (1, 10),
    "patch": (1, 64),
    "extra_dims": (0, 64),
}
CHOICES: dict[str, Any] = {
    "dequantizer": Dequantizer,
    "posterior": Posterior,
    "coupling": CouplingKind,
    "split": Split,
}


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    """Changes to a preset. None keeps the preset's value."""

    bits: int | None = None
    """Bits per channel that the model sees; 8-bit files are reduced as they are read."""
    filters: int | None = None
    """Width of the networks."""
    blocks: int | None = None
    """Depth of each network in the main flow."""
    components: int | None = None
    """Mixture components, or spline bins."""
    dropout_p: float | None = None
    """Dropout probability in training."""
    dequantizer: Dequantizer | None = None
    """How noise is added to pixels: uniformly, or by a learned flow."""
    extra_dims: int | None = None
    """Channels of augmentation, as in VFlow; 0 for none."""
    posterior: Posterior | None = None
    """The distribution of the extra channels."""
    coupling: CouplingKind | None = None
    """The elementwise map of the couplings."""
    split: Split | None = None
    """How couplings split positions: by columns, or as a true checkerboard."""
    attention: bool | None = None
    """Whether Flow++ and VFlow networks have their attention layers."""
    steps_per_level: int | None = None
    """Flow steps at each scale (realnvp, glow), or autoregressive blocks (tarflow)."""
    scales: int | None = None
    """Resolutions of a multi-scale flow, where the image size allows as many."""
    patch: int | None = None
    """Side of tarflow's patches."""

    def __post_init__(self) -> None:
        for name, (low, high) in RANGES.items():
            value = getattr(self, name)
            if value is not None and not (type(value) is int and low <= value <= high):
                raise FlowsError(f"{flag(name)} must be a whole number from {low} to {high}, not {value!r}")
        for name, kind in CHOICES.items():
            if getattr(self, name) not in (None, *kind.__args__):
                raise unknown(flag(name), str(getattr(self, name)), kind.__args__)
        if self.dropout_p is not None and not 0 <= self.dropout_p < 1:
            raise FlowsError(f"--dropout-p must be at least 0 and below 1, not {self.dropout_p}")

    def given(self) -> dict[str, Any]:
        """The settings that are not None."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(ModelSettings)}
        return {name: value for name, value in values.items() if value is not None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec(ModelSettings):
    """The one argument of a flow constructor. Settings that nobody set are None."""

    name: str
    """A preset, or "module:function"."""
    shape: tuple[int, int, int]
    """Height, width and channels of the images."""

    @property
    def levels(self) -> int:
        return 2 ** (self.bits or 8)

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "shape": list(self.shape), **self.given()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ModelSpec":
        try:
            height, width, channels = map(int, stored["shape"])
            return cls(**{**stored, "shape": (height, width, channels)})
        except (KeyError, TypeError, ValueError) as error:
            raise FlowsError(f"this version cannot read the model's description ({error})") from error


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
