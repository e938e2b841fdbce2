"""A whole run: SFT, rankings, the reward model, PPO, then each model on held-out prompts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tercet import ppo, reward_model, sft
from tercet.engine import hardware, memory, processes
from tercet.engine.earlier import Earlier
from tercet.engine.folders import Folder, claimed
from tercet.engine.log import check_trackers
from tercet.engine.models import load_renderer
from tercet.engine.replies import load_prompts
from tercet.engine.rewards import load_reward
from tercet.engine.texts import load_texts
from tercet.evaluation import following
from tercet.evaluation.stages import conclude, spread
from tercet.files import absolute, read_jsonl, write_json, write_jsonl
from tercet.formats import FORMAT_VERSION
from tercet.messages import UserError, quiet, say
from tercet.ppo.training import load_objective, plan_memory
from tercet.recipe import Recipe, Round, read_recipe
from tercet.reward_model.judgements import load_judgements
from tercet.reward_model.labeller import label, require_checks
from tercet.reward_model.training import load_reader
from tercet.settings import PPOSettings, RankingSettings, RunSettings, SampleSettings, TrainSettings, seed_list

MOST_EVALUATED = 1000  # of the prompts that PPO held out


def _check_later_inputs(recipe: Recipe, round_: Round) -> None:
    """Read what the later steps will need, so that a mistake there costs seconds and not an SFT run."""
    base, ranked, optimised = recipe.sft.model, round_.reward_model, round_.ppo
    prompted: list[SampleSettings | PPOSettings | None] = [round_.rankings, optimised, recipe.evaluation]
    for settings in filter(None, prompted):
        prompts, _ = load_prompts(settings, load_renderer(base, settings.max_length), settings.max_new_tokens)
        if isinstance(settings, RankingSettings) and settings.labeller == "script":
            require_checks(prompt.record for prompt in prompts)
        if settings is optimised and not recipe.evaluation and not prompts.split(optimised.eval_fraction)[1]:
            raise UserError("no prompt is held out: add an evaluation section, or raise ppo.eval_fraction")
    start = recipe.rounds[0].reward_model.model
    start = base if start == recipe.sft.out else start
    renderer = load_reader(start, ranked.max_length)
    memory.plan(replace(ranked, model=start))
    if round_.rankings is None:
        load_judgements(ranked, renderer)
    choosers = [step.reward for step in (round_.rankings, recipe.evaluation) if step and step.reward]
    weights = dict.fromkeys([*optimised.reward, *choosers], 1.0)
    weights |= zip(optimised.reward, optimised.reward_weights, strict=False)
    plan = plan_memory(optimised, base, [start if name == ranked.out else name for name in optimised.reward])
    for name in sorted(weights.keys() - {ranked.out}):
        load_reward(name, optimised.precision, weights[name], plan.by_layer)
    load_objective(optimised.loss)
    if optimised.ptx_data:
        load_texts(optimised.ptx_data, load_renderer(base), limit=1000)
    if optimised.reference and optimised.reference != recipe.sft.out:
        load_renderer(optimised.reference)


def _rank(settings: RankingSettings, path: Path, port: int | None) -> dict[str, Any]:
    if settings.labeller == "page":
        from tercet.chat_ui.labelling import rank_on_page  # Gradio is slow to import

        count = processes.on_main(lambda: rank_on_page(settings, path.parent, port))
    else:
        rows = [ranking.as_json() | {"format_version": FORMAT_VERSION} for ranking in label(settings)]
        count = processes.on_main(lambda: write_jsonl(path, rows))
    return {"rankings": count, "labelled_by": settings.labeller}


def _ppo_held_out(recipe: Recipe, out: Path) -> SampleSettings:
    """For a recipe with no evaluation data of its own."""
    stage = recipe.rounds[0].ppo
    with quiet():
        prompts, _ = load_prompts(stage, load_renderer(stage.model, stage.max_length), stage.max_new_tokens)
    path = out / "held_out.jsonl"
    held_out = prompts.split(stage.eval_fraction)[1].spread(MOST_EVALUATED)
    processes.on_main(lambda: write_jsonl(path, (prompt.record.as_json() for prompt in held_out)))
    return SampleSettings(
        model=recipe.sft.model,
        data=[str(path)],
        temperature=0,
        max_new_tokens=stage.max_new_tokens,
        precision=stage.precision,
        by_layer=stage.by_layer,
    )


def _evaluate(settings: SampleSettings, out: Path) -> dict[str, Any]:
    rows = following.judged_replies(settings, f"evaluating {out.name}")
    processes.on_main(lambda: write_jsonl(out / "replies.jsonl", rows))
    return following.summarise(rows)


class Steps:
    """Takes a run's steps. What an earlier run made otherwise is moved aside first."""

    def __init__(self, run: RunSettings, rounds: int):
        self.run, self.earlier = run, Earlier(Path(run.out), rounds)

    def train(self, name: str, stage: Callable[[Any], Any], settings: TrainSettings) -> dict[str, Any]:
        self._begin(name, Folder(settings.out, settings))
        return stage(settings)

    def sample(self, name: str, out: Path, settings: SampleSettings, work: Callable[[], Any]) -> dict[str, Any]:
        self._begin(name, folder := Folder(out, settings))
        with folder.claimed() as finished:
            if finished:
                return finished
            processes.on_main(folder.begin)
            return processes.on_main(partial(folder.finish, work()))

    def round(self, round_: Round, which: str) -> dict[str, Any]:
        stages, file = {}, round_.rankings_file
        if rankings := round_.rankings:
            work = partial(_rank, rankings, file, self.run.port)
            stages["rankings"] = self.sample(f"Ranking samples{which}", file.parent, rankings, work)
        stages["reward_model"] = self.train(f"Reward model{which}", reward_model.train, round_.reward_model)
        return stages | {"ppo": self.train(f"PPO{which}", ppo.train, round_.ppo)}

    def _begin(self, name: str, folder: Folder) -> None:
        hardware.release_memory()
        say(f"\n== {name}")
        processes.on_main(lambda: self.earlier.make_way(folder))


def _follow(recipe: Recipe, steps: Steps) -> dict[str, Any]:
    """Train and evaluate. `stages` and `models.ppo` are those of the last round."""
    out = Path(steps.run.out)
    stages = {"sft": steps.train("Supervised fine-tuning", sft.train, recipe.sft)}
    for number, round_ in enumerate(recipe.rounds, 1):
        stages |= steps.round(round_, f", round {number}" * (len(recipe.rounds) > 1))
    evaluation = recipe.evaluation or _ppo_held_out(recipe, out)

    def evaluated(name: str, model: str, parent: Path) -> list[following.Judged]:
        settings, folder = replace(evaluation, model=model), parent / "evaluation" / name
        steps.sample(f"Evaluating {name}", folder, settings, partial(_evaluate, settings, folder))
        return read_jsonl(folder / "replies.jsonl")

    replies = {"base": evaluated("base", recipe.sft.model, out)}
    replies["sft"] = evaluated("sft", recipe.sft.out, Path(recipe.sft.out).parent)
    rounds = [evaluated("ppo", round_.ppo.out, round_.out) for round_ in recipe.rounds]
    return {
        "format_version": FORMAT_VERSION,
        "stages": stages,
        "models": {name: following.summarise(rows) for name, rows in (replies | {"ppo": rounds[-1]}).items()},
        "rounds": list(map(following.summarise, rounds)),
        "ppo_against_sft": following.changes(replies["sft"], rounds[-1]),
    }


def _headlines(summary: dict[str, Any]) -> dict[str, Any]:
    rates = ("followed", "correct", "stopped", "tokens")
    figures = {f"{name} {rate}": summary["models"][name][rate] for name in ("sft", "ppo") for rate in rates}
    figures |= {f"ppo less sft, {rate}": change["change"] for rate, change in summary["ppo_against_sft"].items()}
    stages = summary["stages"]
    return figures | {"reward model accuracy": stages["reward_model"]["accuracy"], "kl": stages["ppo"]["held_out_kl"]}


def run(settings: RunSettings) -> dict[str, Any]:
    """Run the steps that are not yet finished in `settings.out`, and return the run's summary."""
    recipe, out = read_recipe(settings), Path(settings.out)
    check_trackers(recipe.sft.track)
    with claimed(out, "run.json"):
        with quiet():
            for round_ in recipe.rounds[:2]:  # the later ones are alike
                _check_later_inputs(recipe, round_)
            if Path(recipe.sft.out).exists() and Folder(recipe.sft.out, recipe.sft).changes():
                sft.training.load_demonstrations(recipe.sft)  # a mistake should not move a finished model aside
        steps, marker = Steps(settings, len(recipe.rounds)), {"format_version": FORMAT_VERSION}
        processes.on_main(lambda: steps.earlier.make_way(Folder(recipe.sft.out, recipe.sft)))
        processes.on_main(lambda: write_json(out / "run.json", marker | {"base": absolute(recipe.sft.model)}))
        summary = _follow(recipe, steps)
        if seeds := seed_list(settings.seeds, own := recipe.rounds[0].ppo.seed):
            runs = [summary if seed == own else _follow(read_recipe(settings, seed), steps) for seed in seeds]
            figures = list(map(_headlines, runs))
            summary |= {"seeds": seeds, "spread": spread(figures), "runs": figures}
        processes.on_main(lambda: conclude(out, summary))
    return summary
