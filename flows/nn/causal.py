"""The network of `swift`: the distribution of a pixel from the pixels before it.

Tensors are [features, pixels], so that every elementwise step runs along long rows.
"""

import os
from typing import NamedTuple

from flows.backend import tf
from flows.nn.layers import product
from flows.nn.module import Module, constant, normal
from flows.nn.views import View

X = lambda name, default: type(default)(os.environ.get("X_" + name, default))
RADIUS = X("R", 3)
SKEW = RADIUS + 1
NEIGHBOURS = sorted(
    (
        (up, right)
        for up in range(RADIUS + 1)
        for right in range(-RADIUS, RADIUS + 1)
        if (up or right < 0) and up * up + right * right <= X("R2", 13)
    ),
    key=lambda offset: offset[0] ** 2 + offset[1] ** 2,
)
NEAREST = 6
HEAD_WIDTH = X("HEAD", 32)
SHARED = X("SHARED", 16)
LOOKS = [[(0, -1), (1, 0), (1, 1), (1, -1)], [(0, -2), (2, 0), (2, 2), (2, -2)], [(0, -4), (4, 0), (4, 4), (4, -4)]]


class Dense(Module):
    """W x + b, for x [inputs, P]. Weights start with deviation `gain` / √inputs."""

    def __init__(self, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weights = self.parameter("W", [outputs, inputs], normal(gain * inputs**-0.5))
        self.bias = self.parameter("b", [outputs, 1], constant(0))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return product(tf.matmul, self.weights.value, x) + self.bias.value


def act(x):
    kind = X("ACT", "relu")
    if kind == "relu":
        return tf.nn.relu(x)
    return x * tf.sigmoid(x)


class Summary(NamedTuple):
    """What the earlier pixels say about this one."""

    guess: tf.Tensor
    """[C, P], in levels."""
    spread: tf.Tensor
    """[1, P]: how much the neighbours vary, in levels. The unit of all that the network reads and writes."""
    heads: list[tf.Tensor]
    """Hidden features for each channel."""


class PixelNetwork(Module):
    def __init__(self, channels: int, levels: int, width: int, blocks: int, components: int, extra: int) -> None:
        super().__init__()
        self.channels, self.levels, self.components = channels, levels, components
        self.shared = min(SHARED, width)
        self.first = self.child("proj_in", Dense((len(NEIGHBOURS) + 1) * channels + 8 + extra, width))
        self.glu = X("GLU", 1)
        self.blocks = [
            (
                self.child(f"block{i}_in", Dense(width + 4 * self.shared, width * (1 + self.glu))),
                self.child(f"block{i}_out", Dense(width, width, 0.3)),
            )
            for i in range(blocks)
        ]
        self.guess = self.child("guess", Dense(width, channels, 0.1))
        self.heads = self.child("heads", Dense(width, channels * HEAD_WIDTH))
        self.earlier = [self.child(f"earlier{c}", Dense(2 * c, HEAD_WIDTH)) for c in range(1, channels)]
        self.last = [self.child(f"out{c}", Dense(HEAD_WIDTH, 3 * components + c, 0.1)) for c in range(channels)]

    def memories(self) -> dict[str, int]:
        """The quantities, besides the pixels, that the network looks back at, and their feature counts."""
        return {f"block{i}": self.shared for i in range(len(self.blocks))}

    def summarize(self, view: View, pixels: tf.Tensor | None, extra: tf.Tensor | None) -> Summary:
        around = view.look("pixels", pixels, NEIGHBOURS)
        dtype = around[0].dtype
        inside = [tf.cast(view.inside(*offset), dtype) for offset in NEIGHBOURS]
        count = inside[0] + inside[1]  # the left and upper neighbours
        centre = tf.where(count > 0, (around[0] + around[1]) / tf.maximum(count, 1), self.levels / 2)
        differences = [(value - centre) * mask for value, mask in zip(around, inside, strict=True)]
        spread = tf.reduce_mean(tf.abs(tf.concat(differences[:NEAREST], 0)), 0, keepdims=True) + X("FLOOR", 2.0)
        rows, columns = tf.cast(view.rows, dtype), tf.cast(view.columns, dtype)
        place = [rows / view.height - 0.5, columns / view.width - 0.5]
        place += [1 - inside[0], 1 - inside[1], tf.cast(view.columns == view.width - 1, dtype)]
        place += [tf.cast(view.columns == 1, dtype), tf.cast(view.rows == 1, dtype)]
        features = [tf.concat(differences, 0) / spread, centre * (4 / self.levels) - 2, tf.math.log(spread) - 2]
        h = self.first(tf.concat([*features, tf.stack(place), *([] if extra is None else [extra])], 0))
        for i, (expand, contract) in enumerate(self.blocks):
            earlier = view.look(f"block{i}", h[: self.shared], LOOKS[i % len(LOOKS)]) if self.shared else []
            inner = expand(tf.concat([h, *earlier], 0))
            if self.glu:
                value, opening = tf.split(inner, 2)
                h += contract(value * tf.sigmoid(opening))
            else:
                h += contract(act(inner))
        return Summary(centre + spread * self.guess(h), spread, tf.split(self.heads(h), self.channels))

    def mixture(self, summary: Summary, earlier: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Logits, means and log-scales [K, P] of the channel that follows the `earlier` ones, each [P]."""
        channel, k = len(earlier), self.components
        h, mean = summary.heads[channel], summary.guess[channel]
        if earlier:
            surprise = (tf.stack(earlier) - summary.guess[:channel]) / summary.spread
            size = tf.math.log(1 + 4 * tf.abs(surprise))
            h += self.earlier[channel - 1](tf.concat([tf.sign(surprise) * size, size], 0))
        logits, means, log_scales, slopes = tf.split(self.last[channel](act(h)), [k, k, k, channel])
        if earlier:
            slopes += tf.one_hot(channel - 1, channel, dtype=h.dtype)[:, None]
            means += tf.reduce_sum(slopes * surprise, 0)
        ladder = tf.linspace(tf.constant(-2.0, h.dtype), -0.5, k)[:, None] - (1.0 if earlier else 0.0)
        return logits, mean + summary.spread * means, tf.math.log(summary.spread) + log_scales + ladder
