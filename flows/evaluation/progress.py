"""The work that an evaluation has done, in a form that a later one can take up."""

import contextlib
import hashlib
import json
import logging
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from flows.evaluation.records import RECORD, no_draws, widen
from flows.files import atomic
from flows.models.sums import SUMS, milestones

log = logging.getLogger("flows")

_FORMAT = 1
_NEWEST = 0
_DAMAGE = (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile)


class Progress:
    """Each image's newest record, and its records at the milestones that it has passed.

    A larger K continues from the newest record, and a smaller one from the last milestone below it.
    """

    def __init__(self, folder: Path, key: dict[str, Any]) -> None:
        """`key` holds all that an image's weights depend on, apart from the code and the image itself."""
        self.key = json.dumps({"format": _FORMAT, **key}, sort_keys=True)
        self.path = folder / f"evaluation-{hashlib.sha256(self.key.encode()).hexdigest()[:16]}.progress"
        self.code: str | None = None
        """The digest of the code that made the draws. Release 0.1.0 stored none."""
        self.forget()

    def forget(self) -> None:
        self._checksums = np.zeros(0, np.uint64)
        self._tables = {_NEWEST: no_draws(0)}
        self.unsaved = False
        self.ended: str | None = None
        """None until the evaluation ends. Then the name of its result if that is an estimate, or else ""."""

    def prepare(self, checksums: np.ndarray, iw_samples: int) -> None:
        """Make room for the images with these `checksums`.

        Records of a row whose checksum has changed are dropped. Those of later rows are kept.
        """
        count, known = len(checksums), len(self._checksums)
        shared = min(count, known)
        changed = np.flatnonzero(checksums[:shared] != self._checksums[:shared])
        self._checksums = np.concatenate([checksums, self._checksums[count:]])
        for draws in {*self._tables, *milestones(iw_samples)}:
            table = self._tables.get(draws, no_draws(0))
            table = self._tables[draws] = np.concatenate([table, no_draws(max(count, known) - len(table))])
            table[changed] = no_draws(1)

    def starts(self, rows: np.ndarray, goal: int) -> np.ndarray:
        """The records from which `rows` go on to `goal` draws."""
        starts = no_draws(len(rows))
        for table in self._tables.values():
            further = (starts["draws"] < table["draws"][rows]) & (table["draws"][rows] <= goal)
            starts[further] = table[rows[further]]
        self.add(rows, starts)
        return starts

    def add(self, rows: np.ndarray, records: np.ndarray) -> None:
        """Note that image `rows[i]` has reached `records[i]`."""
        for draws in np.unique(records["draws"]):
            for table in (self._tables[name] for name in {_NEWEST, draws} if name in self._tables):
                chosen = (records["draws"] == draws) & (table["draws"][rows] < draws)
                table[rows[chosen]] = records[chosen]
                self.unsaved |= bool(chosen.any())

    def at(self, draws: int) -> np.ndarray:
        """All images' records at the milestone `draws`; empty ones for those that have not reached it."""
        return self._tables[draws]

    def exceeds(self, count: int, iw_samples: int) -> bool:
        """Whether it holds work that an evaluation of `count` images at this K has no use for."""
        draws = self._tables[_NEWEST]["draws"]
        return bool((draws > iw_samples).any() or draws[count:].any())

    def save(self) -> None:
        arrays: dict[str, Any] = {str(draws): table for draws, table in self._tables.items()}
        arrays |= {} if self.ended is None else {"ended": self.ended}
        with atomic(self.path) as partial, partial.open("wb") as file:
            np.savez(file, key=self.key, code=str(self.code), checksums=self._checksums, **arrays)
        self.unsaved = False

    def load(self) -> None:
        """Take up what was saved under this key, if anything. Damage is found by the archive's CRCs."""
        if not self.path.exists():
            return
        try:
            with self.path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
                key, checksums = str(stored["key"]), stored["checksums"]
                code, ended = (str(stored[name]) if name in stored else None for name in ("code", "ended"))
                tables = {int(name): stored[name] for name in stored.files if name.isdigit()}
            fit = all(t.dtype in (SUMS, RECORD) and t.shape == checksums.shape for t in tables.values())
            furthest = int(tables[_NEWEST]["draws"].max(initial=1)) if fit else 1
            complete = all(2**power in tables for power in range(furthest.bit_length()))
            if key != self.key or not fit or not complete:
                raise ValueError("it belongs to another evaluation")
        except _DAMAGE as error:
            log.warning("cannot use the progress in %s (%s): starting again", self.path, error)
        else:
            self._checksums, self.code, self.ended = checksums, code, ended
            self._tables = {draws: widen(table, rest=np.nan) for draws, table in tables.items()}

    def lacks_pairs(self) -> bool:
        """Whether some draws are from release 0.1.0, which did not keep what an estimate needs."""
        newest = self._tables[_NEWEST]
        return bool((np.isnan(newest["pair_gains"]) & (newest["non_finite"] == 0)).any())

    def tidy(self, replaced: str) -> None:
        """Delete the files of this folder's other finished evaluations.

        That of an estimate stays, for the full evaluation, until its result is deleted or `replaced`.
        """
        for path in set(self.path.parent.glob("evaluation-*.progress")) - {self.path}:
            with contextlib.suppress(*_DAMAGE):
                with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
                    estimate = str(stored["ended"])
                if estimate == replaced or not (path.parent / estimate).is_file():
                    path.unlink()
