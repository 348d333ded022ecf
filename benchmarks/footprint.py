"""Running `flows` in a new process while watching its time and memory. Needs Linux's /proc."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Footprint(NamedTuple):
    seconds: float
    """From starting the process to its exit."""
    resident_mb: float
    """The sum of each process's peak resident memory, pages of mapped files included."""
    private_mb: float
    """The peak of the processes' anonymous memory, sampled 20 times a second."""


def _statuses(pid: int) -> Iterator[tuple[int, dict[str, int]]]:
    """The memory figures, in KiB, of a process and all its descendants."""
    with contextlib.suppress(OSError):  # it may end at any moment
        status = Path(f"/proc/{pid}/status").read_text()
        yield pid, {name: int(value) for name, value in re.findall(r"(\w+):\s+(\d+) kB", status)}
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                yield from _statuses(int(child))


def run_flows(*arguments: object) -> Footprint:
    command = [sys.executable, "-m", "flows", *map(str, arguments)]
    peaks: dict[int, int] = {}
    private, start = 0, time.perf_counter()
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(command, stdout=output, stderr=output) as process:
            while process.poll() is None:
                statuses = dict(_statuses(process.pid))
                peaks |= {pid: status["VmHWM"] for pid, status in statuses.items() if "VmHWM" in status}
                private = max(private, sum(status.get("RssAnon", 0) for status in statuses.values()))
                time.sleep(0.05)
        seconds = time.perf_counter() - start
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{output.read()}")
    return Footprint(seconds, sum(peaks.values()) * 1024 / 1e6, private * 1024 / 1e6)
