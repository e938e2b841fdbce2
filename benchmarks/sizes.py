"""The memory that each stage of a recipe would plan on, on GPUs that need not be here. It reads configs only.

python benchmarks/sizes.py recipes/eight-gpus.yaml --gpus 8 --gb 80
"""

import argparse

from tercet.engine import hardware, memory
from tercet.engine.configs import load_config
from tercet.engine.estimate import Job, Plan, Shape
from tercet.recipe import read_recipe
from tercet.settings import RunSettings

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("--model")
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--gb", type=float, default=80)
    flags = parser.parse_args()
    recipe = read_recipe(RunSettings(recipe=flags.recipe, model=flags.model))
    shape, first = Shape.of(load_config(recipe.sft.model)), recipe.rounds[0]
    print(shape)
    for name, stage in {"sft": recipe.sft, "reward_model": first.reward_model, "ppo": first.ppo}.items():
        others = ([shape], not stage.lora_rank) if name == "ppo" else ([], False)
        how = stage.lora_rank, stage.load_in_4bit, 2, hardware.gpu_batch_tokens(flags.gb * 1e9), flags.gpus, True
        asked = Plan(stage.activation_checkpointing, stage.shard, stage.by_layer)
        print(name, memory.choose(Job([shape], *others, *how), asked, flags.gb))
