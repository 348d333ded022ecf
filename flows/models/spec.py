"""What a flow constructor is told: image shape, levels and settings. Stored with every checkpoint."""

import dataclasses
from typing import Annotated, Any, Literal

from annotated_types import Interval

from flows.errors import FlowsError, unknown
from flows.settings import Checked

COUPLINGS = ("mixture", "affine", "spline")
MAX_CLASSES = 100_000


@dataclasses.dataclass(frozen=True)
class ModelSettings(Checked):
    """Changes to a preset. None keeps the preset's value."""

    bits: Annotated[int, Interval(ge=1, le=8)] | None = None
    """Bits per channel that the model sees; 8-bit files are reduced as they are read."""
    filters: Annotated[int, Interval(ge=1, le=8192)] | None = None
    """Width of the networks."""
    blocks: Annotated[int, Interval(ge=1, le=256)] | None = None
    """Depth of each network in the main flow."""
    components: Annotated[int, Interval(ge=1, le=1024)] | None = None
    """Mixture components, or spline bins."""
    dropout_p: Annotated[float, Interval(ge=0, lt=1)] | None = None
    """Dropout probability in training."""
    dequantizer: Literal["uniform", "variational"] | None = None
    """How noise is added to pixels: uniformly, or by a learned flow."""
    extra_dims: Annotated[int, Interval(ge=0, le=64)] | None = None
    """Channels of augmentation, as in VFlow; 0 for none."""
    posterior: Literal["flow", "gaussian"] | None = None
    """The distribution of the extra channels."""
    coupling: str | None = None
    """The elementwise map of the couplings: mixture, affine, spline, or your own module:Class."""
    split: Literal["stripes", "checkerboard"] | None = None
    """How couplings split positions: by columns, or as a true checkerboard."""
    attention: bool | None = None
    """Whether Flow++ and VFlow networks have their attention layers."""
    steps_per_level: Annotated[int, Interval(ge=1, le=256)] | None = None
    """Flow steps at each scale (realnvp, glow), or autoregressive blocks (tarflow)."""
    scales: Annotated[int, Interval(ge=1, le=10)] | None = None
    """Resolutions of a multi-scale flow, where the image size allows as many."""
    patch: Annotated[int, Interval(ge=1, le=64)] | None = None
    """Side of tarflow's patches."""
    conditioner: str | None = None
    """Your own network for the couplings: module:function."""
    noise_std: Annotated[float, Interval(ge=0, le=10)] | None = None
    """Model pixels in [-1, 1] plus Gaussian noise of this deviation: better samples, and no bits/dim."""
    edition: Annotated[int, Interval(ge=1)] | None = None
    """An earlier edition of a preset, with its recipe: 1 is the swift of release 0.1.0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.coupling not in (None, *COUPLINGS) and ":" not in str(self.coupling):
            raise unknown("--coupling", str(self.coupling), [*COUPLINGS, "module:Class"])
        if self.conditioner and ":" not in self.conditioner:
            raise FlowsError(f"--conditioner must be module:function, not {self.conditioner!r}")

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
    classes: Annotated[int, Interval(ge=1, le=MAX_CLASSES)] | None = None
    """How many labels there are. The flow's context is then one-hot, [N, 1, 1, classes]."""
    model_args: dict[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    """The keyword arguments of the constructor and of swapped parts."""
    swapped: dict[str, Any] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    """While the constructor runs: what makes the user's "coupling" or "conditioner", if they named one."""

    @property
    def levels(self) -> int:
        return 2 ** (self.bits or 8)

    def to_json(self) -> dict[str, Any]:
        optional = {name: getattr(self, name) for name in ("classes", "model_args") if getattr(self, name)}
        return {"name": self.name, "shape": list(self.shape), **self.given(), **optional}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ModelSpec":
        try:
            height, width, channels = map(int, stored["shape"])
            return cls(**{**stored, "shape": (height, width, channels)})
        except (KeyError, TypeError, ValueError) as error:
            raise FlowsError(f"this version cannot read the model's description ({error})") from error
