"""One job through TRL, or plain transformers where TRL has no part. Activation checkpointing is off."""

import json
import sys
from itertools import combinations

import peft
import torch
import transformers
import trl
from datasets import Dataset
from job import Clock, Job
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tercet.engine import hardware
from tercet.files import read_jsonl


class Timing(transformers.TrainerCallback):
    def __init__(self, clock, trainer):
        self.clock, self.trainer = clock, trainer

    def on_train_begin(self, *_, **__):
        self.clock.start()

    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.clock.tick(lambda folder: self.trainer.policy_model.save_pretrained(folder))


def load(job, loader, name, is_trained=True, **options):
    is_rounded = job.precision == "bf16" and (job.lora_rank or not is_trained)  # trained weights stay fp32
    return loader.from_pretrained(name, dtype=torch.bfloat16 if is_rounded else torch.float32, **options)


def load_tokenizer(job):
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model, padding_side="left")
    # A rare token: TRL finds a reply's end by the pad token, so it must not be the stop token.
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(len(tokenizer) - 2)
    return tokenizer


def lora(job, task):
    sizes = {"r": job.lora_rank, "lora_alpha": 2 * job.lora_rank}
    return peft.LoraConfig(task_type=task, target_modules="all-linear", **sizes) if job.lora_rank else None


def arguments(job, out, rows_per_step):
    micro = min(job.options["micro"], rows_per_step)
    return {
        "output_dir": out,
        "bf16": job.precision == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "per_device_train_batch_size": micro,
        "gradient_accumulation_steps": rows_per_step // micro,
        "learning_rate": job.learning_rate,
        "adam_beta2": 0.95,
        "num_train_epochs": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def sft(job, rows, out):
    def labelled(prompt, replies, untrained):
        labels = [-100 if place in untrained else token for place, token in enumerate(replies[0])]
        return {"input_ids": prompt + replies[0], "labels": [-100] * len(prompt) + labels}

    packed = job.options.get("packed")
    return trl.SFTTrainer(
        load(job, AutoModelForCausalLM, job.model),
        trl.SFTConfig(packing=bool(packed), max_length=packed, **arguments(job, out, job.batch_size)),
        train_dataset=Dataset.from_list([labelled(**row) for row in rows]),
        processing_class=load_tokenizer(job),
        peft_config=lora(job, "CAUSAL_LM"),
    )


def reward_model(job, rows, out):
    pairs = [
        {"chosen_ids": row["prompt"] + better, "rejected_ids": row["prompt"] + worse}
        for row in rows
        for better, worse in combinations(row["replies"], 2)
    ]
    return trl.RewardTrainer(
        load(job, AutoModelForSequenceClassification, job.model, num_labels=1),
        trl.RewardConfig(max_length=None, **arguments(job, out, job.batch_size * len(pairs) // len(rows))),
        train_dataset=Dataset.from_list(pairs),
        processing_class=load_tokenizer(job),
        peft_config=lora(job, "SEQ_CLS"),
    )


def load_critic(job):
    critic = load(job, AutoModelForSequenceClassification, job.reward_model)
    if job.lora_rank:
        peft.inject_adapter_in_model(lora(job, None), critic.base_model)
        for weight in critic.parameters():
            if weight.requires_grad:
                weight.data = weight.data.float()  # as peft holds the policy's adapter
        critic.score.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
    return critic


def ppo(job, rows, out):
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    config = PPOConfig(
        total_episodes=job.batch_size * job.steps,
        local_rollout_forward_batch_size=job.options["rollout"],
        response_length=job.reply_tokens,
        stop_token="eos",
        temperature=1.0,
        num_ppo_epochs=1,
        num_mini_batches=2,
        num_sample_generations=0,
        **job.options.get("config", {}),
        **arguments(job, out, job.batch_size),
    )
    data = Dataset.from_dict({"input_ids": [row["prompt"] for row in rows]})
    trainer = PPOTrainer(
        args=config,
        processing_class=load_tokenizer(job),
        model=load(job, AutoModelForCausalLM, job.model),
        ref_model=None,
        reward_model=load(job, AutoModelForSequenceClassification, job.reward_model, is_trained=False),
        value_model=load_critic(job),
        train_dataset=data,
        eval_dataset=data,
        peft_config=lora(job, "CAUSAL_LM"),
    )
    # Left alone, it accumulates over both minibatches, and so takes one update to Tercet's two.
    trainer.accelerator.gradient_accumulation_steps = max(1, config.gradient_accumulation_steps // 2)
    return trainer


def padded_batches(job, sequences, side):
    """Sorted by length, for the least padding."""
    tokenizer, ordered, size = load_tokenizer(job), sorted(sequences, key=len), job.options["micro"]
    parts = ({"input_ids": ordered[start : start + size]} for start in range(0, len(ordered), size))
    return [tokenizer.pad(part, padding_side=side, return_tensors="pt").to(hardware.device()) for part in parts]


def sample(job, rows, clock, _):
    model = load(job, AutoModelForCausalLM, job.model, is_trained=False).to(hardware.device())
    batches = padded_batches(job, [row["prompt"] for row in rows], "left")
    limits = {"min_new_tokens": job.reply_tokens, "max_new_tokens": job.reply_tokens}
    clock.start()
    for batch in batches:
        model.generate(**batch, do_sample=True, top_k=0, top_p=1.0, **limits).cpu()
    clock.tick()


@torch.inference_mode()
def score(job, rows, clock, _):
    model = load(job, AutoModelForSequenceClassification, job.reward_model, is_trained=False).to(hardware.device())
    model.config.pad_token_id = load_tokenizer(job).pad_token_id
    batches = padded_batches(job, [row["prompt"] + reply for row in rows for reply in row["replies"]], "right")
    clock.start()
    for batch in batches:
        model(**batch, use_cache=False).logits.cpu()
    clock.tick()


def train(job, rows, clock, out):
    trainer = {"sft": sft, "reward_model": reward_model, "ppo": ppo}[job.stage](job, rows, out)
    trainer.add_callback(Timing(clock, trainer))
    trainer.train()


if __name__ == "__main__":
    job = Job(**json.loads(sys.argv[1]))
    clock = Clock(job)
    {"sampling": sample, "scoring": score}.get(job.stage, train)(job, read_jsonl(job.token_ids), clock, sys.argv[2])
    clock.report(trl=trl.__version__, memory_gb=hardware.peak_memory_gb())
