"""The `flows` command: picks a subcommand, and turns a user's mistake into one line."""

import contextlib
import importlib
import logging
import os
import sys
from collections.abc import Sequence

from flows.distributed import failing_together
from flows.errors import FlowsError, unknown
from flows.version import __version__

# Each is the module of that name in this package, with a `main(argv) -> int`.
COMMANDS = {
    "demo": "train a small flow on bundled photographs, evaluate it and draw samples",
    "prepare": "turn images, archives or benchmark files into a .npy file",
    "train": "train a model, or continue a run",
    "evaluate": "importance-weighted bits/dim of a checkpoint",
    "sample": "draw images from a checkpoint",
    "compare": "paired difference between two evaluations",
    "report": "one HTML page about a run",
    "encode": "images to latents",
    "decode": "latents to images",
    "interpolate": "a grid that walks from one image to another",
    "ood": "how well a model tells two sets of images apart",
    "export": "a SavedModel that runs without this package",
    "import-tf1": "convert a checkpoint of the Flow++ or VFlow programs",
    "info": "describe a preset, a checkpoint or a data file",
    "doctor": "self-test of devices, MPI and the engine",
}
ON_RANKS = ("train", "evaluate", "sample", "doctor")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return prefix + record.getMessage()


def _usage() -> str:
    rows = "\n".join(f"  {name:<12} {summary}" for name, summary in COMMANDS.items())
    return f"usage: flows COMMAND [options]\n\n{rows}\n\n`flows COMMAND --help` lists a command's options."


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "--version"):
        print(f"flowbits {__version__}" if name == "--version" else _usage())
        return 0
    log, handler = logging.getLogger("flows"), logging.StreamHandler()
    handler.setFormatter(_Formatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        if name not in COMMANDS:
            raise unknown("command", name, COMMANDS)
        with failing_together() if name in ON_RANKS else contextlib.nullcontext():
            return importlib.import_module(f"flows.cli.{name.replace('-', '_')}").main(rest)
    except FlowsError as error:
        log.error("%s", error)
        return 1
    except KeyboardInterrupt:
        log.error("interrupted")
        return 130
    except BrokenPipeError:  # as in `flows info … | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        log.removeHandler(handler)
