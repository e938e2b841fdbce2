"""Write a trained network as a folder that plain transformers loads."""

from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from tercet.engine.classifiers import Classifier, read_classifier
from tercet.engine.models import read_weights
from tercet.engine.networks import Network, Policy, Scorer
from tercet.engine.renderer import Renderer
from tercet.files import absolute, filling


def _padding_token(renderer: Renderer, vocabulary: int) -> str | None:
    """A control token that never closes a conversation: plain transformers scores the last non-padding one."""
    spare = sorted(token for token in renderer.control_ids - renderer.stop_ids if token < vocabulary)
    if renderer.tokenizer.pad_token_id in spare:
        return renderer.tokenizer.pad_token
    return renderer.tokenizer.convert_ids_to_tokens(spare[-1]) if spare else None


def _merged(network: Network, source: str, adapter: Path) -> Any:
    """The adapter in its source read afresh, since the copy in memory may be rounded to bf16."""
    if not isinstance(network, Classifier):
        return read_weights(str(adapter), torch.float32, scorer=isinstance(network, Scorer))
    model = read_classifier(source, network.labels)
    return peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu").merge_and_unload()


def save(network: Network, source: str, folder: Path) -> None:
    """Write whole fp32 weights, and any adapter beside them. `source` is the model that training began from."""
    with filling(folder) as partial:
        _write(network, source, partial)


def _write(network: Network, source: str, folder: Path) -> None:
    model, tokenizer = network.model, network.tokenizer
    if isinstance(network, Scorer):
        tokenizer.pad_token = _padding_token(network.renderer, model.config.get_text_config().vocab_size)
    if network.adapter is not None:
        config = network.adapter.peft_config["default"]
        config.base_model_name_or_path = absolute(source)
        config.revision = getattr(model.config, "_commit_hash", None)
        network.adapter.save_pretrained(folder / "adapter", save_embedding_layers=False)
        tokenizer.save_pretrained(folder / "adapter")
        model = _merged(network, source, folder / "adapter")
    if isinstance(network, Policy):
        stops, end = sorted(network.renderer.stop_ids), network.renderer.end_id
        model.generation_config = transformers.GenerationConfig(
            bos_token_id=tokenizer.bos_token_id, eos_token_id=stops, pad_token_id=end
        )
    else:
        model.config.reward_offset = network.offset
    if isinstance(network, Scorer):
        model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
