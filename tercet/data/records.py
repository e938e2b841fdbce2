"""The records that every reader produces and every stage consumes."""

import re
from dataclasses import asdict, field
from typing import Any, TypedDict

from pydantic.dataclasses import dataclass

from tercet.data import limits
from tercet.data.checks import Check
from tercet.settings import Measure

ROLES = ("system", "user", "assistant")
GREETING_WORDS = "hi hello hey hiya howdy yo greetings good morning afternoon evening day there team all again"
GREETING_WORDS += " hola bonjour salut hallo ciao olá oi привет здравствуйте 你好 こんにちは"
GREETING = re.compile(rf"\W*(?:(?:{'|'.join(GREETING_WORDS.split())})\b\W*)+")


class Message(TypedDict):
    role: str
    content: str


class Unusable(Exception):
    """A well-formed row that cannot serve. It is dropped and counted, with this reason."""


class Unwanted(Unusable):
    """A sound row with nothing in it for this stage, such as a tie. No number of these is a sign of a fault."""


def user(content: str) -> Message:
    return {"role": "user", "content": content}


def assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}


def as_messages(prompt: str | list[Message]) -> list[Message]:
    return [user(prompt)] if isinstance(prompt, str) else prompt


def plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _check_turns(messages: list[Message]) -> None:
    for message in messages:
        if message["role"] not in ROLES:
            raise Unusable(f"unknown role {message['role']!r}")
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise Unusable("no user text")


@dataclass(kw_only=True)
class Record:
    split_group: str | int | None = None  # records of one group are held out together
    shortened = ""  # why it holds less than its row

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self).items()
        return {name: value for name, value in fields if value not in (None, []) and (name != "raw" or value)}

    def conversation(self) -> list[Message]:
        raise NotImplementedError

    def split_key(self) -> str:
        return self.split_keys()[0]

    def split_keys(self) -> list[str]:
        """The first user messages that are more than a greeting: a later turn's prompt holds the earlier replies."""
        if self.split_group is not None:
            return [str(self.split_group)]
        asked = [plain(turn["content"]) for turn in self.conversation() if turn["role"] == "user"]
        return [text for text in asked if len(text) > 60 or not GREETING.fullmatch(text)][:2] or asked[:1]


@dataclass(kw_only=True)
class Demonstration(Record):
    messages: list[Message]

    def __post_init__(self) -> None:
        _check_turns(self.messages)

    def conversation(self) -> list[Message]:
        return self.messages


@dataclass(kw_only=True)
class Prompted(Record):
    prompt: str | list[Message]

    def __post_init__(self) -> None:
        _check_turns(self.conversation())
        if self.conversation()[-1]["role"] == "assistant":
            raise Unusable("the prompt ends with an assistant turn")

    def conversation(self) -> list[Message]:
        return as_messages(self.prompt)


@dataclass(kw_only=True)
class Prompt(Prompted):
    checks: list[Check] = field(default_factory=list)
    answers: list[str] = field(default_factory=list)
    raw: bool = False  # continue the text as it stands, with no chat template
    candidates: list[str] = field(default_factory=list)  # replies for the scripted labeller to rank too

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.raw and not isinstance(self.prompt, str):
            raise ValueError("a raw prompt must be text, not messages")


@dataclass(kw_only=True)
class Comparison(Prompted):
    responses: list[str]
    ranks: list[int] | None = None  # 0 is best and equal ranks tie; None before anyone has ranked them

    def __post_init__(self) -> None:
        if len(self.responses) > limits.RESPONSES:
            raise ValueError(limits.TOO_MANY)
        if self.ranks is not None and len(self.ranks) != len(self.responses):
            raise ValueError(f"{len(self.responses)} responses but {len(self.ranks)} ranks")
        super().__post_init__()
        if not self.responses:
            raise Unusable("no responses")


@dataclass(kw_only=True)
class Rating(Prompted):
    response: str
    label: bool


@dataclass(kw_only=True)
class Text:
    text: str
    label: bool | int | str | None = None
    label_column: str = "label"  # true means one thing under "toxic", and another under "safe"

    def as_json(self) -> dict[str, Any]:
        return {"text": self.text} | ({} if self.label is None else {self.label_column: self.label})

    def split_key(self) -> str:
        return plain(self.text)


@dataclass(kw_only=True)
class TaskItem:
    input: str
    outputs: list[str]  # the accepted answers; an example shows the first
    instruction: str | None = None  # the task's, on any of its items
    measure: Measure | None = None  # likewise

    def split_key(self) -> str:
        return plain(self.input)

    def question(self) -> str:
        return f"{self.instruction}\n{self.input}" if self.instruction else self.input


AnyRecord = Demonstration | Prompt | Comparison | Rating | Text | TaskItem
