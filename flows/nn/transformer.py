"""A causal pre-norm transformer for whole sequences, or a token at a time with a key-value cache."""

from collections.abc import Callable

from flows.backend import tf
from flows.errors import FlowsError
from flows.nn.attention import attend, check_positions
from flows.nn.dropout import Dropout
from flows.nn.layers import LayerNorm, Linear
from flows.nn.module import Module, constant, normal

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
