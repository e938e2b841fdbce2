"""Tercet and TRL side by side: the same model, rows and trained parameters, each run in a fresh process.

make bench
make bench ARGS="--only sft ppo --precision bf16 --repeats 3"
"""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
import transformers
from job import run
from work import WORK, common_flags, prepare, set_up

from tercet.engine import hardware, linear

COLUMNS = ["Work", "TRL, s", "Tercet, s", "Ratio", "TRL, GB", "Tercet, GB", "Ratio"]
COLUMNS += ["TRL's start-up, s", "Tercet's, s", "Tercet's tokens/s", "Share of the limit, GFLOP/s", "TRL's settings"]


def multiply_limit(dtype):
    """The most FLOP/s that any of torch's kernels reaches on a large product."""
    size = 8192 if torch.cuda.is_available() else 2048
    left, right = torch.randn(2, size, size, device=hardware.device()).to(dtype)
    layer = torch.nn.Linear(size, size, bias=False)
    layer.weight.data = right
    product, seconds = linear.Product([layer], dtype), []
    for multiply in [lambda: left @ right, lambda: product.part(0, left)] * 8:
        started = time.perf_counter()
        multiply()[0, 0].item()  # waits for a GPU
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def operations(job, groups, tokens):
    """The weight multiplies that the job needs, in FLOP, with each prompt and each reply counted once."""
    with torch.device("meta"):
        shape = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(job.model))
    trunk = 2 * shape.base_model.num_parameters(exclude_embeddings=True)  # for one token, forward
    head = 2 * shape.get_output_embeddings().weight.numel()
    update = 2 if job.lora_rank else 3  # in forward passes: frozen weights need no gradient
    prompts = sum(len(group.prompt) for group in groups)
    if job.stage == "sft":
        return update * (trunk * tokens + head * sum(len(group.trained(group.replies[0])) for group in groups))
    if job.stage == "sampling":
        return trunk * (prompts + tokens) + head * tokens
    if job.stage == "ppo":  # sampling, the reference and the update; the reward; and any critic's values and update
        replies = tokens - prompts / job.options.get("samples_per_prompt", 4)
        critic = (1 + update) * ("critic" in job.options)
        return (2 + update) * (trunk * tokens + head * replies) + (1 + critic) * trunk * tokens
    return trunk * tokens * (update if job.stage == "reward_model" else 1)


def spread(values):
    middle = f"{median(values):.1f}"
    return f"{middle} ({min(values):.1f} to {max(values):.1f})" if len(values) > 1 else middle


def compared(name, ours, theirs):
    ratios = [peer[name] / own[name] for peer, own in zip(theirs, ours, strict=True)]
    return [*(f"{median(result[name] for result in runs):.1f}" for runs in (theirs, ours)), spread(ratios)]


def measure(work, precision, folder, flags):
    job, groups = prepare(work, folder, precision, flags)
    ours = [replace(job, options=options) for options in work.ours.values()]
    peers = [replace(job, options=options) for options in (work.on_gpu if torch.cuda.is_available() else work.on_cpu)]
    trials = [(run("trl", peer, flags.old_trl), peer) for peer in (peers if flags.tune else peers[:1])]
    first, peer = min(trials, key=lambda trial: trial[0]["seconds"])
    theirs, results = [first], [[] for _ in ours]
    for repeat in range(flags.repeats):  # in turns, so that a slow spell of the machine falls on both
        theirs += [run("trl", peer, flags.old_trl)] if repeat else []
        for job, runs in zip(ours, results, strict=True):
            runs.append(run("tercet", job))
    limit = multiply_limit(hardware.compute_dtype(precision))
    for label, job, runs in zip(work.ours, ours, results, strict=True):
        seconds, tokens = median(result["seconds"] for result in runs), runs[0]["tokens"]
        yield [
            f"{label}, {precision}",
            *compared("seconds", runs, theirs),
            *compared("memory_gb", runs, theirs),
            *compared("start_up", runs, theirs)[:2],
            f"{tokens / seconds:.0f}",
            f"{operations(job, groups, tokens) / seconds / limit:.0%} of {limit / 1e9:.0f}",
            ", ".join(f"{name} {value}" for name, value in peer.options.items()),
        ]


def main():
    parser = common_flags(__doc__)
    parser.add_argument("--precision", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"])
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--tune", action="store_true", help="try all of TRL's settings, and keep its best")
    parser.add_argument("--old-trl", default=".venv/trl-1.12", help="a folder that holds trl 1.12.0, for PPO")
    flags = parser.parse_args()
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        set_up(flags, Path(folder))
        for name in flags.only:
            for precision in flags.precision:
                for cells in measure(WORK[name], precision, Path(folder), flags):
                    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
