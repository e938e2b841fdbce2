"""The stages that a model went through, and their adapters as one."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from tercet.engine.identity import was_trained_from
from tercet.files import read_json, write_json


@dataclass
class Stage:
    folder: Path
    settings: dict[str, Any]
    summary: dict[str, Any]
    adapter: dict[str, Any] | None  # its config

    @property
    def source(self) -> str:
        return self.adapter["base_model_name_or_path"] if self.adapter else self.settings["model"]

    @property
    def name(self) -> str:
        return "PPO" if "reward" in self.settings else "DPO" if "beta" in self.settings else "SFT"


def stages(model: str) -> list[Stage]:
    """Oldest first, as far back as their folders are still there unchanged."""
    found: list[Stage] = []
    while (folder := Path(model)).joinpath("summary.json").is_file() and (folder / "settings.json").is_file():
        if found and not was_trained_from(found[0].folder, model):
            break
        config = folder / "adapter" / "adapter_config.json"
        adapter = read_json(config) if config.is_file() else None
        settings, summary = read_json(folder / "settings.json")["settings"], read_json(folder / "summary.json")
        found.insert(0, Stage(folder, settings, summary, adapter))
        model = found[0].source
    return found


def adapted(chain: list[Stage]) -> list[Stage]:
    """The last stages, back to one that trained all weights."""
    return chain[max((index + 1 for index, stage in enumerate(chain) if not stage.adapter), default=0) :]


def write_adapter(chain: list[Stage], folder: Path) -> None:
    """One adapter on the first stage's source. B1·A1 + B2·A2 is [B1 B2]·[A1; A2], so the ranks add up."""
    parts: dict[str, list[torch.Tensor]] = defaultdict(list)
    configs = [stage.adapter or {} for stage in chain]
    for stage, config in zip(chain, configs, strict=True):
        for name, weight in load_file(stage.folder / "adapter" / "adapter_model.safetensors").items():
            parts[name].append(weight * (config["lora_alpha"] / config["r"]) if "lora_B" in name else weight)
    weights = {
        name: torch.cat(of, dim=int("lora_B" in name)) if "lora_" in name else of[-1] for name, of in parts.items()
    }
    rank = sum(config["r"] for config in configs)
    tokens = next(filter(None, (config.get("trainable_token_indices") for config in reversed(configs))), None)
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    joined = {"r": rank, "lora_alpha": rank, "trainable_token_indices": tokens}
    write_json(folder / "adapter_config.json", configs[0] | joined)
