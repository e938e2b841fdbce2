"""The models that the page offers."""

from pathlib import Path

from tercet.engine.folders import read_json
from tercet.settings import STARTER_RUN

PUBLIC_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _models_of_run(run: Path) -> dict[str, str]:
    finished = {name.upper(): str(run / name) for name in ("ppo", "sft") if (run / name / "summary.json").is_file()}
    return finished | {"base": read_json(run / "run.json")["base"]}


def model_choices(names: list[str]) -> dict[str, str]:
    """Label to location, the first choice first. A run folder stands for its PPO, SFT and base models."""
    if not names:
        names = [STARTER_RUN if Path(STARTER_RUN, "sft", "summary.json").is_file() else PUBLIC_MODEL]
    choices: dict[str, str] = {}
    for name in names:
        if Path(name, "run.json").is_file():
            prefix = f"{name}: " if len(names) > 1 else ""
            choices |= {prefix + label: model for label, model in _models_of_run(Path(name)).items()}
        else:
            choices[name] = name
    return choices
