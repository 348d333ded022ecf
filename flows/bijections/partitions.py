"""Bijections that only move values about, so that their log-determinant is 0."""

from flows.backend import tf
from flows.bijections.base import Bijection, Context, Result, Shapes, Value, per_image
from flows.errors import FlowsError
from flows.nn.module import Shape


class Rearrangement(Bijection):
    def apply(self, x: Value) -> Value:
        raise NotImplementedError

    def undo(self, y: Value) -> Value:
        raise NotImplementedError

    def forward(self, x: Value, context: Context = None) -> Result:
        return self.apply(x), per_image(x)

    def inverse(self, y: Value, context: Context = None) -> Result:
        return self.undo(y), per_image(y)


def _divide(length: int, parts: int, what: str) -> int:
    if length % parts:
        raise FlowsError(
            f"the images do not fit this model: it must divide a {what} of {length} by {parts}. "
            "Resize them with `flows prepare --size`, or choose another model"
        )
    return length // parts


class Squeeze(Rearrangement):
    """[H, W, C] to [H/f, W/f, f² C]: each f × f patch becomes one position.

    >>> y, logdet = run(Squeeze(), [[1, 2], [3, 4]])
    >>> tuple(y.shape), y.numpy()[0, 0, 0].tolist()
    ((1, 1, 1, 4), [1.0, 2.0, 3.0, 4.0])
    """

    def __init__(self, factor: int = 2) -> None:
        super().__init__()
        self.factor = factor

    def build(self, shape: Shapes, context: Shape | None) -> Shapes:
        height, width, channels = shape
        f = self.factor
        return _divide(height, f, "height"), _divide(width, f, "width"), f * f * channels

    def apply(self, x: Value) -> Value:
        return tf.nn.space_to_depth(x, self.factor) if self.factor > 1 else x

    def undo(self, y: Value) -> Value:
        return tf.nn.depth_to_space(y, self.factor) if self.factor > 1 else y


class Reverse(Rearrangement):
    """Reverses the raster order of the positions."""

    def apply(self, x: Value) -> Value:
        return tf.reverse(x, [1, 2])

    def undo(self, y: Value) -> Value:
        return self.apply(y)


class Swap(Rearrangement):
    """[a, b] to [b, a].

    >>> Swap().apply(["a", "b"])
    ['b', 'a']
    """

    def build(self, shape: Shapes, context: Shape | None) -> Shapes:
        return shape[::-1]

    def apply(self, x: Value) -> Value:
        return x[::-1]

    def undo(self, y: Value) -> Value:
        return self.apply(y)


class Partition(Rearrangement):
    """Splits an image into a pair [a, b]."""

    def whole(self, halves: Shapes) -> Shape:
        """Prepare to merge halves of these shapes, and return the shape that they make."""
        raise NotImplementedError


class Stripes(Partition):
    """Even columns and odd columns. Flow++ and VFlow call this a checkerboard.

    >>> show(*run(Stripes(), [[1, 2], [3, 4]]))
    [1.0, 3.0] [2.0, 4.0] [0.0]
    """

    def build(self, shape: Shapes, context: Shape | None) -> Shapes:
        height, width, channels = shape
        return [(height, _divide(width, 2, "width"), channels)] * 2

    def whole(self, halves: Shapes) -> Shape:
        height, width, channels = halves[0]
        return height, 2 * width, channels

    def apply(self, x: Value) -> Value:
        _, height, width, channels = x.shape
        return tf.split(tf.reshape(x, [-1, height, width // 2, 2 * channels]), 2, -1)

    def undo(self, y: Value) -> Value:
        _, height, width, channels = y[0].shape
        return tf.reshape(tf.concat(y, -1), [-1, height, 2 * width, channels])


class Checkerboard(Stripes):
    """Pixels whose row + column is even, and those where it is odd; each row packed to half its width.

    >>> show(*run(Checkerboard(), [[1, 2], [3, 4]]))
    [1.0, 4.0] [2.0, 3.0] [0.0]
    """

    def apply(self, x: Value) -> Value:
        return self._swap_in_odd_rows(*super().apply(x))

    def undo(self, y: Value) -> Value:
        return super().undo(self._swap_in_odd_rows(*y))

    @staticmethod
    def _swap_in_odd_rows(a: tf.Tensor, b: tf.Tensor) -> list[tf.Tensor]:
        even = tf.equal(tf.range(a.shape[1]) % 2, 0)[:, None, None]
        return [tf.where(even, a, b), tf.where(even, b, a)]


class Channels(Partition):
    """The `first` channels (by default half of them) and the rest.

    >>> show(*run(Channels(), [[[1, 2, 3]]]))
    [1.0] [2.0, 3.0] [0.0]
    """

    def __init__(self, first: int | None = None) -> None:
        super().__init__()
        self.first = first

    def build(self, shape: Shapes, context: Shape | None) -> Shapes:
        *space, channels = shape
        first = self.first or channels // 2
        if not 0 < first < channels:
            raise FlowsError(f"cannot split {channels} channel(s) in two: squeeze first")
        self.sizes = [first, channels - first]
        return [(*space, size) for size in self.sizes]

    def whole(self, halves: Shapes) -> Shape:
        self.sizes = [half[-1] for half in halves]
        return (*halves[0][:-1], sum(self.sizes))

    def apply(self, x: Value) -> Value:
        return tf.split(x, self.sizes, -1)

    def undo(self, y: Value) -> Value:
        return tf.concat(y, -1)


class Merge(Rearrangement):
    """The opposite of a partition: joins the pair as it stands.

    >>> show(*run(flows.Chain([Stripes(), Merge(Channels())]), [[1, 2]]))  # columns become channels
    [1.0, 2.0] [0.0]
    """

    def __init__(self, partition: Partition) -> None:
        super().__init__()
        self.partition = partition

    def build(self, shape: Shapes, context: Shape | None) -> Shapes:
        return self.partition.whole(shape)

    def apply(self, x: Value) -> Value:
        return self.partition.undo(x)

    def undo(self, y: Value) -> Value:
        return self.partition.apply(y)
