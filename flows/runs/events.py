"""Scalars, images and hyperparameters for TensorBoard."""

import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary

from flows.backend import tf
from flows.files import PathLike

log = logging.getLogger("flows")


class EventWriter:
    """A new event file in `folder`. If it cannot be written, that is said once and the job goes on."""

    def __init__(self, folder: PathLike) -> None:
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # TensorBoard reads files in order of name
        self.path = Path(folder) / f"events.out.tfevents.{seconds}.{nanoseconds:09d}.{os.getpid()}"
        self._records: Any = None
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._records = tf.io.TFRecordWriter(str(self.path.absolute()))
        except (OSError, tf.errors.OpError) as error:
            self._give_up(error)
        self._write(file_version="brain.Event:2")

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        entries = [Summary.Value(tag=tag, simple_value=float(value)) for tag, value in values.items()]
        self._write(step=step, summary=Summary(value=entries))

    def image(self, step: int, tag: str, png: bytes, shape: tuple[int, ...]) -> None:
        height, width, channels = shape
        entry = Summary.Image(height=height, width=width, colorspace=channels, encoded_image_string=png)
        self._write(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=entry)]))

    def hparams(self, values: Mapping[str, Any]) -> None:
        """The run's row in the HParams table. What is not a number or a truth value is shown as text."""
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        plain = {name: v if isinstance(v, bool | int | float) else str(v) for name, v in values.items()}
        self._write(summary=hparams_pb(plain))

    def purge(self, step: int) -> None:
        """Have TensorBoard forget what earlier files hold from `step` on, as after a resume."""
        self._write(step=step, session_log=SessionLog(status=SessionLog.START))

    def flush(self) -> None:
        self._call("flush")

    def close(self) -> None:
        self._call("close")
        self._records = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _write(self, **fields: Any) -> None:
        self._call("write", Event(wall_time=time.time(), **fields).SerializeToString())

    def _call(self, method: str, *arguments: bytes) -> None:
        if self._records is not None:
            try:
                getattr(self._records, method)(*arguments)
            except tf.errors.OpError as error:
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        log.warning("nothing more is logged to TensorBoard: cannot write %s (%s)", self.path, error)
        self._records = None
