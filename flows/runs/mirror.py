"""A second copy of a run's checkpoints, made in the background. Its failures only warn."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from flows.backend import tf
from flows.errors import FlowsError

log = logging.getLogger("flows")


class Mirror:
    """`place` is any `tf.io.gfile` path. It comes to hold `checkpoints/`, as a run folder does."""

    def __init__(self, place: str) -> None:
        self._place = place
        self._folder = f"{place.rstrip('/')}/checkpoints"
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="flows-mirror")

    def require_empty(self) -> None:
        """A new run must not overwrite what may be the only copy of an older one."""
        try:
            names = tf.io.gfile.listdir(self._folder)
        except (tf.errors.OpError, OSError):
            return
        if any(name.endswith(".safetensors") for name in names):
            raise FlowsError(
                f"--mirror {self._place} holds checkpoints of an earlier run: to continue it, copy "
                f"{self._folder} into --logdir; otherwise choose another --mirror"
            )

    def copy(self, path: Path) -> None:
        def copy() -> None:
            partial = f"{self._folder}/.partial"
            tf.io.gfile.makedirs(self._folder)
            tf.io.gfile.copy(str(path), partial, overwrite=True)
            tf.io.gfile.rename(partial, f"{self._folder}/{path.name}", overwrite=True)

        self._submit(copy, f"copy {path.name} to", path)

    def remove(self, path: Path, superseded_by: Path | None) -> None:
        """Delete the copy of `path`, but not before that of its successor has arrived."""

        def remove() -> None:
            needed = [file for file in (path, superseded_by) if file]
            if all(tf.io.gfile.exists(f"{self._folder}/{file.name}") for file in needed):
                tf.io.gfile.remove(f"{self._folder}/{path.name}")

        self._submit(remove, f"delete {path.name} from", None)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        """Wait for the copies under way."""
        self._worker.shutdown()

    def _submit(self, action: Callable[[], None], what: str, source: Path | None) -> None:
        def attempt() -> None:
            try:
                action()
            except (tf.errors.OpError, OSError) as error:
                if source is None or source.exists():  # else a newer one has replaced it meanwhile
                    cause = getattr(error, "message", error)
                    log.warning("cannot %s --mirror %s; training goes on (%s)", what, self._place, cause)

        self._worker.submit(attempt)
