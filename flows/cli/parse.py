"""Flags from dataclasses."""

from collections.abc import Sequence
from typing import TypeVar

import tyro

T = TypeVar("T")


def parse(options: type[T], command: str, argv: Sequence[str]) -> T:
    """Fill the dataclass `options` from `argv`. Nested dataclasses give flags without a prefix."""
    return tyro.cli(options, prog=f"flows {command}", args=list(argv), config=(tyro.conf.OmitArgPrefixes,))
