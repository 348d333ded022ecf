"""TarFlow (Zhai et al. 2024, arXiv 2412.06329): autoregressive blocks over patches, in alternating order.

Each block is an affine map whose shifts and scales come from a causal transformer.
"""

from collections.abc import Callable
from typing import Any

from flows.backend import tf
from flows.bijections.base import Bijection, Chain, Context, Result, Shapes, per_image, total
from flows.bijections.partitions import Reverse, Squeeze
from flows.bijections.pixels import Rescale
from flows.errors import FlowsError
from flows.families import common
from flows.models.parts import Parts
from flows.models.registry import Preset
from flows.models.spec import ModelSpec
from flows.nn.attention import attend, check_positions
from flows.nn.dropout import Dropout
from flows.nn.layers import LayerNorm, Linear
from flows.nn.module import Module, Shape, constant, normal
from flows.nn.reuse import reusable


def construct(spec: ModelSpec) -> Parts:
    assert spec.patch and spec.filters and spec.blocks and spec.steps_per_level
    parts: dict[str, Bijection] = {"patches": Squeeze(spec.patch)}
    for number in range(spec.steps_per_level):
        if number:
            parts[f"reverse{number}"] = Reverse()
        parts[f"block{number}"] = TransformerAffine(spec.filters, spec.blocks, spec.dropout_p or 0.0)
    dequant_flow, posterior_flow = common.small_lifts(spec)
    return Parts(dequant_flow, Chain((), **parts), posterior_flow, preprocess=Rescale(spec.levels))


class TransformerAffine(Bijection):
    """z_t = (x_t - b_t) exp(-a_t) over positions in raster order; a transformer makes a_t, b_t from x_<t."""

    def __init__(self, width: int, layers: int, dropout_p: float = 0.0) -> None:
        super().__init__()
        self.sizes = width, layers, dropout_p

    def build(self, shape: Shapes, context: Shape | None) -> Shapes:
        height, width, channels = shape
        self.tokens = height * width, channels
        self.network = self.child(
            "net", CausalTransformer(height * width, channels, 2 * channels, *self.sizes)
        )
        return shape

    @reusable
    def forward(self, x: tf.Tensor, context: Context = None) -> Result:
        tokens = tf.reshape(x, [-1, *self.tokens])
        shifted = tf.pad(self.network(tokens)[:, :-1], [[0, 0], [1, 0], [0, 0]])
        a, b = tf.split(shifted, 2, -1)
        return tf.reshape((tokens - b) * tf.exp(-a), [-1, *x.shape[1:]]), -total(a)

    @reusable
    def inverse(self, y: tf.Tensor, context: Context = None) -> Result:
        """One position at a time, each overwriting its z with its x."""

        def advance(t: tf.Tensor, tokens: tf.Tensor, logdet: tf.Tensor, cache: Any) -> tuple[Any, ...]:
            h, cache = self.network.step(tf.gather(tokens, t), t, cache)
            a, b = tf.split(h, 2, -1)
            x = tf.gather(tokens, t + 1) * tf.exp(a) + b
            return t + 1, tf.tensor_scatter_nd_update(tokens, [[t + 1]], x[None]), logdet + total(a), cache

        tokens = tf.transpose(tf.reshape(y, [-1, *self.tokens]), [1, 0, 2])
        start = tf.constant(0), tokens, per_image(y), self.network.empty_cache(tf.shape(y)[0], y.dtype)
        _, tokens, logdet, _ = tf.while_loop(lambda t, *_: t < self.tokens[0] - 1, advance, start)
        return tf.reshape(tf.transpose(tokens, [1, 0, 2]), [-1, *y.shape[1:]]), logdet


HEAD_WIDTH = 64


def _dense(inputs: int, outputs: int) -> Linear:
    return Linear(inputs, outputs, initializer=normal((3 * inputs) ** -0.5))


class TransformerLayer(Module):
    """x + attention(norm x), then x + MLP(norm x), the MLP four times as wide, with GELU."""

    def __init__(self, width: int, dropout_p: float) -> None:
        super().__init__()
        self.ln1 = self.child("ln1", LayerNorm(width))
        self.qkv = self.child("qkv", _dense(width, 3 * width))
        self.proj = self.child("proj", _dense(width, width))
        self.ln2 = self.child("ln2", LayerNorm(width))
        self.expand = self.child("expand", _dense(width, 4 * width))
        self.dropout = self.child("dropout", Dropout(dropout_p))
        self.contract = self.child("contract", _dense(4 * width, width))

    def __call__(self, x: tf.Tensor, attention: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        x += self.proj(attention(self.qkv(self.ln1(x))))
        return x + self.contract(self.dropout(tf.nn.gelu(self.expand(self.ln2(x)))))


class CausalTransformer(Module):
    """[N, T, inputs] to [N, T, outputs], where output t sees inputs 0 to t. The output starts at zero."""

    def __init__(
        self, length: int, inputs: int, outputs: int, width: int, layers: int, dropout_p: float = 0.0
    ) -> None:
        super().__init__()
        check_positions(length)
        if width > HEAD_WIDTH and width % HEAD_WIDTH:
            raise FlowsError(f"--filters must be at most {HEAD_WIDTH} or a multiple of it, not {width}")
        self.length, self.width, self.heads = length, width, max(1, width // HEAD_WIDTH)
        self.embed = self.child("embed", _dense(inputs, width))
        self.positions = self.parameter("positions", [length, width], normal(0.01))
        self.layers = [self.child(f"layer{i}", TransformerLayer(width, dropout_p)) for i in range(layers)]
        self.last = self.child("proj_out", Linear(width, outputs, initializer=constant(0)))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        h = self.embed(x) + self.positions.value
        for layer in self.layers:
            h = layer(h, lambda qkv: attend(qkv, self.heads, causal=True))
        return self.last(h)

    def empty_cache(self, batch: tf.Tensor, dtype: tf.DType) -> list[list[tf.Tensor]]:
        """Keys and values for each layer: [T, N, width]."""
        return [[tf.zeros([self.length, batch, self.width], dtype)] * 2 for _ in self.layers]

    def step(
        self, x: tf.Tensor, t: tf.Tensor, cache: list[list[tf.Tensor]]
    ) -> tuple[tf.Tensor, list[list[tf.Tensor]]]:
        """Output t [N, outputs] from input t [N, inputs] and the cache of earlier ones; and the new cache."""
        depth = self.width // self.heads
        updated: list[list[tf.Tensor]] = []

        def attention(qkv: tf.Tensor) -> tf.Tensor:
            q, *new = tf.split(qkv, 3, -1)
            pairs = zip(cache[len(updated)], new, strict=True)
            updated.append([tf.tensor_scatter_nd_update(old, [[t]], row[None]) for old, row in pairs])
            k, v = (tf.reshape(table, [self.length, -1, depth]) for table in updated[-1])
            scores = tf.reduce_sum(k * tf.reshape(q, [-1, depth]), -1, keepdims=True) * depth**-0.5
            scores = tf.where(tf.range(self.length)[:, None, None] <= t, scores, scores.dtype.min)
            return tf.reshape(tf.reduce_sum(tf.nn.softmax(scores, 0) * v, 0), [-1, self.width])

        h = self.embed(x) + tf.gather(self.positions.value, t)
        for layer in self.layers:
            h = layer(h, attention)
        return self.last(h), updated


# Optimiser, batch and rate are those of the paper; the length and the warm-up are ours.
_ADAMW: dict[str, Any] = dict(optimizer="adamw", beta2=0.95, weight_decay=1e-4, lr_schedule="cosine")
PRESETS = {
    "tarflow": Preset(
        construct,
        "TarFlow, a transformer autoregressive flow",
        common.settings(filters=768, blocks=8, steps_per_level=8, patch=2),
        _ADAMW | common.epochs(200, common.IMAGENET, 256) | dict(lr=1e-4, warmup_steps=5000),
    ),
    "tarflow-tiny": Preset(
        construct,
        "a small TarFlow",
        common.settings(filters=64, blocks=2, steps_per_level=4, patch=2),
        common.TINY_RECIPE | _ADAMW,
    ),
}
