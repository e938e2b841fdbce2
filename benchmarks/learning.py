"""PPO on the starter set: how long Tercet and TRL take to reach the same held-out `followed`.

python benchmarks/learning.py runs/starter

Both start from that run's SFT model, and take its reward model and its PPO settings.
"""

import argparse
import math
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from job import Job, watch
from work import write_rows

from tercet.engine.models import load_renderer
from tercet.engine.replies import load_prompts
from tercet.evaluation import following
from tercet.messages import quiet
from tercet.recipe import read_recipe
from tercet.settings import RunSettings

# TRL reads the reward model in mid-reply, for an unfinished reply's score and for its critic's first values. Those
# run about 5 too high, and with Tercet's penalty and lambda, TRL's policy learns not to stop.
FOR_TRL = {"missing_eos_penalty": 10.0, "lam": 1.0}


def judge(model, recipe):
    with quiet():
        return following.summarise(following.judged_replies(replace(recipe.evaluation, model=model), "judging"))


def curve(side, job, recipe, old_trl, enough=1.0, seconds=math.inf):
    """The figures of each snapshot, until `followed` is enough or the time is up."""
    points = []
    with closing(watch(side, job, old_trl)) as reports:
        for report in (report for report in reports if "step" in report):
            points.append(report | judge(job.snapshot, recipe))
            shown = {name: round(points[-1][name], 3) for name in ("step", "seconds", "followed", "correct", "tokens")}
            print(side, shown, file=sys.stderr, flush=True)
            if points[-1]["followed"] >= enough or report["seconds"] > seconds:
                break
    return points


def reached(points, level):
    """The first snapshot from which `followed` stays at the level, so that one lucky snapshot does not count."""
    staying = list(takewhile(lambda point: point["followed"] >= level, reversed(points)))
    return staying[-1] if staying else None


def line(label, level, ours, theirs):
    own, peer = reached(ours, level), reached(theirs, level)
    if not own:
        return f"| {level:.3f}, {label} | - | not reached | - |"
    cell = "{seconds:.0f} s, step {step}, correct {correct:.2f}".format
    ratio = f"{(peer or theirs[-1])['seconds'] / own['seconds']:.1f}"
    if not peer:
        return f"| {level:.3f}, {label} | not in {theirs[-1]['seconds']:.0f} s | {cell(**own)} | over {ratio} |"
    return f"| {level:.3f}, {label} | {cell(**peer)} | {cell(**own)} | {ratio} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", help="a folder that `tercet run` wrote")
    parser.add_argument("--recipe", help="the recipe of that run, if not the starter")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="bf16")
    parser.add_argument("--micro", type=int, default=4, help="TRL's micro-batch")
    parser.add_argument("--rollout", type=int, default=16, help="TRL's batch in a rollout")
    parser.add_argument("--patience", type=float, default=5.2, help="end TRL's run at so many times Tercet's time")
    parser.add_argument("--old-trl", default=".venv/trl-1.12", help="a folder that holds trl 1.12.0")
    flags = parser.parse_args()
    recipe = read_recipe(RunSettings(recipe=flags.recipe, out=flags.run, precision=flags.precision))
    ppo, renderer = recipe.ppo, load_renderer(recipe.ppo.model)
    start = judge(ppo.model, recipe)
    with tempfile.TemporaryDirectory() as folder:
        rows, snapshot = Path(folder, "rows.jsonl"), Path(folder, "snapshot")
        prompts, _ = load_prompts(ppo, renderer, ppo.max_new_tokens)
        write_rows(rows, [prompt.record for prompt in prompts], renderer)
        renderer.tokenizer.save_pretrained(snapshot)
        job = Job("ppo", ppo.model, ppo.reward[0], str(rows), flags.precision, ppo.lora_rank, ppo.batch_size)
        job = replace(job, steps=ppo.max_steps, reply_tokens=ppo.max_new_tokens, learning_rate=ppo.learning_rate)
        job.snapshot = str(snapshot)
        ours = curve("tercet", job, recipe, None)
        job.options = {"micro": flags.micro, "rollout": flags.rollout, "config": FOR_TRL}
        theirs = curve("trl", job, recipe, flags.old_trl, ours[-1]["followed"], flags.patience * ours[-1]["seconds"])
    print("The SFT model: followed {followed:.3f}, correct {correct:.2f}\n".format(**start))
    print("| Followed | TRL | Tercet | Ratio |\n|---|---|---|---|")
    print(line("5 points above SFT", start["followed"] + 0.05, ours, theirs))
    print(line("where TRL ends", theirs[-1]["followed"], ours, theirs))
    print(line("where Tercet ends", ours[-1]["followed"], ours, theirs))


if __name__ == "__main__":
    main()
