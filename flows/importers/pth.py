"""The tensors of a `torch.save` file, read without PyTorch and without running its pickle.

The file is a zip archive. Its `data.pkl` describes each tensor as a strided view of a *storage*, and each
storage is a member `data/KEY` of raw values.
"""

import collections
import contextlib
import io
import math
import pickle
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flows.errors import FlowsError, file_errors
from flows.importers.variables import Variables, damaged
from flows.ingest.unpickle import Unpickler

MAX_PICKLE_BYTES = 1 << 25  # the published model's has about 0.2 MB
MAX_STORAGE_BYTES = 1 << 33
_BFLOAT16 = "u2"  # the upper half of a float32
_DTYPES = dict(
    Float="f4", Double="f8", Half="f2", BFloat16=_BFLOAT16, Long="i8", Int="i4", Byte="u1", Bool="?"
)
_DAMAGE = (zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, EOFError, RuntimeError, ArithmeticError)
_DAMAGE += (ValueError, LookupError, TypeError, AttributeError)  # type: ignore[assignment]


class _Tensor(NamedTuple):
    dtype: str
    key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, *_flags: Any) -> _Tensor:
    _, dtype, key, *_ = storage
    if dtype not in _DTYPES.values() or min(offset, 0, *shape, *strides) < 0:
        raise ValueError("a tensor's description makes no sense")
    return _Tensor(dtype, str(key), int(offset), tuple(map(int, shape)), tuple(map(int, strides)))


_STAND_INS: dict[str, Any] = {
    "collections.OrderedDict": lambda items=(): collections.OrderedDict(items),
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_flags: tensor,
    **{f"torch.{name}Storage": dtype for name, dtype in _DTYPES.items()},
}


class _Reader(Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _STAND_INS:
            raise FlowsError(
                f"it holds a Python object ({f'{module}.{name}'!r:.80}), and loading that would run code: "
                "save only the weights, with torch.save(model.state_dict(), FILE)"
            )
        return _STAND_INS[f"{module}.{name}"]

    def persistent_load(self, storage: Any) -> Any:
        return storage


@contextlib.contextmanager
def open_pth(path: Path) -> Iterator[Variables]:
    with file_errors("read", "it"), path.open("rb") as file:
        if file.read(2) != b"PK":
            raise FlowsError(
                "it is neither a TensorFlow 1 checkpoint nor a zip file, which torch.save has written since "
                "PyTorch 1.6: if it is older, load it and save it again"
            )
        with _naming_damage():
            archive = _Archive(zipfile.ZipFile(file))
        yield Variables({name: tensor.shape for name, tensor in archive.tensors.items()}, archive.load)


class _Archive:
    def __init__(self, zipped: zipfile.ZipFile) -> None:
        self.zipped, self.members = zipped, {m.filename.partition("/")[2]: m for m in zipped.infolist()}
        if "data.pkl" not in self.members:
            raise FlowsError("it is a zip file that torch.save did not write: unpack it, and name the model")
        self.order = ">" if "byteorder" in self.members and self._bytes("byteorder", 16) == b"big" else "<"
        stream = io.BytesIO(self._bytes("data.pkl", MAX_PICKLE_BYTES))
        state = _Reader(stream, Path(tempfile.gettempdir())).load()
        state = state if isinstance(state, dict) else {}
        state = next(
            (state[key] for key in ("state_dict", "model") if isinstance(state.get(key), dict)), state
        )
        self.tensors = {  # without the prefixes of DistributedDataParallel and torch.compile
            re.sub(r"^(module\.|_orig_mod\.)+", "", str(name)): tensor
            for name, tensor in state.items()
            if isinstance(tensor, _Tensor)
        }

    def _bytes(self, name: str, limit: int) -> bytes:
        if name not in self.members:
            raise ValueError(f"it lacks {name}")
        if self.members[name].file_size > limit:
            raise FlowsError(f"its member {name} is past the limit of {limit:,} bytes")
        return self.zipped.read(self.members[name])  # which verifies the checksum

    def load(self, name: str) -> np.ndarray:
        tensor = self.tensors[name]
        with _naming_damage():
            storage, dtype = self._bytes(f"data/{tensor.key}", MAX_STORAGE_BYTES), np.dtype(tensor.dtype)
            if math.prod(tensor.shape) * dtype.itemsize > len(storage):
                raise ValueError(f"{name} has more values than were stored")
            offset, *strides = (dtype.itemsize * n for n in (tensor.offset, *tensor.strides))
            view = np.ndarray(tensor.shape, dtype.newbyteorder(self.order), storage, offset, strides)  # type: ignore[arg-type]
        if tensor.dtype == _BFLOAT16:
            return (view.astype(np.uint32) << 16).view(np.float32)
        return view.astype(np.float32)


@contextlib.contextmanager
def _naming_damage() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise damaged(error) from error
