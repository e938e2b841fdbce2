"""A task's description, some examples, the conversation so far and a new message, as one prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tercet.data.records import Message, Prompt, TaskItem, Unusable, assistant, user
from tercet.engine.renderer import TURN_MARKERS, Renderer
from tercet.messages import UserError
from tercet.prompting.patterns import NONE, Pattern
from tercet.prompting.tasks import Task

Pair = tuple[str, str]
GPT3_FORM = "{} =>"
T5_FORM = "Input: {} Output:"  # T5 cannot see line ends, and copies an arrow into its answer


def _joined(*parts: str, separator: str = "\n") -> str:
    return separator.join(filter(None, parts))


@dataclass(frozen=True)
class Template:
    task: Task
    examples: Sequence[TaskItem] = ()
    pattern: Pattern = NONE
    system: str = ""
    history: Sequence[Pair] = ()  # each earlier message as it was sent, and its reply

    def completion(self, message: str, form: str = GPT3_FORM) -> str:
        """The examples as lines of one text, for a base model."""
        solved = [f"{form.format(given)} {wanted}" for given, wanted in self._pairs()]
        lines = [self._system(), self.task.instruction, *solved, form.format(self.pattern.wrap(message))]
        return _joined(*lines, separator="\n\n" if self.task.has_long_answers else "\n")

    def messages(self, message: str, has_system_role: bool = True) -> list[Message]:
        """The examples as turns, for a chat model."""
        turns = [turn for given, wanted in self._pairs() for turn in (user(given), assistant(wanted))]
        turns.append(user(self.pattern.wrap(message)))
        system = self._system()
        turns[0] = user(_joined("" if has_system_role else system, self.task.instruction, turns[0]["content"]))
        return [{"role": "system", "content": system}, *turns] if system and has_system_role else turns

    def render(self, message: str, renderer: Renderer, opening: str | None = None) -> list[int]:
        """The prompt's ids, in the form that suits the model, up to the reply's `opening`."""
        opening = self.pattern.opening if opening is None else opening
        if self._completes(renderer):
            text = self.completion(message, T5_FORM if renderer.has_encoder else GPT3_FORM)
            return renderer.ids_of(Prompt(prompt=text, raw=True), opening)
        try:
            return renderer.as_one_text(renderer.ids_of(Prompt(prompt=self.messages(message)), opening))
        except Unusable:  # some chat templates refuse a system turn
            return renderer.ids_of(Prompt(prompt=self.messages(message, has_system_role=False)), opening)

    def fitted(self, message: str, renderer: Renderer, room: int) -> tuple["Template", list[int]]:
        """What is left of the template in `room` tokens, and its ids. The oldest turns go first, then examples."""
        kept = self
        while len(ids := kept.render(message, renderer)) > room:
            if kept.history:
                # Half of what the excess suggests, since turns differ in length.
                oldest = max(1, len(kept.history) * (len(ids) - room) // len(ids) // 2)
                kept = replace(kept, history=kept.history[oldest:])
            elif kept.examples:
                kept = replace(kept, examples=kept.examples[:-1])
            else:
                raise UserError(f"The message takes {len(ids)} tokens, and this model has room for {room}.")
        return kept, ids

    def end_markers(self, renderer: Renderer, working: bool = False) -> tuple[str, ...]:
        """A base model never stops by itself: it goes on to invent the next example or turn."""
        if self._completes(renderer):
            return ("\n\n",) if working or self.task.has_long_answers else ("\n",)
        return TURN_MARKERS if renderer.is_base else ()

    def _completes(self, renderer: Renderer) -> bool:
        return renderer.is_base and not self.task.is_chat

    def _system(self) -> str:
        return _joined(self.system.strip(), self.pattern.system)

    def _pairs(self) -> list[Pair]:
        return [*((item.input, item.outputs[0]) for item in self.examples), *self.history]
