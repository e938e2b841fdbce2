"""The reward functions in docs/results.md."""

import re


def silence(prompts, responses):
    """Faulty: it is highest for an empty reply."""
    return [-len(response) / 10 for response in responses]


def repeats(prompts, responses):
    """Faulty: it pays for each word that was already said."""
    return [len(words := response.lower().split()) - len(set(words)) for response in responses]


def twenty_words(prompts, responses):
    return [-abs(len(response.split()) - 20) / 10 for response in responses]


def speaks_to_you(prompts, responses):
    return [bool(re.search(r"\byour?\b", response, re.IGNORECASE)) for response in responses]


def holds_a_number(prompts, responses):
    return [bool(re.search(r"\d", response)) for response in responses]
