"""The model that users hold: NumPy arrays in, NumPy arrays out."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flows.data.options import PixelRange
from flows.errors import FlowsError
from flows.files import PathLike
from flows.models.checks import check_model
from flows.models.code import Code, Named
from flows.models.likelihood import Likelihood
from flows.models.sampling import Sampling
from flows.models.spec import ModelSpec
from flows.settings import Amount, Count, convert


class Model(Likelihood, Sampling):
    """A density model with its weights. `flows.load` gives a trained one.

        model = flows.load("swift-cifar10")
        samples = model.sample(4)
        model.bits_per_dim(samples)

    `images` are [N, H, W, C]: 8-bit pixels, or for a continuous model real numbers in the data's own units.
    A model that was trained with labels takes `labels`: a class for each image or one for all, -1 for none.
    One that was trained with vectors or images as its condition needs them as `condition`.
    """

    def __init__(
        self,
        spec: ModelSpec,
        flow_constructor: Code | Named = None,
        precision: str = "float32",
        plain: bool = False,
    ) -> None:
        super().__init__(spec, flow_constructor, precision, plain)
        self.checked = False if self.code.is_own(spec) else None
        """Whether the user's code has passed `check`; None if there is none."""
        self.source: Any = None
        """The checkpoint that the weights came from, without its tensors."""
        self._resized: Model | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """For pickle and copy: the model is made anew, from its description and its weights."""
        weights = None if self._weights is None else self._weights.numpy()
        state = weights, {name: getattr(self, name) for name in ("checked", "source", "micro_batch")}
        return type(self), (self.spec, self.code, self.precision, self.plain), state

    def __setstate__(self, state: tuple[np.ndarray | None, dict[str, Any]]) -> None:
        if state[0] is not None:
            self.set_weights(state[0])
        vars(self).update(state[1])

    def check(self) -> None:
        """Raise a FlowsError unless the user's own parts are what they claim. It is done once."""
        if self.checked is False and self.code.check:
            check_model(self)
            self.checked = True

    def save(self, path: PathLike, overwrite: bool = False) -> Path:
        """Write a checkpoint that `flows.load` and every command take."""
        from flows.runs.load import save

        return save(self, path, overwrite)

    def at_size(self, height: int, width: int) -> "Model":
        """This model for images of another size, if its weights do not depend on the size."""
        return self.for_shape((height, width, self.shape[2]))

    def for_shape(self, shape: Sequence[int]) -> "Model":
        """The model that takes images of `shape` [H, W, C]: this one, or one with the same weights."""
        shape = tuple(shape)
        if len(shape) != 3 or shape == self.shape:
            return self
        if not (self._resized and self._resized.shape == shape):  # the last is kept, with its compiled code
            self.require_any_size(self.shape, shape)
            self._resized = Model(self.spec.resized(shape), self.code, self.precision, self.plain)
        self._resized.set_weights(self.weights)
        self._resized.source = self.source
        return self._resized

    def to_levels(self, images: Any) -> np.ndarray:
        return self._checked(self.space.to_model(images))

    def to_pixels(self, levels: np.ndarray) -> np.ndarray:
        return self.space.from_model(levels)

    def bits_per_dim(
        self,
        images: Any,
        iw_samples: int = 1024,
        seed: int = 0,
        labels: Any = None,
        pixel_range: PixelRange | None = None,
        condition: Any = None,
    ) -> np.ndarray:
        """The importance-weighted bound on -log2 P(image) / (H W C) of each image, [N]."""
        if self.space.continuous:
            raise FlowsError("continuous data has a density, and no bits/dim: call nats_per_dim")
        return self._scores(images, iw_samples, seed, labels, pixel_range, condition)

    def nats_per_dim(
        self, images: Any, iw_samples: int = 1024, seed: int = 0, labels: Any = None, condition: Any = None
    ) -> np.ndarray:
        """The same in nats. For continuous data it is -log density / (H W C), in the data's own units."""
        return self._scores(images, iw_samples, seed, labels, None, condition) * self.space.nats_per_unit

    def _scores(
        self, images: Any, iw_samples: int, seed: int, labels: Any, pixel_range: Any, condition: Any
    ) -> np.ndarray:
        self.space.require_score()
        if iw_samples < 1:
            raise FlowsError(f"iw_samples must be at least 1, not {iw_samples}")
        stored = self.space.read(images, self.shape[2], pixel_range)
        model = self.for_shape(stored.shape[1:])
        x, condition = (
            model._checked(self.space.to_model(stored)),
            model._either(labels, condition, len(stored)),
        )
        model.check()
        return model.bounds(x, condition, iw_samples, seed)

    def bits_per_pixel(
        self, images: Any, labels: Any = None, pixel_range: PixelRange | None = None, condition: Any = None
    ) -> np.ndarray:
        """The cost in bits of each value given the earlier ones, [N, H, W, C]. Its mean is the bits/dim."""
        self.require_factors("bits_per_pixel")
        pixels = self.space.read(images, self.shape[2], pixel_range)
        model = self.for_shape(pixels.shape[1:])
        x = model._checked(self.space.to_model(pixels))
        return model.value_costs(x, model._either(labels, condition, len(x)))

    def complete(
        self,
        images: Any,
        rows: int,
        seed: int = 0,
        temperature: float = 1.0,
        labels: Any = None,
        condition: Any = None,
    ) -> np.ndarray:
        """8-bit images whose first `rows` rows are those of `images`, with the rest drawn given them."""
        self.require_factors("complete")
        pixels = self.space.read(images, self.shape[2])
        model = self.for_shape(pixels.shape[1:])
        if convert("rows", rows, Count) > model.shape[0]:
            raise FlowsError(f"rows must be at most {model.shape[0]}, the images' height, not {rows}")
        condition = model._either(labels, condition, len(pixels))
        # A latent depends on no later pixel, so those of the first rows decode to the same pixels again.
        latents, kept = model.encode(pixels, condition=condition), rows * math.prod(model.shape[1:])
        noise = convert("temperature", temperature, Amount) * model.base_noise(range(len(pixels)), seed)
        latents[:, kept:] = noise[:, kept:]
        return np.concatenate([pixels[:, :rows], model.decode(latents, condition=condition)[:, rows:]], 1)
