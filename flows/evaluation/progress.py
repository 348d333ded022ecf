"""The draws that an evaluation has made, in a file from which a later one can continue."""

import contextlib
import hashlib
import json
import logging
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flows.density.sums import RECORD, milestones, no_draws
from flows.files import atomic

log = logging.getLogger("flows")

PATTERN = "evaluation-*.progress"
DAMAGE = (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile)
_FORMAT = 2
_NEWEST = 0


class Progress:
    """Each image's newest running sums, and those at the milestones (1, 2, 4, … draws) that it has passed.

    A larger K continues from the newest, and a smaller one from the last milestone below it. The file goes
    by the rows of the data, so it serves any --limit; the methods go by positions among the scored `rows`.
    """

    def __init__(self, folder: Path, key: dict[str, Any], rows: np.ndarray, iw_samples: int) -> None:
        """`key` holds all that an image's draws depend on, apart from the code and the image's row."""
        self.key = json.dumps({"format": _FORMAT, **key}, sort_keys=True)
        self.path = folder / PATTERN.replace("*", hashlib.sha256(self.key.encode()).hexdigest()[:16])
        self._scored_rows, self._iw_samples = rows, iw_samples
        self.forget()

    def forget(self) -> None:
        self._set_tables(np.zeros(0, np.int64), {_NEWEST: no_draws(0)})
        self.unsaved = False
        self.probe: list[float | None] | None = None
        """The model's answer to `flows.models.probe` when the draws were made."""
        self.ended: str | None = None
        """None until the evaluation ends. Then the name of its result if that is an estimate, or else ""."""

    def _set_tables(self, rows: np.ndarray, tables: Mapping[int, np.ndarray]) -> None:
        """Take these tables of `rows`, and make room for the scored rows and their milestones."""
        self._rows = np.union1d(rows, self._scored_rows)
        self._places = np.searchsorted(self._rows, self._scored_rows)
        self._tables = {
            draws: no_draws(len(self._rows)) for draws in {*tables, *milestones(self._iw_samples)}
        }
        for draws, table in tables.items():
            self._tables[draws][np.searchsorted(self._rows, rows)] = table

    def starts(self, positions: np.ndarray, goal: int) -> np.ndarray:
        """The records from which these images go on to `goal` draws."""
        starts, places = no_draws(len(positions)), self._places[positions]
        for table in self._tables.values():
            further = (starts["draws"] < table["draws"][places]) & (table["draws"][places] <= goal)
            starts[further] = table[places[further]]
        self.add(positions, starts)
        return starts

    def add(self, positions: np.ndarray, records: np.ndarray) -> None:
        """Note that the image at `positions[i]` has reached `records[i]`."""
        places = self._places[positions]
        for draws in np.unique(records["draws"]):
            for table in (self._tables[name] for name in {_NEWEST, draws} if name in self._tables):
                chosen = (records["draws"] == draws) & (table["draws"][places] < draws)
                table[places[chosen]] = records[chosen]
                self.unsaved |= bool(chosen.any())

    def at(self, draws: int) -> np.ndarray:
        """The scored images' records at the milestone `draws`; empty for those that have not reached it."""
        return self._tables[draws][self._places]

    @property
    def holds_more(self) -> bool:
        """Whether it has draws that this evaluation has no use for."""
        draws = self._tables[_NEWEST]["draws"]
        return bool((draws > self._iw_samples).any() or np.delete(draws, self._places).any())

    @property
    def has_pair_gains(self) -> bool:
        """Whether the draws can serve an estimate."""
        newest = self._tables[_NEWEST]
        return not (np.isnan(newest["pair_gains"]) & (newest["non_finite"] == 0)).any()

    def save(self) -> None:
        arrays: dict[str, Any] = {str(draws): table for draws, table in self._tables.items()}
        arrays |= {} if self.ended is None else {"ended": self.ended}
        with atomic(self.path) as partial, partial.open("wb") as file:
            np.savez(file, key=self.key, probe=json.dumps(self.probe), rows=self._rows, **arrays)
        self.unsaved = False

    def load(self) -> None:
        """Read what was saved under this key. Damage is found by the archive's CRCs."""
        try:
            stored = read_arrays(self.path)
            if str(stored["key"]) != self.key:
                raise ValueError("it belongs to another evaluation")
            self.restore(stored)
        except DAMAGE as error:
            log.warning("cannot use the progress in %s (%s): starting again", self.path, error)
            self.forget()

    def restore(self, stored: Mapping[str, np.ndarray]) -> None:
        """From the arrays of a file."""
        rows, tables = stored["rows"], {int(name): stored[name] for name in stored if name.isdigit()}
        if any((table.dtype, table.shape) != (RECORD, rows.shape) for table in tables.values()):
            raise ValueError("its tables do not fit")
        furthest = int(tables[_NEWEST]["draws"].max(initial=1))
        if any(2**power not in tables for power in range(furthest.bit_length())):
            raise ValueError("a table is missing")
        self._set_tables(rows, tables)
        self.probe = json.loads(str(stored["probe"]))
        self.ended = str(stored["ended"]) if "ended" in stored else None

    def delete_finished_others(self, replaced: str) -> None:
        """Delete the files of this folder's other finished evaluations.

        That of an estimate stays, for the full evaluation, until its result is deleted or `replaced`.
        """
        for path in set(self.path.parent.glob(PATTERN)) - {self.path}:
            with contextlib.suppress(*DAMAGE):
                estimate = str(read_arrays(path, "ended")["ended"])
                if estimate == replaced or not (path.parent / estimate).is_file():
                    path.unlink()


def read_arrays(path: Path, *names: str) -> dict[str, np.ndarray]:
    """Those of a progress file: the named ones, or else all."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
        return {name: stored[name] for name in names or stored.files}
