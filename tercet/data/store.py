"""Prepared records in a memory-mapped Arrow file, so that memory stays flat however many there are."""

import hashlib
import io
import mmap
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, groupby
from typing import Any

import numpy as np
import pyarrow as pa

SCHEMA = pa.schema({"key": pa.uint64(), "finer_key": pa.uint64(), "source": pa.uint16(), "item": pa.large_binary()})

MOST_BRANCHES = 30  # more ways to go on than any one conversation has


def stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


def _pickled(item: object) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO(), protocol=4)  # checkpoints hold a digest of these bytes
    pickler.fast = True  # with no references to equal objects, equal items give equal bytes
    pickler.dump(item)
    return file.getvalue()


@dataclass
class Store[Item]:
    table: pa.Table
    rows: np.ndarray  # the table's rows that this store shows
    digest: str = ""  # of the table's items

    @classmethod
    def write(cls, entries: Iterable[tuple[Sequence[str], int, Item]]) -> "Store[Item]":
        """Each entry is (its first user messages, the number of its source, the item)."""
        rows = ((stable_hash(keys[0]), stable_hash("\n".join(keys)), source, item) for keys, source, item in entries)
        return cls._of(rows)

    @classmethod
    def _of(cls, entries: Iterable[tuple[Any, ...]]) -> "Store[Item]":
        rows, digest = ((*marks, _pickled(item)) for *marks, item in entries), hashlib.sha256()
        with tempfile.TemporaryFile() as file:  # the mapping outlives it, and nothing is left behind
            with pa.ipc.new_file(pa.PythonFile(file, mode="w"), SCHEMA) as writer:
                for batch in batched(rows, 1000):
                    columns = list(zip(*batch, strict=True))
                    writer.write_batch(pa.record_batch(columns, SCHEMA))
                    digest.update(b"".join(columns[-1]))
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        table = pa.ipc.open_file(pa.py_buffer(mapped)).read_all()
        return cls(table, np.arange(len(table)), digest.hexdigest())

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Item:
        return pickle.loads(self.table["item"][int(self.rows[index])].as_py())

    def __iter__(self) -> Iterator[Item]:
        return (self[index] for index in range(len(self)))

    def chunks(self, size: int) -> Iterator[list[Item]]:
        return map(list, batched(self, size))

    def window(self, start: int, size: int) -> "Store[Item]":
        """Past the end, it goes on from the beginning."""
        return replace(self, rows=np.roll(self.rows, -start)[:size])

    def spread(self, most: int) -> "Store[Item]":
        """At most so many items, from all over it."""
        return replace(self, rows=self.rows[np.linspace(0, len(self), min(most, len(self)), endpoint=False, dtype=int)])

    def column(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy()[self.rows]

    def conversations(self) -> np.ndarray:
        """A key for each item: its first user message, with the second where many conversations open alike."""
        keys, finer = self.column("key"), self.column("finer_key")
        openings, branches = np.unique(keys[np.unique(finer, return_index=True)[1]], return_counts=True)
        return np.where(np.isin(keys, openings[branches > MOST_BRANCHES]), finer, keys)

    def merged(self, groups: np.ndarray, merge: Callable[[Iterator[Item]], Iterable[Item]]) -> "Store[Item]":
        """`merge` gets the items that have the same number in `groups`, and the same key and source."""
        marks = np.stack([self.column(name).astype(np.uint64) for name in SCHEMA.names[:3]], axis=1)
        _, first, group = np.unique(np.column_stack([marks, groups]), axis=0, return_index=True, return_inverse=True)
        if len(first) == len(self):
            return self
        runs = groupby(np.argsort(first[group], kind="stable").tolist(), first[group].item)
        return self._of((*marks[at].tolist(), item) for at, run in runs for item in merge(map(self.__getitem__, run)))

    def split(self, fraction: float) -> tuple["Store[Item]", "Store[Item]"]:
        """(training, held out). The keys with the lowest hashes are held out, whatever the seed or order."""
        keys = self.conversations()
        distinct = np.unique(keys)
        count = min(max(round(fraction * len(distinct)), fraction > 0), len(distinct) - 1)
        held = np.isin(keys, distinct[:count])
        return replace(self, rows=self.rows[~held]), replace(self, rows=self.rows[held])
