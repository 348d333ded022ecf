"""The overwrite rule, which every command applies to its outputs before it starts work.

Without --overwrite, a file is replaced only by an output of its own kind, and never if it is an input of the
command or was written by a training run. So a command can be repeated, while data, checkpoints and a user's
own pictures and tables are safe. `SIGNATURES` says how a file shows its kind.
"""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from flows.errors import FlowsError, file_errors
from flows.files import PathLike
from flows.run_layout import Run

SIGNATURE_BYTES = 2**22  # of a file's beginning, which a signature is matched against


def _marked(kind: str) -> str:
    """Samples look like data, so we name the kind in a .npy header's comment or a PNG's first text chunk."""
    return rf"\x93NUMPY.{{4}}[^\n]* # flowbits {kind} |\x89PNG.{{33}}tEXtflowbits\0{kind}"


def _json_with(*keys: str) -> str:
    """A JSON object, indented as we write it, that has these keys at its top level."""
    return r"\{" + "".join(rf'(?=.*\n  "{key}": )' for key in keys)


def _checkpoint_with(text: str) -> str:
    """A safetensors file of ours whose header holds this text."""
    return rf'.{{8}}\{{"__metadata__":\{{"flowbits[^\n]*?{text}'


# For each kind of output, a regular expression that the beginning of such a file matches.
SIGNATURES = {
    "images": _marked("images"),
    "latents": _marked("latents"),
    "bits": _marked("bits"),
    "data": _marked("data"),
    "evaluation": _json_with("weights_hash", "num_images", "elbo_terms"),
    "per-image": r"(?=[^\n]*,non_finite_draws,)(?=[^\n]*,iw_samples)index,",
    "ood": _json_with("scores", "reference_weights_hash"),
    "ood per-image": r"set,index,likelihood,",
    "comparison": _json_with("(second_better_on|groups)", "warnings"),
    # Markdown or LaTeX with nothing put before or after it, or CSV.
    "table": r"(\| model +\||% Needs \\usepackage|\\begin\{tabular\}).*Written by flows compare( -->)?\n\Z"
    r"|name,runs,seeds,",
    "plot": r"\x89PNG.{,200}Software\0flows compare|%PDF-1.4\n%\xac\xdc.*/Creator \(flows compare\)",
    "report": r"<!doctype html>.{,4096} flowbits report</title>",
    "saved model": _checkpoint_with(r'\\"saved_model\\": true'),
}


class Output(NamedTuple):
    """A file that a command is going to write."""

    flag: str
    path: PathLike | None
    """None if the flag was not given."""
    kind: str | None = None
    """A key of `SIGNATURES`, or None if the file never replaces another unasked."""
    size: int = 0
    """In bytes, if the file is large enough for the disk's room to matter."""
    is_repeat: bool = False
    """The caller has a record that the same command wrote the file that is there, as `prepare` has."""


def guard(outputs: Iterable[Output], inputs: Iterable[PathLike | None] = (), overwrite: bool = False) -> None:
    """Refuse `outputs` that cannot be written, or that would replace each other or what they must not."""
    read, written = {_identity(path) for path in inputs if path}, dict[object, str]()
    for flag, name, kind, size, is_repeat in outputs:
        if name is None:
            continue
        path = Path(name)
        if (other := written.setdefault(_identity(path), flag)) != flag:
            raise FlowsError(f"{flag} {path} is also {other}: choose another name")
        if os.path.exists(path) and (not path.is_file() or path.absolute().parent == Path("/dev")):
            raise FlowsError(f"{flag} {path} is a folder or a device: name a file")
        _require_room(flag, path, size)
        if overwrite:
            continue
        way_out = "choose another name, or pass --overwrite"
        if _identity(path) in read:
            raise FlowsError(f"{flag} {path} is also an input of this command: {way_out}")
        if not path.is_file() or not path.stat().st_size:
            continue
        if _is_from_training(path.resolve()):
            raise FlowsError(f"{flag} {path} was written by a training run: {way_out}")
        if not (is_repeat or has_kind(path, kind)):
            raise FlowsError(f"{flag} {path} exists, and is not an earlier output of this kind: {way_out}")


def guard_folder(flag: str, path: Path, size: int = 0) -> None:
    """Refuse a `path` that cannot become a new folder. A folder with files in it is never replaced."""
    _require_room(flag, path, size)
    if os.path.exists(path) and (not path.is_dir() or any(path.iterdir())):
        raise FlowsError(f"{flag} {path} exists and is not an empty folder: remove it or choose another name")


def has_kind(path: Path, kind: str | None) -> bool:
    """Whether the file has the signature of this kind of output."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return bool(kind and re.match(SIGNATURES[kind].encode(), file.read(SIGNATURE_BYTES), re.DOTALL))
    return False


def _is_from_training(path: Path) -> bool:
    """Whether this is a run's grid or closing evaluation, which look like the outputs of other commands."""
    run = Run(path.parent)
    has_closed = any(run.read_status().get(score) is not None for score in ("bpd", "nats_per_dim"))
    return (has_closed and path == run.evaluation) or path in Run(path.parent.parent).grids()


def _identity(path: PathLike) -> object:
    """Equal for all the names of one file: links, and other spellings where case does not count."""
    with contextlib.suppress(OSError):
        found = os.stat(path)
        return found.st_dev, found.st_ino
    return os.path.realpath(path)


def _require_room(flag: str, path: Path, size: int) -> None:
    folder = next(parent for parent in (*path.absolute().parents, Path("/")) if os.path.exists(parent))
    with file_errors("write", f"{flag} {path}", "choose another folder"):
        tempfile.TemporaryFile(dir=folder).close()
    if size > (free := shutil.disk_usage(folder).free):
        raise FlowsError(f"{path} needs {size / 1e9:,.1f} GB and its disk has {free / 1e9:,.1f} GB free")
