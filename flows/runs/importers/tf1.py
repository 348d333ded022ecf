"""The former home of `import_tf1`."""

from flows.runs.importers import import_tf1

__all__ = ["import_tf1"]
