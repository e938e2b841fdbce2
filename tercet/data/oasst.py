"""OpenAssistant's conversation trees: nested in one row, or flat with a message a row."""

from collections import defaultdict
from collections.abc import Iterator

from tercet.data import limits
from tercet.data.records import Comparison, Message, Unusable, Unwanted, assistant, user
from tercet.data.rows import Row

Found = tuple[list[Row], Comparison | Unusable]


def tree_of(row: Row) -> str:
    return row.text("message_tree_id")


def _flat(row: Row, parent: str = "") -> Iterator[Row]:
    """A tree's messages, each with its parent's id."""
    message = row.part(row["prompt"], "prompt") if "prompt" in row else row
    yield Row(message, parent_id=parent) if parent else message
    for reply in message.listed("replies"):
        yield from _flat(row.part(reply, "replies"), message.text("message_id"))


def _is_sound(message: Row) -> bool:
    def says(name: str) -> str:
        return message.text(name).casefold()

    return "true" not in (says("deleted"), says("synthetic")) and says("review_result") != "false"


def rankings(rows: list[Row]) -> Iterator[Found]:
    """One for each user message with ranked replies. Deleted and rejected messages end their branch."""
    children: dict[str, list[Row]] = defaultdict(list)
    unused = {id(message): message for row in rows for message in _flat(row)}
    for message in filter(_is_sound, unused.values()):
        children[message.text("parent_id")].append(message)

    def descend(parent: str, earlier: list[Message]) -> Iterator[Found]:
        if len(earlier) > limits.NESTING:
            raise ValueError(limits.TOO_DEEP)
        for message in children.pop(parent, []):
            is_asked, own = message["role"] in ("prompter", "user"), message.text("message_id")
            turns = [*earlier, (user if is_asked else assistant)(message.text("text"))]
            ranked = {id(reply): reply for reply in children[own] if reply.number("rank") is not None}
            if is_asked and len(ranked) > 1:
                responses = [reply.text("text") for reply in ranked.values()]
                ranks = [int(reply.number("rank") or 0) for reply in ranked.values()]
                used = [unused.pop(key) for key in (id(message), *ranked) if key in unused]
                try:
                    yield used, Comparison(prompt=turns, responses=responses, ranks=ranks)
                except Unusable as reason:
                    yield used, reason
            yield from descend(own, turns)

    yield from descend("", [])
    for message in unused.values():
        reason = "a message that is in no ranking" if _is_sound(message) else "a deleted, rejected or synthetic message"
        yield [message], Unwanted(reason)
