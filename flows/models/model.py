"""A model with weights: NumPy arrays in, NumPy arrays out."""

import dataclasses
import functools
import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flows import backend, seeds
from flows.backend import tf
from flows.data.options import ArrayOptions, PixelRange
from flows.data.store import ImageSet
from flows.errors import FlowsError
from flows.files import PathLike
from flows.models import sums
from flows.models.batching import Graph, fitting, map_rows
from flows.models.bound import Terms, build_forward, check_noise, dequant_context, draw_noise
from flows.models.code import Code, Named
from flows.models.debugging import first_non_finite, why_not_finite
from flows.models.graphs import NO_LABEL, ModelGraphs
from flows.models.lifts import UniformLift
from flows.models.spec import ModelSpec
from flows.nn import scope
from flows.settings import Amount, Count, convert

log = logging.getLogger("flows")

IMAGES_AT_ONCE = 64  # whose contexts are held in memory together
DRAWS_AT_ONCE = 64
SEQUENCES_AT_ONCE = 32  # a token-by-token inverse reads all its weights for each token, so it wants many rows


class Model(ModelGraphs):
    """A density model of images. `flows.load` gives one with trained weights.

    *Images* are 8-bit, as in the files. *Levels* are pixels as the model sees them, in [0, 2^bits).
    *Labels* are for a model that was trained with them: a class for each image or one for all, -1 for none.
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
        self._weights: tf.Tensor | None = None
        self._context = self.graph(self._context_graph)
        self._terms = self.graph(self._terms_graph)
        self._masses = self.graph(self.log_masses)
        self._resized: Model | None = None
        self._encode = self.graph(self._encode_graph)
        self._is_guided = any(getattr(member, "is_guided", False) for _, member in self.parts.walk())
        self._sequences = SEQUENCES_AT_ONCE
        self._generators: dict[tuple[float, float, bool], Graph] = {}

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
        from flows.models.checks import check_model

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
            spec = dataclasses.replace(self.spec, shape=shape)
            self._resized = Model(spec, self.code, self.precision, self.plain)
        self._resized.set_weights(self.weights)
        self._resized.source = self.source
        return self._resized

    # Weights

    @property
    def weights(self) -> tf.Tensor:
        """All parameters as one vector; `layout` says where each lies."""
        if self._weights is None:
            raise FlowsError("the model has no weights yet: initialize it, or load a checkpoint")
        return tf.convert_to_tensor(self._weights)

    def set_weights(self, weights: Any) -> None:
        if tuple(weights.shape) != (self.layout.size,):
            raise FlowsError(f"the model has {self.layout.size} weights, not {tuple(weights.shape)}")
        self._weights = tf.cast(tf.convert_to_tensor(weights), self.dtype)
        for path, parameter in self.parts.parameters().items():
            parameter.stored = functools.partial(self._parameter, path)

    def follow(self, weights: tf.Variable) -> None:
        """Use whatever `weights` holds at each call. No copy is kept, which in training would cost memory."""
        self.set_weights(weights)
        self._weights = weights

    def _parameter(self, path: str) -> tf.Tensor:
        return tf.reshape(self.weights[self.layout.slices[path]], self.layout.shapes[path])

    def weights_hash(self) -> str:
        """SHA-256 of the weights as little-endian float32, in the layout's order."""
        return hashlib.sha256(np.ascontiguousarray(self.weights, "<f4").data).hexdigest()

    def initialize(self, levels: Any, seed: seeds.Seed = 0, labels: Any = None) -> None:
        """Draw the weights, and fit their scales and shifts to this batch in one pass."""
        levels = self._checked(levels)
        labels = self._labels(labels, len(levels))

        def run(count: int) -> None:
            with backend.tf32(False), scope.using(plain=self.plain):
                build_forward(
                    **self.arguments(levels[:count], labels[:count], self.dtype), init=True, seed=seed
                )

        if (count := fitting(run, len(levels))[1]) < len(levels):
            log.warning(
                "the weights were initialised on %d of the %d images of --init-bs", count, len(levels)
            )
        values = [tf.reshape(p.value, [-1]) for p in self.parts.parameters().values()]
        self.set_weights(tf.concat([tf.zeros([0], self.dtype), *values], 0))

    # Inputs

    def to_levels(self, images: Any) -> np.ndarray:
        """uint8 is taken as it is. Any other type is read as `flows.evaluate` would."""
        images = np.asarray(images)
        pixels = images if images.dtype == np.uint8 else self._read(images)
        return self._checked(pixels // np.uint8(256 // self.levels))

    def to_pixels(self, levels: np.ndarray) -> np.ndarray:
        return (np.asarray(levels, np.int32) * (256 // self.levels)).astype(np.uint8)

    def _read(self, images: Any, pixel_range: PixelRange | None = None) -> np.ndarray:
        """An array by the rule for files, which refuses what it would have to guess."""
        images = np.asarray(images)
        if not images.size:
            return images.astype(np.uint8)
        layout: Any = "nhwc" if images.shape[3:] == self.shape[2:] else None
        found = ImageSet.from_array(images, ArrayOptions(pixel_range=pixel_range, layout=layout))
        return found.read(np.arange(len(found)))

    def _checked(self, levels: Any) -> np.ndarray:
        levels = np.asarray(levels)
        if levels.shape[1:] != self.shape:
            raise FlowsError(f"the model takes arrays [N, {str(self.shape)[1:-1]}], not {list(levels.shape)}")
        if levels.dtype.kind not in "uif" or (levels.dtype.kind == "f" and (levels != levels.round()).any()):
            raise FlowsError(f"levels must be whole numbers below {self.levels}; these are {levels.dtype}")
        if levels.size and (levels.min() < 0 or levels.max() >= self.levels):
            raise FlowsError(
                f"levels must lie in [0, {self.levels}), not [{levels.min()}, {levels.max()}]; "
                "`to_levels` reduces 8-bit images to a model's levels"
            )
        return levels.astype(np.uint8, copy=False)

    def _labels(self, labels: Any, count: int) -> np.ndarray:
        labels, classes = np.asarray(NO_LABEL if labels is None else labels), self.spec.classes or 0
        if labels.shape not in ((), (count,)) or (labels.size and labels.dtype.kind not in "iu"):
            found = f"{labels.dtype} {list(labels.shape)}"
            raise FlowsError(
                f"labels must be one whole number, or one for each of {count} images, not {found}"
            )
        if len(outside := labels[(labels < NO_LABEL) | (labels >= classes)]):
            known = (
                f"classes 0 to {classes - 1}" if classes else "no classes: it was trained without --labels"
            )
            raise FlowsError(f"there is no label {outside[0]}: this model has {known}")
        return np.broadcast_to(labels, [count]).astype(np.int32)

    def _map(self, run: Callable[[np.ndarray], Sequence[tf.Tensor]], count: int) -> list[np.ndarray]:
        """`map_rows`, at a micro-batch that fits in memory."""
        outputs, self.micro_batch = fitting(lambda size: map_rows(run, count, size), self.micro_batch)
        return outputs

    # Likelihood

    def log_weight(
        self, levels: Any, noise: Sequence[Any] | None = None, seed: int = 0, labels: Any = None
    ) -> np.ndarray:
        """log w [N] in nats: for `noise` (standard normal, an array per lift), or draw 0 of `seed`."""
        levels = self._checked(levels)
        if noise is None or not len(levels):
            return self.draw_terms(levels, np.arange(len(levels)), range(1), seed, labels).log_weight[:, 0]
        arrays = [np.asarray(item, self.dtype.as_numpy_dtype) for item in noise if item is not None]
        check_noise(arrays, self.noise_shapes)
        if any(len(array) != len(levels) for array in arrays):
            raise FlowsError(f"noise must have a row for each of the {len(levels)} images")
        return self.draw_terms(levels, range(len(levels)), range(1), seed, labels, arrays).log_weight[:, 0]

    def draw_terms(
        self,
        levels: Any,
        indices: Any,
        draws: range,
        seed: int,
        labels: Any = None,
        noise: Sequence[np.ndarray] | None = None,
    ) -> Terms:
        """The terms of log w, float64 [N, len(draws)]. Each image's context is computed once.

        Noise is keyed by seed, index and draw number, unless `noise` gives a row for each image.
        """
        levels, weights = self._checked(levels), self.weights
        labels, terms = self._labels(labels, len(levels)), np.empty((3, len(levels), len(draws)))

        def find_contexts(rows: np.ndarray) -> Any:
            return self._context(weights, levels[first + rows])

        def score(pairs: np.ndarray) -> Any:
            rows, numbers = np.divmod(pairs, len(draws))
            images = first + rows
            keys = [(indices[image], draws[number]) for image, number in zip(images, numbers, strict=True)]
            drawn = [a[images] for a in noise] if noise else draw_noise(self.noise_shapes, seed, "draw", keys)
            return self._terms(weights, levels[images], labels[images], contexts[rows], *drawn)

        for first in range(0, len(levels) if draws else 0, IMAGES_AT_ONCE):
            count = min(IMAGES_AT_ONCE, len(levels) - first)
            uniform = type(self.parts.dequant_flow) is UniformLift
            (contexts,) = [np.empty((count, 0), np.float32)] if uniform else self._map(find_contexts, count)
            terms[:, first : first + count] = np.reshape(self._map(score, count * len(draws)), (3, count, -1))
        return Terms(*terms)

    def _context_graph(self, weights: tf.Tensor, levels: tf.Tensor) -> list[tf.Tensor]:
        with self.bound_to(weights):
            context = dequant_context(self.parts, tf.cast(levels, weights.dtype))
        return [tf.zeros([levels.shape[0], 0]) if context is None else context]

    def _terms_graph(
        self, weights: tf.Tensor, levels: tf.Tensor, labels: tf.Tensor, context: tf.Tensor, *noise: Any
    ) -> Terms:
        context = context if context.shape[1:] != [0] else None
        return self.forward(weights, levels, noise, labels, context=context).terms

    def bits_per_dim(
        self,
        images: Any,
        iw_samples: int = 1024,
        seed: int = 0,
        labels: Any = None,
        pixel_range: PixelRange | None = None,
    ) -> np.ndarray:
        """The importance-weighted bound of each image, [N], in bits per pixel and channel."""
        self.require_bound()
        if iw_samples < 1:
            raise FlowsError(f"iw_samples must be at least 1, not {iw_samples}")
        pixels = self._read(images, pixel_range)
        model = self.for_shape(pixels.shape[1:])
        levels = model.to_levels(pixels)
        model.check()
        records, draws = sums.no_draws(len(levels)), range(1 if self.parts.exact else iw_samples)
        for first in draws[::DRAWS_AT_ONCE]:
            terms = model.draw_terms(levels, range(len(levels)), draws[first:][:DRAWS_AT_ONCE], seed, labels)
            records = sums.add_draws(records, terms)[:, -1]
        return sums.bound(records, model.dims)

    def bits_per_pixel(
        self, images: Any, labels: Any = None, pixel_range: PixelRange | None = None
    ) -> np.ndarray:
        """The cost in bits of each value given the earlier ones, [N, H, W, C]. Its mean is the bits/dim."""
        self.require_factors("bits_per_pixel")
        pixels = self._read(images, pixel_range)
        model, weights = self.for_shape(pixels.shape[1:]), self.weights
        levels, labels = model.to_levels(pixels), self._labels(labels, len(pixels))
        if not len(levels):
            return np.empty(levels.shape)
        (nats,) = model._map(lambda rows: [model._masses(weights, levels[rows], labels[rows])], len(levels))
        if not np.isfinite(nats).all():
            raise FlowsError(f"the bits per pixel are not finite: {self.why_not_finite()}")
        return nats.astype(np.float64) / -math.log(2)

    def log_prob(self, p: Any, labels: Any = None) -> tf.Tensor:
        """The flow's log-density [N] of preprocessed values [N, H, W, C] in nats: a differentiable tensor.

        A model with extra channels takes those too. The density of `swift` is constant on each level, so
        its gradient is 0; Flow++, Glow, RealNVP and TarFlow have a useful one.
        """
        p = tf.cast(p, self.dtype)
        if tuple(p.shape[1:]) != self.parts.lifted_shape:
            wanted = str(self.parts.lifted_shape)[1:-1] + ", with its extra channels" * bool(
                self.noise_shapes[1:]
            )
            raise FlowsError(f"the flow takes arrays of shape N, {wanted}; not {list(p.shape)}")
        if labels is not None and tf.executing_eagerly():
            labels = self._labels(labels, len(p))
        with backend.tf32(False):
            return self.density(self.weights, p, labels)

    def first_non_finite(
        self, levels: Any, seed: seeds.Seed, step: int, positions: Any, labels: Any = None
    ) -> str | None:
        """The path of the first layer that goes non-finite on this training batch, if any does."""
        labels = self._labels(labels, len(levels))
        return first_non_finite(self, self.weights, levels, labels, seed, step, positions)

    # Samples and latents

    def base_noise(self, numbers: Any, seed: int) -> np.ndarray:
        """The latent [N, latent_size] of each sample number, at temperature 1."""
        rows = [self.parts.base.draw(seeds.generator(seed, "sample", n), self.latent_size) for n in numbers]
        return np.array(rows, self.dtype.as_numpy_dtype).reshape(-1, self.latent_size)

    def sample(
        self,
        count: int,
        temperature: float = 1.0,
        seed: int = 0,
        start: int = 0,
        labels: Any = None,
        guidance: float = 0.0,
        attention_temperature: float = 1.0,
    ) -> np.ndarray:
        """8-bit images [count, H, W, C], numbered from `start`. The temperature multiplies the latent.

        `guidance` pushes away from a pass with no label, whose attention scores are divided by
        `attention_temperature`. A model of noisy images denoises its samples.
        """
        if count < 0 or not 0 <= temperature < math.inf:
            raise FlowsError(f"count and temperature must not be negative: got {count} and {temperature}")

        def latents(rows: np.ndarray) -> np.ndarray:
            return float(temperature) * self.base_noise(start + rows, seed)

        generate = self._generator(labels, guidance, attention_temperature, denoise=not self.has_bound)
        return self._images(generate, self.weights, latents, self._labels(labels, count))

    def complete(
        self, images: Any, rows: int, seed: int = 0, temperature: float = 1.0, labels: Any = None
    ) -> np.ndarray:
        """8-bit images whose first `rows` rows are those of `images`, with the rest drawn given them."""
        self.require_factors("complete")
        images = np.asarray(images)
        pixels = images if images.dtype == np.uint8 and images.ndim == 4 else self._read(images)
        model = self.for_shape(pixels.shape[1:])
        if convert("rows", rows, Count) > model.shape[0]:
            raise FlowsError(f"rows must be at most {model.shape[0]}, the images' height, not {rows}")
        # A latent depends on no later pixel, so those of the first rows decode to the same pixels again.
        latents, kept = model.encode(pixels, labels=labels), rows * math.prod(model.shape[1:])
        noise = convert("temperature", temperature, Amount) * model.base_noise(range(len(pixels)), seed)
        latents[:, kept:] = noise[:, kept:]
        return np.concatenate([pixels[:, :rows], model.decode(latents, labels)[:, rows:]], 1)

    def encode(self, images: Any, seed: int = 0, start: int = 0, labels: Any = None) -> np.ndarray:
        """Every latent of each 8-bit image, float64 [N, latent_size], at the centre of each pixel's bin.

        Extra channels are drawn from `seed`, for images numbered from `start`. `decode` gives the pixels
        back; both work in float64, because float32 loses them where a coupling saturates.
        """
        levels, weights = self.to_levels(images), tf.cast(self.weights, tf.float64)
        labels = self._labels(labels, len(levels))

        def run(rows: np.ndarray) -> Any:
            noise = draw_noise(self.noise_shapes, seed, "draw", [(start + row, 0) for row in rows])
            return self._encode(weights, levels[rows], labels[rows], *noise)

        return self._map(run, len(levels))[0] if len(levels) else np.empty((0, self.latent_size))

    def _encode_graph(self, weights: tf.Tensor, levels: tf.Tensor, labels: tf.Tensor, *noise: Any) -> Any:
        centre = [tf.zeros_like(noise[0]), *noise[1:]]  # Φ(0) = 1/2
        forward = self.forward(weights, levels, centre, labels, dequant_flow=UniformLift())
        return [self.parts.flatten(forward.latent)]

    def decode(
        self,
        latents: Any,
        labels: Any = None,
        guidance: float = 0.0,
        attention_temperature: float = 1.0,
        denoise: bool = False,
    ) -> np.ndarray:
        """The 8-bit images [N, H, W, C] of latents [N, latent_size]."""
        latents = np.asarray(latents, np.float64)
        if latents.shape[1:] != (self.latent_size,) or not np.isfinite(latents).all():
            raise FlowsError(f"latents must be finite and [N, {self.latent_size}]; got {list(latents.shape)}")
        generate = self._generator(labels, guidance, attention_temperature, denoise and not self.has_bound)
        weights = tf.cast(self.weights, tf.float64)
        return self._images(generate, weights, lambda rows: latents[rows], self._labels(labels, len(latents)))

    def _generator(self, labels: Any, guidance: float, temperature: float, denoise: bool) -> Graph:
        guidance = convert("--guidance", guidance, Amount)
        if not 0 < temperature < math.inf:
            raise FlowsError(f"--attention-temperature must be above 0, not {temperature}")
        if guidance and not self._is_guided:
            raise FlowsError(f"--guidance is defined for TarFlow, and does not apply to {self.spec.name}")
        if guidance and labels is None and temperature == 1:
            raise FlowsError("--guidance needs a --label, or an --attention-temperature other than 1")
        if temperature != 1 and not guidance:
            raise FlowsError("--attention-temperature acts through --guidance: give that too")
        options = guidance, float(temperature), denoise
        if options not in self._generators:
            self._generators[options] = self.graph(lambda w, y, c: self.generate(w, y, c, *options))
        return self._generators[options]

    def _images(self, generate: Graph, weights: tf.Tensor, latents: Any, labels: np.ndarray) -> np.ndarray:
        if not len(labels):
            return np.empty((0, *self.shape), np.uint8)

        def run(rows: np.ndarray) -> Any:
            return [generate(weights, latents(rows), labels[rows])]

        if self._is_guided and self.micro_batch < SEQUENCES_AT_ONCE:
            size = min(self._sequences, math.ceil(len(labels) / backend.workers()))
            (levels,), fitted = fitting(lambda size: map_rows(run, len(labels), size), size)
            self._sequences = fitted if fitted < size else self._sequences
        else:
            (levels,) = self._map(run, len(labels))
        if broken := int(((levels < 0).any((1, 2, 3)) | ~np.isfinite(weights).all()).sum()):
            raise FlowsError(f"{broken} of {len(levels)} images are not finite: {self.why_not_finite()}")
        return self.to_pixels(levels)

    def why_not_finite(self) -> str:
        """The likely cause of a result that is not finite."""
        return why_not_finite(self, self.weights)
