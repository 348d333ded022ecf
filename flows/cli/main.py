"""The `flows` command: flags in, one call out, and a user's mistake as one line.

A command is a frozen dataclass. Its fields are the flags, and `execute` does the work and returns an exit
code. One with a `cluster` field runs on ranks.
"""

import contextlib
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

from flows.distributed import failing_together, relaunch
from flows.errors import FlowsError, unknown
from flows.version import __version__

COMMANDS = {
    "demo": ("demo:Demo", "train a small flow on bundled photographs, evaluate it and draw samples"),
    "prepare": ("prepare:Prepare", "turn images, archives or benchmark files into a .npy file"),
    "train": ("train:Train", "train a model, or continue a run"),
    "evaluate": ("evaluation:Evaluate", "importance-weighted bits/dim of a checkpoint"),
    "sample": ("using:Sample", "draw images from a checkpoint"),
    "compare": ("evaluation:Compare", "the difference of two evaluations, or a table of many"),
    "report": ("evaluation:Report", "one HTML page about a run"),
    "encode": ("using:Encode", "images to latents"),
    "decode": ("using:Decode", "latents to images"),
    "interpolate": ("using:Interpolate", "a grid that walks from one image to another"),
    "heatmap": ("using:Heatmap", "where images surprise a model, pixel by pixel"),
    "ood": ("evaluation:Ood", "how well a model tells two sets of images apart"),
    "export": ("using:Export", "a SavedModel that runs without this package"),
    "import": ("importing:Import", "convert a checkpoint of the Flow++, VFlow, Glow or TarFlow programs"),
    "import-tf1": ("importing:Import", "another name of import"),
    "info": ("info:Info", "describe a preset, a checkpoint or a data file"),
    "doctor": ("doctor:Doctor", "self-test of devices, MPI and the engine"),
}


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return prefix + record.getMessage()


def _usage() -> str:
    rows = "\n".join(f"  {name:<12} {summary}" for name, (_, summary) in COMMANDS.items())
    return f"usage: flows COMMAND [options]\n\n{rows}\n\n`flows COMMAND --help` lists a command's options."


def _run(name: str, argv: list[str]) -> int:
    import tyro

    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    kind = pkgutil.resolve_name(f"flows.cli.{COMMANDS[name][0]}")
    on_ranks = "cluster" in kind.__dataclass_fields__
    with failing_together() if on_ranks else contextlib.nullcontext():
        # None stands for leaving a flag out, so the help does not offer it.
        style = [tyro.conf.OmitArgPrefixes, *[tyro.conf.DisallowNone] * bool({"-h", "--help"} & set(argv))]
        command: Any = tyro.cli(kind, prog=f"flows {name}", args=argv, config=style)
        if hasattr(command, "as_typed"):  # it has to tell the flags that were typed from defaults
            command = command.as_typed(argv)
        if on_ranks and (code := relaunch(command.cluster, [name, *argv])) is not None:
            return code
        return command.execute()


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
        return _run(name, rest)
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
