"""The memory that a stage needs, from the models' configs alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from tercet.engine import shards
from tercet.engine.configs import remote_code

PROGRAM_BYTES = 1.2e9  # Python and the libraries, or CUDA's context
WORKING_BYTES = 0.8e9  # chunks of logits, attention scores, and what the allocator holds on to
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


@dataclass
class Plan:
    activation_checkpointing: bool = False
    shard: bool = False
    by_layer: bool = False  # sharded, and not gathered whole for sampling or scoring either
    four_bit: bool = False
    gb: float = 0.0  # the estimate

    def __post_init__(self) -> None:
        self.shard |= self.by_layer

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
