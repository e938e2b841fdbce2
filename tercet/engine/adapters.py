"""Choose the weights that are trained: a LoRA adapter, or all."""

from collections.abc import Sequence
from typing import Any

import peft
from torch import nn
from transformers.pytorch_utils import Conv1D

from tercet import hub
from tercet.engine import linear
from tercet.engine.networks import Network, Policy


def _adaptable(model: Any, heads: Sequence[str]) -> list[str]:
    """The trunk's linear layers, less those that a Mamba mixer reads directly, bypassing any adapter."""
    is_mamba = any("Mamba" in type(layer).__name__ for layer in model.modules())
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D)
        and name.startswith(f"{model.base_model_prefix}.")
        and name.split(".")[1] not in heads
        and not (is_mamba and name.endswith(("out_proj", "dt_proj")))
    ]


def lora_config(model: Any, rank: int, task: str, heads: Sequence[str] = (), **more: Any) -> Any:
    hub.import_bitsandbytes()
    return peft.LoraConfig(
        task_type=task,
        r=rank,
        lora_alpha=2 * rank,
        target_modules=_adaptable(model, heads),
        modules_to_save=[*heads] or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
        **more,
    )


def make_trainable(network: Network, lora_rank: int, new_tokens: list[int] | None = None) -> None:
    """Train a LoRA adapter and the embeddings of `new_tokens`; at rank 0, everything."""
    model = network.model
    if lora_rank:
        if new_tokens:
            model.tie_weights()  # undoes any centring, since the new rows must fit the source's head too
        names = {layer: name for name, layer in model.named_modules()}
        tables = [model.get_input_embeddings(), model.get_output_embeddings()] if new_tokens else []
        tables = {id(table.weight): table for table in reversed(tables)}.values()  # type: ignore[assignment]
        task = "CAUSAL_LM" if isinstance(network, Policy) else "SEQ_CLS"
        rows = {names[table]: new_tokens for table in tables}
        config = lora_config(model, lora_rank, task, network.heads, trainable_token_indices=rows or None)
        # Past nn.Module's bookkeeping: it wraps the same weights, which would be listed twice.
        network.__dict__["adapter"] = peft.get_peft_model(model, config).eval()
    else:
        model.requires_grad_(True)
    linear.speed_up_training(model, network.dtype)
