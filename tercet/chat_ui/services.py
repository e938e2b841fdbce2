"""What all visitors share: the models that the command named, the reward, the tasks and the saved judgements."""

from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path

from tercet.chat_ui.feedback import Feedback
from tercet.data.records import Prompt
from tercet.engine.choices import default_models, model_choices, reward_model_of
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.rewards import load_reward
from tercet.engine.sampler import Request, Sampler
from tercet.engine.worker import Worker
from tercet.messages import UserError, explain
from tercet.prompting.conversation import Turn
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
        names = settings.model or default_models()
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

    def start(self, model: str, requests: list[Request]) -> None:
        self.worker.add(partial(self.sampler, model), requests)

    def stream(self, turns: list[Turn], models: list[str]) -> Iterator[None]:
        """Fill in each turn's reply, and then its score. Yields now and then; closing it stops the models."""
        running = dict(zip(turns, models, strict=True))

        def has_news() -> bool:  # a first token or an ending is worth showing at once
            drafts = [(turn, turn.draft.request) for turn in running]
            return any(request.done or (request.tokens and turn not in begun) for turn, request in drafts)

        begun: set[Turn] = set()
        pause = FIRST_FRAME_SECONDS
        try:
            for turn, model in running.items():
                self.start(model, [turn.draft.request])
            while running:
                self.worker.wait(has_news, pause)
                pause = min(1.3 * pause, FRAME_SECONDS)
                for turn, model in list(running.items()):
                    request = turn.draft.request
                    is_done = request.done  # read first, so that the text holds every token
                    turn.reply = turn.draft.text()
                    begun.update([turn] if request.tokens else [])
                    if is_done:
                        check(request)
                        if turn.draft.proceed():
                            self.start(model, [turn.draft.request])
                        else:
                            del running[turn]
                yield
        finally:
            for turn in turns:
                turn.draft.cancel()
        if self.reward:
            for turn in turns:  # each alone: in bf16 a score depends slightly on what shares its batch
                [[turn.score]] = self.worker.call(self.reward, [Prompt(prompt=turn.asked)], [[turn.reply]])

    def _load(self, label: str) -> Sampler:
        return Sampler(load_policy(self.models[label], self.renderers[label], self.settings.precision))
