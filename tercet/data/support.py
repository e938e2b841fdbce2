"""A help desk's export: a message a row, with the id of its conversation."""

from itertools import dropwhile

from dateutil.parser import parse as parse_date

from tercet.data.records import Demonstration, Unusable
from tercet.data.rows import Row, spelling
from tercet.data.turns import read_turns, until_last_reply


def conversation_of(row: Row) -> str:
    if not row.text("conversation_id").strip():
        raise Unusable("no conversation id")
    return row.text("conversation_id").strip()


def _order(times: list[str], day_first: bool) -> list[int]:
    try:
        keys: list[float] = [float(time) for time in times]
    except ValueError:
        keys = [parse_date(time, dayfirst=day_first and not time[:4].isdigit()).timestamp() for time in times]
    # Messages within one minute often share a time. They then run the way that the rest do.
    direction = -1 if keys[0] > keys[-1] and keys == sorted(keys, reverse=True) else 1
    return sorted(range(len(keys)), key=lambda index: (keys[index], direction * index))


def _in_order(rows: list[Row]) -> list[Row]:
    """By a column of times or turn numbers, since many exports put the newest first."""
    times = [row.text(spelling("time*", row) or "").strip() for row in rows]
    if not all(times):
        return rows
    try:
        orders = [_order(times, day_first) for day_first in (False, True)]
    except (ValueError, OverflowError):
        raise Unusable("a time that cannot be read; write it as 2025-01-31 14:05") from None
    if list(range(len(rows))) in orders:
        return rows
    if orders[0] != orders[1]:
        raise Unusable("dates that may have the day or the month first; write them as 2025-01-31")
    return [rows[index] for index in orders[0]]


def conversation(rows: list[Row]) -> list[tuple[list[Row], Demonstration]]:
    """From the customer's first message to the last reply."""
    said = ({"role": row["role"], "content": row["content"]} for row in _in_order(rows) if row.text("content").strip())
    turns = read_turns(rows[0], said, may_cut=True)
    system = [turn for turn in turns[:1] if turn["role"] == "system"]
    asked = list(dropwhile(lambda turn: turn["role"] != "user", turns))
    return [(rows, Demonstration(messages=system + (until_last_reply(asked) or asked)))]
