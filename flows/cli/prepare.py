"""`flows prepare`."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tyro

from flows.data.options import PrepareOptions


@dataclass(frozen=True)
class Prepare:
    """Turn images into the uint8 .npy file that train and evaluate read, with a record of their origin.

    Sources are recognised by content: image files and folders; tar, zip, gzip, bzip2 and xz; Chrabaszcz's
    and CIFAR's pickles; CIFAR binary; idx; TFRecords of Glow and TensorFlow Datasets; Hugging Face parquet;
    LMDB; npy, npz, HDF5 and MATLAB arrays.
    """

    sources: tyro.conf.Positional[list[Path]]
    """Folders, archives or files."""
    out: Path
    """The file to write. `flows train --data DIR` looks for DIR/train_HxW.npy and DIR/valid_HxW.npy."""
    options: PrepareOptions

    def execute(self) -> int:
        from flows.ingest.prepare import describe, prepare

        with _termination_as_interrupt():
            records = prepare(self.sources, self.out, **dataclasses.asdict(self.options))
        for path, record in records.items():
            print(describe(path, record))
        return 0


@contextlib.contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """So that a scheduler's SIGTERM, like Ctrl-C, removes what is half written."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
