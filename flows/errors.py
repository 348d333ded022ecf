"""The one exception that a user's mistake raises."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class FlowsError(Exception):
    """A problem the user can mend. The message names the file or flag, and the way out."""


def unknown(kind: str, name: str, known: Iterable[str]) -> FlowsError:
    """The error for a misspelt `name`, suggesting the nearest of `known`."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
    return FlowsError(f"unknown {kind} {name!r}: {hint}")


@contextlib.contextmanager
def file_errors(verb: str, path: object, advice: str = "") -> Iterator[None]:
    """Turn an OSError in the block into "cannot VERB PATH: its cause; ADVICE"."""
    try:
        yield
    except OSError as error:
        raise FlowsError(
            f"cannot {verb} {path}: {error.strerror or error}{advice and '; '}{advice}"
        ) from error
