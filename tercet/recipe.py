"""A recipe: the settings of every step of a run, read from YAML and checked before any of them starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from tercet.messages import UserError
from tercet.settings import (
    PPOSettings,
    RankingSettings,
    RewardModelSettings,
    RunSettings,
    SampleSettings,
    SFTSettings,
    Stage,
    build,
    named_values,
    read_yaml,
)

STARTER = Path(__file__).with_name("starter.yaml")
# For every step that has them.
SHARED: tuple[str, ...] = (
    "seed",
    "precision",
    "lora_rank",
    "max_length",
    "max_steps",
    "limit",
    "max_dropped",
    "save_every",
)
SHARED += ("activation_checkpointing", "shard", "by_layer", "load_in_4bit", "memory_gb", "track")
SECTIONS = ("sft", "rankings", "reward_model", "ppo", "evaluation")


@dataclass
class Round:
    out: Path
    rankings: RankingSettings | None  # None where the reward model has its own data
    reward_model: RewardModelSettings
    ppo: PPOSettings

    @property
    def rankings_file(self) -> Path:
        return Path(self.reward_model.data[0])


@dataclass
class Recipe:
    sft: SFTSettings
    rounds: list[Round]
    evaluation: SampleSettings | None  # of the base model; None to use the prompts that PPO holds out


def read_recipe(run: RunSettings, repeat_seed: int | None = None) -> Recipe:
    """A flag beats a section's own setting, which beats one at the top of the recipe.

    With `repeat_seed`, the steps from `run.repeat` on take that seed and folders of their own.
    """
    path = run.recipe or STARTER
    recipe = read_yaml(path)
    if unknown := sorted(recipe.keys() - {"model", "rounds", "later_rounds", *SHARED, *SECTIONS}):
        raise UserError(f"{path}: {unknown[0]} is not a known name; the sections are {', '.join(SECTIONS)}")
    if (base := run.model or recipe.get("model")) is None:
        raise UserError(f"{path}: model is required")
    count = run.rounds or build(RunSettings, {"rounds": recipe.get("rounds")}, where=f"{path}: ").rounds or 1
    if count > 1 and "rankings" not in recipe:
        raise UserError(f"{path}: further rounds need a rankings section, which ranks each new policy's samples")
    changes = named_values(recipe.get("later_rounds") or {}, f"{path}: later_rounds")
    if unknown := sorted(changes.keys() - {"rankings", "reward_model", "ppo"}):
        raise UserError(f"{path}: later_rounds.{unknown[0]} is no step of a round")

    def is_repeated(name: str, number: int) -> bool:
        later = get_args(Stage)[get_args(Stage).index(run.repeat) :]
        return repeat_seed is not None and (number > 1 or name in later)

    def place(name: str, number: int = 1) -> str:
        root = Path(run.out, f"seed-{repeat_seed}") if is_repeated(name, number) else Path(run.out)
        return str(root / name if number == 1 else root / f"round-{number}" / name)

    def section[Settings](
        name: str, kind: type[Settings], defaults: dict[str, Any], number: int = 1, **fixed: Any
    ) -> Settings:
        own = named_values(recipe.get(name) or {}, f"{path}: {name}")
        if number > 1:
            own |= named_values(changes.get(name) or {}, f"{path}: later_rounds.{name}")
        if clash := sorted(own.keys() & {*fixed, "seeds"}):
            raise UserError(f"{path}: {name}.{clash[0]} is set by the run itself")
        shared = [key for key in SHARED if key in kind.__pydantic_fields__]  # type: ignore[attr-defined]
        top = {key: recipe[key] for key in shared if key in recipe}
        flags = {key: getattr(run, key) for key in shared if getattr(run, key, None) not in (None, [])}
        settings: Any = build(kind, defaults | top | own | flags | fixed, where=f"{path}: {name}.")
        seed = settings.seed if repeat_seed is None or not is_repeated(name, number) else repeat_seed
        settings.seed = (seed + 1000 * (number - 1)) % 2**32  # or every round would meet the same prompts
        return settings

    def round_(number: int) -> Round:
        """Its policy and its reward model go on from the round before; the reference stays the SFT model."""
        policy = place("ppo", number - 1) if number > 1 else place("sft")
        out, labelled, rankings = place("reward_model", number), {}, None
        if "rankings" in recipe:
            labelled = {"data": Path(place("rankings", number), "rankings.jsonl")}
            rankings = section("rankings", RankingSettings, {}, number, model=policy, round=number)
        scoring = section("reward_model", RewardModelSettings, {"model": place("sft")}, number, out=out, **labelled)
        optimising = section("ppo", PPOSettings, {"reward": out}, number, model=policy, out=place("ppo", number))
        optimising.reward = [out if name == "reward_model" else name for name in optimising.reward]
        if number > 1:
            scoring.model, optimising.reference = (
                place("reward_model", number - 1),
                optimising.reference or place("sft"),
            )
        return Round(Path(optimising.out).parent, rankings, scoring, optimising)

    return Recipe(
        sft=section("sft", SFTSettings, {}, model=base, out=place("sft")),
        rounds=[round_(number) for number in range(1, count + 1)],
        evaluation=(
            section("evaluation", SampleSettings, {"temperature": 0}, model=base) if "evaluation" in recipe else None
        ),
    )
