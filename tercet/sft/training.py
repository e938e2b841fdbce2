"""Maximise the likelihood of the assistant's tokens, its end token included."""

import math
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from tercet.data.loading import Tally, load
from tercet.data.records import Demonstration, assistant, user
from tercet.data.store import Store
from tercet.engine import memory
from tercet.engine.adapters import make_trainable
from tercet.engine.batches import Batches
from tercet.engine.folders import Folder
from tercet.engine.loop import Metrics, Trainer
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.networks import Policy
from tercet.engine.packing import Group
from tercet.engine.renderer import Renderer
from tercet.engine.sampler import Request, Sampler
from tercet.engine.texts import mean_loss
from tercet.evaluation.stages import stage
from tercet.settings import SFTSettings

LORA_RATE = 1e-3
MEASURED = 1000  # held-out demonstrations
STOP_RATE_PROMPTS = 64


def prepare(record: Demonstration, renderer: Renderer) -> list[Group]:
    def note_cut() -> None:
        record.shortened = f"cut after the last reply within {renderer.context} tokens"

    return renderer.demonstration(record.messages, note_cut)


def load_demonstrations(settings: SFTSettings) -> tuple[Renderer, Store[list[Group]], Tally]:
    renderer = load_renderer(settings.model, settings.max_length)
    return renderer, *load(settings, "demonstrations", partial(prepare, renderer=renderer))


def summed_loss(policy: nn.Module, groups: list[Group]) -> dict[str, Tensor]:
    return {"loss": -policy(groups).log_probs.sum()}


def stop_rate(policy: Policy, held_out: Store[list[Group]], max_new_tokens: int) -> float | None:
    """The share of greedy replies to held-out prompts that end by themselves."""
    prompts = [groups[0].prompt for groups in islice(held_out, STOP_RATE_PROMPTS)]
    requests = [Request(ids, min(max_new_tokens, policy.renderer.context - len(ids)), 0) for ids in prompts]
    with policy.frozen():
        stopped = [request.stopped for request in Sampler(policy).complete(requests)]
    return sum(stopped) / len(stopped) if stopped else None


def untrained_tokens(policy: Policy) -> list[int]:
    """The chat template's control tokens, if the model does not know them.

    Base models often ship a template whose tokens pretraining never saw. LoRA alone cannot learn to emit
    those, so replies would never stop.
    """
    renderer = policy.renderer
    if renderer.is_base:
        return []
    [greeting] = renderer.demonstration([user("Hello"), assistant("Hello! How can I help you today?")])
    if policy.infer([greeting]).log_probs[-1] > math.log(0.01):
        return []
    return sorted(renderer.control_ids.intersection(greeting.prompt + greeting.replies[0]))


@stage
def train(settings: SFTSettings, folder: Folder) -> dict[str, Any]:
    """Write the fine-tuned model to `settings.out`, and return its summary."""
    plan = memory.plan(settings)
    renderer, demonstrations, tally = load_demonstrations(settings)
    training, unseen = demonstrations.split(settings.eval_fraction)
    held_out = unseen.spread(MEASURED)
    torch.manual_seed(settings.seed)
    policy = load_policy(settings.model, renderer, settings.precision, settings.lora_rank, **plan.holding)
    loss_before = mean_loss(policy, held_out)
    make_trainable(policy, settings.lora_rank, untrained_tokens(policy))
    batches = Batches(training, settings.batch_size, settings)
    trainer = Trainer(policy, settings, folder, settings.peak_rate(LORA_RATE), batches, plan)

    def take_step(step: int) -> Metrics:
        groups = [group for groups in batches.at(step) for group in groups]
        labels = sum(len(group.trained(group.replies[0])) for group in groups)
        metrics = trainer.update(groups, lambda group: group.tokens, summed_loss, labels)
        ends_an_epoch = (step + 1) % batches.per_epoch == 0 and step + 1 < batches.steps
        if ends_an_epoch and held_out:
            with trainer.usable():
                metrics["held_out_loss"] = mean_loss(policy, held_out) or 0.0
        return metrics

    trainer.run("sft", take_step, shown=["loss"])
    return trainer.finish(
        lambda: {
            "rows": tally.counts() | {"held_out": len(unseen)},
            "held_out_loss_before": loss_before,
            "held_out_loss": mean_loss(policy, held_out),
            "stop_rate": stop_rate(policy, held_out, settings.max_new_tokens),
        }
    )
