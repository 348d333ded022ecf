"""The sizes past which a source is refused. Each is checked before the work that it would cause."""

from pathlib import Path

from flows.errors import FlowsError

MAX_SIDE = 4096  # of the images written
MAX_PIXELS = 128_000_000  # of one image read
MAX_IMAGE_BYTES = 512 << 20  # of one encoded image or record
MAX_NESTING = 6  # archives and compressed files within each other
MAX_EXPANSION = 100  # unpacked bytes per byte on disk,
FREE_EXPANSION = 1 << 30  # once there are this many


class Budget:
    """How many more bytes one file on disk may unpack to, over all that is nested in it."""

    def __init__(self, path: Path, size: int):
        self.path = path
        self._left = max(FREE_EXPANSION, MAX_EXPANSION * size)

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise FlowsError(
                f"{self.path} unpacks to more than the limit ({FREE_EXPANSION >> 30} GiB, or {MAX_EXPANSION} "
                "times its size if that is more): if it really holds images, unpack it first"
            )
