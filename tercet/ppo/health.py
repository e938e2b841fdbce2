"""Notice replies that degenerate while the reward rises, and keep the last policy from before they did."""

import math
from collections.abc import Callable
from statistics import fmean

import torch
from torch import Tensor

from tercet.engine.loop import Metrics
from tercet.messages import say
from tercet.settings import PPOSettings

EPISODES = 128  # averaged, at the start and now, so that one unlucky rollout stops nothing
MOST_STEPS, MOST_FIRST_STEPS = 8, 3  # by a later step, the policy may already have drifted
LEAST_KL_LIMIT = 25.0  # nats per reply
SHORTEST = 4  # tokens, with the one that ends the reply
HEALTHY = 0.5  # of the way to a collapse
# metric: (what the replies do, the change in it that counts as a collapse)
COLLAPSES = {
    "empty_share": ("are turning empty", 0.2),
    "repetition": ("repeat themselves", 0.2),
    "echo_share": ("only echo the prompt", 0.3),
    "stop_rate": ("no longer stop", -0.4),
    "variety": ("are the same for every prompt", -0.4),
}


def _mean(rows: list[Metrics]) -> Metrics:
    return {name: fmean(row[name] for row in rows) for name in ("kl", "length", "distinct_share", *COLLAPSES)}


class Health:
    """Compares the latest steps with the run's own first ones."""

    STATE = ("history", "warnings", "collapse", "kept", "kept_step")

    def __init__(self, weights: Callable[[], list[Tensor]], settings: PPOSettings):
        self.settings = settings
        self.window = min(math.ceil(EPISODES / settings.batch_size), MOST_STEPS)
        self.history: list[Metrics] = []
        self.warnings: dict[str, str] = {}
        self.collapse: str | None = None  # why the run should stop
        self.weights = list if settings.keep_going else weights
        self.kept = [torch.empty_like(weight, device="cpu") for weight in self.weights()]
        self.kept_step = 0

    def observe(self, metrics: Metrics) -> None:
        """Call with each rollout's metrics, before the update: they describe the weights as they are now."""
        self.history.append(dict(metrics))
        first = _mean(self.history[: max(1, min(self.window, MOST_FIRST_STEPS, len(self.history) - self.window))])
        now = _mean(self.history[-self.window :])
        signs = self._signs(first, now)
        # A collapse begins as a mere change of length, well before any sign of it shows.
        has_changed = self._changes(first, now) or self._changes(first, metrics)
        if not has_changed and max(*signs.values(), *self._signs(first, metrics).values()) < HEALTHY:
            self.kept_step = len(self.history) - 1
            for kept, weight in zip(self.kept, self.weights(), strict=True):
                kept.copy_(weight)
        if len(self.history) <= self.window:
            return
        collapses = [sign for sign in sorted(signs, key=signs.__getitem__, reverse=True) if signs[sign] >= 1]
        for name, sign in [*collapses, *self._changes(first, now)]:
            text = f"replies {sign}: {name} went from {first[name]:.2f} to {now[name]:.2f} by step {len(self.history)}"
            if collapses and not self.settings.keep_going:
                self.collapse = self.collapse or text
            elif sign not in self.warnings:
                self.warnings[sign] = text
                say(f"warning: {text}; read some replies, or raise --kl-coefficient")

    def roll_back(self) -> None:
        """After a collapse, return to the last healthy weights."""
        if not self.collapse:
            return
        for kept, weight in zip(self.kept, self.weights(), strict=True):
            weight.copy_(kept)
        saved = f"the saved model is the last healthy one, from after {self.kept_step} steps"
        text = self.warnings["stopped"] = f"PPO stopped, because {self.collapse}; {saved}"
        say(f"{text}. Check what the reward pays for, raise --kl-coefficient, or pass --keep-going.")

    def _signs(self, first: Metrics, now: Metrics) -> dict[tuple[str, str], float]:
        """For each way to collapse, how far along it the replies are: 1 is the whole way."""
        signs = {(name, sign): (now[name] - first[name]) / change for name, (sign, change) in COLLAPSES.items()}
        limit = self.settings.max_kl or max(LEAST_KL_LIMIT, first["length"], 2 * (self.settings.kl_target or 0))
        signs["kl", "have run away from the reference"] = (now["kl"] - first["kl"]) / limit
        shortest = min(SHORTEST, first["length"] / 3)
        signs["length", "are shrinking to nothing"] = (first["length"] - now["length"]) / (first["length"] - shortest)
        return signs

    def _changes(self, first: Metrics, now: Metrics) -> list[tuple[str, str]]:
        """These never stop a run, since a sound reward may ask for them."""
        seen = {
            ("length", "are shrinking"): now["length"] < first["length"] / 1.5,
            ("length", "are ballooning"): now["length"] > first["length"] * 1.5,
            ("distinct_share", "are turning identical"): now["distinct_share"] < first["distinct_share"] / 2,
        }
        return [change for change, is_seen in seen.items() if is_seen]
