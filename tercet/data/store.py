"""Prepared records in a memory-mapped Arrow file, so that memory stays flat however many there are."""

import hashlib
import mmap
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa

Item = TypeVar("Item")
SCHEMA = pa.schema({"key": pa.uint64(), "source": pa.uint16(), "item": pa.large_binary()})


def stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


@dataclass
class Store(Generic[Item]):
    table: pa.Table
    rows: np.ndarray  # the table's rows that this store shows

    @classmethod
    def write(cls, entries: Iterable[tuple[str, int, Item]]) -> "Store[Item]":
        """Each entry is (key, number of its source, item). Items with one key stay on the same side of a split."""
        rows = (
            {"key": stable_hash(key), "source": source, "item": pickle.dumps(item)} for key, source, item in entries
        )
        with tempfile.TemporaryFile() as file:  # the mapping outlives it, and nothing is left behind
            with pa.ipc.new_file(pa.PythonFile(file, mode="w"), SCHEMA) as writer:
                while batch := list(islice(rows, 1000)):
                    writer.write_batch(pa.RecordBatch.from_pylist(batch, SCHEMA))
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        table = pa.ipc.open_file(pa.py_buffer(mapped)).read_all()
        return cls(table, np.arange(len(table)))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Item:
        return pickle.loads(self.table["item"][int(self.rows[index])].as_py())

    def __iter__(self) -> Iterator[Item]:
        return (self[index] for index in range(len(self)))

    def chunks(self, size: int) -> Iterator[list[Item]]:
        items = iter(self)
        while chunk := list(islice(items, size)):
            yield chunk

    def window(self, start: int, size: int) -> "Store[Item]":
        """Past the end, it goes on from the beginning."""
        return Store(self.table, np.roll(self.rows, -start)[:size])

    def column(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy()[self.rows]

    def split(self, fraction: float) -> tuple["Store[Item]", "Store[Item]"]:
        """(training, held out). The keys with the lowest hashes are held out, whatever the seed or order."""
        keys = self.column("key")
        distinct = np.unique(keys)
        count = min(max(round(fraction * len(distinct)), fraction > 0), len(distinct) - 1)
        held = np.isin(keys, distinct[:count])
        return Store(self.table, self.rows[~held]), Store(self.table, self.rows[held])
