"""Tercet and TRL side by side: the same model, rows and trained parameters, each run in a fresh process.

make bench
make bench ARGS="--only sft ppo --precision bf16 --repeats 3"
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from work import WORK, Job, prepare

from tercet.engine import hardware, linear

HERE = Path(__file__).parent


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


def run(script, job, flags):
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    if script == "with_trl.py" and job.stage == "ppo":
        environment["PYTHONPATH"] = str(Path(flags.old_trl).resolve())
    done = subprocess.run(
        [sys.executable, HERE / script, job.as_text()], capture_output=True, text=True, env=environment
    )
    if done.returncode:
        sys.exit(f"{script} failed on {job.as_text()}\n{done.stderr[-3000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    print(script, job.stage, job.precision, job.options, result, file=sys.stderr, flush=True)
    return result


def spread(values, digits=1):
    middle = f"{median(values):.{digits}f}"
    return f"{middle} ({min(values):.{digits}f} to {max(values):.{digits}f})" if len(values) > 1 else middle


def line(label, ours, theirs, share):
    cells = [label]
    for name in ("seconds", "memory_gb"):
        cells += [f"{median(run[name] for run in runs):.1f}" for runs in (theirs, ours)]
        cells.append(spread([peer[name] / own[name] for peer, own in zip(theirs, ours, strict=True)]))
    return f"| {' | '.join([*cells, share])} |"


def measure(name, precision, folder, flags):
    work = WORK[name]
    rows, operations = prepare(name, folder, flags)
    jobs = [
        Job(work.stage, flags.model, str(rows), precision, flags.lora_rank, work.batch_size, options)
        for options in (*work.ours.values(), *work.peers[precision])
    ]
    ours, peers = jobs[: len(work.ours)], jobs[len(work.ours) :]
    # The peer's settings are listed best first, as found on two cores. Other hardware may differ.
    trials = [(run("with_trl.py", job, flags), job) for job in (peers if flags.tune else peers[:1])]
    first, peer = min(trials, key=lambda trial: trial[0]["seconds"])
    theirs, results = [first], [[] for _ in ours]
    for repeat in range(flags.repeats):  # in turns, so that a slow spell of the machine falls on both
        theirs += [run("with_trl.py", peer, flags)] if repeat else []
        for job, runs in zip(ours, results, strict=True):
            runs.append(run("with_tercet.py", job, flags))
    limit = multiply_limit(hardware.compute_dtype(precision))
    for label, runs in zip(work.ours, results, strict=True):
        share = f"{operations / median(run['seconds'] for run in runs) / limit:.0%} of {limit / 1e9:.0f}"
        yield line(f"{label}, {precision}", runs, theirs, share if operations else "-")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=list(WORK), default=list(WORK))
    parser.add_argument("--precision", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"])
    parser.add_argument("--lora-rank", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--tune", action="store_true", help="try all of TRL's settings, and keep its best")
    parser.add_argument("--old-trl", default="build/trl-1.12", help="a folder that holds trl 1.12.0, for PPO")
    parser.add_argument("--dolly", default="databricks/databricks-dolly-15k")
    parser.add_argument("--oasst", default="OpenAssistant/oasst1?lang=en")
    parser.add_argument("--hh", default="Anthropic/hh-rlhf?data_dir=helpful-base&split=test")
    flags = parser.parse_args()
    print("| Work | TRL, s | Tercet, s | Ratio | TRL, GB | Tercet, GB | Ratio | Share of the limit, GFLOP/s |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in flags.only:
            for precision in flags.precision:
                for text in measure(name, precision, Path(folder), flags):
                    print(text, flush=True)


if __name__ == "__main__":
    main()
