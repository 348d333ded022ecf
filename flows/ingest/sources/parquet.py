"""Hugging Face's parquet files: one column holds structs whose `bytes` are an encoded image."""

from collections.abc import Iterator
from typing import Any

from flows.errors import FlowsError, unknown
from flows.ingest.sources.entry import Entry, Piece, Request

MAGIC = b"PAR1"


def read_parquet(entry: Entry, request: Request) -> Iterator[Piece]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise FlowsError(f"{entry.label} is parquet, which needs: pip install 'flowbits[parquet]'") from error

    with entry.on_disk(request.scratch) as file:
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            structs = [field for field in table.schema_arrow if pyarrow.types.is_struct(field.type)]
            columns = [field.name for field in structs if field.type.get_field_index("bytes") >= 0]
            if columns:
                yield from _images(table, _choose(columns, request.options.array_key, entry.label), entry)
        except pyarrow.ArrowException as error:
            raise ValueError(str(error).partition("\n")[0]) from error


def _choose(columns: list[str], wanted: str | None, label: str) -> str:
    if wanted is None and len(columns) > 1:
        raise FlowsError(
            f"{label} has several image columns ({', '.join(columns)}): pick one with --array-key"
        )
    if wanted is not None and wanted not in columns:
        raise FlowsError(f"{label}: {unknown('--array-key', wanted, columns)}")
    return wanted or columns[0]


def _images(table: Any, column: str, entry: Entry) -> Iterator[Piece]:
    row = 0
    for group in range(table.num_row_groups):
        entry.budget.spend(table.metadata.row_group(group).total_byte_size)
        for batch in table.iter_batches(64, row_groups=[group], columns=[column], use_threads=False):
            for cell in batch.column(0).to_pylist():
                data = cell and cell["bytes"]
                yield Piece(
                    f"{entry.label}, row {row}", data if isinstance(data, bytes) else "holds no image"
                )
                row += 1
