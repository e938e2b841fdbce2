"""One job through Tercet's public functions."""

import json
import sys
from pathlib import Path

import torch
from job import Clock, Job

from tercet import ppo, reward_model, sft
from tercet.engine import hardware, saving
from tercet.engine.loop import Trainer
from tercet.engine.models import load_policy, load_renderer, load_scorer
from tercet.engine.packing import Group
from tercet.engine.sampler import Request, Sampler
from tercet.files import read_jsonl
from tercet.settings import PPOSettings, RewardModelSettings, SFTSettings


def time_the_loop(clock):
    untimed = Trainer.run

    def run(trainer, name, take_step, shown):
        def timed(step):
            metrics = take_step(step)
            clock.tick(lambda folder: trainer.network.adapter.save_pretrained(folder))
            return metrics

        clock.start()
        untimed(trainer, name, timed, shown)

    Trainer.run = run


def train(job, clock, out):
    time_the_loop(clock)
    if torch.cuda.is_available():  # saving is off the clock, and takes none of the GPU's memory
        saving.save = lambda *_: None
    if job.card_gb:
        hardware.micro_batch_tokens = lambda _: hardware.gpu_batch_tokens(job.card_gb * 1e9)
    values = {"model": job.model, "data": job.rows, "out": out, "eval_fraction": 0, "batch_size": job.batch_size}
    values |= {"precision": job.precision, "lora_rank": job.lora_rank, "learning_rate": job.learning_rate}
    values |= {"max_length": 4096, **job.options}
    if job.stage == "sft":
        return sft.train(SFTSettings(**values))
    if job.stage == "reward_model":
        return reward_model.train(RewardModelSettings(**values))
    values |= {"reward": job.reward_model, "max_steps": job.steps, "max_new_tokens": job.reply_tokens}
    values["keep_going"] = True  # both sides take every step
    return ppo.train(PPOSettings(**values))


def sample(job, clock, _):
    renderer = load_renderer(job.model)
    policy = load_policy(job.model, renderer, job.precision)
    renderer.stop_ids = set()  # so that both sides write the same number of tokens
    requests = [Request(row["prompt"], job.reply_tokens, seed=n) for n, row in enumerate(read_jsonl(job.token_ids))]
    clock.start()
    tokens = sum(len(request.tokens) for request in Sampler(policy).complete(requests))
    clock.tick()
    return {"tokens": tokens}


def score(job, clock, _):
    scorer = load_scorer(job.reward_model, load_renderer(job.reward_model), job.precision)
    groups = [Group(row["prompt"], row["replies"]) for row in read_jsonl(job.token_ids)]
    clock.start()
    scorer.infer(groups)
    clock.tick()
    return {"tokens": sum(group.tokens for group in groups)}


if __name__ == "__main__":
    job = Job(**json.loads(sys.argv[1]))
    clock = Clock(job)
    summary = {"sampling": sample, "scoring": score}.get(job.stage, train)(job, clock, Path(sys.argv[2]))
    figures = {name: summary.get(name) for name in ("tokens", "estimated_memory_gb")}
    clock.report(**figures, memory_gb=hardware.peak_memory_gb())
