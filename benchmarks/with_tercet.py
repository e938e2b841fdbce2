"""One job through Tercet's public functions. Prints its time and peak memory."""

import json
import sys
import tempfile
import time
from pathlib import Path

from work import REPLY_TOKENS, Job

from tercet import ppo, reward_model, sft
from tercet.engine import hardware
from tercet.engine.folders import read_jsonl
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.sampler import Request, Sampler
from tercet.settings import PPOSettings, RewardModelSettings, SFTSettings


def train(job, out):
    values = {"model": job.model, "data": job.rows, "out": out, "eval_fraction": 0, "batch_size": job.batch_size}
    values |= {"precision": job.precision, "lora_rank": job.lora_rank, **job.options}
    if job.stage == "ppo":
        summary = ppo.train(PPOSettings(reward=job.reward_model, max_steps=1, max_new_tokens=REPLY_TOKENS, **values))
    elif job.stage == "sft":
        summary = sft.train(SFTSettings(**values))
    else:
        summary = reward_model.train(RewardModelSettings(**values))
    return {"seconds": summary["train_seconds"], "tokens": summary["tokens"]}


def sample(job):
    renderer = load_renderer(job.model)
    policy = load_policy(job.model, renderer, job.precision)
    renderer.stop_ids = set()  # so that both sides write the same number of tokens
    prompts = [renderer.prompt_ids([{"role": "user", "content": row["prompt"]}]) for row in read_jsonl(Path(job.rows))]
    started = time.perf_counter()
    done = list(Sampler(policy).complete(Request(ids, REPLY_TOKENS, seed=n) for n, ids in enumerate(prompts)))
    return {"seconds": time.perf_counter() - started, "tokens": sum(len(request.tokens) for request in done)}


if __name__ == "__main__":
    job = Job(**json.loads(sys.argv[1]))
    with tempfile.TemporaryDirectory() as out:
        result = sample(job) if job.stage == "sampling" else train(job, out)
    print(json.dumps(result | {"memory_gb": hardware.peak_memory_gb()}))
