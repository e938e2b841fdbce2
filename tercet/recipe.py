"""A recipe: the settings of every step of a run, read from YAML and checked before any of them starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tercet.messages import UserError
from tercet.settings import (
    PPOSettings,
    RewardModelSettings,
    RunSettings,
    SampleSettings,
    Settings,
    SFTSettings,
    build,
    named_values,
    read_yaml,
)

STARTER = Path(__file__).with_name("starter.yaml")
SHARED = ("seed", "precision", "lora_rank", "max_length", "max_steps", "limit")  # for every step that has them
SECTIONS = ("sft", "rankings", "reward_model", "ppo", "evaluation")


@dataclass
class Recipe:
    sft: SFTSettings
    rankings: SampleSettings | None  # None where the reward model has its own data
    reward_model: RewardModelSettings
    ppo: PPOSettings
    evaluation: SampleSettings | None  # of the base model; None to use the prompts that PPO holds out


def rankings_file(out: str) -> Path:
    return Path(out, "rankings", "rankings.jsonl")


def read_recipe(run: RunSettings) -> Recipe:
    """A flag beats a section's own setting, which beats one at the top of the recipe."""
    path = run.recipe or STARTER
    recipe = read_yaml(path)
    if unknown := sorted(recipe.keys() - {"model", *SHARED, *SECTIONS}):
        raise UserError(f"{path}: {unknown[0]} is not a known name; the sections are {', '.join(SECTIONS)}")
    base = run.model or recipe.get("model")
    sft, reward_model, ppo = (str(Path(run.out, name)) for name in ("sft", "reward_model", "ppo"))

    def section(name: str, kind: type[Settings], defaults: dict[str, Any], **fixed: Any) -> Settings:
        own = named_values(recipe.get(name) or {}, f"{path}: {name}")
        if clash := sorted(own.keys() & fixed.keys()):
            raise UserError(f"{path}: {name}.{clash[0]} is set by the run itself")
        shared = [key for key in SHARED if hasattr(kind, key)]
        top = {key: recipe[key] for key in shared if key in recipe}
        flags = {key: getattr(run, key) for key in shared if getattr(run, key, None) is not None}
        return build(kind, defaults | top | own | flags | fixed, where=f"{path}: {name}.")

    if base is None:
        raise UserError(f"{path}: model is required")
    labelled = {"data": rankings_file(run.out)} if "rankings" in recipe else {}
    optimising = section("ppo", PPOSettings, {"reward": reward_model}, model=sft, out=ppo)
    optimising.reward = [reward_model if name == "reward_model" else name for name in optimising.reward]
    return Recipe(
        sft=section("sft", SFTSettings, {}, model=base, out=sft),
        rankings=section("rankings", SampleSettings, {"samples_per_prompt": 4}, model=sft) if labelled else None,
        reward_model=section("reward_model", RewardModelSettings, {"model": sft}, out=reward_model, **labelled),
        ppo=optimising,
        evaluation=(
            section("evaluation", SampleSettings, {"temperature": 0}, model=base) if "evaluation" in recipe else None
        ),
    )
