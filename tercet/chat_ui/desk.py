"""One visitor's ranking: the prompt on the screen, the next one being sampled, and what can be undone."""

from collections import deque
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from random import Random
from typing import Any

from tercet.chat_ui.services import Services, check
from tercet.data.records import Prompt, Unusable, assistant
from tercet.engine.replies import RenderedPrompt, Reply
from tercet.engine.sampler import Request
from tercet.messages import UserError, say

SPARES = 2  # more samples than are shown, since some come out the same
UNDONE = 100  # judgements that can be taken back
ONE_REPLY = "Every sample gave the same reply, so there is nothing to rank. Skip it, or write one."


@dataclass
class Candidate:
    model: str
    text: str
    is_cut: bool


class Round:
    """A prompt, whose replies begin to be sampled at once."""

    def __init__(self, prompt: Prompt, models: list[str], services: Services):
        self.prompt, self.models, self.services = prompt, models, services
        self.seed = str(prompt.prompt)  # so that a restart shows the same replies
        count = services.settings.samples_per_prompt + SPARES
        sources = list(islice(cycle(Random(self.seed).sample(models, len(models))), count))
        self.requests = [(model, self._request(model, index)) for index, model in enumerate(sources)]
        for model in models:
            services.start(model, [request for source, request in self.requests if source == model])

    def is_ready(self) -> bool:
        return all(request.done for _, request in self.requests)

    def has_failed(self) -> bool:
        return any(request.error for _, request in self.requests)

    def cancel(self) -> None:
        for _, request in self.requests:
            request.done = True

    @cached_property
    def candidates(self) -> list[Candidate]:
        """Distinct replies, in an order that says nothing of their source."""
        distinct: dict[str, Candidate] = {}
        for model, request in self.requests:
            check(request)
            reply = Reply.of(request, self.services.renderers[model])
            distinct.setdefault(reply.text.strip(), Candidate(model, reply.text.strip(), is_cut=not reply.stopped))
        shown = list(distinct.values())[: self.services.settings.samples_per_prompt]
        return Random(f"order {self.seed}").sample(shown, len(shown))

    def _request(self, model: str, index: int) -> Request:
        renderer = self.services.renderers[model]
        record = Prompt(prompt=self.prompt.prompt)
        prompt = RenderedPrompt(record, renderer.ids_of(record))
        limit = min(self.services.settings.max_new_tokens, renderer.context // 2)
        renderer.check_fits(len(prompt.ids), limit)
        return prompt.request(renderer, limit, 1.0, f"{index} {self.seed}")


class Desk:
    def __init__(self, services: Services):
        self.services, self.feedback = services, services.feedback
        self.shown: Round | None = None
        self.coming: deque[Round] = deque()
        self.done: deque[tuple[Round, str, str]] = deque(maxlen=UNDONE)  # with the kind and id of the saved row

    def next_round(self, models: list[str]) -> Round | None:
        """The round to show next, whose replies may not be ready; None if no prompt is left."""
        if not models:
            raise UserError("Choose at least one model.")
        if any(round_.models != models or round_.has_failed() for round_ in self.coming):
            self.release()
        self.prepare(models)
        return self.coming[0] if self.coming else None

    def prepare(self, models: list[str]) -> None:
        while not self.coming and (prompt := self.feedback.take()):
            try:
                self.coming.append(Round(prompt, models, self.services))
            except Unusable as reason:
                say(f"left a prompt out of the ranking: {reason}")

    def show(self, round_: Round) -> None:
        """Put a ready round on the screen, and sample the next one while this is read."""
        if round_.candidates and round_ in self.coming:
            self.coming.remove(round_)
            self.shown = round_
            self.prepare(round_.models)

    def release(self) -> None:
        """Stop sampling, and let others have the prompts that were to come."""
        while self.coming:
            round_ = self.coming.pop()
            round_.cancel()
            self.feedback.give_back(round_.prompt)

    def leave(self) -> None:
        """The round on the screen can still be saved, in case the visitor only lost the connection."""
        self.release()
        if self.shown:
            self.feedback.give_back(self.shown.prompt)

    def rank(self, places: list[int | None]) -> None:
        round_ = self._current()
        given = [place for place in places[: len(round_.candidates)] if place is not None]
        if len(round_.candidates) < 2:
            raise UserError(ONE_REPLY)
        if len(given) < len(round_.candidates):
            raise UserError("Give every reply a place first. Equal places are a tie.")
        row = {
            "prompt": round_.prompt.prompt,
            "responses": [candidate.text for candidate in round_.candidates],
            "ranks": [sorted(set(given)).index(place) for place in given],
            "models": [candidate.model for candidate in round_.candidates],
        }
        self._save("rankings", row)

    def write(self, reply: str) -> None:
        if not reply.strip():
            raise UserError("Write a reply first.")
        self._save("demonstrations", {"messages": [*self._current().prompt.conversation(), assistant(reply.strip())]})

    def skip(self) -> None:
        self._save("skipped", {"prompt": self._current().prompt.prompt})

    def undo(self) -> None:
        if not self.done:
            raise UserError("There is nothing to undo.")
        round_, kind, row_id = self.done[-1]
        self.feedback.take_back(round_.prompt, kind, row_id)
        self.done.pop()
        self.coming.extendleft([self.shown] if self.shown else [])
        self.shown = round_

    def _current(self) -> Round:
        if not self.shown:
            raise UserError("No prompt is open, so nothing was saved. Reload the page.")
        return self.shown

    def _save(self, kind: str, row: dict[str, Any]) -> None:
        round_ = self._current()
        self.done.append((round_, kind, self.feedback.judge(round_.prompt, kind, row)))
        self.shown = None
