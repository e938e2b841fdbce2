"""OpenAssistant's flat message table, where one ranking is spread over several rows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from tercet.data.records import Message, assistant, user

FIELDS = {"message_id", "parent_id", "role", "text", "rank"}


def rankings(rows: Iterable[tuple[str, dict[str, Any]]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A row for each user message with ranked replies. Deleted and rejected messages end their branch."""
    children: dict[str | None, list[tuple[str, dict[str, Any]]]] = defaultdict(list)
    for place, row in rows:
        if not row.get("deleted") and row.get("review_result") is not False and not row.get("synthetic"):
            children[row["parent_id"]].append((place, {name: row[name] for name in FIELDS}))

    def descend(parent: str | None, earlier: list[Message]) -> Iterator[tuple[str, dict[str, Any]]]:
        for place, row in children.pop(parent, []):
            turns = [*earlier, (user if row["role"] == "prompter" else assistant)(row["text"])]
            ranked = [reply for _, reply in children[row["message_id"]] if reply["rank"] is not None]
            if row["role"] == "prompter" and len(ranked) > 1:
                responses, ranks = [reply["text"] for reply in ranked], [reply["rank"] for reply in ranked]
                yield place, {"prompt": turns, "responses": responses, "ranks": ranks}
            yield from descend(row["message_id"], turns)

    return descend(None, [])
