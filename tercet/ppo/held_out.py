"""The policy on prompts that it does not train on: before, during and after PPO."""

from itertools import islice

from tercet.data.store import Store
from tercet.engine.replies import RenderedPrompt
from tercet.ppo.rollout import Episodes, Explorer

PROMPTS = 64
FIGURES = ("reward", "kl", "length", "stop_rate")
IF_MEASURED = ("reward/", "followed", "correct", "empty_share", "echo_share", "repetition")


class HeldOut:
    def __init__(self, explorer: Explorer, prompts: Store[RenderedPrompt]):
        self.explorer, self.prompts = explorer, list(islice(prompts, PROMPTS))
        self.first: Episodes | None = None
        self.latest: Episodes | None = None

    def figures(self, suffix: str = "") -> dict[str, float | None]:
        """With the same random numbers each time, so that a change comes from the policy."""
        metrics = {}
        if self.prompts:
            self.latest = self.explorer.rollout(self.prompts, "held out", samples=1)
            self.first = self.first or self.latest
            metrics = self.latest.metrics()
        names = [*FIGURES, *(name for name in metrics if name.startswith(IF_MEASURED))]
        return {f"held_out_{name}{suffix}": metrics.get(name) for name in names}

    def replies(self) -> list[dict[str, object]]:
        if not self.first or not self.latest:
            return []
        columns = self.first.texts, self.latest.texts, self.first.scores, self.latest.scores
        names = "prompt", "before", "after", "reward_before", "reward_after"
        rows = zip([prompt.record.prompt for prompt in self.prompts], *columns, strict=True)
        return [dict(zip(names, row, strict=True)) for row in rows]
