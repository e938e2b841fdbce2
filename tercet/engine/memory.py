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

from tercet.engine import hardware, processes
from tercet.engine.models import load_config, remote_code
from tercet.messages import UserError, say
from tercet.settings import TrainSettings

PROGRAM_BYTES = 0.6e9  # Python and the libraries, or CUDA's context
SAFE_SHARE = 0.75  # of the memory: the estimate is rough, and long rows exceed it
WORKING_BYTES = 0.8e9  # chunks of logits, attention scores, and what the allocator holds on to
FOUR_BIT_BYTES = 0.53  # a weight, with its share of the scales
# Numbers that a layer keeps of each token for the backward pass: so many times its width, and its MLP's.
KEPT_WIDTHS, KEPT_MLP_WIDTHS = 14, 3


@dataclass
class Shape:
    weights: int
    linear: int  # those of them that are in the trunk's linear layers
    edges: int  # the inputs and outputs of those layers: an adapter has so many weights for each unit of rank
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
            linear=sum(shape.numel() for shape in shapes),
            edges=sum(map(sum, shapes)),
            layers=config.num_hidden_layers,
            width=table.shape[1],
            mlp_width=max(map(max, shapes)),
        )


@dataclass(frozen=True)
class Plan:
    activation_checkpointing: bool = False
    shard: bool = False
    gb: float = 0.0  # the estimate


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
        parts = self.processes if plan.shard else 1
        always = self.has_reference * weights[0] + sum(shape.weights * self.number_bytes for shape in self.frozen)
        always += PROGRAM_BYTES + WORKING_BYTES + (whole + 8 * trainable) / parts  # with Adam's two averages, in fp32
        gradients = 4 * trainable / parts * (2 if self.processes > parts else 1)  # DDP keeps a copy to exchange
        rounded = 2 * trainable if self.number_bytes == 2 and not plan.activation_checkpointing else 0
        training = gradients + rounded + sum(self._activation_bytes(shape, plan) for shape in self.trained)
        merged = 0 if self.four_bit else self.trained[0].weights * self.number_bytes  # the sampler's copy
        inference = merged + (whole if plan.shard else 0)
        saving = 4 * self.trained[0].weights if self.lora_rank and not self.on_gpu else 0
        return (always + max(training, inference, saving)) / 1e9

    def _weight_bytes(self, shape: Shape) -> float:
        if self.four_bit:
            return FOUR_BIT_BYTES * shape.linear + self.number_bytes * (shape.weights - shape.linear)
        return shape.weights * (self.number_bytes if self.lora_rank else 4)

    def _activation_bytes(self, shape: Shape, plan: Plan) -> float:
        layer = KEPT_WIDTHS * shape.width + KEPT_MLP_WIDTHS * shape.mlp_width
        kept = shape.layers * shape.width + 2 * layer if plan.activation_checkpointing else shape.layers * layer
        return self.tokens * kept * self.number_bytes


def available_gb() -> float:
    """For this process."""
    if torch.cuda.is_available():
        return (torch.cuda.mem_get_info(hardware.device())[0] + torch.cuda.memory_reserved() + PROGRAM_BYTES) / 1e9
    system = psutil.virtual_memory()  # it can page other programs out, but not all of them
    free = max(system.available + psutil.Process().memory_info().rss, 0.75 * system.total)
    with suppress(OSError, ValueError):  # a container's limit, where there is one
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free / int(os.environ.get("LOCAL_WORLD_SIZE", 1)) / 1e9


def choose(job: Job, asked: Plan, available: float) -> Plan:
    """The fastest plan that fits with room to spare, or else the smallest."""
    can_shard = job.processes > 1 and not job.four_bit
    options = [asked, replace(asked, activation_checkpointing=True)]
    options += [replace(option, shard=True) for option in options if can_shard]
    options = [replace(option, gb=job.peak_gb(option)) for option in options]
    if roomy := [option for option in options if option.gb <= SAFE_SHARE * available]:
        return roomy[0]
    if (least := min(options, key=lambda option: option.gb)).gb <= available:
        return least
    others = {
        "--lora-rank 16": replace(job, lora_rank=job.lora_rank or 16),
        "--lora-rank 16 --load-in-4bit": replace(job, lora_rank=job.lora_rank or 16, four_bit=True),
        "--precision bf16": replace(job, number_bytes=2),
    }
    ways = [flags for flags, other in others.items() if other.peak_gb(Plan(True)) <= available]
    raise UserError(
        f"this needs about {least.gb:.1f} GB, and {available:.1f} GB is available; "
        f"try {', or '.join([*ways, 'a smaller model'])}. If the estimate is wrong, raise --memory-gb"
    )


def plan(
    settings: TrainSettings, critic: str | None = None, frozen: Sequence[str] = (), reference: bool = False
) -> Plan:
    """Refuses a stage that cannot fit. The arguments name its other models."""
    dtype = hardware.compute_dtype(settings.precision)
    trained, others = (
        [Shape.of(load_config(name)) for name in names if name] for names in ([settings.model, critic], frozen)
    )
    tokens, on_gpu = hardware.micro_batch_tokens(dtype), torch.cuda.is_available()
    how = settings.lora_rank, settings.load_in_4bit, dtype.itemsize, tokens, processes.count(), on_gpu
    is_asked = settings.shard or os.environ.get("ACCELERATE_USE_FSDP") == "true"
    asked = Plan(settings.activation_checkpointing, is_asked and processes.count() > 1)
    available = settings.memory_gb or min(processes.on_each(available_gb))
    chosen = choose(Job(trained, others, reference, *how), asked, available)
    ways = {"activation checkpointing": chosen.activation_checkpointing, "sharding": chosen.shard}
    using = " and ".join(way for way, is_used in ways.items() if is_used)
    say(f"memory: about {chosen.gb:.1f} GB of {available:.1f}{f', with {using}' * bool(using)}")
    return chosen
