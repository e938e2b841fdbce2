"""A conversation through a template: what the chat pages and the `ask` command have in common."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from secrets import randbits
from typing import Any

from tercet.data.records import Message, Unusable, as_messages, assistant
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.renderer import Renderer
from tercet.engine.sampler import Request, Sampler
from tercet.messages import UserError
from tercet.prompting.drafts import Budget, Draft
from tercet.prompting.examples import choose_examples
from tercet.prompting.patterns import NONE, Pattern, make_pattern
from tercet.prompting.tasks import Task, load_task
from tercet.prompting.templates import Template
from tercet.settings import EMBEDDER, AskSettings, Selection

MOST_CHARACTERS = 50_000  # in a message


@dataclass(frozen=True)
class Strategy:
    task: Task
    shots: int = 0
    examples: Selection = "fixed"
    pattern: Pattern = NONE
    system: str = ""
    max_new_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    embedder: str = EMBEDDER
    best_of: int = 1


@dataclass(eq=False)
class Turn:
    message: str
    pattern: Pattern
    asked: str | list[Message]  # the prompt without its examples: what the reply is scored, saved and trained with
    draft: Draft
    left_out: tuple[int, int]  # earlier turns and examples for which the context had no room
    rivals: list[Draft] = field(default_factory=list)  # for best-of-n: the other samples
    reply: str = ""
    is_settled: bool = False  # the reply is final
    is_withheld: bool = False  # by the moderation classifier
    score: float | None = None
    rating: str | None = None  # the id of its saved thumb

    @property
    def drafts(self) -> list[Draft]:
        return [self.draft, *self.rivals]

    def cancel(self) -> None:
        for draft in self.drafts:
            draft.cancel()


def check_length(text: str) -> str:
    if len(text) > MOST_CHARACTERS:
        raise UserError(f"That text has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}.")
    return text


@dataclass
class Conversation:
    turns: list[Turn] = field(default_factory=list)
    seed: int | None = None  # of its random examples and its sampling; drawn at the first turn
    attempts: int = 0  # so that a turn done again is sampled afresh

    def next_turn(self, message: str, strategy: Strategy, renderer: Renderer, replaces: int | None = None) -> Turn:
        """A turn whose first request is ready to run. It follows the turns before number `replaces`, or all."""
        task, pattern = strategy.task, strategy.pattern
        if not message.strip():
            raise UserError("Type a message first.")
        for text in (message, strategy.system, pattern.system, pattern.before):
            check_length(text)
        # In a task, earlier turns would act as examples, and zero-shot would not be zero-shot.
        earlier = [turn for turn in self.turns[:replaces] if turn.reply] if task.is_chat else []
        if pattern.once and earlier and earlier[-1].pattern == pattern:
            pattern = NONE
        self.seed = randbits(32) if self.seed is None else self.seed
        self.attempts += 1
        [examples] = choose_examples(task, [message], strategy.shots, strategy.examples, [self.seed], strategy.embedder)
        history = [(turn.pattern.wrap(turn.message), turn.reply) for turn in earlier]
        whole = Template(task, examples, pattern, strategy.system, history)
        reserved = min(strategy.max_new_tokens, renderer.context // 2)
        try:
            template, ids = whole.fitted(message, renderer, renderer.context - reserved)
        except (Unusable, UnicodeError) as error:
            raise UserError(f"The model cannot take this message: {error}") from None
        temperature = strategy.temperature or float(strategy.best_of > 1)  # greedy samples would all be the same
        working = (reserved + 1) // 2 if pattern.cue else 0
        seeds = [f"{self.seed} {self.attempts}" + f" {number}" * bool(number) for number in range(strategy.best_of)]
        requests = (Request(ids, reserved, temperature, seed, strategy.top_p, remember=True) for seed in seeds)
        draft, *rivals = (
            Draft(template, message, renderer, one, Budget(reserved - working, working)) for one in requests
        )
        left_out = len(history) - len(template.history), len(examples) - len(template.examples)
        asked = replace(template, examples=()).messages(message)
        return Turn(message, pattern, asked if asked[1:] else asked[0]["content"], draft, left_out, rivals)

    def add(self, turn: Turn, replaces: int | None = None) -> None:
        self.stop()
        self.turns = [*self.turns[:replaces], turn]

    def turn(self, number: int) -> Turn:
        if not 0 <= number < len(self.turns):
            raise UserError("The server no longer has this conversation. Clear the chat, and start again.")
        return self.turns[number]

    def stop(self) -> None:
        for turn in self.turns[-1:]:
            turn.cancel()

    def clear(self) -> None:
        self.stop()
        self.turns, self.seed = [], None

    def as_demonstrations(self) -> list[dict[str, Any]]:
        """Records that `sft` reads: one for each run of turns that were sent together."""
        rows: list[list[Message]] = []
        for turn in (turn for turn in self.turns if not turn.is_withheld):
            messages = [*as_messages(turn.asked), assistant(turn.reply)]
            if rows and rows[-1] == messages[:-2]:
                rows.pop()
            rows.append(messages)
        return [{"messages": messages} for messages in rows]


def ask(settings: AskSettings) -> Iterator[dict[str, Any]]:
    """For each message: the exact `prompt`, its number of `prompt_tokens`, and the `response`."""
    strategy = Strategy(
        load_task(settings.task, settings.instruction),
        settings.shots,
        settings.examples,
        make_pattern(settings.pattern, settings.persona, settings.context, settings.style),
        settings.system,
        settings.max_new_tokens,
        settings.temperature,
        embedder=settings.embedder,
    )
    renderer = load_renderer(settings.model, may_encode=True)
    sampler = Sampler(load_policy(settings.model, renderer, settings.precision))
    conversation = Conversation(seed=settings.seed)
    for message in settings.message:
        turn = conversation.next_turn(message, strategy, renderer)
        draft = turn.draft
        next(sampler.complete([draft.request]))
        while draft.proceed():
            next(sampler.complete([draft.request]))
        turn.reply = draft.text()
        conversation.add(turn)
        yield {
            "prompt": renderer.tokenizer.decode(draft.prompt),
            "prompt_tokens": len(draft.prompt),
            "response": turn.reply,
        }
