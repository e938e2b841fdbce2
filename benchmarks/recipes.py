"""A few steps of a recipe's stages on one GPU, with a random model of its size: their speed and memory.

python benchmarks/recipes.py recipes/one-gpu.yaml --random 1.7B --gb 24
"""

import argparse
import tempfile
from pathlib import Path

import synthetic
import torch
import yaml
from job import Job, run
from work import save_scorer

from tercet.recipe import read_recipe
from tercet.settings import RunSettings

STEPS = {"sft": 8, "reward_model": 8, "ppo": 2}
KEPT = ["max_length", "activation_checkpointing", "load_in_4bit"]
MEDIANS = {"demonstrations": (200, 600), "rankings": (120, 240), "pairs": (1, 1)}  # means of 1,000, 150 and 300


def jobs(flags, folder):
    model = synthetic.save_model(flags.random, folder / "model")
    scorer = save_scorer(model, folder) if "ppo" in flags.only else ""
    demonstrations, rankings, _ = synthetic.save_rows(flags.random, 1200, folder, MEDIANS)
    recipe = read_recipe(RunSettings(recipe=flags.recipe, model=model))
    stages = {"sft": recipe.sft, "reward_model": recipe.rounds[0].reward_model, "ppo": recipe.rounds[0].ppo}
    for name in flags.only:
        stage, rows = stages[name], demonstrations if name == "sft" else rankings
        options = {key: getattr(stage, key) for key in KEPT} | {"max_steps": STEPS[name], "max_dropped": 0.5}
        job = Job(name, model, scorer, rows, "bf16", stage.lora_rank, stage.batch_size, STEPS[name], card_gb=flags.gb)
        job.reply_tokens, job.options = getattr(stage, "max_new_tokens", 0), options | flags.set
        job.learning_rate = stage.learning_rate
        yield job


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("--random", choices=list(synthetic.SHAPES), required=True)
    parser.add_argument("--only", nargs="+", choices=list(STEPS), default=list(STEPS))
    parser.add_argument("--gb", type=float, help="act as a smaller card, by taking up the rest of this one's memory")
    parser.add_argument("--set", type=yaml.safe_load, default={}, help='other settings, as in "{load_in_4bit: true}"')
    flags = parser.parse_args()
    print("| Stage | Estimate, GB | Peak, GB | Seconds a step, after the first | Tokens a step |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        planned = list(jobs(flags, Path(folder)))
        if flags.gb:
            torch.cuda.empty_cache()
            _taken = torch.empty(torch.cuda.mem_get_info()[0] - int(flags.gb * 1e9), dtype=torch.uint8, device="cuda")
        for job in planned:
            result = run("tercet", job)
            step = (result["seconds"] - result["first_step"]) / (job.steps - 1)
            memory = f"{result['estimated_memory_gb']:.1f} | {result['memory_gb']:.1f}"
            print(f"| {job.stage} | {memory} | {step:.2f} | {result['tokens'] / job.steps:.0f} |", flush=True)


if __name__ == "__main__":
    main()
