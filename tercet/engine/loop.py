"""The one training loop: gradient accumulation, the optimiser, checkpoints and the saved result."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import reduce, set_seed
from torch import Tensor, nn

from tercet.data.store import stable_hash
from tercet.engine import faults, hardware, parallel, processes, saving, shards
from tercet.engine.batches import Batches
from tercet.engine.checkpoints import Checkpoints, State
from tercet.engine.estimate import Plan
from tercet.engine.folders import CHECKPOINTS, Folder
from tercet.engine.log import Log
from tercet.engine.networks import Network
from tercet.engine.packing import micro_batches
from tercet.messages import RewardFailed, UserError, progress, say
from tercet.settings import TrainSettings

Metrics = dict[str, float]
type Measure[Example] = Callable[[nn.Module, list[Example]], dict[str, Tensor]]

SAVE_SECONDS = 60
SAVING_SHARE = 0.02  # of the time, at most


class Trainer:
    def __init__(
        self, network: Network, settings: TrainSettings, folder: Folder, rate: float, batches: Batches[Any], plan: Plan
    ):
        self.network, self.settings, self.folder, self.plan = network, settings, folder, plan
        self.peak_rate, self.steps, self.data = rate, batches.steps, batches.store.digest
        self.parallel = parallel.Sharded(network) if plan.shard else parallel.Replicated(network)
        self.usable = self.parallel.usable  # the network can run only within this
        if plan.activation_checkpointing:
            parallel.checkpoint_activations(self.parallel.module)
        self.parameters = [parameter for parameter in self.parallel.module.parameters() if parameter.requires_grad]
        self.optimiser = torch.optim.AdamW(self.parameters, rate, betas=(0.9, 0.95), weight_decay=0, fused=True)
        self.checkpoints = Checkpoints(folder.path / CHECKPOINTS, plan.shard)
        self.log = Log(folder.path, settings.track)
        self.tokens = 0
        self.seconds = 0.0
        self.taken = 0  # steps
        self._saved = 0  # steps in the last checkpoint
        self._is_mid_step = False
        self._remembered: list[tuple[Any, str]] = []
        self.remember(self, "steps", "taken", "tokens", "seconds")

    def remember(self, owner: Any, *names: str) -> None:
        """Keep these attributes in checkpoints. They may hold tensors, numbers and text, in lists and dicts."""
        self._remembered += [(owner, name) for name in names]

    def weights(self) -> list[Tensor]:
        """This process's part of each trained weight."""
        return list(map(shards.local, self.parameters))

    def stop(self) -> None:
        """Make the step that is being taken the last."""
        self.steps = self.taken + 1

    def run(self, name: str, take_step: Callable[[int], Metrics], shown: Sequence[str]) -> None:
        """Take the steps that are left, logging a row for each. The bar shows the metrics named in `shown`."""
        self._resume()
        signals, due = faults.Signals(), time.monotonic() + SAVE_SECONDS
        with signals.held(), self._keeping_work(), progress(name, self.steps, "step", initial=self.taken) as bar:
            while (step := self.taken) < self.steps:
                started = time.perf_counter()
                self._seed(step)
                rate = self.optimiser.param_groups[0]["lr"] = self._rate(step)
                metrics = take_step(step)
                self.seconds, self.taken = self.seconds + time.perf_counter() - started, step + 1
                if not processes.rank():
                    self.log.add({"step": step + 1, **metrics, "learning_rate": rate, "seconds": self.seconds})
                self._is_mid_step = False
                bar.set_postfix({key: f"{metrics[key]:.3g}" for key in shown}, refresh=False)
                bar.update()
                signal = max(processes.on_each(lambda: signals.received))
                if signal or self._is_due(due):
                    due = time.monotonic() + max(SAVE_SECONDS, self._save() / SAVING_SHARE)
                if signal:
                    break
        if signal := max(processes.on_each(lambda: signals.received)):  # it may have come during the last save
            self.log.end({})
            faults.exit_as(signal, self._saved, self.steps)

    def accumulate[Example](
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
        self._is_mid_step = True
        ranks, budget = processes.count(), hardware.micro_batch_tokens(self.network.dtype)
        shares = [list(micro_batches(examples[rank::ranks], tokens, budget)) for rank in range(ranks)]
        passes = [(piece, 1 / count) for piece in shares[processes.rank()]]
        # Every process must join the exchange of gradients; and with shards, every pass of the others.
        needed = max(map(len, shares)) if self.parallel.is_sharded else 1
        passes += [([min(examples, key=tokens)], 0.0)] * (needed - len(passes))
        totals: Counter[str] = Counter()
        for number, (piece, weight) in enumerate(passes, 1):
            with self.parallel.passing(is_last and number == len(passes)):
                sums = measure(self.parallel.module, piece)
                (sums["loss"] * weight * ranks).backward()  # the exchange averages over processes
            totals.update({name: value.detach() * weight for name, value in sums.items()})
        self.tokens += sum(map(tokens, examples))
        return {name: float(reduce(value, "sum")) for name, value in totals.items()}

    def update[Example](
        self, examples: Sequence[Example], tokens: Callable[[Example], int], measure: Measure[Example], count: int
    ) -> Metrics:
        """Accumulate, and take one optimiser step."""
        means = self.accumulate(examples, tokens, measure, count, is_last=True)
        norm: Any = nn.utils.clip_grad_norm_(self.parameters, self.settings.max_gradient_norm, foreach=True)
        norm = float(norm.full_tensor() if self.parallel.is_sharded else norm)
        if not math.isfinite(norm + means["loss"]):
            raise faults.not_finite(f"in step {self.taken + 1}, the loss or its gradient is")
        self.optimiser.step()
        self.optimiser.zero_grad()
        return {**means, "gradient_norm": norm}

    def finish(self, figures: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Measure the held-out figures, save the model, and return the summary."""
        self.optimiser.state.clear()
        hardware.release_memory()
        self._seed(self.steps)
        with self._keeping_work():
            with self.usable():
                summary = {"steps": self.steps, "tokens": self.tokens, **figures()}
            if any(isinstance(value, float) and not math.isfinite(value) for value in summary.values()):
                raise faults.not_finite("the held-out figures are")
            hardware.release_memory()
            self._save_model(self.folder.path)
        summary |= {
            "train_seconds": self.seconds,
            "processes": processes.count(),
            "precision": "bf16" if self.network.dtype == torch.bfloat16 else "fp32",
            "peak_memory_gb": hardware.peak_memory_gb(),
            "estimated_memory_gb": self.plan.gb,
        }
        self.log.end(summary)
        return processes.on_main(lambda: self.folder.finish(summary))

    def _is_due(self, time_due: float) -> bool:
        if self.taken == self.steps:
            return True
        every = self.settings.save_every
        return self.taken % every == 0 if every else processes.on_main(lambda: time.monotonic() > time_due)

    def _state(self) -> State:
        averages = [self.optimiser.state.get(parameter, {}) for parameter in self.parameters]
        return {
            "data": self.data,
            "weights": self.weights(),
            "optimiser": [{name: shards.local(value) for name, value in of.items()} for of in averages],
            "stage": {name: getattr(owner, name) for owner, name in self._remembered},
        }

    def _save(self) -> float:
        """Returns the seconds that it took."""
        started = time.monotonic()
        if not all(processes.on_each(lambda: all(bool(weight.isfinite().all()) for weight in self.weights()))):
            raise faults.not_finite(f"after step {self.taken}, the weights are")
        if self.taken > self._saved:
            processes.on_main(self.log.sync)
            self.checkpoints.save(self.taken, self._state())
            self._saved = self.taken
        return time.monotonic() - started

    def _restore(self, state: State) -> None:
        if state["data"] != self.data:
            raise UserError(f"the data has changed since the checkpoint in {self.folder.path}; choose another --out")
        for parameter, weight, averages in zip(self.parameters, state["weights"], state["optimiser"], strict=True):
            shards.local(parameter).copy_(weight)
            for name, saved in averages.items():
                value = torch.zeros_like(parameter) if name != "step" else torch.zeros((), device=self.network.device)
                shards.local(value).copy_(saved)
                self.optimiser.state[parameter][name] = value
        for owner, name in self._remembered:
            setattr(owner, name, state["stage"][name])

    def _resume(self) -> None:
        if saved := processes.on_main(self.checkpoints.latest):
            processes.on_each(lambda: self._restore(self.checkpoints.load(saved)))
            say(f"continuing from the checkpoint after {saved} steps")
        self._saved = saved
        processes.on_main(self.folder.begin)
        processes.on_main(lambda: self.log.begin(saved, self.folder.record["settings"]))

    @contextmanager
    def _keeping_work(self) -> Iterator[None]:
        """Say what is left of a run that ends in a fault. One such as a failed reward costs no whole step."""
        kept = ""
        try:
            with faults.explaining_memory():
                try:
                    yield
                except RewardFailed:
                    if self.taken:
                        kept = self._keep_model()
                    raise
        except UserError as error:
            checkpoint = f"; the same command goes on from the checkpoint after {self._saved} steps" * bool(self._saved)
            raise UserError(f"{error}{kept}{checkpoint}") from error

    def _keep_model(self) -> str:
        path = self.folder.path / "interrupted"
        if not self._is_mid_step:
            self._save()
        self._save_model(path)
        return f"; the model after {self.taken + self._is_mid_step} steps is in {path}"

    def _save_model(self, path: Path) -> None:
        with self.parallel.saveable():
            processes.on_main(lambda: saving.save(self.network, self.settings.model, path))

    def _seed(self, step: int) -> None:
        """For a reward or loss that draws random numbers. Tercet's own draws have their own seeds."""
        set_seed(stable_hash(f"{self.settings.seed} {step} {processes.rank()}") % 2**32)

    def _rate(self, step: int) -> float:
        """A short warm-up, then a straight line down."""
        warmup = (step + 1) / max(1, self.settings.warmup_share * self.steps)
        return self.peak_rate * min(warmup, 1 - (1 - self.settings.final_rate_share) * step / self.steps)
