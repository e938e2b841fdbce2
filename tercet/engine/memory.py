"""The fastest way of holding a stage's models that fits the memory, or a refusal with advice."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from tercet.engine import hardware, processes
from tercet.engine.configs import is_decoder_scorer, load_config, split_label
from tercet.engine.estimate import PROGRAM_BYTES, WORKING_BYTES, Job, Plan, Shape
from tercet.engine.user_code import is_function
from tercet.messages import UserError, say
from tercet.settings import EvaluateSettings, SampleSettings, TrainSettings

SAFE_SHARE = 0.75  # of the memory: the estimate is rough, and long rows exceed it
MANY_GPUS = 64  # to tell whether more would help


def _main_gb() -> float:
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # a container's limit, where there is one
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total / 1e9


def available_gb() -> float:
    """For this process."""
    if torch.cuda.is_available():
        return (hardware.gpu_bytes() + PROGRAM_BYTES) / 1e9
    system = psutil.virtual_memory()  # it can page other programs out, but not all of them
    free = max(system.available + psutil.Process().memory_info().rss, 0.75 * system.total)
    return min(free / 1e9, _main_gb()) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def choose(job: Job, asked: Plan, available: float) -> Plan:
    """The fastest plan that fits with room to spare, or else the smallest. By layer is the last resort."""
    can_shard = job.processes > 1 and not job.four_bit
    options = [asked, replace(asked, activation_checkpointing=True)]
    options += [replace(option, shard=True) for option in options if can_shard]
    for by_layer in sorted({asked.by_layer, can_shard}):
        sized = [replace(option, by_layer=by_layer) for option in options]
        sized = [replace(option, gb=job.peak_gb(option)) for option in sized]
        if roomy := [option for option in sized if option.gb <= SAFE_SHARE * available]:
            return roomy[0]
        if (least := min(sized, key=lambda option: option.gb)).gb <= available:
            return least
    adapted = replace(job, lora_rank=job.lora_rank or 16)
    others = {
        "--lora-rank 16": adapted.peak_gb(least),
        "--lora-rank 16 --load-in-4bit": replace(adapted, four_bit=True).peak_gb(Plan(True)),
        "--precision bf16": replace(job, number_bytes=2).peak_gb(least),
    }
    if job.on_gpu:
        others["more GPUs"] = replace(job, processes=MANY_GPUS, four_bit=False).peak_gb(Plan(True, True, True))
    ways = [flags for flags, gb in others.items() if gb <= available]
    raise UserError(
        f"this needs about {least.gb:.1f} GB, and {available:.1f} GB is available; "
        f"try {', or '.join([*ways, 'a smaller model'])}. If the estimate is wrong, raise --memory-gb"
    )


def _reward_shapes(names: Sequence[str | None]) -> list[Shape]:
    """A function has none, and a classifier is never spread."""
    shapes = []
    for name in (name for name in names if name and not is_function(name)):
        shape = Shape.of(load_config(split_label(name)[0]))
        shapes.append(shape if is_decoder_scorer(name) else replace(shape, in_layers=0))
    return shapes


def plan(
    settings: TrainSettings, critic: str | None = None, rewards: Sequence[str] = (), reference: bool = False
) -> Plan:
    """Refuses a stage that cannot fit. The arguments name its other models."""
    dtype, several = hardware.compute_dtype(settings.precision), processes.count() > 1
    trained = [Shape.of(load_config(settings.model)), *_reward_shapes([critic])]
    tokens, on_gpu = hardware.micro_batch_tokens(dtype), torch.cuda.is_available()
    how = settings.lora_rank, settings.load_in_4bit, dtype.itemsize, tokens, processes.count(), on_gpu
    job = Job(trained, _reward_shapes(rewards), reference, *how)
    shard = settings.shard or (processes.launcher_asks_for_shards() and not job.four_bit)
    asked = Plan(settings.activation_checkpointing, shard and several, settings.by_layer and several, job.four_bit)
    available = settings.memory_gb or min(processes.on_each(available_gb))
    chosen = choose(job, asked, available)
    if not settings.memory_gb and (needed := job.saving_bytes(chosen) / 1e9) > (has := processes.on_main(_main_gb)):
        raise UserError(
            f"saving the model would take {needed:.1f} GB of main memory, and there is {has:.1f} GB; "
            "try a smaller model. If the estimate is wrong, set --memory-gb"
        )
    sharding = "sharding by layer" if chosen.by_layer else "sharding"
    ways = {"activation checkpointing": chosen.activation_checkpointing, sharding: chosen.shard}
    using = " and ".join(way for way, is_used in ways.items() if is_used)
    say(f"memory: about {chosen.gb:.1f} GB of {available:.1f}{f', with {using}' * bool(using)}")
    return chosen


def samples_by_layer(
    settings: SampleSettings | EvaluateSettings, models: Sequence[str], rewards: Sequence[str | None]
) -> bool:
    """Whether to spread these models, which are held at once and not trained."""
    if processes.count() == 1:
        return False
    shapes = [*(Shape.of(load_config(name)) for name in models), *_reward_shapes(rewards)]
    weights = sum(shape.weights for shape in shapes) * hardware.compute_dtype(settings.precision).itemsize
    needed = (weights + PROGRAM_BYTES + WORKING_BYTES) / 1e9
    return settings.by_layer or needed > min(processes.on_each(available_gb))
