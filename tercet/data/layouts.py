"""Recognise a row's layout by its fields, and turn it into the kind of record that a stage needs."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from tercet.data.records import (
    AnyRecord,
    Comparison,
    Demonstration,
    Message,
    Prompt,
    Prompted,
    Rating,
    TaskItem,
    Text,
    Unusable,
    assistant,
    user,
)

Row = dict[str, Any]


def _text(row: Row, name: str) -> str:
    if not isinstance(row.get(name, ""), str):
        raise ValueError(f"{name} should be text")
    return row.get(name, "")


def _dolly(row: Row) -> Demonstration:
    parts = [_text(row, name).strip() for name in ("instruction", "context", "input")]
    prompt = "\n\n".join(part for part in parts if part)
    return Demonstration(messages=[user(prompt), assistant(_text(row, "response").strip())])


def _alpaca(row: Row) -> Demonstration:
    system: list[Message] = [{"role": "system", "content": _text(row, "system")}] if row.get("system") else []
    pairs = TypeAdapter(list[tuple[str, str]]).validate_python(row["history"]) if row.get("history") else []
    earlier = [turn for asked, answered in pairs for turn in (user(asked), assistant(answered))]
    return Demonstration(messages=system + earlier + _dolly(row | {"response": _text(row, "output")}).messages)


def _task_item(row: Row) -> TaskItem:
    """As people type them: one answer needs no list, and a number needs no quotes."""

    def text(value: Any) -> Any:
        return json.dumps(value) if isinstance(value, int | float) else value

    answers = row.get("outputs", row.get("output"))
    outputs = list(map(text, answers if isinstance(answers, list) else [answers]))
    fields: Row = row | {"input": text(row["input"]), "outputs": outputs}
    return TaskItem(**fields)


def _labelled(row: Row) -> Text:
    """The only column beside the text is its label, whatever it is called."""
    others = [name for name in row if name != "text"]
    column = "label" if "label" in row or len(others) != 1 or not isinstance(row[others[0]], int | str) else others[0]
    return Text(text=row["text"], label=row.get(column), label_column=column)


def _turns(transcript: str) -> list[Message]:
    _, *pieces = re.split(r"(?:^\s*|\n\n)(Human|Assistant):", transcript)
    speak = {"Human": user, "Assistant": assistant}
    return [speak[name](text.strip()) for name, text in zip(pieces[::2], pieces[1::2], strict=True)]


def _hh(row: Row) -> Comparison:
    """The prompt is the whole turns that both transcripts share, so no reply is cut mid-word."""
    chosen, rejected = _turns(_text(row, "chosen")), _turns(_text(row, "rejected"))
    if not chosen or not rejected:
        raise ValueError("chosen and rejected should be transcripts of 'Human:' and 'Assistant:' turns")
    if chosen[:-1] != rejected[:-1]:
        raise Unusable("the transcripts differ before the last reply")
    if not chosen[-1]["role"] == rejected[-1]["role"] == "assistant":
        raise Unusable("a transcript does not end with a reply")
    return Comparison(prompt=chosen[:-1], responses=[chosen[-1]["content"], rejected[-1]["content"]], ranks=[0, 1])


def _pair(row: Row) -> Comparison:
    responses = [_text(row, "chosen"), _text(row, "rejected")]
    if isinstance(row["prompt"], str) and row["prompt"].lstrip().startswith("Human:"):
        return _hh({name: row["prompt"] + row[name] for name in ("chosen", "rejected")})
    return Comparison(prompt=row["prompt"], responses=responses, ranks=[0, 1])


# The first layout whose fields are all present wins.
LAYOUTS: list[tuple[set[str], Callable[[Row], AnyRecord]]] = [
    ({"prompt", "responses"}, lambda row: Comparison(**row)),
    ({"prompt", "response", "label"}, lambda row: Rating(**row)),
    ({"prompt", "chosen", "rejected"}, _pair),
    ({"chosen", "rejected"}, _hh),
    ({"messages"}, lambda row: Demonstration(**row)),
    ({"instruction", "response"}, _dolly),
    ({"input", "outputs"}, _task_item),
    ({"prompt"}, lambda row: Prompt(**row)),
    ({"text"}, _labelled),
    ({"instruction", "output"}, _alpaca),
    ({"input", "output"}, _task_item),
]


def parse(row: Any) -> AnyRecord:
    if not isinstance(row, dict):
        raise ValueError("a row should be an object with named fields")
    present = {name: value for name, value in row.items() if value is not None}
    for fields, read in LAYOUTS:
        if fields <= present.keys():
            return read(present)
    raise ValueError(f"no known layout has the fields {', '.join(present) or '(none)'}")


def _name(record: AnyRecord) -> str:
    return type(record).__name__.lower().replace("taskitem", "task item")


def as_demonstration(record: AnyRecord) -> Demonstration:
    match record:
        case Demonstration():
            messages = record.messages
        case Rating():
            if not record.label:
                raise Unusable("rated down")
            messages = [*record.conversation(), assistant(record.response)]
        case Comparison(ranks=list(ranks)):
            messages = [*record.conversation(), assistant(record.responses[ranks.index(min(ranks))])]
        case TaskItem(outputs=[first, *_]):
            messages = [user(record.question()), assistant(first)]
        case _:
            raise ValueError(f"a {_name(record)} record holds no reply to learn from; expected messages")
    replies = [message["content"] for message in messages[1:] if message["role"] == "assistant"]
    if not replies or not all(reply.strip() for reply in replies):
        raise Unusable("a missing or blank reply")
    return Demonstration(messages=messages, split_group=getattr(record, "split_group", None))


def as_comparison(record: AnyRecord) -> Comparison:
    match record:
        case Comparison():
            return record
        case Rating():
            return Comparison(prompt=record.prompt, responses=[record.response], split_group=record.split_group)
        case Demonstration(messages=[*earlier, {"role": "assistant", "content": str(reply)}]):
            return Comparison(prompt=earlier, responses=[reply], split_group=record.split_group)
    raise ValueError(f"a {_name(record)} record holds no responses; expected prompt, responses and ranks")


def as_judgement(record: AnyRecord) -> Comparison | Rating:
    return record if isinstance(record, Rating) else as_comparison(record)


def as_prompt(record: AnyRecord) -> Prompt:
    match record:
        case Prompt():
            return record
        case Prompted():
            return Prompt(prompt=record.prompt, split_group=record.split_group)
        case Demonstration(messages=messages):
            last = max(index for index, message in enumerate(messages) if message["role"] == "user")
            prompt = messages[: last + 1] if last else messages[0]["content"]
            return Prompt(prompt=prompt, split_group=record.split_group)
        case TaskItem():
            return Prompt(prompt=record.question(), answers=record.outputs)
        case Text():
            return Prompt(prompt=record.text, raw=True)


def as_task_item(record: AnyRecord) -> TaskItem:
    match record:
        case TaskItem():
            item = record
        case Prompt(prompt=str(text)):
            item = TaskItem(input=text, outputs=record.answers)
        case Demonstration(messages=[{"role": "user"} as asked, {"role": "assistant"} as answered]):
            item = TaskItem(input=asked["content"], outputs=[answered["content"]])
        case Demonstration() | Prompt():
            raise Unusable("more than one exchange")
        case _:
            raise ValueError(f"a {_name(record)} record is no task item; expected input and outputs")
    if not item.input.strip():
        raise Unusable("a blank input")
    "".join([item.instruction or "", *item.outputs]).encode()  # half a character raises here, where the line is known
    return replace(item, input=item.input.strip(), outputs=[text.strip() for text in item.outputs if text.strip()])


def as_text(record: AnyRecord) -> Text:
    if not isinstance(record, Text):
        raise ValueError(f"a {_name(record)} record is not plain text; expected a text field, or a .txt file")
    return record


CONVERTERS: dict[str, Callable[[AnyRecord], Any]] = {
    "demonstrations": as_demonstration,
    "comparisons": as_comparison,
    "judgements": as_judgement,
    "replies or texts": lambda record: record if isinstance(record, Text) else as_comparison(record),
    "prompts": as_prompt,
    "task items": as_task_item,
    "texts": as_text,
}
