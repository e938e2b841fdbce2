"""The models that --model names, where a run folder stands for the models in it."""

from pathlib import Path

from tercet.engine.folders import round_folders
from tercet.files import read_json
from tercet.settings import STARTER_RUN

PUBLIC_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _finished(run: str, stage: str) -> str | None:
    """The stage's folder, from the last finished round."""
    folders = [folder / stage for folder in (Path(run), *round_folders(Path(run)))]
    finished = [str(folder) for folder in folders if (folder / "summary.json").is_file()]
    return finished[-1] if finished and Path(run, "run.json").is_file() else None


def default_models() -> list[str]:
    return [STARTER_RUN if _finished(STARTER_RUN, "sft") else PUBLIC_MODEL]


def model_choices(names: list[str]) -> dict[str, str]:
    """Label to location. A run folder gives its PPO, SFT and base models, in that order."""
    choices: dict[str, str] = {}
    for name in names:
        if Path(name, "run.json").is_file():
            prefix = f"{name}: " if len(names) > 1 else ""
            choices |= {prefix + stage.upper(): model for stage in ("ppo", "sft") if (model := _finished(name, stage))}
            choices[f"{prefix}base"] = read_json(Path(name, "run.json"))["base"]
        else:
            choices[name] = name
    return choices


def reward_model_of(names: list[str]) -> str | None:
    """The reward model of the first run folder that has one."""
    return next(filter(None, (_finished(name, "reward_model") for name in names)), None)
