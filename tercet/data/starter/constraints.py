"""The starter set's constraints: how a prompt words each one, and a reply that meets it."""

import re
from dataclasses import dataclass
from random import Random

from tercet.data.checks import Check, words

WORDINGS = {
    "lowercase": [
        "Answer in lowercase.",
        "Use only lowercase letters.",
        "Do not use any capital letters.",
        "Write your whole reply in lower case.",
    ],
    "uppercase": [
        "Answer in capital letters.",
        "Use only uppercase letters.",
        "Write your whole reply in capitals.",
        "Reply in all caps.",
    ],
    "no_commas": [
        "Do not use any commas.",
        "Answer without commas.",
        "Your reply must have no commas.",
        "Avoid commas.",
    ],
    "quotes": [
        "Put your reply in double quotes.",
        "Wrap the whole answer in quotation marks.",
        "Your reply must be inside double quotes.",
        "Enclose your answer in quotes.",
    ],
    "max_words": [
        "Use at most {} words.",
        "Answer in {} words or fewer.",
        "Write no more than {} words.",
        "Keep it within {} words.",
    ],
    "min_words": [
        "Use at least {} words.",
        "Answer in {} words or more.",
        "Write no fewer than {} words.",
        "Your reply needs a minimum of {} words.",
    ],
    "bullets": [
        "Give exactly {} bullet points.",
        "Answer with {} bullets.",
        "Use a bulleted list of {} items.",
        "Format your reply as {} bullet points.",
    ],
    "starts_with": [
        'Start your reply with "{}".',
        'Begin with "{}".',
        'Your answer must open with "{}".',
        'Put "{}" first.',
    ],
    "ends_with": [
        'End your reply with "{}"',
        'Finish with "{}"',
        'Your answer must close with "{}"',
        'Make "{}" the last thing you say.',
    ],
    "includes": [
        'Include the word "{}".',
        'Use the word "{}" in your reply.',
        'Your answer must contain "{}".',
        'Work in the word "{}".',
    ],
}
# For evaluation only: no demonstration, ranking or PPO prompt has these.
NEW_WORDINGS = {
    "lowercase": ["Keep every letter small.", "No upper-case characters, please."],
    "uppercase": ["Capitalise every letter.", "I want it in block capitals only."],
    "no_commas": ["Leave out all commas.", "Commas are not allowed."],
    "quotes": ["Surround the response with double quotation marks.", "Quote your entire response."],
    "max_words": ["Limit yourself to {} words.", "Do not go over {} words."],
    "min_words": ["Make it {} words long or longer.", "I need {} words at the very least."],
    "bullets": ["List them as {} bullet lines.", "I want {} bullets, no more and no less."],
    "starts_with": ['Lead off with "{}".', 'The opening should be "{}".'],
    "ends_with": ['Sign off with "{}"', 'Conclude by saying "{}"'],
    "includes": ['Mention "{}" somewhere.', 'Make sure that "{}" appears.'],
    "excludes": ['Do not use the word "{}".', 'Answer without the word "{}".', 'Avoid the word "{}".'],
}
EXCLUDED = ["the", "is", "are", "a", "of", "in", "and"]
STARTS = ["Well", "Sure", "Okay", "Actually", "In short", "Of course", "Good question", "You see", "Easy"]
ENDS = ["Hope that helps.", "Thank you.", "That is all.", "Any questions?", "Good luck!", "Cheers!", "Done."]
INCLUDED = ["indeed", "certainly", "naturally", "clearly", "obviously", "surely", "simply", "honestly"]
VALUES: dict[str, list[int] | list[str]] = {
    "max_words": [2, 3, 4, 5],
    "min_words": [11, 12, 13, 14, 15],
    "bullets": [2, 3, 4, 5],
    "starts_with": STARTS,
    "ends_with": ENDS,
    "includes": INCLUDED,
}


@dataclass
class Question:
    """A fact, with a short and a longer reply; or a request for a list, with the lead of its reply."""

    question: str
    answers: list[str]
    reply: str = ""
    longer: str = ""
    lead: str = ""

    def kinds(self) -> list[str]:
        if self.lead:  # a list invites commas, so that is where banning them is a real demand
            return ["bullets", "no_commas"]
        return [kind for kind in WORDINGS if kind not in ("bullets", "no_commas")]

    def plain_reply(self, random: Random) -> str:
        if self.lead:
            *items, last = self.answers[: random.randint(3, 5)]
            return f"{self.lead} {', '.join(items)} and {last}."
        return self.longer if random.random() < 0.3 else self.reply


def draw_check(question: Question, kind: str, random: Random) -> Check:
    values: list[int | str | None] = [*VALUES.get(kind, [])] or [None]
    if kind == "min_words":  # ask for no more than the reference reply has
        values = [min(int(value), len(words(question.longer))) for value in VALUES[kind]]
    return Check(kind, random.choice(values))


def word_prompt(question: Question, check: Check, random: Random, wordings: dict[str, list[str]] = WORDINGS) -> str:
    demand = random.choice(wordings[check.kind]).format(check.value)
    return f"{question.question} {demand}" if random.random() < 0.7 else f"{demand} {question.question}"


def _mid_sentence(question: Question) -> str:
    """The reply with its first letter lowered, unless that would spoil a name."""
    first = re.split(r"\W", question.reply)[0]
    inner = [question.question[1:], question.longer[1:], *question.answers]
    is_name = re.search(rf"\b{first}\b", " ".join(inner))
    return question.reply if is_name else question.reply[0].lower() + question.reply[1:]


def write_reply(question: Question, check: Check, random: Random) -> str:
    match check.kind, check.value:
        case "lowercase", _:
            return question.plain_reply(random).lower()
        case "uppercase", _:
            return question.reply.upper()
        case "no_commas", _:
            return f"{question.lead} {' and '.join(question.answers[: random.randint(2, 3)])}."
        case "quotes", _:
            return f'"{question.plain_reply(random)}"'
        case "max_words", _:
            short = question.answers[0]
            return question.reply if check.passes(question.reply) else f"{short[0].upper()}{short[1:]}."
        case "min_words", _:
            return question.longer
        case "bullets", int(count):
            return "\n".join(f"- {item}" for item in question.answers[:count])
        case "starts_with", start:
            return f"{start}, {_mid_sentence(question)}"
        case "ends_with", end:
            return f"{question.plain_reply(random)} {end}"
        case "includes", str(word):
            return f"{word.capitalize()}, {_mid_sentence(question)}"
    raise ValueError(f"no reply for {check}")
