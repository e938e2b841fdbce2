"""Choose the examples that go before an input. An item is never its own example."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import batched, islice, repeat
from random import Random
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import normalize

from tercet.data.records import TaskItem
from tercet.engine import hardware
from tercet.engine.configs import loading, remote_code
from tercet.messages import UserError
from tercet.prompting.tasks import Task
from tercet.settings import EMBEDDER, Selection

EMBEDDED_TOKENS = 256  # as in the embedder's training
BATCH = 64


@lru_cache(maxsize=1)
def _embedder(name: str) -> tuple[Any, Any]:
    with loading(name):
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, **remote_code())
        return transformers.AutoTokenizer.from_pretrained(name, **remote_code()), model.to(hardware.device())


@lru_cache(maxsize=8)
@torch.no_grad()
def embed(texts: tuple[str, ...], embedder: str) -> Tensor:
    """[texts, width]: the mean of each text's hidden states, at length 1."""
    tokenizer, model = _embedder(embedder)
    pieces = []
    for chunk in map(list, batched(texts, BATCH)):
        batch = tokenizer(chunk, padding=True, truncation=True, max_length=EMBEDDED_TOKENS, return_tensors="pt")
        states = model(**batch.to(model.device)).last_hidden_state
        pieces.append(normalize((states * batch["attention_mask"][..., None]).sum(dim=1)))
    return torch.cat(pieces)


def _nearest(task: Task, texts: Sequence[str], count: int, embedder: str) -> Iterator[list[TaskItem]]:
    candidates = embed(tuple(item.input for item in task.examples), embedder)
    for queries in embed(tuple(texts), embedder).split(BATCH):
        for row in (queries @ candidates.T).topk(min(count, len(candidates))).indices.tolist():
            yield [task.examples[index] for index in row]


def choose_examples(
    task: Task,
    texts: Sequence[str],
    shots: int,
    selection: Selection = "fixed",
    seeds: Sequence[int | str] = (0,),
    embedder: str = EMBEDDER,
) -> list[list[TaskItem]]:
    """The examples for each text. Texts with the same seed share random ones, and more shots only add to them."""
    orders: Any = repeat(task.examples)
    if shots and selection == "random":
        shuffled = {seed: Random(seed).sample(task.examples, len(task.examples)) for seed in set(seeds)}
        orders = (shuffled[seed] for seed in seeds)
    elif shots and selection == "similar" and task.examples:
        orders = _nearest(task, texts, shots + 1, embedder)
    chosen = []
    for text, order in zip(texts, orders, strict=False):
        own = TaskItem(input=text, outputs=[]).split_key()
        examples = list(islice((item for item in order if item.split_key() != own), shots))
        if len(examples) < shots:
            raise UserError(f"{shots} shots need {shots} other items with answers, and the task has {len(examples)}")
        chosen.append(examples[::-1] if selection == "similar" else examples)  # the most similar next to the input
    return chosen
