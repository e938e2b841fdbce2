"""From a source's rows to its records, with every row accounted for."""

import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import groupby
from typing import NamedTuple

from tercet.data import limits
from tercet.data.layouts import Consistency, finish, recognise
from tercet.data.records import AnyRecord, Unusable
from tercet.data.rows import Layout, Names, Row, Rows
from tercet.messages import UserError, explain

GROUP_BYTES = 16 * limits.ROW_CHARACTERS  # of the rows that make one record, or one tree


class Entry(NamedTuple):
    place: str
    layout: str
    record: AnyRecord | Unusable
    rows: int = 1  # that it was made of


@contextmanager
def at(place: str) -> Iterator[None]:
    """A row that is malformed, or unusable where none may be dropped, is an error that names its place."""
    try:
        yield
    except (ValueError, Unusable) as error:
        raise UserError(f"{place}: {explain(error)}") from None
    except RecursionError:
        raise UserError(f"{place}: {limits.TOO_DEEP}") from None


def _joined(found: Layout, stored: Iterator[tuple[str, str, str, bytes]], names: Names) -> Iterator[Entry]:
    rows, places, size = [], {}, 0
    for _, _, place, data in stored:
        if (size := size + len(data)) > GROUP_BYTES:
            raise UserError(f"{place}: the rows of one record take more than {GROUP_BYTES:,} bytes, which is the limit")
        rows.append(row := Row(pickle.loads(data)))
        row.roles, places[id(row)] = names.roles, place
    first = places[id(rows[0])]
    with at(first):
        try:
            for used, record in found.read(rows):
                if not isinstance(record, Unusable):
                    record.shortened = rows[0].shortened
                yield Entry(places.get(id(used[0]), first) if used else first, found.name, record, len(used))
        except Unusable as reason:
            yield Entry(first, found.name, reason, len(rows))


def read_entries(rows: Rows, names: Names) -> Iterator[Entry]:
    """The parts of a record may lie anywhere in the source, so they wait on disk until its end."""
    spread: dict[str, Layout] = {}
    consistency = Consistency()
    with closing(sqlite3.connect("", check_same_thread=False)) as waiting:
        waiting.execute("create table parts (layout, key, place, row)")
        for place, raw in rows:
            with at(place):
                found = recognise(row := names.row(raw))
                consistency.check(found, row)
                try:
                    if found.joined_by:
                        spread[found.name], key = found, repr(found.joined_by(row))
                        waiting.execute(
                            "insert into parts values (?, ?, ?, ?)", (found.name, key, place, pickle.dumps(dict(row)))
                        )
                        continue
                    record: AnyRecord | Unusable = finish(found.read(row), row)
                except Unusable as reason:
                    record = reason
            yield Entry(place, found.name, record)
        # Each group comes where its first row was, so that --limit takes the start of the file.
        query = "select * from parts order by min(rowid) over (partition by layout, key), rowid"
        for (name, _), stored in groupby(waiting.execute(query), lambda part: part[:2]):
            yield from _joined(spread[name], stored, names)
