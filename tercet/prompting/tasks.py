"""Built-in tasks. Their examples are model-written, but for the sea otter, from the GPT-3 paper."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    instruction: str
    examples: tuple[tuple[str, str], ...]  # (input, output)


TASKS = {
    "Chat": Task(
        "",
        (
            ("Why do we wear sunglasses?", "They protect our eyes from bright light."),
            ("Give me a tip for sleeping better.", "Go to bed at the same time every night."),
            ("Say this more politely: Move.", "Excuse me, could I get past?"),
            ("What is a glacier?", "A glacier is a large mass of slowly moving ice."),
            ("Suggest a name for a black cat.", "How about Midnight?"),
        ),
    ),
    "Translate English to French": Task(
        "Translate English to French:",
        (
            ("sea otter", "loutre de mer"),
            ("bread", "pain"),
            ("a small garden", "un petit jardin"),
            ("good morning", "bonjour"),
            ("the red house", "la maison rouge"),
        ),
    ),
    "Sentiment": Task(
        "Say whether each review is positive or negative:",
        (
            ("A warm, funny film that flew by.", "positive"),
            ("The battery died within a week.", "negative"),
            ("We waited an hour for cold soup.", "negative"),
            ("Comfortable from the very first day.", "positive"),
            ("The staff could not have been kinder.", "positive"),
        ),
    ),
}
