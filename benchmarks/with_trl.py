"""One job through TRL, or `generate`. Prints its time and peak memory.

As on Tercet's side, the time runs from the first batch to the last update. Activation checkpointing is off.
"""

import json
import sys
import tempfile
import time
from itertools import combinations
from pathlib import Path

import peft
import torch
import transformers
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from work import LONGEST, REPLY_TOKENS, Job

from tercet.engine import hardware
from tercet.engine.folders import read_jsonl


class Clock(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_step_end(self, *_, **__):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self.started


def load(job, loader, name, is_trained=True, **options):
    is_rounded = job.precision == "bf16" and (job.lora_rank or not is_trained)  # trained weights stay fp32
    return loader.from_pretrained(name, dtype=torch.bfloat16 if is_rounded else torch.float32, **options)


def lora(job, task):
    sizes = {"r": job.lora_rank, "lora_alpha": 2 * job.lora_rank}
    return peft.LoraConfig(task_type=task, target_modules="all-linear", **sizes) if job.lora_rank else None


def arguments(job, out, rows_per_step):
    return {
        "output_dir": out,
        "bf16": job.precision == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "gradient_checkpointing": False,
        "per_device_train_batch_size": job.options["micro"],
        "gradient_accumulation_steps": max(1, rows_per_step // job.options["micro"]),
        "num_train_epochs": 1,
        "save_strategy": "no",
        "report_to": "none",
    }


def sft(job, rows, tokenizer, out):
    data = Dataset.from_list([{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in rows])
    packed = job.options.get("packed")
    config = trl.SFTConfig(packing=bool(packed), max_length=packed or LONGEST, **arguments(job, out, job.batch_size))
    model = load(job, AutoModelForCausalLM, job.model)
    trainer = trl.SFTTrainer(
        model, config, train_dataset=data, processing_class=tokenizer, peft_config=lora(job, "CAUSAL_LM")
    )
    return trainer


def reward_model(job, rows, tokenizer, out):
    def reply(text):
        return [{"role": "assistant", "content": text}]

    pairs = [
        {"prompt": row["prompt"], "chosen": reply(better), "rejected": reply(worse)}
        for row in rows
        for better, worse in combinations(row["responses"], 2)
    ]
    config = trl.RewardConfig(**arguments(job, out, job.batch_size * len(pairs) // len(rows)))
    model = load(job, AutoModelForSequenceClassification, job.model, num_labels=1)
    return trl.RewardTrainer(
        model,
        config,
        train_dataset=Dataset.from_list(pairs),
        processing_class=tokenizer,
        peft_config=lora(job, "SEQ_CLS"),
    )


def prompt_ids(rows, tokenizer):
    turns = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    return [tokenizer.apply_chat_template(one, add_generation_prompt=True)["input_ids"] for one in turns]


def ppo(job, rows, tokenizer, out):
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer.padding_side = "left"
    tokenizer.pad_token = (
        tokenizer.unk_token
    )  # TRL finds a reply's end by the pad token, so it must not be the stop token
    critic = load(job, AutoModelForSequenceClassification, job.reward_model)
    if job.lora_rank:
        peft.inject_adapter_in_model(lora(job, None), critic.base_model)
        for weight in critic.parameters():
            if weight.requires_grad and weight is not critic.score.weight:
                weight.data = weight.data.float()  # as peft holds the policy's adapter
    config = PPOConfig(
        total_episodes=job.batch_size,
        local_rollout_forward_batch_size=job.options["rollout"],
        response_length=REPLY_TOKENS,
        stop_token="eos",
        temperature=1.0,
        num_ppo_epochs=1,
        num_mini_batches=2,
        num_sample_generations=0,
        **arguments(job, out, job.batch_size),
    )
    data = Dataset.from_dict({"input_ids": prompt_ids(rows, tokenizer)})
    return PPOTrainer(
        args=config,
        processing_class=tokenizer,
        model=load(job, AutoModelForCausalLM, job.model),
        ref_model=None,
        reward_model=load(job, AutoModelForSequenceClassification, job.reward_model, is_trained=False),
        value_model=critic,
        train_dataset=data,
        eval_dataset=data,
        peft_config=lora(job, "CAUSAL_LM"),
    )


def sample(job, rows, tokenizer):
    model = load(job, AutoModelForCausalLM, job.model, is_trained=False).to(hardware.device())
    prompts, size, tokens = prompt_ids(rows, tokenizer), job.options["micro"], 0
    started = time.perf_counter()
    for start in range(0, len(prompts), size):
        batch = tokenizer.pad({"input_ids": prompts[start : start + size]}, padding_side="left", return_tensors="pt")
        limits = {"min_new_tokens": REPLY_TOKENS, "max_new_tokens": REPLY_TOKENS}
        output = model.generate(**batch.to(model.device), do_sample=True, top_k=0, top_p=1.0, **limits).cpu()
        tokens += output.numel() - batch["input_ids"].numel()
    return {"seconds": time.perf_counter() - started, "tokens": tokens}


def train(job, rows, tokenizer):
    with tempfile.TemporaryDirectory() as out:
        trainer = {"sft": sft, "reward_model": reward_model, "ppo": ppo}[job.stage](job, rows, tokenizer, out)
        trainer.add_callback(clock := Clock())
        trainer.train()
    trained = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
    return {"seconds": clock.seconds, "trained": trained, "trl": trl.__version__}


if __name__ == "__main__":
    job = Job(**json.loads(sys.argv[1]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)
    result = (sample if job.stage == "sampling" else train)(job, read_jsonl(Path(job.rows)), tokenizer)
    print("\n" + json.dumps(result | {"memory_gb": hardware.peak_memory_gb()}))
