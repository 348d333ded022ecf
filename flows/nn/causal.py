"""The network of `swift`: the distribution of a pixel from the pixels before it.

Tensors are [features, pixels], so that every elementwise step runs along long rows.
"""

from typing import NamedTuple

from flows.backend import tf
from flows.nn import scope
from flows.nn.dropout import Dropout
from flows.nn.module import Module, constant, normal
from flows.nn.products import matmul
from flows.nn.views import Offsets, View

# The earlier pixels within a distance of 3, as (rows up, columns to the right); left and upper come first.
NEIGHBOURS = sorted(
    ((up, right) for up in range(4) for right in range(-3, 4) if (up or right < 0) and up**2 + right**2 <= 9),
    key=lambda offset: offset[0] ** 2 + offset[1] ** 2,
)
SKEW = 3  # the least that puts every neighbour on an earlier wavefront
NEAREST = 6  # neighbours that measure the spread
MIN_SPREAD = 2.0  # levels
SHARED = 8  # hidden features that a block shows to later pixels
HEAD_WIDTH = 32
PLACE_FEATURES = 7


def _looks(block: int) -> Offsets:
    """Where a block reads hidden features: left, up and diagonally, at a distance that doubles by block."""
    reach = 2 ** (block % 4)
    return [(0, -reach), (reach, 0), (reach, reach), (reach, -reach)]


class Dense(Module):
    """W x + b, for x [inputs, P]. Weights start with deviation `gain` / √inputs."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weights = self.parameter("W", [outputs, inputs], normal(gain * inputs**-0.5))
        self.bias = self.parameter("b", [outputs, 1], constant(0))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return matmul(self.weights.value, x) + self.bias.value


class Summary(NamedTuple):
    """What the earlier pixels say about this one."""

    guess: tf.Tensor
    """[C, P], in levels."""
    spread: tf.Tensor
    """[1, P]: how much the neighbours vary, in levels. The unit of all that the network reads and writes."""
    heads: list[tf.Tensor]
    """Hidden features for each channel."""


class PixelNetwork(Module):
    """A residual MLP over a pixel's neighbours, and for each channel a head that also sees the earlier ones.

    `extra` counts further input features, which may depend on anything but the pixels.
    """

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
        self.shared = min(SHARED, width)
        inputs = (len(NEIGHBOURS) + 1) * channels + 1 + PLACE_FEATURES + extra
        self.first = self.child("proj_in", Dense(inputs, width))
        self.blocks = [
            (
                self.child(f"block{i}_in", Dense(width + len(_looks(i)) * self.shared, width)),
                self.child(f"block{i}_out", Dense(width, width, 0.3)),
            )
            for i in range(blocks)
        ]
        self.dropout = self.child("dropout", Dropout(dropout_p))
        self.guess = self.child("guess", Dense(width, channels, 0.1))
        self.heads = self.child("heads", Dense(width, channels * HEAD_WIDTH))
        self.earlier = [self.child(f"earlier{c}", Dense(2 * c, HEAD_WIDTH)) for c in range(1, channels)]
        self.last = [
            self.child(f"out{c}", Dense(HEAD_WIDTH, 3 * components + c, 0.1)) for c in range(channels)
        ]

    def memories(self) -> dict[str, int]:
        """The quantities, besides the pixels, that the network looks back at, and their feature counts."""
        return {f"block{i}": self.shared for i in range(len(self.blocks))}

    def summarize(self, view: View, pixels: tf.Tensor | None, extra: tf.Tensor | None) -> Summary:
        around = view.look("pixels", pixels, NEIGHBOURS)
        dtype = around[0].dtype
        inside = [tf.cast(view.inside(*offset), dtype) for offset in NEIGHBOURS]
        count = inside[0] + inside[1]
        centre = tf.where(count > 0, (around[0] + around[1]) / tf.maximum(count, 1), self.levels / 2)
        differences = [(value - centre) * mask for value, mask in zip(around, inside, strict=True)]
        spread = tf.reduce_mean(tf.abs(tf.concat(differences[:NEAREST], 0)), 0, keepdims=True) + MIN_SPREAD
        features = [
            tf.concat(differences, 0) / spread,
            centre * (4 / self.levels) - 2,
            tf.math.log(spread) - 2,
        ]
        h = self.first(tf.concat([*features, _place(view, dtype), *([] if extra is None else [extra])], 0))
        for i, (expand, contract) in enumerate(self.blocks):
            earlier = view.look(f"block{i}", h[: self.shared], _looks(i))
            h += contract(tf.nn.relu(expand(tf.concat([h, *earlier], 0))))
        heads = self.heads(self._dropped(h, view))
        return Summary(centre + spread * self.guess(h), spread, tf.split(heads, self.channels))

    def _dropped(self, h: tf.Tensor, view: View) -> tf.Tensor:
        if scope.current().dropout_keys is None:
            return h
        by_image = tf.reshape(tf.transpose(h), [-1, view.height * view.width, h.shape[0]])
        return tf.transpose(tf.reshape(self.dropout(by_image), [-1, h.shape[0]]))

    def mixture(self, summary: Summary, earlier: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Logits, means and log-scales [K, P] of the channel that follows the `earlier` ones, each [P]."""
        channel, k = len(earlier), self.components
        h, guess = summary.heads[channel], summary.guess[channel]
        if earlier:
            surprise = (tf.stack(earlier) - summary.guess[:channel]) / summary.spread
            size = tf.math.log(1 + 4 * tf.abs(surprise))
            h += self.earlier[channel - 1](tf.concat([tf.sign(surprise) * size, size], 0))
        logits, means, log_scales, slopes = tf.split(self.last[channel](tf.nn.relu(h)), [k, k, k, channel])
        if earlier:  # at first, a channel is expected to be off by as much as the one before it
            slopes += tf.one_hot(channel - 1, channel, dtype=h.dtype)[:, None]
            means += tf.reduce_sum(slopes * surprise, 0)
        # The components start at different scales, and narrower once a channel of this pixel is known.
        ladder = tf.linspace(tf.constant(-2.0, h.dtype), -0.5, k)[:, None] - (1.0 if earlier else 0.0)
        return logits, guess + summary.spread * means, tf.math.log(summary.spread) + log_scales + ladder


def _place(view: View, dtype: tf.DType) -> tf.Tensor:
    """[PLACE_FEATURES, P]: the coordinates, and which border is near."""
    rows, columns = tf.cast(view.rows, dtype), tf.cast(view.columns, dtype)
    borders = [rows == 0, rows == 1, columns == 0, columns == 1, columns == view.width - 1]
    return tf.stack(
        [rows / view.height - 0.5, columns / view.width - 0.5, *(tf.cast(b, dtype) for b in borders)]
    )
