"""Reading a pickle without running it.

Nothing that a pickle names is imported or called. The few names with which numpy writes arrays are answered
by the stand-ins below, which only keep their arguments; any other name is refused. Long strings of bytes go
to a temporary file, since one batch of ImageNet 64x64 is a single string of 1.5 GB.
"""

import codecs
import collections
import math
import mmap
import pickle
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from flows.ingest.entry import read_exactly

MAX_READS = 32_000_000  # about as many plain values
MAX_READ_BYTES = 2 << 30  # of one frame or line, which are held in memory
_CHUNK = 1 << 20


class ForeignObject(Exception):
    """The pickle names something other than arrays and plain values."""


class _Dtype:
    def __init__(self, code: Any, *_flags: Any):
        self.code, self.byte_order = _text(code), "="

    def __setstate__(self, state: Any) -> None:
        self.byte_order = _text(state[1])


class PickledArray:
    """The parts of a numpy array."""

    def __init__(self, *_placeholders: Any):
        self.shape, self.dtype, self.fortran, self.data = (), _Dtype("O"), False, b""

    def __setstate__(self, state: Any) -> None:
        self.shape, self.dtype, self.fortran, self.data = state[-4:]

    def build(self) -> np.ndarray | None:
        """The array, if it is one of numbers."""
        if not re.fullmatch("b1|[iu][1248]|f[248]", self.dtype.code):
            return None
        dtype = np.dtype(self.dtype.code).newbyteorder(">" if self.dtype.byte_order == ">" else "<")
        if math.prod(map(int, self.shape)) * dtype.itemsize != len(self.data):
            raise ValueError("an array's size does not match its shape")
        return np.ndarray(self.shape, dtype, self.data, order="F" if self.fortran else "C")


def _text(value: Any) -> str:
    if not isinstance(value, str | bytes):
        raise ValueError("an array has a damaged type")
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any) -> PickledArray:
    array = PickledArray()
    array.__setstate__((shape, dtype, order == "F", data))
    return array


def _encode(text: Any, _latin1: Any) -> Any:
    """How Python 3 writes bytes in protocols 0 to 2. A long text was encoded on its way to the disk."""
    return text if isinstance(text, mmap.mmap) else str.encode(text, "latin-1")


_STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": PickledArray,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": PickledArray,
    "numpy.core.multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype, (), "C"),
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": _encode,
    "__builtin__.bytes": lambda: b"",
    "collections.OrderedDict": lambda items=(): collections.OrderedDict(items),
}


class _Counted:
    """A stream that bounds the work a pickle can ask for."""

    def __init__(self, stream: IO[bytes]):
        self._stream, self._reads = stream, 0

    def read(self, size: int) -> bytes:
        self._reads += 1
        if self._reads > MAX_READS or size > MAX_READ_BYTES:
            raise ValueError(
                f"it is past the limits of {MAX_READS:,} values, {MAX_READ_BYTES >> 30} GiB each"
            )
        return read_exactly(self._stream, size)

    def readline(self) -> bytes:
        return self._stream.readline(MAX_READ_BYTES)


def _string_opcode(length_bytes: int, text: bool = False) -> Callable[["Unpickler"], None]:
    return lambda unpickler: unpickler.load_string_of(length_bytes, text)


class Unpickler(pickle._Unpickler):  # the Python implementation, whose opcodes can be replaced
    read: Callable[[int], bytes]
    append: Callable[[Any], None]
    stack: list[Any]

    def __init__(self, stream: IO[bytes], scratch: Path):
        super().__init__(_Counted(stream), encoding="bytes")  # type: ignore[arg-type]
        self._scratch = scratch

    def find_class(self, module: str, name: str) -> Any:
        known = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if known not in _STAND_INS:
            raise ForeignObject(f"{module}.{name}")
        return _STAND_INS[known]

    def load_build(self) -> None:
        """Pickle's own would set attributes on anything, our stand-in classes included."""
        state, target = self.stack.pop(), self.stack[-1]
        if isinstance(target, PickledArray | _Dtype):
            target.__setstate__(state)

    def load_string_of(self, length_bytes: int, text: bool) -> None:
        size = int.from_bytes(self.read(length_bytes), "little")
        if size <= _CHUNK:
            data = self.read(size)
            self.append(data.decode("utf-8", "surrogatepass") if text else data)
            return
        chunks: Iterator[bytes] = (self.read(min(_CHUNK, size - done)) for done in range(0, size, _CHUNK))
        if text:
            chunks = (part.encode("latin-1", "replace") for part in codecs.iterdecode(chunks, "utf-8"))
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            file.writelines(chunks)
            file.flush()
            self.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    dispatch = pickle._Unpickler.dispatch | {  # type: ignore[assignment]
        pickle.BUILD[0]: load_build,
        pickle.BINSTRING[0]: _string_opcode(4),
        pickle.BINBYTES[0]: _string_opcode(4),
        pickle.BINBYTES8[0]: _string_opcode(8),
        pickle.BYTEARRAY8[0]: _string_opcode(8),
        pickle.BINUNICODE[0]: _string_opcode(4, text=True),
        pickle.BINUNICODE8[0]: _string_opcode(8, text=True),
    }


def _as_array(key: str, item: Any) -> np.ndarray | None:
    if isinstance(item, PickledArray):
        return item.build()
    if not isinstance(item, list) or not re.search("label|target|^y", key):
        return None
    values = [value.build() if isinstance(value, PickledArray) else value for value in item]
    if all(isinstance(value, str | bytes) for value in values):
        return np.array(list(map(_text, values)), object)
    is_flat = all(isinstance(value, int | float) or getattr(value, "shape", None) == () for value in values)
    return np.array(values) if is_flat else None


def load_arrays(stream: IO[bytes], scratch: Path) -> dict[str, np.ndarray | None]:
    """The items of a pickled dict, or a lone array as "array". Lists of labels count as arrays; all else
    comes as None."""
    try:
        value = Unpickler(stream, scratch).load()
        items = value if isinstance(value, dict) else {"array": value}
        return {
            _text(key): _as_array(_text(key), item)
            for key, item in items.items()
            if isinstance(key, str | bytes)
        }
    except (pickle.UnpicklingError, AttributeError, LookupError, TypeError, OverflowError) as error:
        raise ValueError("it is not a valid pickle") from error
