"""An autoregressive flow over pixels whose CDFs are linear within each pixel level.

The conditioner reads only the integer parts of earlier values, and the CDF of a value is linear between
integers. The density is then constant on each image's unit cube, so uniform dequantization loses nothing:
a *subset flow* (Nielsen and Winther 2020, arXiv 2002.02547). It is a bijection from [0, L)^D to R^D,
differentiable off the cubes' faces, with a triangular Jacobian.
"""

from typing import Any

import numpy as np

from flows.backend import tf
from flows.bijections.base import Bijection, Context, Result, Shapes, total
from flows.nn.causal import SKEW, PixelNetwork
from flows.nn.layers import Linear
from flows.nn.module import Shape
from flows.nn.reuse import reusable
from flows.nn.views import Wavefront, WholeImages

UNIFORM_SHARE = 1e-5  # of each value's probability, which bounds the slopes from below
MIN_LOG_SCALE = -4.0
FAR = 1e4  # in scales: where the first and last level end
CONTEXT_FEATURES = 8


class _BinnedMixture:
    """A mixture of logistics [K, P], rounded to the nearest of `levels` levels."""

    def __init__(self, logits: tf.Tensor, means: tf.Tensor, log_scales: tf.Tensor, levels: int) -> None:
        weights = tf.exp(logits - tf.stop_gradient(tf.reduce_max(logits, 0)))
        self.weights = weights * ((1 - UNIFORM_SHARE) / tf.reduce_sum(weights, 0))
        self.means, self.levels = means, levels
        self.precisions = tf.exp(-tf.maximum(log_scales, MIN_LOG_SCALE))

    def masses(self, level: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The probability below `level`, at it, and above it; no subtraction, so small ones stay exact."""
        first, last = level <= 0, level >= self.levels - 1
        low = tf.where(first, tf.cast(-FAR, level.dtype), (level - 0.5 - self.means) * self.precisions)
        high = tf.where(last, tf.cast(FAR, level.dtype), (level + 0.5 - self.means) * self.precisions)
        width = tf.where(first | last, tf.cast(FAR, level.dtype), self.precisions)
        between = tf.sigmoid(high) * tf.sigmoid(-low) * -tf.math.expm1(-width)
        even = UNIFORM_SHARE / self.levels
        return (
            tf.reduce_sum(self.weights * tf.sigmoid(low), 0) + even * level,
            tf.reduce_sum(self.weights * between, 0) + even,
            tf.reduce_sum(self.weights * tf.sigmoid(-high), 0) + even * (self.levels - 1 - level),
        )

    def apply(self, level: tf.Tensor, fraction: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """y = logit F(level + fraction), and its log-slope."""
        below, at, above = self.masses(level)
        log_below = tf.math.log(tf.maximum(below + fraction * at, 1e-30))
        log_above = tf.math.log(above + (1 - fraction) * at)
        return log_below - log_above, tf.math.log(at) - log_below - log_above

    def undo(self, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The level, found bit by bit, and the fraction. Each half uses its own tail, for precision."""
        lower, tail = y < 0, tf.sigmoid(-tf.abs(y))

        def fraction(level: tf.Tensor) -> tf.Tensor:
            below, at, above = self.masses(level)
            return tf.where(lower, (tail - below) / at, 1 - (tail - above) / at)

        def refine(bit: tf.Tensor, level: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            higher = tf.minimum(level + bit, self.levels - 1)
            return bit / 2, tf.where(fraction(higher) >= 0, higher, level)

        top = tf.constant(2 ** (self.levels - 1).bit_length() / 2, y.dtype)
        _, level = tf.while_loop(lambda bit, _: bit >= 1, refine, (top, tf.zeros_like(y)))
        almost_one = 1 - self.levels * float(np.finfo(y.dtype.as_numpy_dtype).eps)
        return level, tf.clip_by_value(fraction(level), 0, almost_one)


class PixelAutoregressive(Bijection):
    """y = logit F(v | the levels of earlier pixels and channels), for v in [0, levels)."""

    def __init__(self, levels: int, width: int, blocks: int, components: int, dropout_p: float = 0.0) -> None:
        super().__init__()
        self.levels, self.sizes = levels, (width, blocks, components, dropout_p)

    def build(self, shape: Shapes, context: Shape | None) -> Shapes:
        self.context = self.child("context", Linear(context[-1], CONTEXT_FEATURES, 3)) if context else None
        extra = CONTEXT_FEATURES if context else 0
        self.network = self.child("net", PixelNetwork(shape[-1], self.levels, extra, *self.sizes))
        return shape

    @reusable
    def forward(self, x: tf.Tensor, context: Context = None) -> Result:
        def features_first(images: tf.Tensor) -> tf.Tensor:
            return tf.transpose(tf.reshape(images, [-1, images.shape[-1]]))

        values = features_first(x)
        pixels = tf.stop_gradient(tf.floor(values))
        extra = features_first(self.context(context)) if self.context else None
        summary = self.network.summarize(WholeImages(x), pixels, extra)
        channels = tf.unstack(pixels)
        mixtures = [self.network.mixture(summary, channels[:c]) for c in range(len(channels))]
        logits, means, log_scales = (tf.stack(part, 1) for part in zip(*mixtures, strict=True))
        mixture = _BinnedMixture(logits, means, log_scales, self.levels)
        y, log_slope = mixture.apply(pixels, values - pixels)
        logdet = total(tf.reshape(tf.reduce_sum(log_slope, 0), [-1, *x.shape[1:3]]))
        return tf.reshape(tf.transpose(y), [-1, *x.shape[1:]]), logdet

    @reusable
    def inverse(self, y: tf.Tensor, context: Context = None) -> Result:
        """Wavefront by wavefront: the pixels of one do not depend on each other."""
        _, height, width, channels = y.shape
        sizes = self.network.memories() | {"pixels": channels, "fractions": channels, "log_slopes": channels}
        memory = {"y": Wavefront.to_memory(y)}
        for name, features in sizes.items():
            memory[name] = tf.zeros([height * width + 2, features, tf.shape(y)[0]], y.dtype)
        if self.context:
            memory["extra"] = Wavefront.to_memory(self.context(context))

        def advance(number: tf.Tensor, memory: dict[str, tf.Tensor]) -> tuple[tf.Tensor, Any]:
            view = Wavefront(number, SKEW, height, width, memory)
            summary = self.network.summarize(view, None, view.read("extra") if self.context else None)
            found: dict[str, list[tf.Tensor]] = {"pixels": [], "fractions": [], "log_slopes": []}
            for target in tf.unstack(view.read("y")):
                mixture = _BinnedMixture(*self.network.mixture(summary, found["pixels"]), self.levels)
                level, fraction = mixture.undo(target)
                found["pixels"].append(level)
                found["fractions"].append(fraction)
                found["log_slopes"].append(mixture.apply(level, fraction)[1])
            for name, rows in found.items():
                view.write(name, tf.stack(rows))
            return number + 1, {
                name: tf.ensure_shape(view.memory[name], old.shape) for name, old in memory.items()
            }

        wavefronts = SKEW * (height - 1) + width
        _, memory = tf.while_loop(lambda number, _: number < wavefronts, advance, (tf.constant(0), memory))
        x = Wavefront.from_memory(memory["pixels"] + memory["fractions"], height, width)
        return x, -total(Wavefront.from_memory(memory["log_slopes"], height, width))
