"""A record as the kind that a stage needs: a ranking also serves as a prompt, or as a demonstration."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tercet.data.records import (
    AnyRecord,
    Comparison,
    Demonstration,
    Prompt,
    Prompted,
    Rating,
    TaskItem,
    Text,
    Unusable,
    Unwanted,
    assistant,
    user,
)


def _name(record: AnyRecord) -> str:
    return type(record).__name__.lower().replace("taskitem", "task item")


def as_demonstration(record: AnyRecord) -> Demonstration:
    match record:
        case Demonstration():
            messages = record.messages
        case Rating():
            if not record.label:
                raise Unwanted("rated down")
            messages = [*record.conversation(), assistant(record.response)]
        case Comparison(ranks=list(ranks)):
            messages = [*record.conversation(), assistant(record.responses[ranks.index(min(ranks))])]
        case Comparison():
            raise Unwanted("no ranks or thumb")
        case TaskItem(outputs=[first, *_]):
            messages = [user(record.question()), assistant(first)]
        case _:
            raise Unusable(f"no reply to learn from, in a {_name(record)} record")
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
    raise Unusable(f"no responses, in a {_name(record)} record")


def as_judgement(record: AnyRecord) -> Comparison | Rating:
    if isinstance(record, Rating):
        return record
    comparison = as_comparison(record)
    if comparison.ranks is None:
        raise (Unwanted if comparison is record else Unusable)("no ranks or thumb")
    if len(comparison.responses) == 1:
        raise Unwanted("only one response to its prompt")
    return comparison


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
    "comparisons or thumbs": lambda record: record if isinstance(record, Rating) else as_comparison(record),
    "replies or texts": lambda record: record if isinstance(record, Text) else as_comparison(record),
    "prompts": as_prompt,
    "task items": as_task_item,
    "texts": as_text,
}
