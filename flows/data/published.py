"""The released path of `flows.ingest.published`."""

from flows.ingest.published import make_splits

__all__ = ["make_splits"]
