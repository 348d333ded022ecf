"""The work that an evaluation has done, in a form that a later one can take up."""

import hashlib
import json
import logging
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from flows.files import atomic
from flows.models.sums import SUMS, milestones, no_draws

log = logging.getLogger("flows")

_FORMAT = 1
_NEWEST = 0


class Progress:
    """Each image's newest record, and its records at the milestones that it has passed.

    A larger K continues from the newest record, and a smaller one from the last milestone below it.
    """

    def __init__(self, folder: Path, key: dict[str, Any]) -> None:
        """`key` holds everything that the weights of an image depend on, apart from its row and pixels."""
        self.key = json.dumps({"format": _FORMAT, **key}, sort_keys=True)
        self.path = folder / f"evaluation-{hashlib.sha256(self.key.encode()).hexdigest()[:16]}.progress"
        self.forget()

    def forget(self) -> None:
        self._checksums = np.zeros(0, np.uint64)
        self._tables = {_NEWEST: no_draws(0)}
        self.unsaved = False

    def prepare(self, checksums: np.ndarray, iw_samples: int) -> np.ndarray:
        """Make room for the images with these `checksums`, and return the records to continue from.

        Records of a row whose pixels have changed are dropped. Those of later rows are kept.
        """
        count, known = len(checksums), len(self._checksums)
        shared = min(count, known)
        changed = np.flatnonzero(checksums[:shared] != self._checksums[:shared])
        self._checksums = np.concatenate([checksums, self._checksums[count:]])
        starts = no_draws(count)
        for draws in {*self._tables, *milestones(iw_samples)}:
            table = self._tables.get(draws, no_draws(0))
            table = self._tables[draws] = np.concatenate([table, no_draws(max(count, known) - len(table))])
            table[changed] = no_draws(1)
            further = (starts["draws"] < table["draws"][:count]) & (table["draws"][:count] <= iw_samples)
            starts[further] = table[:count][further]
        self.add(np.arange(count), starts)
        self.unsaved = False
        return starts

    def add(self, rows: np.ndarray, records: np.ndarray) -> None:
        """Note that image `rows[i]` has reached `records[i]`."""
        newest = self._tables[_NEWEST]
        for draws in np.unique(records["draws"]):
            chosen = records["draws"] == draws
            if draws != _NEWEST and draws in self._tables:
                self._tables[draws][rows[chosen]] = records[chosen]
            chosen &= newest["draws"][rows] < draws
            newest[rows[chosen]] = records[chosen]
            self.unsaved = True

    def at(self, draws: int) -> np.ndarray:
        """All images' records at the milestone `draws`; empty ones for those that have not reached it."""
        return self._tables[draws]

    def save(self) -> None:
        tables: dict[str, Any] = {str(draws): table for draws, table in self._tables.items()}
        with atomic(self.path) as partial, partial.open("wb") as file:
            np.savez(file, key=self.key, checksums=self._checksums, **tables)
        self.unsaved = False

    def load(self) -> None:
        """Take up what was saved under this key, if anything. Damage is found by the archive's CRCs."""
        if not self.path.exists():
            return
        try:
            with self.path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
                key, checksums = str(stored["key"]), stored["checksums"]
                tables = {int(name): stored[name] for name in stored.files if name.isdigit()}
            fit = all(table.dtype == SUMS and table.shape == checksums.shape for table in tables.values())
            furthest = int(tables[_NEWEST]["draws"].max(initial=1)) if fit else 1
            complete = all(2**power in tables for power in range(furthest.bit_length()))
            if key != self.key or not fit or not complete:
                raise ValueError("it belongs to another evaluation")
        except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
            log.warning("cannot use the progress in %s (%s): starting again", self.path, error)
        else:
            self._checksums, self._tables = checksums, tables
