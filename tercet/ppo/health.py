"""Warnings for replies that degenerate while the reward rises."""

from statistics import fmean

from tercet.engine.loop import Metrics
from tercet.messages import say

WINDOW = 3  # steps averaged, at the start and now


class Health:
    def __init__(self) -> None:
        self.history: list[Metrics] = []
        self.warnings: dict[str, str] = {}

    def observe(self, metrics: Metrics) -> None:
        """Compare the latest steps with the run's own first ones, and say each thing once."""
        self.history.append(metrics)
        first, now = (
            {name: fmean(row[name] for row in rows) for name in metrics}
            for rows in (self.history[:WINDOW], self.history[-WINDOW:])
        )
        signs = [
            ("are shrinking", "length", now["length"] < first["length"] / 1.5),
            ("are ballooning", "length", now["length"] > first["length"] * 1.5),
            ("are turning empty", "empty_share", now["empty_share"] > first["empty_share"] + 0.25),
            ("no longer stop", "stop_rate", now["stop_rate"] < first["stop_rate"] - 0.3),
            ("are turning identical", "distinct_share", now["distinct_share"] < first["distinct_share"] / 2),
        ]
        for sign, name, seen in signs:
            if seen and sign not in self.warnings:
                self.warnings[sign] = (
                    f"replies {sign}: {name} went from {first[name]:.2f} to {now[name]:.2f} by step {len(self.history)}"
                )
                say(f"warning: {self.warnings[sign]}; read some replies, or raise --kl-coefficient")
