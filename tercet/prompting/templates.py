"""A task's description, some of its examples, the conversation so far and a new input, as one prompt."""

from collections.abc import Sequence

from tercet.data.records import Message, Prompt, assistant, user
from tercet.engine.renderer import Renderer
from tercet.messages import UserError
from tercet.prompting.tasks import Task

SHOTS = {"zero-shot": 0, "one-shot": 1, "few-shot": 5}
Pair = tuple[str, str]


def is_completion(task: Task, renderer: Renderer) -> bool:
    """A base model gets a task in GPT-3's completion form; a chat model gets the examples as turns."""
    return renderer.is_base and bool(task.instruction)


def build_prompt(task: Task, pairs: Sequence[Pair], text: str, completion: bool) -> Prompt:
    if completion:
        lines = [task.instruction, *(f"{given} => {wanted}" for given, wanted in pairs), f"{text} =>"]
        return Prompt(prompt="\n".join(lines), raw=True)
    turns: list[Message] = [turn for given, wanted in pairs for turn in (user(given), assistant(wanted))]
    turns.append(user(text))
    if task.instruction:  # not as a system turn, which some templates refuse
        turns[0] = user(f"{task.instruction}\n{turns[0]['content']}")
    return Prompt(prompt=turns)


def fitted_prompt(
    task: Task, shots: int, history: Sequence[Pair], text: str, renderer: Renderer, room: int
) -> tuple[Prompt, list[int]]:
    """The prompt and its ids, in at most `room` tokens. The oldest turns go first, then the examples."""
    examples, recent = list(task.examples[:shots]), list(history)
    while True:
        prompt = build_prompt(task, examples + recent, text, is_completion(task, renderer))
        ids = renderer.ids_of(prompt)
        if len(ids) <= room:
            return prompt, ids
        if not recent and not examples:
            raise UserError(f"The message takes {len(ids)} tokens, and this model has room for {room}.")
        if recent:
            del recent[: max(1, len(recent) * (len(ids) - room) // len(ids))]
        else:
            examples.pop()
