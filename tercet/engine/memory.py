"""An estimate of the memory that a stage needs, from the models' configs alone, and a way to make it fit."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from tercet.engine import hardware, processes, shards
from tercet.engine.models import is_decoder_scorer, load_config, remote_code, split_label
from tercet.engine.user_code import is_function
from tercet.messages import UserError, say
from tercet.settings import EvaluateSettings, SampleSettings, TrainSettings

PROGRAM_BYTES = 0.6e9  # Python and the libraries, or CUDA's context
SAFE_SHARE = 0.75  # of the memory: the estimate is rough, and long rows exceed it
WORKING_BYTES = 0.8e9  # chunks of logits, attention scores, and what the allocator holds on to
MANY_GPUS = 64  # to tell whether more would help
FOUR_BIT_BYTES = 0.53  # a weight, with its share of the scales
# Numbers that a layer keeps of each token for the backward pass: so many times its width, and its MLP's.
KEPT_WIDTHS, KEPT_MLP_WIDTHS = 14, 3


@dataclass
class Shape:
    weights: int
    in_layers: int  # those of them that can be spread by layer
    linear: int  # and those in the trunk's linear layers
    edges: int  # the inputs and outputs of the latter: an adapter has so many weights for each unit of rank
    layers: int
    width: int
    mlp_width: int

    @classmethod
    def of(cls, config: Any) -> "Shape":
        with torch.device("meta"):
            trunk = transformers.AutoModel.from_config(config, **remote_code())
        shapes = [layer.weight.shape for layer in trunk.modules() if isinstance(layer, nn.Linear | Conv1D)]
        table, config = trunk.get_input_embeddings().weight, config.get_text_config()
        return cls(
            weights=trunk.num_parameters() + (0 if getattr(config, "tie_word_embeddings", True) else table.numel()),
            in_layers=sum(weight.numel() for block in shards.blocks(trunk) for weight in block.parameters()),
            linear=sum(shape.numel() for shape in shapes),
            edges=sum(map(sum, shapes)),
            layers=config.num_hidden_layers,
            width=table.shape[1],
            mlp_width=max(map(max, shapes)),
        )

    def held_share(self, parts: int) -> float:
        """Of the weights, in a process that keeps one of so many parts of the layers."""
        return 1 - self.in_layers / self.weights * (1 - 1 / parts)

    @property
    def gathered_share(self) -> float:
        """During a sharded pass: the embeddings, the head, one layer and the next."""
        return self.held_share(max(1, self.layers // 2))


@dataclass(frozen=True)
class Plan:
    activation_checkpointing: bool = False
    shard: bool = False
    by_layer: bool = False  # sharded, and not gathered whole for sampling or scoring either
    four_bit: bool = False
    gb: float = 0.0  # the estimate

    @property
    def holding(self) -> dict[str, bool]:
        """For loading a model."""
        return {"four_bit": self.four_bit, "by_layer": self.by_layer}


@dataclass
class Job:
    """One process's share of a stage."""

    trained: Sequence[Shape]
    frozen: Sequence[Shape]  # reward models
    has_reference: bool  # as a second copy of the first trained model
    lora_rank: int
    four_bit: bool
    number_bytes: int  # of the type that is computed in
    tokens: int  # in a micro-batch
    processes: int
    on_gpu: bool

    def peak_gb(self, plan: Plan) -> float:
        weights = [self._weight_bytes(shape) for shape in self.trained]
        trainable = sum(self.lora_rank * shape.edges or shape.weights for shape in self.trained)
        whole = sum(weights) + (4 * trainable if self.lora_rank else 0)
        parts, frozen_parts = (self.processes if is_spread else 1 for is_spread in (plan.shard, plan.by_layer))
        always = self.has_reference * weights[0] * self.trained[0].held_share(frozen_parts)
        always += sum(shape.weights * self.number_bytes * shape.held_share(frozen_parts) for shape in self.frozen)
        always += PROGRAM_BYTES + WORKING_BYTES + (whole + 8 * trainable) / parts  # with Adam's two averages, in fp32
        gradients = 4 * trainable / parts * (2 if self.processes > parts else 1)  # DDP keeps a copy to exchange
        rounded = 2 * trainable if self.number_bytes == 2 and not plan.activation_checkpointing else 0
        gathered = plan.shard * whole * self.trained[0].gathered_share
        training = gradients + rounded + sum(self._activation_bytes(shape, plan) for shape in self.trained)
        training += gathered * (1 if self.lora_rank else 2)  # with their gradients
        merged = 0 if self.four_bit else self.trained[0].weights * self.number_bytes  # the sampler's copy
        inference = gathered if plan.by_layer else merged + plan.shard * whole
        saving = 0 if self.on_gpu else self.saving_bytes(plan) / self.processes  # they draw on one memory
        return (always + max(training, inference, saving)) / 1e9

    def saving_bytes(self, plan: Plan) -> int:
        """Of main memory, in the first process."""
        return 4 * self.trained[0].weights if self.lora_rank or plan.shard else 0

    def _weight_bytes(self, shape: Shape) -> float:
        if self.four_bit:
            return FOUR_BIT_BYTES * shape.linear + self.number_bytes * (shape.weights - shape.linear)
        return shape.weights * (self.number_bytes if self.lora_rank else 4)

    def _activation_bytes(self, shape: Shape, plan: Plan) -> float:
        layer = KEPT_WIDTHS * shape.width + KEPT_MLP_WIDTHS * shape.mlp_width
        kept = shape.layers * shape.width + 2 * layer if plan.activation_checkpointing else shape.layers * layer
        return self.tokens * kept * self.number_bytes


def _main_gb() -> float:
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # a container's limit, where there is one
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total / 1e9


def available_gb() -> float:
    """For this process."""
    if torch.cuda.is_available():
        return (torch.cuda.mem_get_info(hardware.device())[0] + torch.cuda.memory_reserved() + PROGRAM_BYTES) / 1e9
    system = psutil.virtual_memory()  # it can page other programs out, but not all of them
    free = max(system.available + psutil.Process().memory_info().rss, 0.75 * system.total)
    return min(free / 1e9, _main_gb()) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def choose(job: Job, asked: Plan, available: float) -> Plan:
    """The fastest plan that fits with room to spare, or else the smallest. By layer is the last resort."""
    can_shard = job.processes > 1 and not job.four_bit
    options = [asked, replace(asked, activation_checkpointing=True)]
    options += [replace(option, shard=True) for option in options if can_shard]
    for by_layer in sorted({asked.by_layer, can_shard}):
        sized = [replace(option, shard=option.shard or by_layer, by_layer=by_layer) for option in options]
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
    shard = settings.shard or settings.by_layer or os.environ.get("ACCELERATE_USE_FSDP") == "true"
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
