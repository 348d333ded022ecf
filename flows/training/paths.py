"""Picking parameters by the start of their paths, and naming sets of them briefly."""

from collections.abc import Collection, Iterable

from flows.errors import unknown


def select(paths: Collection[str], prefixes: Iterable[str], flag: str) -> set[str]:
    """The `paths` under any of `prefixes`. Names match whole: "flow/1" does not cover "flow/10"."""
    chosen: set[str] = set()
    for prefix in prefixes:
        under = {path for path in paths if f"{path}/".startswith(prefix.rstrip("/") + "/")}
        if not under:
            depth = prefix.rstrip("/").count("/") + 1
            raise unknown(f"{flag} path", prefix, {"/".join(path.split("/")[:depth]) for path in paths})
        chosen |= under
    return chosen


def summarize(chosen: Collection[str], paths: Iterable[str]) -> str:
    """The fewest prefixes that cover `chosen` and no other of `paths`."""
    mixed = {prefix for path in paths if path not in chosen for prefix in _prefixes(path)}
    covers = {next((p for p in _prefixes(path) if p not in mixed), path) for path in chosen}
    return ", ".join(sorted(covers)) or "nothing"


def _prefixes(path: str) -> list[str]:
    names = path.split("/")
    return ["/".join(names[:depth]) for depth in range(1, len(names) + 1)]
