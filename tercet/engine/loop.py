"""The one training loop: data order, gradient accumulation, the optimiser, logs and the saved result."""

import json
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import Tensor, nn

from tercet.data.store import Item, Store
from tercet.engine import hardware, saving
from tercet.engine.folders import Folder
from tercet.engine.networks import Network
from tercet.engine.packing import micro_batches
from tercet.messages import UserError, progress
from tercet.settings import TrainSettings

Example = TypeVar("Example")
Metrics = dict[str, float]
Measure = Callable[[nn.Module, list[Example]], dict[str, Tensor]]


@lru_cache(maxsize=2)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


class Batches(Generic[Item]):
    """The batch for each step. It depends on the seed and the step alone."""

    def __init__(self, store: Store[Item], size: int, settings: TrainSettings, fill: bool = False):
        """With `fill`, an epoch's last batch wraps around instead of coming up short."""
        self.store, self.size, self.seed, self.fill = store, size, settings.seed, fill
        self.per_epoch = math.ceil(len(store) / size)
        self.steps = settings.max_steps or settings.epochs * self.per_epoch

    def at(self, step: int) -> list[Item]:
        epoch, index = divmod(step, self.per_epoch)
        order = _order(len(self.store), self.seed, epoch)
        end = (index + 1) * self.size
        places = range(index * self.size, end if self.fill else min(end, len(order)))
        return [self.store[order[place % len(order)]] for place in places]


class Trainer:
    def __init__(self, network: Network, settings: TrainSettings, folder: Folder, rate: float, steps: int):
        self.network, self.settings, self.folder, self.peak_rate, self.steps = (network, settings, folder, rate, steps)
        self.accelerator = Accelerator(
            cpu=network.device.type == "cpu",
            mixed_precision="no",  # the networks choose their own, also outside training
            kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)],
        )
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.optimiser = torch.optim.AdamW(self.parameters, rate, betas=(0.9, 0.95), weight_decay=0, fused=True)
        self.wrapped = self.accelerator.prepare_model(network, device_placement=False)
        self.tokens = 0
        self.seconds = 0.0
        self.taken = 0  # steps

    def stop(self) -> None:
        """Make the step that is being taken the last."""
        self.steps = self.taken + 1

    def run(self, name: str, take_step: Callable[[int], Metrics], shown: Sequence[str]) -> None:
        """Take every step, logging a row for each. The bar shows the metrics named in `shown`."""
        self.accelerator.wait_for_everyone()
        if self.accelerator.is_main_process:
            self.folder.begin()
            (self.folder.path / "metrics.jsonl").write_text("")
        start = time.perf_counter()
        with progress(name, self.steps, "step") as bar:
            while (step := self.taken) < self.steps:
                rate = self.optimiser.param_groups[0]["lr"] = self._rate(step)
                with self._keeping_model(step):
                    metrics = take_step(step)
                self.seconds, self.taken = time.perf_counter() - start, step + 1
                self._log({"step": step + 1, **metrics, "learning_rate": rate, "seconds": self.seconds})
                bar.set_postfix({key: f"{metrics[key]:.3g}" for key in shown}, refresh=False)
                bar.update()

    def accumulate(
        self,
        examples: Sequence[Example],
        tokens: Callable[[Example], int],
        measure: Measure[Example],
        count: int,
        is_last: bool = False,
    ) -> Metrics:
        """Add the gradient of the "loss" that `measure` returns to that of the next update.

        It returns sums, which are divided by `count`, that of the whole batch. So no split of the batch,
        into micro-batches or over processes, changes the gradient.
        """
        processes, rank = self.accelerator.num_processes, self.accelerator.process_index
        mine = examples[rank::processes]
        weight = 1 / count if mine else 0  # a process with no share still joins the gradient exchange
        pieces = list(micro_batches(mine or examples[:1], tokens, hardware.micro_batch_tokens(self.network.dtype)))
        totals: Counter[str] = Counter()
        for piece in pieces:
            with nullcontext() if is_last and piece is pieces[-1] else self.accelerator.no_sync(self.wrapped):
                sums = measure(self.wrapped, piece)
                self.accelerator.backward(sums["loss"] * weight * processes)  # DDP averages over processes
            totals.update({name: value.detach() * weight for name, value in sums.items()})
        self.tokens += sum(map(tokens, examples))
        return {name: float(self.accelerator.reduce(value, "sum")) for name, value in totals.items()}

    def update(
        self, examples: Sequence[Example], tokens: Callable[[Example], int], measure: Measure[Example], count: int
    ) -> Metrics:
        """Accumulate, and take one optimiser step."""
        means = self.accumulate(examples, tokens, measure, count, is_last=True)
        norm = float(nn.utils.clip_grad_norm_(self.parameters, self.settings.max_gradient_norm, foreach=True))
        if not math.isfinite(norm):
            raise UserError("training diverged: the gradient is not finite; try a lower --learning-rate")
        self.optimiser.step()
        self.optimiser.zero_grad()
        return {**means, "gradient_norm": norm}

    def finish(self, figures: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Measure the held-out figures, save the model, and return the summary."""
        summary: dict[str, Any] = {}
        if self.accelerator.is_main_process:
            self.optimiser.state.clear()
            hardware.release_memory()
            with self._keeping_model(self.steps):
                summary = {"steps": self.steps, "tokens": self.tokens, **figures()}
            hardware.release_memory()
            saving.save(self.network, self.settings.model, self.folder.path)
            summary |= {
                "train_seconds": self.seconds,
                "processes": self.accelerator.num_processes,
                "precision": "bf16" if self.network.dtype == torch.bfloat16 else "fp32",
                "peak_memory_gb": hardware.peak_memory_gb(),
            }
            self.folder.finish(summary)
        self.accelerator.wait_for_everyone()
        return summary

    @contextmanager
    def _keeping_model(self, steps: int) -> Iterator[None]:
        """So that a fault such as a failed reward does not cost the steps taken."""
        try:
            yield
        except UserError as error:
            if not steps or not self.accelerator.is_main_process:
                raise
            saving.save(self.network, self.settings.model, kept := self.folder.path / "interrupted")
            raise UserError(f"{error}; the model after {steps} steps is in {kept}") from error

    def _rate(self, step: int) -> float:
        """A short warm-up, then a straight line down."""
        warmup = (step + 1) / max(1, self.settings.warmup_share * self.steps)
        return self.peak_rate * min(warmup, 1 - (1 - self.settings.final_rate_share) * step / self.steps)

    def _log(self, row: dict[str, Any]) -> None:
        if self.accelerator.is_main_process:
            with (self.folder.path / "metrics.jsonl").open("a", encoding="utf-8") as log:
                log.write(json.dumps(row) + "\n")
