"""PPO as in InstructGPT: roll out, assign credit, then take clipped steps.

By default two departures save time and memory. The value head shares the policy's trunk; and scores are centred
over each prompt's samples, which leaves the value less to learn. `--critic separate` undoes both.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from random import Random
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.utils import set_seed
from torch import Tensor, nn

from tercet.engine import memory, processes
from tercet.engine.adapters import make_trainable
from tercet.engine.batches import Batches
from tercet.engine.estimate import Plan
from tercet.engine.folders import Folder
from tercet.engine.loop import Metrics, Trainer
from tercet.engine.models import load_policy, load_renderer, load_scorer
from tercet.engine.networks import Policy
from tercet.engine.replies import load_prompts
from tercet.engine.rewards import Mixture
from tercet.engine.texts import load_texts
from tercet.engine.user_code import import_function, is_function
from tercet.evaluation.stages import stage
from tercet.files import write_jsonl
from tercet.messages import UserError, say
from tercet.ppo import losses
from tercet.ppo.health import Health
from tercet.ppo.held_out import HeldOut
from tercet.ppo.pretraining import Pretraining
from tercet.ppo.rollout import Experience, Explorer, assign_credit
from tercet.reward_model.figures import length_warnings
from tercet.settings import PPOSettings

LORA_RATE = 3e-4

PolicyLoss = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def summed_loss(
    policy: nn.Module, batch: list[Experience], settings: PPOSettings, objective: PolicyLoss, value_weight: float
) -> dict[str, Tensor]:
    new = policy([experience.group for experience in batch], settings.temperature)
    per_token = torch.cat([experience.per_token for experience in batch], dim=1).to(new.values.device)
    old_log_probs, old_values, advantages, returns = per_token
    policy_loss = objective(new.log_probs, old_log_probs, advantages, settings.clip_range).sum()
    value_loss = losses.value_loss(new.values, old_values, returns, settings.value_clip_range).sum()
    ratio = (new.log_probs - old_log_probs).exp()
    return {
        "loss": policy_loss + value_weight * value_loss,
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "ratio": ratio.sum(),
        "clip_fraction": ((ratio - 1).abs() > settings.clip_range).sum(),
    }


def minibatches(rollout: list[Experience], settings: PPOSettings, step: int) -> Iterator[list[Experience]]:
    """A prompt's episodes stay together, so that it is computed once."""
    random = Random(f"{settings.seed} {step}")
    count = min(settings.minibatches, len(rollout))
    for _ in range(settings.ppo_epochs):
        shuffled = random.sample(rollout, len(rollout))
        yield from (shuffled[index::count] for index in range(count))


def load_objective(location: str | None) -> PolicyLoss:
    """The clipped loss, or the user's, which is tried at once."""
    if location is None:
        return losses.policy_loss
    objective, log_probs = import_function(location), -torch.ones(3, requires_grad=True)
    trial = objective(log_probs, log_probs.detach(), torch.tensor([-1.0, 0, 1]), 0.2)
    if not torch.is_tensor(trial) or trial.shape != log_probs.shape or not trial.requires_grad:
        raise UserError(f"--loss {location} should return a tensor with a loss for each token, made from log_probs")
    return objective


def needs_reference(settings: PPOSettings) -> bool:
    """Otherwise the reference is the policy with its adapter switched off."""
    return not settings.lora_rank or settings.reference not in (None, settings.model)


def plan_memory(settings: PPOSettings, policy: str, rewards: list[str]) -> Plan:
    """A run asks before its models exist, and so names others of the same size."""
    critic = rewards[0] if settings.critic == "separate" else None
    return memory.plan(replace(settings, model=policy), critic, rewards, needs_reference(settings))


def load_reference(policy: Policy, settings: PPOSettings, plan: Plan) -> Policy | None:
    if not needs_reference(settings):
        return None
    name = settings.reference or settings.model
    renderer = load_renderer(name)
    if renderer.tokenizer.get_vocab() != policy.renderer.tokenizer.get_vocab():
        raise UserError(f"the reference {name} has another vocabulary than {settings.model}")
    # Loaded just as the policy is, so that equal weights give a KL of exactly 0.
    return load_policy(name, renderer, settings.precision, settings.lora_rank, **plan.holding)


def add_value_function(policy: Policy, settings: PPOSettings, plan: Plan) -> None:
    if settings.critic == "shared":
        return policy.add_value_head()
    name = settings.reward[0]
    if is_function(name):
        raise UserError("--critic separate starts from a reward model, and the first --reward names a function")
    renderer = load_renderer(name)
    if renderer.tokenizer.get_vocab() != policy.renderer.tokenizer.get_vocab():
        raise UserError(f"--critic separate reads the policy's tokens, and {name} has another vocabulary")
    if renderer.context < policy.renderer.context:
        raise UserError(f"--critic separate needs --max-length {renderer.context}, the context of {name}")
    policy.critic = load_scorer(name, renderer, settings.precision, settings.lora_rank, **plan.holding)
    make_trainable(policy.critic, settings.lora_rank)


@stage
def train(settings: PPOSettings, folder: Folder) -> dict[str, Any]:
    """Write the optimised policy to `settings.out`, and return its summary."""
    for warning in (doubts := length_warnings(settings.reward)):
        say(f"warning: {warning}")
    renderer = load_renderer(settings.model, settings.max_length)
    plan = plan_memory(settings, settings.model, settings.reward)
    prompts, tally = load_prompts(settings, renderer, settings.max_new_tokens)
    training, unseen = prompts.split(settings.eval_fraction)
    pretraining = Pretraining(load_texts(settings.ptx_data, renderer), settings) if settings.ptx_data else None
    objective = load_objective(settings.loss)
    set_seed(settings.seed)  # for a reward that draws random numbers
    reward = Mixture(settings.reward, settings.reward_weights, settings.precision, plan.by_layer)
    torch.manual_seed(settings.seed)
    policy = load_policy(settings.model, renderer, settings.precision, settings.lora_rank, **plan.holding)
    make_trainable(policy, settings.lora_rank)
    add_value_function(policy, settings, plan)
    explorer = Explorer(policy, load_reference(policy, settings, plan), reward, settings)
    batches = Batches(training, settings.batch_size // settings.samples_per_prompt, settings, fill=True)
    held_out, eval_every = HeldOut(explorer, unseen), settings.eval_every or max(10, batches.steps // 20)
    before = held_out.figures("_before")
    trainer = Trainer(policy, settings, folder, settings.peak_rate(LORA_RATE), batches, plan)
    health, kl = Health(trainer.weights, settings), SimpleNamespace(coefficient=settings.kl_coefficient)
    trainer.remember(health, *Health.STATE)
    trainer.remember(kl, "coefficient")

    def take_step(step: int) -> Metrics:
        with trainer.usable():
            episodes = explorer.rollout(batches.at(step), f"{settings.seed} {step}", settings.samples_per_prompt)
        metrics = episodes.metrics()
        health.observe(metrics)
        if health.collapse:
            trainer.stop()
        rollout, fit = assign_credit(episodes, settings, kl.coefficient)
        # Advantages are whitened, so with large rewards an unscaled value loss would take over the shared trunk.
        value_weight = settings.value_coefficient / max(1.0, fit["return_variance"])
        loss = partial(summed_loss, settings=settings, objective=objective, value_weight=value_weight)
        updates = []
        for index, batch in enumerate(minibatches(rollout, settings, step)):
            ptx = pretraining.add_gradient(trainer, f"{settings.seed} {step} {index}") if pretraining else {}
            tokens = sum(experience.per_token.shape[1] for experience in batch)
            updates.append(trainer.update(batch, lambda experience: experience.group.tokens, loss, tokens) | ptx)
        metrics |= fit | {name: fmean(row[name] for row in updates) for name in updates[0]}
        metrics["kl_coefficient"] = kl.coefficient
        if target := settings.kl_target:
            # The KL starts at 0, and a coefficient that vanished while it climbed would let it overshoot.
            rate = settings.kl_rate if any(row["kl"] > target for row in health.history) else settings.kl_rate / 8
            kl.coefficient = losses.adapted_kl_coefficient(kl.coefficient, metrics["kl"], target, rate)
        if unseen and (step + 1) % eval_every == 0 and step + 1 < trainer.steps:
            with trainer.usable():
                metrics |= {name: value for name, value in held_out.figures().items() if value is not None}
        return metrics

    def figures() -> dict[str, Any]:
        after = held_out.figures()
        processes.on_main(lambda: write_jsonl(folder.path / "replies.jsonl", held_out.replies()))
        return {
            "episodes": trainer.steps * settings.batch_size,
            "rows": tally.counts() | {"held_out": len(unseen)},
            **before,
            **after,
            "stopped": health.collapse,
            "kept_steps": health.kept_step if health.collapse else trainer.steps,
            "warnings": doubts + list(health.warnings.values()),
        }

    trainer.run("ppo", take_step, shown=["reward", "kl", "length"])
    health.roll_back()
    return trainer.finish(figures)
