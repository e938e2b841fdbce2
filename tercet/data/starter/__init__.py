"""The starter set: model-written questions and demonstrations, and the prompts composed from them."""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.resources import files
from random import Random
from typing import Any

from tercet.data.checks import Check, holds_answer
from tercet.data.records import Demonstration, Prompt, assistant, user
from tercet.data.starter.constraints import EXCLUDED, NEW_WORDINGS, Question, draw_check, word_prompt, write_reply
from tercet.data.store import stable_hash
from tercet.messages import UserError

NAMES = ("starter", "starter-held-out", "starter-new-wordings", "starter-new-constraint")
HELD_OUT_QUESTIONS = 480
PLAIN_DEMONSTRATIONS = 150
CONSTRAINED_DEMONSTRATIONS = 350
PROMPTS_PER_QUESTION = 2


def _read(folder: str) -> list[dict[str, Any]]:
    paths = sorted((files(__name__) / folder).iterdir(), key=lambda path: path.name)
    texts = [path.read_text(encoding="utf-8") for path in paths if path.name.endswith(".jsonl")]
    return [json.loads(line) for text in texts for line in text.splitlines()]


def questions() -> tuple[list[Question], list[Question]]:
    """(training, held out), in an order fixed by their text."""
    written = [Question(**row) for row in _read("questions")]
    # Salted, so that this order is unrelated to the hashes by which a stage splits its data.
    ordered = sorted(written, key=lambda question: stable_hash(f"starter {question.question}"))
    return ordered[HELD_OUT_QUESTIONS:], ordered[:HELD_OUT_QUESTIONS]


def _near_miss(question: Question, check: Check, random: Random) -> str:
    """A right answer that breaks the constraint: it is plain, or it obeys another one."""
    while True:
        kind = random.choice([None, check.kind, random.choice(question.kinds())])
        other = kind and draw_check(question, kind, random)
        reply = write_reply(question, other, random) if other else question.plain_reply(random)
        if not check.passes(reply):
            return reply


def _constrained(question: Question, use: str) -> Prompt:
    """Its candidates are a good reply, then a near miss."""
    random = Random(f"{use} {question.question}")
    while True:  # a wording may give the answer away, as "at most 4 words" does for a dog's legs
        check = draw_check(question, random.choice(question.kinds()), random)
        text, reply = word_prompt(question, check, random), write_reply(question, check, random)
        if check.passes(reply) and not holds_answer(text, question.answers):
            candidates = [reply, _near_miss(question, check, random)]
            return Prompt(
                prompt=text,
                checks=[check],
                answers=question.answers,
                candidates=candidates,
                split_group=question.question,
            )


def _unseen(question: Question, name: str) -> Iterator[Prompt]:
    """The held-out prompt in a wording that training never saw, or with a constraint that it never saw."""
    random, checks = Random(f"{name} {question.question}"), _constrained(question, "held out").checks
    if name == "starter-new-constraint":  # a word that the plain reply would hold, so that it takes an effort
        checks = [Check("excludes", word) for word in EXCLUDED if holds_answer(question.reply, [word])][:1]
    for check in checks:
        text = word_prompt(question, check, random, NEW_WORDINGS)
        if not holds_answer(text, question.answers):
            yield Prompt(prompt=text, checks=[check], answers=question.answers, split_group=question.question)


def _demonstrations(training: list[Question]) -> Iterator[Demonstration]:
    yield from (Demonstration(**row) for row in _read("demonstrations"))
    for index, question in enumerate(training[: PLAIN_DEMONSTRATIONS + CONSTRAINED_DEMONSTRATIONS]):
        if index < PLAIN_DEMONSTRATIONS:
            turns = [user(question.question), assistant(question.plain_reply(Random(question.question)))]
        else:
            prompt = _constrained(question, "demonstration")
            turns = [*prompt.conversation(), assistant(prompt.candidates[0])]
        yield Demonstration(messages=turns, split_group=question.question)


def _records(name: str, kind: str) -> Sequence[Demonstration | Prompt]:
    training, held_out = questions()
    if name == "starter" and kind == "demonstrations":
        return sorted(_demonstrations(training), key=lambda record: stable_hash(str(record.messages)))
    if kind != "prompts":
        raise UserError(f"{name} holds no {kind}; 'tercet run' ranks the SFT model's replies to its prompts")
    if name == "starter-held-out":
        return [_constrained(question, "held out") for question in held_out]
    if name != "starter":
        return [prompt for question in held_out for prompt in _unseen(question, name)]
    # Questions that no demonstration answers come first: the SFT model's replies to them are typical.
    turns = range(PROMPTS_PER_QUESTION)
    return [_constrained(question, f"prompt {turn}") for turn in turns for question in training[::-1]]


@cache  # a run reads them for each of its steps
def _lines(name: str, kind: str) -> list[str]:
    return [json.dumps(record.as_json()) for record in _records(name, kind)]


def rows(name: str, kind: str) -> list[dict[str, Any]]:
    return list(map(json.loads, _lines(name, kind)))


def fingerprint(name: str) -> str:
    kinds = ["prompts", "demonstrations"] if name == "starter" else ["prompts"]
    return str(stable_hash(json.dumps([rows(name, kind) for kind in kinds])))
