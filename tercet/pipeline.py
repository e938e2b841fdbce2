"""A whole run: SFT, rankings, the reward model, PPO, then each model on held-out prompts."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tercet import ppo, reward_model, sft
from tercet.data.loading import load
from tercet.engine import hardware
from tercet.engine.folders import FORMAT_VERSION, Folder, absolute, check_is_ours, read_jsonl, write_json, write_jsonl
from tercet.engine.models import load_renderer
from tercet.engine.replies import load_prompts
from tercet.engine.rewards import load_reward
from tercet.engine.texts import load_texts
from tercet.evaluation import following
from tercet.messages import UserError, quiet, say
from tercet.ppo.training import load_objective
from tercet.recipe import Recipe, rankings_file, read_recipe
from tercet.reward_model.labeller import label, require_checks
from tercet.reward_model.training import Ranking
from tercet.settings import PPOSettings, RunSettings, SampleSettings


def _check_later_inputs(recipe: Recipe) -> None:
    """Read what the later steps will need, so that a mistake there costs seconds and not an SFT run."""
    base, ranked = recipe.sft.model, recipe.reward_model
    prompted: list[SampleSettings | PPOSettings | None] = [recipe.rankings, recipe.ppo, recipe.evaluation]
    for settings in filter(None, prompted):
        prompts, _ = load_prompts(settings, load_renderer(base, settings.max_length), settings.max_new_tokens)
        if settings is recipe.rankings:
            require_checks(prompt.record for prompt in prompts)
        if settings is recipe.ppo and not recipe.evaluation and not prompts.split(recipe.ppo.eval_fraction)[1]:
            raise UserError("no prompt is held out: add an evaluation section, or raise ppo.eval_fraction")
    renderer = load_renderer(base if ranked.model == recipe.sft.out else ranked.model, ranked.max_length)
    if recipe.rankings is None:
        load(ranked, "comparisons", lambda record: Ranking.of(record, renderer))
    choosers = [step.reward for step in (recipe.rankings, recipe.evaluation) if step and step.reward]
    for name in {*recipe.ppo.reward, *choosers} - {ranked.out}:
        load_reward(name, recipe.ppo.precision)
    load_objective(recipe.ppo.loss)
    if recipe.ppo.ptx_data:
        load_texts(recipe.ppo.ptx_data, load_renderer(base), limit=1000)
    if recipe.ppo.reference:
        load_renderer(recipe.ppo.reference)


def _rank(settings: SampleSettings, path: Path) -> dict[str, Any]:
    folder = Folder(path.parent, settings)
    if finished := folder.summary():
        return finished
    folder.begin()
    count = write_jsonl(path, (ranking.as_json() for ranking in label(settings)))
    return folder.finish({"rankings": count, "labelled_by": "script"})


def _ppo_held_out(recipe: Recipe, out: Path) -> SampleSettings:
    """For a recipe with no evaluation data of its own."""
    stage = recipe.ppo
    with quiet():
        prompts, _ = load_prompts(stage, load_renderer(stage.model, stage.max_length), stage.max_new_tokens)
    path = out / "held_out.jsonl"
    write_jsonl(path, (prompt.record.as_json() for prompt in prompts.split(stage.eval_fraction)[1]))
    return SampleSettings(
        model=recipe.sft.model,
        data=[str(path)],
        temperature=0,
        max_new_tokens=stage.max_new_tokens,
        precision=stage.precision,
    )


def _evaluate(settings: SampleSettings, out: Path) -> list[following.Judged]:
    folder = Folder(out, settings)
    if not folder.summary():
        folder.begin()
        rows = following.judged_replies(settings, f"evaluating {out.name}")
        write_jsonl(out / "replies.jsonl", rows)
        folder.finish(following.summarise(rows))
    return read_jsonl(out / "replies.jsonl")


def run(settings: RunSettings) -> dict[str, Any]:
    """Run the steps that are not yet finished in `settings.out`, and return the run's summary."""
    recipe, out = read_recipe(settings), Path(settings.out)
    check_is_ours(out, "run.json")
    if hardware.processes().num_processes > 1:
        raise UserError("'tercet run' uses one process; launch the stages one by one to use several")
    with quiet():
        _check_later_inputs(recipe)
    Folder(recipe.sft.out, recipe.sft)  # refuses a changed recipe before anything is written
    out.mkdir(parents=True, exist_ok=True)
    write_json(out / "run.json", {"format_version": FORMAT_VERSION, "base": absolute(recipe.sft.model)})

    def step(name: str, work: Callable[..., Any], *arguments: Any) -> Any:
        say(f"\n== {name}")
        result = work(*arguments)
        hardware.release_memory()
        return result

    stages = {"sft": step("Supervised fine-tuning", sft.train, recipe.sft)}
    if recipe.rankings:
        stages["rankings"] = step("Ranking samples", _rank, recipe.rankings, rankings_file(settings.out))
    stages["reward_model"] = step("Reward model", reward_model.train, recipe.reward_model)
    stages["ppo"] = step("PPO", ppo.train, recipe.ppo)

    evaluation = recipe.evaluation or _ppo_held_out(recipe, out)
    models = {"base": recipe.sft.model, "sft": recipe.sft.out, "ppo": recipe.ppo.out}
    replies = {
        name: step(f"Evaluating {name}", _evaluate, replace(evaluation, model=model), out / "evaluation" / name)
        for name, model in models.items()
    }
    summary = {
        "format_version": FORMAT_VERSION,
        "stages": stages,
        "models": {name: following.summarise(rows) for name, rows in replies.items()},
        "ppo_against_sft": following.changes(replies["sft"], replies["ppo"]),
    }
    write_json(out / "summary.json", summary)
    return summary
