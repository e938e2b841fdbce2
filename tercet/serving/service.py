"""The models behind the API. All requests share one thread, and those for one model share its batch."""

from functools import cache, partial
from secrets import randbits

from tercet.data.records import Prompt
from tercet.engine.choices import model_choices, reward_model_of
from tercet.engine.configs import is_writer
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.rewards import load_reward
from tercet.engine.sampler import Request, Sampler
from tercet.engine.worker import Worker
from tercet.messages import UserError
from tercet.prompting.drafts import Budget, Draft
from tercet.prompting.examples import choose_examples
from tercet.prompting.tasks import BUILT_IN, load_task
from tercet.prompting.templates import Template
from tercet.serving.choices import Choice, exchanges
from tercet.serving.requests import ChatRequest, ScoreRequest, turns
from tercet.settings import ServeSettings


class NotFound(UserError):
    pass


class Service:
    def __init__(self, settings: ServeSettings):
        self.settings, self.worker = settings, Worker()
        named = model_choices(settings.model)
        self.models = {label: location for label, location in named.items() if is_writer(location)}
        scorers = [*filter(None, [settings.reward]), *(named[label] for label in named if label not in self.models)]
        if len(scorers) > 1:
            raise UserError(f"one reward can be served, and these are {len(scorers)}: {', '.join(scorers)}")
        self.renderers = {label: load_renderer(location) for label, location in self.models.items()}
        self.tasks = {name: load_task(name) for name in (*BUILT_IN, settings.task)}
        choose_examples(self.tasks[settings.task], [""], settings.shots)  # refuses more shots than there are items
        self.sampler = cache(self._load)
        for label in list(self.models)[:1]:
            self.worker.call(self.sampler, label)
        reward = scorers[0] if scorers else reward_model_of(settings.model)
        self.reward = self.worker.call(load_reward, reward, settings.precision) if reward else None

    def label(self, asked: str) -> str:
        """With one model, any name means that one."""
        if self.models and (not asked or len(self.models) == 1):
            return next(iter(self.models))
        if asked not in self.models:
            raise NotFound(f"no model is called {asked!r:.100}; there are: {', '.join(self.models) or 'none'}")
        return asked

    def prepare(self, body: ChatRequest) -> list[Choice]:
        settings, renderer = self.settings, self.renderers[self.label(body.model)]
        if (task := self.tasks.get(body.task or settings.task)) is None:
            raise UserError(f"task should be one of {', '.join(self.tasks)}")
        system, history, message = exchanges(turns(body.messages))
        seed = randbits(32) if body.seed is None else body.seed
        shots = settings.shots if body.shots is None else body.shots
        [examples] = choose_examples(task, [message], shots, settings.examples, [seed], settings.embedder)
        # In a task, earlier turns would act as examples.
        template = Template(task, examples, system=system, history=history if task.is_chat else ())
        ids = template.render(message, renderer)
        if len(ids) >= renderer.context:
            raise UserError(f"the messages take {len(ids)} tokens, and the model's context is {renderer.context}")
        wanted = body.max_completion_tokens or body.max_tokens or settings.max_new_tokens
        room = min(wanted, settings.max_new_tokens, renderer.context - len(ids))
        temperature = settings.temperature if body.temperature is None else body.temperature
        requests = (Request(ids, room, temperature, f"{seed} {n}", body.top_p, remember=True) for n in range(body.n))
        return [Choice(Draft(template, message, renderer, one, Budget(room)), body.stop) for one in requests]

    def start(self, label: str, choices: list[Choice]) -> None:
        self.worker.add(partial(self.sampler, label), [choice.request for choice in choices])

    def score(self, body: ScoreRequest) -> list[float]:
        if self.reward is None:
            raise NotFound("this server has no reward; start it with --reward")
        prompt = Prompt(prompt=body.prompt if isinstance(body.prompt, str) else turns(body.prompt))
        return self.reward([prompt], [body.responses])[0]

    def _load(self, label: str) -> Sampler:
        return Sampler(load_policy(self.models[label], self.renderers[label], self.settings.precision))
