"""Plot a PPO run's learned reward beside the true one: the checks and answers that its labeller went by.

python experiments/overoptimisation.py PPO_FOLDER IMAGE
"""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from tercet.evaluation.html_report import with_held_out

if __name__ == "__main__":
    rows = with_held_out(Path(sys.argv[1]))
    figure = Figure(figsize=(10, 3), dpi=110, layout="constrained")
    panels = {
        "Learned reward": lambda row, of: row[f"{of}reward"],
        "True reward: mean of followed and correct": lambda row, of: (row[f"{of}followed"] + row[f"{of}correct"]) / 2,
        "KL, nats per reply": lambda row, of: row[f"{of}kl"],
    }
    for axes, (title, value) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        for label, of, style in (("training prompts", "", "."), ("held-out prompts", "held_out_", "o-")):
            points = [(row["step"], value(row, of)) for row in rows if f"{of}reward" in row]
            axes.plot(*zip(*points, strict=True), style, label=label, markersize=4)
        axes.set_title(title, fontsize=10)
        axes.set_xlabel("step")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(sys.argv[2])
