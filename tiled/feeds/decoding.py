"""`Messages.decode`: a record array for each type of message, and for each repeating group."""

from typing import Any, Final
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from tiled import jit
from tiled.feeds.library import library
from tiled.feeds.plan import SHORT, UNKNOWN, Output, Plan
from tiled.formats.schema import Schema
from tiled.jit.layout import address_of

_OUTPUT_WORDS: Final = Output.SIZE // 8
_plans: WeakKeyDictionary[Schema, Plan] = WeakKeyDictionary()


class Tables(dict[str, NDArray[Any]]):
    """The tables that have rows, by name. Any other of the schema's is empty. They are yours.

    `short` and `unknown` are the indexes of the messages that are in no table.
    """

    def __init__(self, plan: Plan, arrays: dict[int, NDArray[Any]]) -> None:
        self._plan, self._arrays = plan, arrays
        super().__init__({plan.names[n]: rows for n, rows in arrays.items() if rows.dtype.names})

    def _array(self, node: int) -> NDArray[Any]:
        return self._arrays[node] if node in self._arrays else np.empty(0, self._plan.dtypes[node])

    def __missing__(self, name: str) -> NDArray[Any]:
        if name not in self._plan.table_nodes:
            raise KeyError(f"the schema has no table {name!r}. Its `tables` has their names.")
        return self._array(self._plan.table_nodes[name])

    @property
    def short(self) -> NDArray[np.int64]:
        return self._array(SHORT)

    @property
    def unknown(self) -> NDArray[np.int64]:
        return self._array(UNKNOWN)

    def data(self, name: str, column: str) -> list[bytes]:
        """The bytes of a variable-length field, for each row of a table."""
        rows = self[name]
        content = self._array(self._plan.data_nodes[name][column]).tobytes()
        places = rows[f"{column}.offset"].tolist(), rows[f"{column}.length"].tolist()
        return [content[at : at + length] for at, length in zip(*places, strict=True)]

    def columns(self, name: str) -> dict[str, Any]:
        """A table's columns, for `pyarrow.table`. Those that can be null are masked arrays."""
        rows, data_nodes = self[name], self._plan.data_nodes[name]
        found: dict[str, Any] = {}
        for column in rows.dtype.names or ():
            owner, _, member = column.rpartition(".")
            if owner not in data_nodes:
                found[column] = rows[column].copy()
            elif member == "offset":
                found[owner] = self.data(name, owner)
        for column, null in self._plan.nulls[name].items():
            values = found[column]
            mask = np.isnan(values) if null != null else values == null
            found[column] = np.ma.MaskedArray(values, mask)
        return found


@jit.once
def _calls() -> tuple[Any, Any]:
    return library().holding_lock("count_rows"), library().holding_lock("fill_rows")


def decode(messages: NDArray[Any], schema: Schema) -> Tables:
    """`messages` are contiguous `layout.Message`s."""
    if not isinstance(schema, Schema):
        raise TypeError(f"give tiled.formats.ITCH50 or formats.sbe(path), not {schema!r:.60}")
    plan = _plans.get(schema) or _plans.setdefault(schema, Plan(schema))
    count_rows, fill_rows = _calls()
    words, count = len(plan.names) * _OUTPUT_WORDS, len(messages)
    work = np.empty(words + (count + 1) // 2, np.int64)  # `Output`s, and each message's node
    arguments = address_of(plan.decoder), messages.ctypes.data, count, work.ctypes.data
    scratch = np.empty(count_rows(*arguments), np.uint8)
    counts = work[:words:_OUTPUT_WORDS]
    used = counts.nonzero()[0]
    sizes = (counts[used] * plan.row_sizes[used] + 7 & -8).tolist()
    content = np.empty(sum(sizes), np.uint8)
    fill_rows(*arguments, content.ctypes.data, scratch.ctypes.data)
    arrays: dict[int, NDArray[Any]] = {}
    offset = 0
    for node, rows, size in zip(used.tolist(), counts[used].tolist(), sizes, strict=True):
        arrays[node] = np.ndarray(rows, plan.dtypes[node], content, offset)
        offset += size
    return Tables(plan, arrays)
