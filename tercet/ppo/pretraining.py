"""PPO-ptx: each update also takes the gradient of the pretraining loss, so the model keeps what it knew."""

from dataclasses import dataclass
from random import Random

from torch import Tensor, nn

from tercet.data.store import Store
from tercet.engine.loop import Metrics, Trainer
from tercet.engine.packing import Group
from tercet.settings import PPOSettings


@dataclass
class Pretraining:
    texts: Store[list[Group]]
    settings: PPOSettings

    def add_gradient(self, trainer: Trainer, seed: str) -> Metrics:
        random = Random(seed)
        drawn = (self.texts[random.randrange(len(self.texts))] for _ in range(self.settings.ptx_batch_size))
        windows = [random.choice(text) for text in drawn]
        tokens = sum(len(window.replies[0]) for window in windows)
        return {"ptx_loss": trainer.accumulate(windows, lambda window: window.tokens, self._loss, tokens)["ptx_loss"]}

    def _loss(self, policy: nn.Module, windows: list[Group]) -> dict[str, Tensor]:
        loss = -policy(windows, values=False).log_probs.sum()
        return {"loss": self.settings.ptx_coefficient * loss, "ptx_loss": loss}
