"""Parquet, and the Arrow files of `datasets.save_to_disk`: one record in each row."""

import contextlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxmodel.data.readers.base import Located
from jaxmodel.support.errors import InputError

_BATCH_ROWS = 128
_BUFFER_BYTES = 1 << 20
_UNREAD = "(not read)"

_Convert = Callable[[Any], Any]


def read_parquet(path: Path, wanted: Collection[str]) -> Iterator[Located]:
    from pyarrow import parquet

    with (
        _as_input_errors(path, "Parquet"),
        parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file,
    ):
        schema = file.schema_arrow
        columns = [name for name in schema.names if name in wanted]
        batches = file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
        yield from _records(path, schema, batches, wanted)


def read_arrow(path: Path, wanted: Collection[str]) -> Iterator[Located]:
    import pyarrow

    with _as_input_errors(path, "Arrow"), pyarrow.memory_map(str(path)) as file:
        if file.read_at(min(6, file.size()), 0) == b"ARROW1":
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pyarrow.ipc.open_stream(file)
        yield from _records(path, reader.schema, batches, wanted)


@contextlib.contextmanager
def _as_input_errors(path: Path, format: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        cause = next(iter(str(error).splitlines()), type(error).__name__).rstrip(".")
        raise InputError(
            f"{path} cannot be read as {format} ({cause}); copy it again, or unpack it"
        ) from None


def _records(
    path: Path, schema: Any, batches: Iterable[Any], wanted: Collection[str]
) -> Iterator[Located]:
    converters = {field.name: _converter(field.type) for field in schema if field.name in wanted}
    unread, number = dict.fromkeys(schema.names, _UNREAD), 0
    for batch in batches:
        for start in range(0, batch.num_rows, _BATCH_ROWS):
            part = batch.slice(start, _BATCH_ROWS).select(list(converters))
            for row in part.to_pylist(maps_as_pydicts="strict"):
                number += 1
                values = {name: converters[name](value) for name, value in row.items()}
                yield Located(unread | values, f"{path}, row {number}")


def _converter(kind: Any) -> _Convert:
    """From a value of this Arrow type to what JSON would hold."""
    convert = _not_null_converter(kind)
    return lambda value: None if value is None else convert(value)


def _not_null_converter(kind: Any) -> _Convert:
    import pyarrow

    if isinstance(kind, pyarrow.JsonType):
        return json.loads
    if pyarrow.types.is_struct(kind):
        # A struct has the fields of all rows, so a null is a key that this row did not have.
        fields = {field.name: _converter(field.type) for field in kind}
        return lambda value: {k: fields[k](v) for k, v in value.items() if v is not None}
    if pyarrow.types.is_map(kind):
        item = _converter(kind.item_type)
        return lambda value: {str(k): item(v) for k, v in value.items()}
    if pyarrow.types.is_dictionary(kind):
        return _converter(kind.value_type)
    if hasattr(kind, "value_type"):
        item = _converter(kind.value_type)
        return lambda value: list(map(item, value))
    return _scalar


def _scalar(value: Any) -> Any:
    if isinstance(value, bytes):  # Older writers do not mark their strings as text.
        return value.decode()
    return value if isinstance(value, str | int | float) else str(value)
