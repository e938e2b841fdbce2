"""The layouts that data sets come in. Each is a function from a row to a record; the first that fits is used."""

import json
import os
import re
from typing import Any

from tercet.data import oasst, support
from tercet.data.records import (
    AnyRecord,
    Comparison,
    Demonstration,
    Message,
    Prompt,
    Rating,
    TaskItem,
    Text,
    Unusable,
    Unwanted,
    as_messages,
    assistant,
    user,
)
from tercet.data.rows import FIELDS, Layout, Names, Row, layout, match, spelling
from tercet.data.turns import is_messages, joined, read_prompt, read_reply, transcript, turns_in, with_system
from tercet.formats import check_version

UP = {"1", "1.0", "+1", "true", "t", "yes", "y", "on", "up", "good", "like", "liked", "positive", "helpful", "👍"}
DOWN = {
    "0",
    "0.0",
    "-1",
    "-1.0",
    "false",
    "f",
    "no",
    "n",
    "off",
    "down",
    "bad",
    "dislike",
    "disliked",
    "negative",
    "👎",
}
DOWN |= {"unhelpful", "not helpful"}
PAIR = {"prompt", "response", "input", "output", "instruction", "question"}
NOT_PROSE = re.compile(r"(.*_)?(id|index|key|url|date|time|category|title|name)|unnamed.*")


def _ranks(scores: list[float]) -> list[int]:
    """The highest score is rank 0."""
    places = {score: place for place, score in enumerate(sorted(set(scores), reverse=True))}
    return [places[score] for score in scores]


def _by_score(row: Row, responses: list[str], scores: list[float | None]) -> Comparison:
    if len(responses) != len(scores):
        raise ValueError(f"{len(responses)} responses but {len(scores)} scores")
    rated = [(text, score) for text, score in zip(responses, scores, strict=True) if score is not None]
    if not rated:
        return Comparison(prompt=read_prompt(row), responses=responses)
    if len(rated) < len(responses):
        row.shortened = "an unscored response left out"
    texts, numbers = map(list, zip(*rated, strict=True))
    return Comparison(prompt=read_prompt(row), responses=texts, ranks=_ranks(numbers))


def _score(row: Row) -> float | None:
    """Higher is better, so a rank counts against."""
    if name := spelling("score*", row) or spelling("fine_grained_score", row):
        return row.number(name)
    return None if (rank := row.number("rank")) is None else -rank


def _scored_list(row: Row, name: str) -> Comparison:
    entries = [row.part(entry, name) for entry in row.listed(name)]
    texts = [entry.text(spelling("response*", entry) or spelling("content*", entry) or "") for entry in entries]
    return _by_score(row, texts, list(map(_score, entries)))


def _rated(row: Row, prompt: str | list[Message], response: str) -> Rating | Comparison:
    thumb = re.sub(r"^thumbs?[ _-]?", "", row.text("label").strip().casefold())
    if not thumb and not response:
        raise Unusable("neither a response nor a thumb")
    if not thumb:
        return Comparison(prompt=prompt, responses=[response])
    if thumb not in UP | DOWN:
        name = spelling("label*", row.keys() - {"label"}) or "label"
        raise ValueError(f"{row['label']!r:.40} is no thumb up or down; add --columns {name}=score, or {name}=skip")
    return Rating(prompt=prompt, response=response, label=thumb in UP)


def _between(row: Row, chosen: list[Message], rejected: list[Message]) -> Comparison:
    """The prompt is the whole turns that both conversations share, so no reply is cut mid-word."""
    if chosen[:-1] != rejected[:-1]:
        raise Unusable("the transcripts differ before the last reply")
    if not (chosen and rejected and chosen[-1]["role"] == rejected[-1]["role"] == "assistant"):
        raise Unusable("a transcript does not end with a reply")
    responses = [chosen[-1]["content"], rejected[-1]["content"]]
    return Comparison(prompt=with_system(row, chosen[:-1]), responses=responses, ranks=[0, 1])


layout("OASST messages", "message_id parent_id role text rank", joined_by=oasst.tree_of)(oasst.rankings)
layout("OASST messages", "message_tree_id message_id role text", joined_by=oasst.tree_of)(oasst.rankings)
layout("OASST trees", "message_tree_id prompt", joined_by=oasst.tree_of)(oasst.rankings)


@layout("rankings", "prompt* responses")
def rankings(row: Row) -> Comparison:
    responses = row.listed("responses")
    if responses and isinstance(responses[0], dict):
        return _scored_list(row, "responses")
    if row.get("scores") and not row.get("ranks"):
        return _by_score(row, responses, [Row(score=one).number("score") for one in row.listed("scores")])
    prompt = turns_in(row, "prompt") if is_messages(row["prompt"]) else row.text("prompt")
    return Comparison(prompt=prompt, responses=responses, ranks=row.listed("ranks") if row.get("ranks") else None)


@layout("UltraFeedback", "prompt* completions")
def ultrafeedback(row: Row) -> Comparison:
    return _scored_list(row, "completions")


@layout("preference pairs", "prompt* chosen rejected")
def pairs(row: Row) -> Comparison:
    if is_messages(row["chosen"]) and len(chosen := turns_in(row, "chosen")) > 1:
        has_prompt = chosen[0]["role"] != "assistant"
        start = [] if has_prompt else as_messages(read_prompt(row))
        return _between(row, start + chosen, start + turns_in(row, "rejected"))
    responses = [read_reply(row, "chosen"), read_reply(row, "rejected")]
    if isinstance(row["prompt"], str) and row["prompt"].rstrip().endswith("\n\nAssistant:"):
        responses = [response.strip() for response in responses]
    return Comparison(prompt=read_prompt(row), responses=responses, ranks=[0, 1])


@layout("LLaMA-Factory pairs", "messages* chosen rejected")
def conversation_pairs(row: Row) -> Comparison:
    row["prompt"] = row.listed("messages")
    return pairs(row)


def has_implicit_prompt(row: Row) -> bool:
    """For a pair with no prompt field: whether only the words that its texts begin with can be its prompt."""
    texts = [row["chosen"], row["rejected"]]
    return not is_messages(texts[0]) and not all(str(text).lstrip().startswith("Human:") for text in texts)


@layout("pairs of transcripts", "chosen rejected")
def transcripts(row: Row) -> Comparison:
    if is_messages(row["chosen"]):
        return _between(row, turns_in(row, "chosen"), turns_in(row, "rejected"))
    texts = [row.text("chosen"), row.text("rejected")]
    if not has_implicit_prompt(row):
        return _between(row, *(joined(transcript(text)) for text in texts))
    shared = os.path.commonprefix(texts)  # noqa: RUF071
    shared = shared[: max(map(shared.rfind, " \n")) + 1]  # whole words
    if not shared.strip():
        raise Unusable("no prompt, in a field of its own or at the start of both texts")
    return Comparison(prompt=shared.rstrip(), responses=[text[len(shared) :] for text in texts], ranks=[0, 1])


@layout("thumbs", "prompt* response* label*")
def thumbs(row: Row) -> Rating | Comparison:
    return _rated(row, read_prompt(row), read_reply(row, "response"))


@layout("thumbs", "input response* label*")
def thumbs_on_inputs(row: Row) -> Rating | Comparison:
    return _rated(row, row.text("input"), read_reply(row, "response"))


@layout("thumbs on conversations", "messages* label*")
def conversation_thumbs(row: Row) -> Rating | Comparison:
    *earlier, last = with_system(row, turns_in(row, "messages")) or [user("")]
    if last["role"] != "assistant":
        raise Unusable("no reply to rate")
    return _rated(row, earlier, last["content"])


def _prompt_of(row: Row) -> str:
    if row["response"] == "" and not any(map(str.isalnum, row.text("score") + row.text("rank"))):
        raise Unusable("neither a response nor a score")
    return json.dumps([(turn["role"], turn["content"].split()) for turn in as_messages(read_prompt(row))])


@layout("a scored response a row", "prompt* response* score*", joined_by=_prompt_of)
@layout("a ranked response a row", "prompt* response* rank", joined_by=_prompt_of)
def scored_rows(rows: list[Row]) -> list[tuple[list[Row], Comparison]]:
    """As in HelpSteer."""
    if not any(row["response"] != "" for row in rows):
        raise Unusable("no response, as in a row of totals")
    return [(rows, _by_score(rows[0], [read_reply(row, "response") for row in rows], list(map(_score, rows))))]


layout("a message a row", "conversation_id* role* content*", joined_by=support.conversation_of)(support.conversation)


@layout("conversations", "messages*")
def conversation(row: Row) -> Demonstration:
    """OpenAI's messages, and ShareGPT's."""
    return Demonstration(messages=with_system(row, turns_in(row, "messages", may_cut=True)))


@layout("Dolly", "instruction response")
def dolly(row: Row) -> Demonstration:
    row.update(prompt=row.text("instruction").strip(), response=row.text("response").strip())
    return exchange(row)


@layout("task items", "input outputs")
def task_item(row: Row) -> TaskItem:
    """As people type them: one answer needs no list, and a number needs no quotes."""
    answers = row.get("outputs", row.get("output"))
    outputs = [Row(outputs=one).text("outputs") for one in (answers if isinstance(answers, list) else [answers])]
    stated: dict[str, Any] = {name: row[name] for name in ("instruction", "measure") if row.get(name)}
    return TaskItem(input=row.text("input"), outputs=outputs, **stated)


@layout("prompts with answers, as in Nectar or the starter set", "prompt answers")
@layout("prompts", "prompt checks")
def prompt(row: Row) -> Prompt | Comparison:
    lists: dict[str, Any] = {name: row.listed(name) for name in ("checks", "answers", "candidates")}
    if lists["answers"] and isinstance(lists["answers"][0], dict):
        return _scored_list(row, "answers")
    raw = row.get("raw") or False
    return Prompt(
        prompt=row.text("prompt") if raw and not is_messages(row["prompt"]) else read_prompt(row), raw=raw, **lists
    )


@layout("Alpaca", "instruction output")
def alpaca(row: Row) -> Demonstration | Comparison:
    if isinstance(row["output"], list):  # LLaMA-Factory's older pairs, the better first
        row["prompt"], responses = row["instruction"], row["output"]
        return Comparison(prompt=read_prompt(row), responses=responses, ranks=list(range(len(responses))))
    row["response"] = row["output"]
    return dolly(row)


layout("task items", "input output")(task_item)


@layout("prompts and responses", "prompt* response*")
def exchange(row: Row) -> Demonstration:
    replies = turns_in(row, "response") if is_messages(row["response"]) else [assistant(row.text("response"))]
    return Demonstration(messages=joined([*as_messages(read_prompt(row)), *replies]))


layout("prompts", "prompt")(prompt)


@layout("texts", "text")
def text(row: Row) -> Text:
    """The only column beside the text is its label, whatever it is called."""
    others = [name for name in row if name != "text"]
    column = "label" if "label" in row or len(others) != 1 or not isinstance(row[others[0]], int | str) else others[0]
    return Text(text=row.text("text"), label=None if row.get(column) == "" else row.get(column), label_column=column)


@layout("prompts", "question")
@layout("prompts", "instruction")
def question(row: Row) -> Prompt | Comparison:
    row["prompt"] = row.get("question", row.get("instruction"))
    return prompt(Row(row, answers=[]) if isinstance(row.get("answers"), dict) else row)


def _two_columns(row: Row) -> Layout | None:
    """A prompt and its response under any names, if those look like names and give no cause for doubt."""
    if len(row) != 2 or not all(isinstance(value, str) for value in row.values()):
        return None
    first, second = row
    if any(name.count("_") > 2 or NOT_PROSE.fullmatch(name) or spelling("label*", [name]) for name in row):
        return None
    if spelling("response*", [first]) or spelling("prompt*", [second]) or {first, second} & (FIELDS - PAIR):
        return None
    row["prompt"], row["response"] = row[first], row[second]
    return Layout(f"two columns (prompt from {first}, response from {second})", (), exchange, None)


def recognise(row: Row) -> Layout:
    """Also gives the row each of the layout's fields under its own name."""
    check_version(row, "this row")
    if found := match(tuple(row)):
        row.update({field: row[name] for field, name in found[1].items()})
        return found[0]
    if plain := _two_columns(row):
        return plain
    names = ", ".join(row)[:200] or "(none)"
    raise ValueError(f"no known layout has the fields {names}; name them as in --columns YOURS=prompt YOURS=response")


class Consistency:
    """Catches rows that are sound alone, but ambiguous beside others of their source."""

    def __init__(self) -> None:
        self.lows: set[str] = set()
        self.pair_forms: set[object] = set()

    def check(self, found: Layout, row: Row) -> None:
        if found.name.startswith("thumbs"):
            self.lows |= {row.text("label").strip().removesuffix(".0")} & {"0", "-1"}
        if found.read is pairs or (found.read is transcripts and has_implicit_prompt(row)):
            self.pair_forms.add(found.read)
        if len(self.lows) > 1:
            raise ValueError("the thumbs hold both 0 and -1; leave the cell of an unrated reply blank")
        if len(self.pair_forms) > 1:
            raise ValueError("some pairs have a prompt field and some have none; give every pair one")


def finish(record: AnyRecord, row: Row) -> AnyRecord:
    """Add what any layout may have."""
    if isinstance(record, Comparison | Demonstration | Prompt | Rating):
        # A row with a whole conversation needs no id to stay together.
        conversation = None if "messages" in row else row.get(spelling("conversation_id*", row) or "")
        group = row.get("split_group", conversation)
        if isinstance(group, str | int) and group != "" and not is_messages(group):
            record.split_group = group
        record.shortened = row.shortened
    return record


def parse(raw: Any, names: Names | None = None) -> AnyRecord:
    """A row that holds a whole record."""
    row = (names or Names()).row(raw)
    if (found := recognise(row)).joined_by:
        raise Unwanted(f"only a part of a record, in the layout '{found.name}'")
    return finish(found.read(row), row)
