"""The model card. It is meant for strangers, so of a local path it shows only the last name."""

import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from tercet.data import starter
from tercet.engine.folders import round_folders
from tercet.engine.identity import INCIDENTAL, INPUTS
from tercet.evaluation.report import describe
from tercet.evaluation.tables import with_interval
from tercet.exporting.lineage import Stage
from tercet.files import read_json

LIMITS = """\
- A reward that rose in training does not show that replies got better: that reward is what PPO optimised.
- The model can state false things with confidence, and has had no safety training beyond what its data holds.
- The licences of the base model and of the data apply to it."""


def is_hub_id(location: str) -> bool:
    name = location.partition("?")[0]
    return bool(re.fullmatch(r"\w[\w.-]*/[\w-][\w.-]*", name)) and not Path(name).parent.exists()


def public(location: str) -> str:
    return location if is_hub_id(location) else Path(location).name


def _code(value: Any) -> str:
    return "`" + re.sub(r"[`|\n]", " ", ", ".join(map(str, value)) if isinstance(value, list) else str(value)) + "`"


def _table(heading: str, rows: dict[str, str]) -> str:
    return "\n".join(
        [f"| {heading} | Value |", "|---|---|", *(f"| {name} | {value} |" for name, value in rows.items())]
    )


def _stage(stage: Stage) -> str:
    given = {
        name: value for name, value in stage.settings.items() if name not in INCIDENTAL and value not in (None, [])
    }
    for name in given.keys() & {*INPUTS}:
        given[name] = list(map(public, [given[name]] if isinstance(given[name], str) else given[name]))
    figures = {
        public(name): with_interval(value, stage.summary.get(f"{name}_interval"))
        for name, value in stage.summary.items()
        if name.startswith(("held_out", "stop_rate")) and isinstance(value, int | float)
    }
    rows = stage.summary["rows"]
    text = f"### {stage.name}\n\n{stage.summary['steps']} steps on {_code(given.pop('data'))}: "
    text += f"{rows['kept']} of {rows['read']} rows were usable, and {rows['held_out']} records were held out."
    if {*starter.NAMES} & {*stage.settings["data"]}:
        text += " The starter set is model-written, and in the starter recipe a script ranks the replies."
    parts = [text, _table("Held-out figure", figures) if figures else "Nothing was measured on held-out data."]
    warnings = (re.sub(r"\S*[/\\](?=\S)", "", warning) for warning in stage.summary.get("warnings", []))
    parts += [f"**Warning:** {warning}." for warning in warnings]
    settings = _table("Setting", {name: _code(value) for name, value in given.items()})
    return "\n\n".join([*parts, f"<details><summary>Settings</summary>\n\n{settings}\n\n</details>"])


def _results(model: Path) -> str:
    """A run's evaluation, if this is the model that it ended with."""
    for run in model.resolve().parents[:2]:
        if (run / "run.json").is_file() and (run / "summary.json").is_file():
            summary = read_json(run / "summary.json")
            if round_folders(run)[: len(summary.get("rounds", [1]))][-1] / "ppo" == model.resolve():
                return f"On held-out prompts; this model is the one called PPO.\n\n```\n{describe(summary)}\n```"
    return "Only the held-out figures under each stage were recorded. `tercet evaluate` compares models."


def card(name: str, chain: list[Stage], adapter_base: str | None) -> str:
    base = chain[0].source
    datasets = sorted({one.partition("?")[0] for stage in chain for one in stage.settings["data"] if is_hub_id(one)})
    data = ModelCardData(
        base_model=base if is_hub_id(base) else None,
        datasets=datasets or None,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["tercet", *dict.fromkeys(stage.name.lower() for stage in chain)],
    )
    about = f"{_code(public(base))}, trained with Tercet: {', then '.join(stage.name for stage in chain)}. "
    about += "It loads with `AutoModelForCausalLM`, and expects its own chat template."
    if adapter_base:
        about += f" `adapter/` holds the same training as a peft adapter on {_code(public(adapter_base))}."
    parts = [f"---\n{data.to_yaml()}\n---", f"# {name}", about, "## Results", _results(chain[-1].folder)]
    return "\n\n".join([*parts, "## Data and settings", *map(_stage, chain), "## Limits", LIMITS]) + "\n"
