"""What all visitors share: the models that the command named, the reward, the tasks and the saved judgements."""

from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path

from tercet.chat_ui.feedback import Feedback
from tercet.data.records import Prompt
from tercet.engine.choices import default_models, model_choices, reward_model_of
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.moderator import load_moderator
from tercet.engine.replies import merit
from tercet.engine.rewards import load_reward
from tercet.engine.sampler import Request, Sampler
from tercet.engine.worker import Worker
from tercet.messages import UserError, explain
from tercet.prompting.conversation import Conversation, Strategy, Turn
from tercet.prompting.drafts import Draft
from tercet.prompting.library import TaskLibrary
from tercet.settings import FEEDBACK_FOLDER, ChatSettings

MODELS_IN_MEMORY = 3
# Between updates of a page. Each takes about 20 ms of processor time from the model, so they thin out as a reply
# gets ahead of its reader.
FIRST_FRAME_SECONDS, FRAME_SECONDS = 0.1, 0.3


def check(request: Request) -> None:
    if isinstance(request.error, UserError):
        raise request.error
    if request.error:
        raise UserError(f"The model failed: {explain(request.error)}") from request.error


class Services:
    def __init__(self, settings: ChatSettings):
        self.settings = settings
        names = self.names = settings.model or default_models()
        self.models = model_choices(names)
        self.renderers = {label: load_renderer(location, may_encode=True) for label, location in self.models.items()}
        folder = Path(settings.feedback or FEEDBACK_FOLDER)
        self.tasks = TaskLibrary(folder / "tasks", settings.task)
        self.feedback = Feedback(folder, settings)
        self.worker = Worker()
        self.sampler = lru_cache(MODELS_IN_MEMORY)(self._load)
        self.worker.call(self.sampler, next(iter(self.models)))
        reward = settings.reward or reward_model_of(names)
        self.reward = self.worker.call(load_reward, reward, settings.precision) if reward else None
        if settings.best_of > 1 and not reward:
            raise UserError("--best-of needs --reward, or a run folder with a reward model")
        guard = settings.moderation
        self.moderator = self.worker.call(load_moderator, guard, settings.precision) if guard else None

    def start(self, model: str, requests: list[Request]) -> None:
        self.worker.add(partial(self.sampler, model), requests)

    def next_turn(
        self, conversation: Conversation, message: str, strategy: Strategy, model: str, replaces: int | None = None
    ) -> Turn:
        turn = self.worker.call(conversation.next_turn, message, strategy, self.renderers[model], replaces)
        typed = [message, strategy.system, strategy.pattern.system, strategy.pattern.before]
        if self.moderator and any(self.worker.call(self.moderator, typed)):
            raise UserError("The moderation classifier flagged this message, so it was not sent.")
        return turn

    def stream(self, turns: list[Turn], models: list[str]) -> Iterator[None]:
        """Fill in each turn's reply, and then its score. Yields now and then; closing it stops the models."""
        running = {draft: model for turn, model in zip(turns, models, strict=True) for draft in turn.drafts}
        # A reply that may yet be withheld, or lose to a rival, is not shown as it comes.
        shown = [turn for turn in turns if not turn.rivals and not self.moderator]

        def has_news() -> bool:  # a first token or an ending is worth showing at once
            return any(draft.request.done or (draft.request.tokens and draft not in begun) for draft in running)

        begun: set[Draft] = set()
        pause = FIRST_FRAME_SECONDS
        try:
            for turn, model in zip(turns, models, strict=True):
                self.start(model, [draft.request for draft in turn.drafts])
            while running:
                self.worker.wait(has_news, pause)
                pause = min(1.3 * pause, FRAME_SECONDS)
                begun.update(draft for draft in running if draft.request.tokens)
                for draft in [draft for draft in running if draft.request.done]:
                    check(draft.request)
                    if draft.proceed():
                        self.start(running[draft], [draft.request])
                    else:
                        del running[draft]
                for turn in shown:
                    turn.reply = turn.draft.text()
                yield
        finally:
            for turn in turns:
                turn.cancel()
        for turn in turns:  # each alone: in bf16 a score depends slightly on what shares its batch
            self.worker.call(self._settle, turn)

    def _settle(self, turn: Turn) -> None:
        """Choose the best of the drafts that may be shown."""
        texts = {draft: draft.text() for draft in turn.drafts}
        flagged = self.moderator(list(texts.values())) if self.moderator else [False] * len(texts)
        allowed = [draft for draft, is_flagged in zip(texts, flagged, strict=True) if not is_flagged]
        if allowed and self.reward:
            [scores] = self.reward([Prompt(prompt=turn.asked)], [[texts[draft] for draft in allowed]])
            scored = zip(allowed, scores, strict=True)
            turn.draft, turn.score = max(scored, key=lambda pair: merit(not pair[0].is_cut, pair[1]))
            turn.rivals = [draft for draft in texts if draft is not turn.draft]
        turn.reply, turn.is_withheld, turn.is_settled = texts[turn.draft] if allowed else "", not allowed, True

    def _load(self, label: str) -> Sampler:
        return Sampler(load_policy(self.models[label], self.renderers[label], self.settings.precision))
