"""TRL trains. Tercet reads the data, renders it as for every other stage, and keeps the folder."""

import math
import shutil
import time
import warnings
from itertools import product
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from tercet.data.store import Store
from tercet.engine import faults, hardware, processes, saving
from tercet.engine.adapters import lora_config
from tercet.engine.folders import CHECKPOINTS, Folder
from tercet.engine.log import Log
from tercet.engine.models import load_renderer, read_weights
from tercet.engine.networks import Policy
from tercet.engine.renderer import Renderer
from tercet.evaluation.stages import stage
from tercet.files import read_json, writing
from tercet.messages import UserError, progress
from tercet.reward_model.judgements import Judgement, Ranking, load_judgements
from tercet.settings import DPOSettings

LORA_RATE = 2e-4
MEASURED = 1000  # held-out rankings
PAIRS_AT_ONCE = 8
SAVE_STEPS = 50
LOGGED = {"loss": "loss", "rewards/accuracies": "accuracy", "rewards/margins": "margin", "grad_norm": "gradient_norm"}


def pairs(judgements: Store[Judgement], renderer: Renderer) -> datasets.Dataset:
    rows = []
    for ranking in judgements:
        if not isinstance(ranking, Ranking):
            raise UserError("DPO learns from ranked replies, not thumbs; train a reward model on those")
        replies = list(map(renderer.until_end, ranking.group.replies))
        for won, lost in product(range(len(replies)), repeat=2):
            row = {"prompt_ids": ranking.group.prompt, "chosen_ids": replies[won], "rejected_ids": replies[lost]}
            rows += [row] * ranking.better[won][lost]
    return datasets.Dataset.from_list(rows)


class OnTokens(trl.DPOTrainer):
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset  # TRL would take control tokens in the data's text for real ones


class Watch(transformers.TrainerCallback):
    """Writes Tercet's log, and stops for a signal with a checkpoint."""

    def __init__(self, folder: Folder):
        self.folder, self.signals = folder, faults.Signals()
        self.log: Log

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        processes.on_main(lambda: self.log.begin(state.global_step, self.folder.record["settings"]))
        self.bar, self.started = progress("dpo", state.max_steps, "step", initial=state.global_step), time.time()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.signals.received = max(processes.on_each(lambda: self.signals.received))
        if self.signals.received:
            control.should_save = control.should_training_stop = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "loss" not in logs:
            return self.bar.close()
        if not math.isfinite(logs["loss"] + logs["grad_norm"]):
            raise faults.not_finite(f"in step {state.global_step}, the loss or its gradient is")
        row = {"step": state.global_step} | {ours: logs[theirs] for theirs, ours in LOGGED.items()}
        processes.on_main(lambda: self.log.add(row | {"learning_rate": logs["learning_rate"]}))
        self.bar.update()


def _config(settings: DPOSettings, folder: Path, dtype: torch.dtype) -> trl.DPOConfig:
    if processes.launcher_asks_for_shards():
        raise UserError("dpo cannot be sharded; launch it without --use_fsdp")
    each, rest = divmod(settings.batch_size, processes.count())
    if rest:
        raise UserError(f"--batch-size must be a multiple of the {processes.count()} processes")
    micro = math.gcd(each, PAIRS_AT_ONCE)
    warnings.filterwarnings("ignore", "`gradient_checkpointing` is deprecated")  # its new name is not in all versions
    return trl.DPOConfig(
        output_dir=str(folder / CHECKPOINTS),
        beta=settings.beta,
        max_length=None,
        pad_to_multiple_of=None,  # TRL pads to 128 tokens, several times a short exchange
        per_device_train_batch_size=micro,
        per_device_eval_batch_size=micro,
        gradient_accumulation_steps=each // micro,
        num_train_epochs=settings.epochs,
        max_steps=settings.max_steps or -1,
        learning_rate=settings.peak_rate(LORA_RATE),
        warmup_steps=min(settings.warmup_share, 0.99),  # below 1, it is a share
        lr_scheduler_type="cosine_warmup_with_min_lr",  # the other schedules take their first step at a rate of 0
        lr_scheduler_kwargs={"min_lr_rate": settings.final_rate_share},
        max_grad_norm=settings.max_gradient_norm,
        seed=settings.seed,
        bf16=dtype == torch.bfloat16,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=settings.activation_checkpointing,
        save_steps=settings.save_every or SAVE_STEPS,
        save_total_limit=2,
        logging_steps=1,
        logging_nan_inf_filter=False,
        report_to=[],
        disable_tqdm=True,
    )


def _last_whole(checkpoints: Path) -> str | None:
    """The trainer writes a checkpoint's state last, so one without a whole state was cut short."""
    for path in sorted(checkpoints.glob("checkpoint-*"), key=lambda path: -int(path.name.partition("-")[2])):
        try:
            read_json(path / "trainer_state.json")
        except (OSError, UserError):
            shutil.rmtree(path)
        else:
            return str(path)
    return None


@stage
def train(settings: DPOSettings, folder: Folder) -> dict[str, Any]:
    """Write the trained model to `settings.out`, and return its summary."""
    renderer, dtype = load_renderer(settings.model, settings.max_length), hardware.compute_dtype(settings.precision)
    config = _config(settings, folder.path, dtype)
    judgements, tally = load_judgements(settings, renderer)
    training, unseen = judgements.split(settings.eval_fraction)
    rows, held_out = pairs(training, renderer), pairs(unseen.spread(MEASURED), renderer)
    torch.manual_seed(settings.seed)
    model = read_weights(settings.model, dtype if settings.lora_rank else torch.float32, scorer=False)
    renderer.add_stops(model.generation_config.eos_token_id)
    watch = Watch(folder)
    processes.on_main(folder.begin)  # first, since the trainer makes a folder there
    trainer = OnTokens(
        model,
        ref_model=None if settings.lora_rank else read_weights(settings.model, torch.float32, scorer=False),
        args=config,
        train_dataset=rows,
        processing_class=load_renderer(settings.model).tokenizer,  # a copy, since TRL changes it
        peft_config=lora_config(model, settings.lora_rank, "CAUSAL_LM") if settings.lora_rank else None,
        callbacks=[watch],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    watch.log = Log(folder.path, settings.track)
    with watch.signals.held(), writing(folder.path):
        trainer.train(resume_from_checkpoint=processes.on_main(lambda: _last_whole(folder.path / CHECKPOINTS)))
    seconds = time.time() - watch.started
    if watch.signals.received:
        faults.exit_as(watch.signals.received, trainer.state.global_step, trainer.state.max_steps)
    figures = trainer.evaluate(held_out) if len(held_out) else {}
    policy = Policy(trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False), renderer, dtype)
    policy.__dict__["adapter"] = trainer.model if settings.lora_rank else None
    processes.on_main(lambda: saving.save(policy, settings.model, folder.path))
    summary = {
        "steps": trainer.state.global_step,
        "tokens": trainer._total_train_tokens,
        "pairs": len(rows),
        "rows": tally.counts() | {"held_out": len(unseen)},
        "held_out_loss": figures.get("eval_loss"),
        "held_out_accuracy": figures.get("eval_rewards/accuracies"),
        "train_seconds": seconds,
        "processes": processes.count(),
        "peak_memory_gb": hardware.peak_memory_gb(),
    }
    watch.log.end(summary)
    return processes.on_main(lambda: folder.finish(summary))
