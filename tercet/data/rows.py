"""A row's fields under Tercet's names, and the layouts that are recognised by them."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any
from unicodedata import normalize

from tercet.data.records import ROLES
from tercet.messages import UserError

Rows = Iterator[tuple[str, Any]]  # each with its place

# Other names for a field, the likeliest first.
SYNONYMS = {
    "prompt": "question instruction query user_message user_input request customer_message user human customer",
    "response": "completion answer reply output assistant_message agent_reply agent_response assistant agent bot",
    "messages": "conversations conversation",
    "label": "thumb thumbs feedback vote liked helpful rating kto_tag",
    "score": "helpfulness overall_score reward",
    "conversation_id": "ticket_id chat_id thread_id dialogue_id session_id case_id conversation ticket",
    "role": "speaker sender_type author_type author_role sender_role sender author from",
    "content": "text message body utterance value",
    "time": "turn turn_id turn_index timestamp created_at sent_at datetime date",
}
OPTIONAL = "system history context input ranks scores checks answers candidates raw split_group measure"
FIELDS = {*SYNONYMS, *OPTIONAL.split()}  # layouts add theirs
SPEAKERS = {
    "user": "user human prompter customer client visitor end_user",
    "assistant": "assistant gpt chatgpt bot model ai agent support",
    "system": "system developer",
    "tool": "tool function function_call observation ipython",
}
NO_NUMBER = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
ROLE_OF = {name: role for role, names in SPEAKERS.items() for name in names.split()}


@lru_cache(maxsize=4096)
def plain_name(name: object) -> str:
    """'Ticket ID' and 'ticketId' are both ticket_id."""
    spaced = re.sub(r"(?<=[a-z])(?=Id\b|ID\b)", "_", normalize("NFKC", str(name)))
    return "_".join(re.findall(r"[^\W_]+", spaced.casefold()))


class Row(dict[str, Any]):
    """Its methods read a field as one type. A table's cell is text, so they also take the type spelled out."""

    roles = ROLE_OF
    shortened = ""  # why the record holds less than the row

    def text(self, name: str) -> str:
        value = self.get(name, "")
        if isinstance(value, int | float):  # as people type it, without quotes
            return json.dumps(value)
        if not isinstance(value, str):
            raise ValueError(f"{name} should be text")
        return value

    def number(self, name: str) -> float | None:
        if (text := normalize("NFKC", self.text(name)).strip().casefold()) in NO_NUMBER:
            return None
        try:
            return float(text.replace(",", "."))
        except ValueError:
            raise ValueError(f"{name} should be a number, not {self[name]!r:.40}") from None

    def listed(self, name: str) -> list[Any]:
        value = self.get(name) or []
        try:
            value = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, list):
            raise ValueError(f"{name} should be a list, written as JSON")
        return value

    def part(self, value: Any, name: str) -> "Row":
        """An object inside this row."""
        if not isinstance(value, dict):
            raise ValueError(f"{name} should hold objects with named fields")
        return Row({plain_name(key): one for key, one in value.items() if one is not None})


@dataclass
class Layout:
    name: str
    fields: Sequence[str]  # one that ends in * may go by a synonym
    read: Callable[..., Any]
    joined_by: Callable[[Row], Any] | None  # where a record is spread over rows: what those have in common


LAYOUTS: list[Layout] = []


def layout[Reader: Callable[..., Any]](
    name: str, fields: str, joined_by: Callable[[Row], Any] | None = None
) -> Callable[[Reader], Reader]:
    """Register a reader. A row goes to the first layout whose fields it has."""

    def register(read: Reader) -> Reader:
        LAYOUTS.append(Layout(name, fields.split(), read, joined_by))
        FIELDS.update(fields.replace("*", "").split())
        return read

    return register


def spelling(field: str, present: Iterable[str]) -> str | None:
    """The name under which a row has this field."""
    names = [field.rstrip("*"), *(SYNONYMS[field[:-1]].split() if field.endswith("*") else ())]
    return next((name for name in names if name in present), None)


@lru_cache(maxsize=256)
def match(present: tuple[str, ...]) -> tuple[Layout, dict[str, str]] | None:
    """The layout of a row with these fields, and the row's name for each field of the layout."""
    _register_layouts()
    for one in LAYOUTS:
        found = {field.rstrip("*"): spelling(field, present) or "" for field in one.fields}
        if all(found.values()):
            others = ", ".join(f"{field} from {name}" for field, name in found.items() if field != name)
            return replace(one, name=f"{one.name} ({others})" if others else one.name), found
    return None


@cache
def _register_layouts() -> None:
    import tercet.data.layouts  # noqa: F401


def _pairs(flag: str, given: Sequence[str], ours: Iterable[str]) -> dict[str, str]:
    pairs = {}
    for pair in given:
        theirs, _, own = map(plain_name, pair.rpartition("="))
        if not theirs or own not in ours:
            raise UserError(f"{flag} {pair} should be YOUR_NAME=NAME, where NAME is one of {', '.join(sorted(ours))}")
        pairs[theirs] = own
    return pairs


class Names:
    """What --columns and --roles say that the data's own names mean."""

    def __init__(self, columns: Sequence[str] = (), roles: Sequence[str] = ()):
        _register_layouts()
        self.columns = _pairs("--columns", columns, {*FIELDS, "skip"})
        self.roles = ROLE_OF | _pairs("--roles", roles, (*ROLES, "tool", "skip"))
        self.unseen = set(self.columns)

    def row(self, raw: Any) -> Row:
        if not isinstance(raw, dict):
            raise ValueError("a row should be an object with named fields")
        row = Row({plain_name(name): value for name, value in raw.items() if value is not None})
        if None in raw.values():  # most nulls count as absent
            blank = [plain_name(name) for name, value in raw.items() if value is None]
            row.update({name: "" for name in blank if _may_be_blank(self.columns.get(name, name), row)})
        if renamed := self.columns.keys() & row.keys():
            self.unseen -= renamed
            row.update({self.columns[name]: row.pop(name) for name in self.columns if name in renamed})
        row.roles = self.roles
        return row

    def is_header(self, cells: list[str]) -> bool:
        names = [self.columns.get(name, name) for name in map(plain_name, cells)]
        return match(tuple(names)) is not None


def _may_be_blank(name: str, row: Row) -> bool:
    """Whether a null there says something: unrated, first in its tree, or a pair that has lost its prompt."""
    fields = ["label*", "score*", "rank", "parent_id", *["prompt"] * isinstance(row.get("chosen"), str)]
    return any(spelling(field, [name]) for field in fields)
