"""Conversations, however a data set spells them, as turns of the system, the user and the assistant."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import Any

from tercet.data.records import Message, Unusable, assistant, user
from tercet.data.rows import Row, plain_name, spelling

TRANSCRIPT = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
HELPSTEER = re.compile(r"<extra_id_1>(User|Assistant)\n")
TOOL_PARTS = {"tool_use", "tool_result", "tool_call"}


def _content(message: Row) -> str | None:
    """None for a tool call."""
    if message.get("tool_calls") or message.get("function_call"):
        return None
    if (name := spelling("content*", message)) is None:
        raise ValueError("in a message, content is required")
    if not isinstance(message[name], list):
        return message.text(name)
    parts = [message.part(part, name) for part in message[name]]
    if TOOL_PARTS & {part.text("type") for part in parts}:
        return None
    if not all("text" in part for part in parts):
        raise Unusable("an image or another part that is not text")
    return "\n".join(part.text("text") for part in parts)


def joined(turns: Iterable[Message]) -> list[Message]:
    """Consecutive turns of one role become one: chat templates expect the roles to alternate."""
    runs = ((role, [turn["content"] for turn in run]) for role, run in groupby(turns, lambda turn: turn["role"]))
    return [{"role": role, "content": "\n\n".join(filter(None, texts))} for role, texts in runs]


def read_turns(row: Row, messages: Iterable[Any], may_cut: bool = False) -> list[Message]:
    """With `may_cut` they end before any tool call: without its result, the next reply would teach invention."""
    turns: list[Message] = []
    for message in (row.part(one, "messages") for one in messages):
        if (name := spelling("role*", message)) is None:
            raise ValueError("in a message, role is required")
        if (role := row.roles.get(plain_name(message.text(name)))) is None:
            raise Unusable(f"unknown role {message[name]!r:.40}, which --roles can name")
        if role == "skip":
            continue
        if role == "tool" or (content := _content(message)) is None:
            whole = until_last_reply(turns)
            if not may_cut or not whole:
                raise Unusable("a tool call")
            row.shortened = "cut before a tool call"
            return joined(whole)
        turns.append({"role": role, "content": content})
    return joined(turns)


def until_last_reply(turns: list[Message]) -> list[Message]:
    return turns[: max((index + 1 for index, turn in enumerate(turns) if turn["role"] == "assistant"), default=0)]


def transcript(text: str, marker: re.Pattern[str] = TRANSCRIPT) -> list[Message]:
    _, *pieces = marker.split(text)
    speakers = (assistant if name == "Assistant" else user for name in pieces[::2])
    return [speak(words.strip()) for speak, words in zip(speakers, pieces[1::2], strict=True)]


def is_messages(value: Any) -> bool:
    """Also a list of them in a table's cell."""
    return isinstance(value, list | dict) or bool(re.match(r'\[\s*\{\s*"(role|content|from)"', str(value)))


def turns_in(row: Row, name: str, may_cut: bool = False) -> list[Message]:
    return read_turns(row, [row[name]] if isinstance(row[name], dict) else row.listed(name), may_cut)


def with_system(row: Row, turns: list[Message]) -> list[Message]:
    has_own = bool(turns) and turns[0]["role"] == "system"
    return [{"role": "system", "content": row.text("system")}, *turns] if row.get("system") and not has_own else turns


def read_prompt(row: Row) -> str | list[Message]:
    """With what other fields add: a system prompt, earlier exchanges, and a context after the instruction."""
    if is_messages(row["prompt"]):
        return with_system(row, turns_in(row, "prompt"))
    text = row.text("prompt")
    if text.lstrip().startswith("Human:"):
        turns = transcript(text)
        return joined(turns[:-1] if turns[-1] == assistant("") else turns)
    if HELPSTEER.search(text):
        return transcript(f"<extra_id_1>User\n{text}", HELPSTEER)
    if more := [row.text(name).strip() for name in ("context", "input") if not isinstance(row.get(name), list | dict)]:
        text = "\n\n".join(filter(None, [text.strip(), *more])) if any(more) else text
    earlier = []
    for pair in row.listed("history"):
        if not isinstance(pair, list) or [*map(type, pair)] != [str, str]:
            raise ValueError("history should be a list of [question, reply] pairs")
        earlier += [user(pair[0]), assistant(pair[1])]
    turns = with_system(row, [*earlier, user(text)])
    return turns if len(turns) > 1 else text


def read_reply(row: Row, name: str) -> str:
    if not is_messages(row[name]):
        return row.text(name)
    turns = turns_in(row, name)
    if [turn["role"] for turn in turns] != ["assistant"]:
        raise Unusable(f"more in {name} than one assistant turn")
    return turns[0]["content"]
