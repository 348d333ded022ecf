"""swift: this project's own design, for the best bits/dim per CPU-minute.

It is one autoregressive layer. The network reads only the integer parts of earlier values, and the CDF of a
value is linear between integers. The density is then constant on each image's unit cube, so uniform
dequantization loses nothing: a *subset flow* (Nielsen and Winther 2020, arXiv 2002.02547). It is a bijection
from [0, L)^D to R^D, differentiable off the cubes' faces, with a triangular Jacobian.

Inside the network tensors are [features, pixels], so that every elementwise step runs along long rows.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from flows.backend import tf
from flows.bijections.base import Bijection, Chain, Context, Parallel, Result, Shapes, sum_per_image
from flows.bijections.coupling import Conditional
from flows.bijections.linear import Norm
from flows.bijections.partitions import Channels, Merge
from flows.errors import FlowsError
from flows.families import common
from flows.families.preset import Preset
from flows.models.densities import StandardLogistic
from flows.models.parts import Parts
from flows.models.spec import ModelSpec
from flows.nn import scope
from flows.nn.dropout import Dropout
from flows.nn.layers import Linear
from flows.nn.module import Module, Shape, constant, normal
from flows.nn.products import matmul
from flows.nn.reuse import reusable
from flows.nn.views import Offsets, View, Wavefront, WholeImages


def construct(spec: ModelSpec, *, simple_network: bool = False) -> Parts:
    """The layer works on the raw values. With a logistic base, it leaks no probability."""
    if spec.continuous:
        raise FlowsError(
            "swift models pixel levels, so it does not take --continuous: try --model glow or jet-tiny"
        )
    simple_network = simple_network or getattr(spec, "edition", 2) in (None, 1)
    assert spec.filters and spec.blocks and spec.components
    sizes = (spec.filters, spec.blocks, spec.components, spec.dropout_p or 0.0)
    flow: Bijection = PixelAutoregressive(spec.levels, *sizes, simple=simple_network)
    if spec.extra_dims:  # the pixels are modelled given the extra channels
        flow = Chain(
            split=Channels(spec.shape[-1]),
            extra=Parallel([Chain(), Norm(per_channel=True)]),
            pixels=Conditional(flow),
            merge=Merge(Channels()),
        )
    dequant_flow, posterior_flow = common.build_lifts(spec)
    exact = spec.dequantizer == "uniform" and not spec.extra_dims
    return Parts(
        dequant_flow,
        flow,
        posterior_flow,
        preprocess=Chain(),
        base=StandardLogistic(),
        exact=exact,
        xla="whole",
    )


UNIFORM_SHARE = 1e-5  # of each value's probability, which bounds the slopes from below
MIN_LOG_SCALE = -4.0
FAR = 1e4  # in scales: where the first and last level end
CONTEXT_FEATURES = 8
BAND_PIXELS = 2**16  # scored at a time in a large image
MAX_REACH = 8  # the most rows that any one layer looks up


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

    def __init__(
        self,
        levels: int,
        width: int,
        blocks: int,
        components: int,
        dropout_p: float = 0.0,
        simple: bool = False,
    ) -> None:
        super().__init__()
        self.levels, self.sizes = levels, (width, blocks, components, dropout_p)
        self.make_network = SimpleNetwork if simple else PixelNetwork

    def build(self, shape: Shapes, context: Shape | None) -> Shapes:
        kernel = 1 if context and context[:2] != shape[:2] else 3  # a label has no neighbours
        self.context = (
            self.child("context", Linear(context[-1], CONTEXT_FEATURES, kernel)) if context else None
        )
        extra = CONTEXT_FEATURES if context else 0
        self.network = self.child("net", self.make_network(shape[-1], self.levels, extra, *self.sizes))
        return shape

    def _extra(self, x: tf.Tensor, context: Context) -> tf.Tensor:
        """The context's features at every pixel."""
        assert self.context
        return self.context(context) + tf.zeros_like(x[..., :1])

    def _mixtures(self, x: tf.Tensor, context: Context) -> tuple[_BinnedMixture, tf.Tensor]:
        """Every value's distribution given the earlier ones, and its level, [C, P]."""
        return self._mixtures_in(WholeImages(x), x, self._extra(x, context) if self.context else None)

    def _mixtures_in(self, view: View, x: tf.Tensor, extra: Context) -> tuple[_BinnedMixture, tf.Tensor]:
        pixels = tf.stop_gradient(tf.floor(_features_first(x)))
        extra = None if extra is None else _features_first(extra)
        summary = self.network.summarize(view, self.network.colours(pixels), extra)
        channels = tf.unstack(pixels)
        mixtures = [self.network.mixture(summary, channels[:c]) for c in range(len(channels))]
        logits, means, log_scales = (tf.stack(part, 1) for part in zip(*mixtures, strict=True))
        return _BinnedMixture(logits, means, log_scales, self.levels), pixels

    @reusable
    def log_masses(self, x: tf.Tensor, context: Context = None) -> tf.Tensor:
        """log P of each value's level given the earlier ones, [N, H, W, C]."""
        mixture, pixels = self._mixtures(x, context)
        return tf.reshape(tf.transpose(tf.math.log(mixture.masses(pixels)[1])), [-1, *x.shape[1:]])

    def log_masses_in_bands(self, levels: np.ndarray, score_band: Callable[..., Any]) -> Iterator[np.ndarray]:
        """`log_masses` of one image [H, W, C] of any size, some rows at a time, so that memory stays small.

        `score_band(band, place, above)` runs `band_log_masses` with the weights and the context.
        """
        height, width, _ = levels.shape
        rows = min(height, max(1, BAND_PIXELS // width))
        above = np.zeros([sum(self.network.memories().values()), MAX_REACH, width], np.float32)
        for top in range(0, height, rows):
            band = levels[top : top + rows]
            padded = np.pad(band, [(0, rows - len(band)), (0, 0), (0, 0)])  # one shape, so one program
            masses, above = score_band(padded[None], np.array([top, height], np.int32), above)
            yield np.asarray(masses)[0, : len(band)]

    @reusable
    def band_log_masses(
        self, band: tf.Tensor, context: Context, place: tf.Tensor, above: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`log_masses` of a band [1, rows, W, C], and what the next band needs as its `above`.

        `place` holds the band's first row and the image's height. The context is that of the whole image.
        """
        (_, rows, width, _), (top, height) = band.shape, tf.unstack(place)
        sizes = self.network.memories()
        memories = tf.split(tf.cast(above, band.dtype), list(sizes.values()))
        view = Band(top, rows, height, width, dict(zip(sizes, memories, strict=True)))
        extra = None
        if self.context and context is not None and context.shape[1:3] != (1, 1):
            # The context's 3×3 layer reads one row on either side of the band.
            nearby = tf.slice(
                tf.pad(context, [[0, 0], [1, rows], [0, 0], [0, 0]]), [0, top, 0, 0], [1, rows + 2, -1, -1]
            )
            extra = self.context(nearby)[:, 1:-1]
        elif self.context:
            extra = self._extra(band, context)
        mixture, pixels = self._mixtures_in(view, band, extra)
        masses = tf.reshape(tf.transpose(tf.math.log(mixture.masses(pixels)[1])), band.shape)
        return masses, tf.concat(list(view.above.values()), 0)

    @reusable
    def forward(self, x: tf.Tensor, context: Context = None) -> Result:
        mixture, pixels = self._mixtures(x, context)
        y, log_slope = mixture.apply(pixels, _features_first(x) - pixels)
        logdet = sum_per_image(tf.reshape(tf.reduce_sum(log_slope, 0), [-1, *x.shape[1:3]]))
        return tf.reshape(tf.transpose(y), [-1, *x.shape[1:]]), logdet

    @reusable
    def inverse(self, y: tf.Tensor, context: Context = None) -> Result:
        """Wavefront by wavefront: the pixels of one do not depend on each other."""
        _, height, width, channels = y.shape
        sizes = self.network.memories() | dict.fromkeys(["values", "log_slopes"], channels)
        memory = {"y": Wavefront.to_memory(y)}
        for name, features in sizes.items():
            memory[name] = tf.zeros([height * width + 2, features, tf.shape(y)[0]], y.dtype)
        if self.context:
            memory["extra"] = Wavefront.to_memory(self._extra(y, context))

        def advance(number: tf.Tensor, memory: dict[str, tf.Tensor]) -> tuple[tf.Tensor, Any]:
            view = Wavefront(number, SKEW, height, width, memory)
            summary = self.network.summarize(view, None, view.read("extra") if self.context else None)
            levels: list[tf.Tensor] = []
            values, log_slopes = [], []
            for target in tf.unstack(view.read("y")):
                mixture = _BinnedMixture(*self.network.mixture(summary, levels), self.levels)
                level, fraction = mixture.undo(target)
                levels.append(level)
                values.append(level + fraction)
                log_slopes.append(mixture.apply(level, fraction)[1])
            view.write("colours", self.network.colours(tf.stack(levels)))
            view.write("values", tf.stack(values))
            view.write("log_slopes", tf.stack(log_slopes))
            return number + 1, {
                name: tf.ensure_shape(view.memory[name], old.shape) for name, old in memory.items()
            }

        wavefronts = SKEW * (height - 1) + width
        _, memory = tf.while_loop(lambda number, _: number < wavefronts, advance, (tf.constant(0), memory))
        x = Wavefront.from_memory(memory["values"], height, width)
        return x, -sum_per_image(Wavefront.from_memory(memory["log_slopes"], height, width))


class Band(View):
    """Some rows of one image. `above` has the last rows of each quantity before them, [features, rows, W]."""

    def __init__(
        self, top: tf.Tensor, rows: int, height: tf.Tensor, width: int, above: dict[str, tf.Tensor]
    ) -> None:
        self.height, self.width, self.count, self.above = height, width, rows, above
        index = tf.range(rows * width)
        self.rows, self.columns = top + index // width, index % width

    def look(self, name: str, values: tf.Tensor | None, offsets: Offsets) -> list[tf.Tensor]:
        planes = tf.concat([self.above[name], tf.reshape(values, [-1, self.count, self.width])], 1)
        self.above[name] = planes[:, -MAX_REACH:]
        padded = tf.pad(planes, [[0, 0], [0, 0], [MAX_REACH, MAX_REACH]])
        corners = ([0, MAX_REACH - up, MAX_REACH + right] for up, right in offsets)
        found = (tf.slice(padded, corner, [-1, self.count, self.width]) for corner in corners)
        return [tf.reshape(plane, [planes.shape[0], -1]) for plane in found]


def _features_first(images: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tf.reshape(images, [-1, images.shape[-1]]))


# The earlier pixels within a distance of 3, as (rows up, columns to the right); left and upper come first.
NEIGHBOURS = sorted(
    ((up, right) for up in range(4) for right in range(-3, 4) if (up or right < 0) and up**2 + right**2 <= 9),
    key=lambda offset: offset[0] ** 2 + offset[1] ** 2,
)
SKEW = 3  # the least that puts every neighbour on an earlier wavefront
NEAREST = 6  # neighbours that measure the spread
RINGS = [(0, 2), (2, 6), (6, 12)]  # of neighbours, over which the size of the errors is averaged
LARGEST = 8.0  # in spreads: inputs are clipped there
PLACE_FEATURES = 7


def _looks(block: int) -> Offsets:
    """Where a block reads hidden features: left, up and diagonally, at a distance that doubles by block."""
    reach = 2 ** (block % 4)
    return [(0, -reach), (reach, 0), (reach, reach), (reach, -reach)]


class Dense(Module):
    """W x + b, for x [inputs, P]. Weights start with deviation `gain` / √inputs."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weights = self.parameter("W", [outputs, inputs], normal(gain * inputs**-0.5), outputs=0)
        self.bias = self.parameter("b", [outputs, 1], constant(0), outputs=0)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return matmul(self.weights.value, x) + self.bias.value


class Summary(NamedTuple):
    """What the earlier pixels say about this one."""

    guess: tf.Tensor
    """[C, P], in levels."""
    spread: tf.Tensor
    """[C, P]: how much the neighbours vary, in levels. The unit of all that the network reads and writes."""
    heads: list[tf.Tensor]
    """Hidden features for each channel."""


class PixelNetwork(Module):
    """A residual MLP over a pixel's neighbours, and for each channel a head that also sees the earlier ones.

    `extra` counts further input features, which may depend on anything but the pixels.
    """

    activation = staticmethod(tf.nn.silu)

    def __init__(
        self,
        channels: int,
        levels: int,
        extra: int,
        width: int,
        blocks: int,
        components: int,
        dropout_p: float = 0.0,
    ) -> None:
        super().__init__()
        self.channels, self.levels, self.components = channels, levels, components
        inputs, self.shared, head = self._begin(width)
        self.first = self.child("proj_in", Dense(inputs + PLACE_FEATURES + extra, width))
        self.blocks = [
            (
                self.child(f"block{i}_in", Dense(width + len(_looks(i)) * self.shared, width)),
                self.child(f"block{i}_out", Dense(width, width, 0.3)),
            )
            for i in range(blocks)
        ]
        self.dropout = self.child("dropout", Dropout(dropout_p))
        self.guess = self.child("guess", Dense(width, channels, 0.1))
        self.heads = self.child("heads", Dense(width, channels * head))
        self.earlier = [self.child(f"earlier{c}", Dense(2 * c, head)) for c in range(1, channels)]
        self.last = [self.child(f"out{c}", Dense(head, 3 * components + c, 0.1)) for c in range(channels)]

    def _begin(self, width: int) -> tuple[int, int, int]:
        """How many features `_describe` gives, a block shows to later pixels, and a head has."""
        self.linear = self.child("linear", Dense(len(NEIGHBOURS) * self.channels, self.channels, 0.05))
        return (len(NEIGHBOURS) + 6 + len(RINGS)) * self.channels, -(-width // 5), max(16, width // 2)

    def memories(self) -> dict[str, int]:
        """The quantities that the network looks back at, and their feature counts."""
        hidden = {f"block{i}": self.shared for i in range(len(self.blocks))}
        return hidden | {"colours": self.channels, "guesses": self.channels}

    def colours(self, pixels: tf.Tensor) -> tf.Tensor:
        """Each channel less the one before it. These steps vary far less than the channels do."""
        return tf.concat([pixels[:1], pixels[1:] - pixels[:-1]], 0)

    def summarize(self, view: View, colours: tf.Tensor | None, extra: tf.Tensor | None) -> Summary:
        around = view.look("colours", colours, NEIGHBOURS)
        inside = [tf.cast(view.inside(*offset), around[0].dtype) for offset in NEIGHBOURS]
        count, grey = inside[0] + inside[1], self.colours(0 * around[0] + self.levels / 2)
        centre = tf.where(count > 0, (around[0] + around[1]) / tf.maximum(count, 1), grey)
        differences = tf.stack([(value - centre) * mask for value, mask in zip(around, inside, strict=True)])
        guess, spread, features = self._describe(view, around, centre, differences)
        features += [_place(view, centre.dtype), *([] if extra is None else [extra])]
        h = self.first(tf.concat(features, 0))
        for i, (expand, contract) in enumerate(self.blocks):
            earlier = view.look(f"block{i}", h[: self.shared], _looks(i))
            h += contract(self.activation(expand(tf.concat([h, *earlier], 0))))
        heads = self.heads(self._dropped(h, view))
        return Summary(guess + spread * self.guess(h), spread, tf.split(heads, self.channels))

    def _describe(
        self, view: View, around: list[tf.Tensor], centre: tf.Tensor, differences: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor]]:
        """A linear guess, the spread, and the MLP's inputs, which include how wrong that guess was nearby."""
        spread = tf.reduce_mean(tf.abs(differences[:NEAREST]), 0) + 0.5

        def in_spreads(x: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tf.clip_by_value(x / spread, -LARGEST, LARGEST), [x.shape[0] * x.shape[1], -1])

        pattern = in_spreads(differences)
        guess = centre + spread * self.linear(pattern)
        count = RINGS[-1][1]
        errors = tf.stack(around[:count]) - tf.stack(view.look("guesses", guess, NEIGHBOURS[:count]))
        sizes = [tf.math.log((tf.reduce_mean(tf.abs(errors[i:j]), 0) + 0.3) / spread) for i, j in RINGS]
        brightness = tf.stack(list(itertools.accumulate(tf.unstack(centre)))) * (4 / self.levels) - 2
        return guess, spread, [pattern, brightness, tf.math.log(spread) - 1, in_spreads(errors[:4]), *sizes]

    def _dropped(self, h: tf.Tensor, view: View) -> tf.Tensor:
        if scope.current().dropout_keys is None:
            return h
        by_image = tf.reshape(tf.transpose(h), [-1, view.height * view.width, h.shape[0]])
        return tf.transpose(tf.reshape(self.dropout(by_image), [-1, h.shape[0]]))

    def mixture(self, summary: Summary, earlier: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Logits, means and log-scales [K, P] of the channel that follows the `earlier` ones, each [P]."""
        channel, k = len(earlier), self.components
        h, guess, spread = summary.heads[channel], summary.guess[channel], summary.spread[channel]
        if earlier:
            misses = self.colours(tf.stack(earlier)) - summary.guess[:channel]
            size = tf.math.log(1 + 4 * tf.abs(misses / summary.spread[:channel]))
            h += self.earlier[channel - 1](tf.concat([tf.sign(misses) * size, size], 0))
        logits, means, log_scales, slopes = tf.split(self.last[channel](tf.nn.relu(h)), [k, k, k, channel])
        # The components start at different scales.
        log_scales += tf.math.log(spread) + tf.linspace(tf.constant(-2.0, h.dtype), -0.5, k)[:, None]
        if earlier:
            guess, log_scales = self._given(guess, log_scales, earlier[-1], misses, slopes)
        return logits, guess + spread * means, log_scales

    def _given(
        self, guess: tf.Tensor, log_scales: tf.Tensor, last: tf.Tensor, misses: tf.Tensor, slopes: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The guess of a channel's level and its log-scales, once the `last` channel before it is known."""
        return last + guess + 0.3 * tf.reduce_sum(slopes * misses, 0), log_scales


class SimpleNetwork(PixelNetwork):
    """A simpler and weaker network. It reads the channels as they are, with one spread for all."""

    activation = staticmethod(tf.nn.relu)

    def _begin(self, width: int) -> tuple[int, int, int]:
        return (len(NEIGHBOURS) + 1) * self.channels + 1, min(8, width), 32

    def colours(self, pixels: tf.Tensor) -> tf.Tensor:
        return pixels

    def _describe(
        self, view: View, around: list[tf.Tensor], centre: tf.Tensor, differences: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor]]:
        flat = tf.reshape(differences, [len(NEIGHBOURS) * self.channels, -1])
        spread = tf.reduce_mean(tf.abs(flat[: NEAREST * self.channels]), 0, keepdims=True) + 2.0
        features = [flat / spread, centre * (4 / self.levels) - 2, tf.math.log(spread) - 2]
        return centre, tf.tile(spread, [self.channels, 1]), features

    def _given(
        self, guess: tf.Tensor, log_scales: tf.Tensor, last: tf.Tensor, misses: tf.Tensor, slopes: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return guess + misses[-1] + tf.reduce_sum(slopes * misses, 0), log_scales - 1


def _place(view: View, dtype: tf.DType) -> tf.Tensor:
    """[PLACE_FEATURES, P]: the coordinates, and which border is near."""
    rows, columns = tf.cast(view.rows, dtype), tf.cast(view.columns, dtype)
    borders = [rows == 0, rows == 1, columns == 0, columns == 1, columns == view.width - 1]
    return tf.stack(
        [
            rows / tf.cast(view.height, dtype) - 0.5,
            columns / view.width - 0.5,
            *(tf.cast(b, dtype) for b in borders),
        ]
    )


_SUMMARY = "an autoregressive flow for the best bits/dim per CPU-minute"
_FIRST_RECIPE: dict[str, Any] = dict(
    steps=20_000, total_bs=8, lr=7e-3, warmup_steps=100, lr_schedule="linear"
)
_FIRST_RECIPE |= dict(beta2=0.99, ema_decay=0.99, closing_seconds=8.0)
_FIRST_RECIPE |= dict(steps_per_log=200, steps_per_val=2000, steps_per_samples=50_000)
PRESETS = {
    "swift": Preset(
        construct,
        _SUMMARY,
        common.settings(
            filters=96, blocks=8, components=5, **({"edition": 2} if hasattr(ModelSpec, "edition") else {})
        ),
        _FIRST_RECIPE
        | dict(optimizer="soap", beta1=0.95, lr=4e-3, warmup_steps=30, steps=5000, steps_per_val=1000),
        earlier=(
            Preset(construct, _SUMMARY, common.settings(filters=64, blocks=4, components=4), _FIRST_RECIPE),
        ),
    )
}
