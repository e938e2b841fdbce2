"""The feedback folder: what visitors have judged, and which prompt each should judge next."""

import json
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from threading import Lock
from typing import Any

from tercet.data.journal import Journal
from tercet.data.kinds import as_prompt
from tercet.data.layouts import parse
from tercet.data.loading import load
from tercet.data.reading import at
from tercet.data.records import Prompt
from tercet.data.store import stable_hash
from tercet.messages import UserError
from tercet.prompting.conversation import Turn
from tercet.settings import ChatSettings, DataSettings

JUDGEMENTS = ("rankings", "demonstrations", "skipped")


def _key(prompt: Prompt) -> int:
    return stable_hash(json.dumps(prompt.conversation(), sort_keys=True))


class Feedback:
    def __init__(self, folder: Path, settings: ChatSettings):
        self.folder, self.saves_chat = folder, settings.feedback is not None
        if self.saves_chat:
            folder.mkdir(parents=True, exist_ok=True)
            if not os.access(folder, os.W_OK):
                raise UserError(f"cannot write to --feedback {folder}")
        self.journals = {name: Journal(folder / f"{name}.jsonl") for name in (*JUDGEMENTS, "prompts", "ratings")}
        self.votes = Journal(folder / "votes.jsonl")
        judged = {name: list(map(_key, self._prompts_in(name))) for name in JUDGEMENTS}
        self.counts = {name: len(keys) for name, keys in judged.items()}
        self._taken = {key for keys in judged.values() for key in keys}  # judged, or on someone's screen
        self._judged = set(self._taken)
        self._first = deque(self._prompts_in("prompts"))  # the chat's prompts, and any that were given back
        self._saved = set(map(_key, self._first))
        data = DataSettings(data=settings.data or ["starter"], columns=settings.columns, roles=settings.roles)
        self._rest: Iterator[Prompt] = iter(load(data, "prompts")[0])
        self._lock = Lock()

    def save_prompt(self, turn: Turn) -> None:
        prompt = Prompt(prompt=turn.asked)
        with self._lock:
            if self.saves_chat and _key(prompt) not in self._saved:
                self.journals["prompts"].append(prompt.as_json())
                self._saved.add(_key(prompt))
                self._first.append(prompt)

    def save_thumb(self, turn: Turn, label: bool | None) -> None:
        """Replaces the turn's earlier thumb; None only takes that back."""
        journal, earlier = self.journals["ratings"], turn.rating
        turn.rating = None
        if label is not None and not turn.is_withheld:
            turn.rating = journal.append({"prompt": turn.asked, "response": turn.reply, "label": label})
        if earlier:
            journal.remove(earlier)

    def take(self) -> Prompt | None:
        """A prompt that nobody has judged or is judging."""
        with self._lock:
            while prompt := self._first.popleft() if self._first else next(self._rest, None):
                if _key(prompt) not in self._taken:
                    self._taken.add(_key(prompt))
                    return prompt
        return None

    def give_back(self, prompt: Prompt) -> None:
        with self._lock:
            if _key(prompt) not in self._judged:
                self._taken.discard(_key(prompt))
                self._first.appendleft(prompt)

    def judge(self, prompt: Prompt, kind: str, row: dict[str, Any]) -> str:
        """Returns, once the row is on disk, the id that takes it back."""
        group = {} if prompt.split_group is None else {"split_group": prompt.split_group}
        with self._lock:
            row_id = self.journals[kind].append(row | group)
            self.counts[kind] += 1
            self._judged.add(_key(prompt))
            self._taken.add(_key(prompt))
        return row_id

    def take_back(self, prompt: Prompt, kind: str, row_id: str) -> None:
        with self._lock:
            self.journals[kind].remove(row_id)
            self.counts[kind] -= 1
            self._judged.discard(_key(prompt))

    def _prompts_in(self, name: str) -> list[Prompt]:
        prompts = []
        for place, row in self.journals[name].rows():
            with at(place):
                prompts.append(as_prompt(parse(row)))
        return prompts
