"""From each strategy's scores to rows with intervals, and from rows to a table, a verdict and a plot."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tercet.evaluation.intervals import mean_interval, share_interval
from tercet.evaluation.tables import aligned

Row = dict[str, Any]
MEASURE_NAMES = {"accuracy": "accuracy", "f1": "token F1", "reward": "reward"}


@dataclass
class Outcome:
    strategy: Row
    scores: dict[str, list[float]]  # for each measure, a score per item
    prompt_tokens: list[int]
    seconds: float

    @property
    def is_random(self) -> bool:
        return self.strategy["examples"] == "random"


def _figures(outcome: Outcome, draws: list[int] | None) -> Row:
    figures: Row = dict.fromkeys(["accuracy", "low", "high"])
    for name, scores in outcome.scores.items():
        if name == "accuracy":
            figures["low"], figures["high"] = share_interval(scores, draws)
        else:
            bounds = (0.0, 1.0) if name == "f1" else ()
            figures[f"{name}_low"], figures[f"{name}_high"] = mean_interval(scores, draws, bounds)
        figures[name] = fmean(scores)
    return figures


def _against(outcome: Outcome, best: Outcome, measure: str, draws: list[int], rivals: int) -> Row:
    if outcome is best:
        return {"difference": 0.0, "difference_low": 0.0, "difference_high": 0.0, "verdict": "best"}
    changes = [own - top for own, top in zip(outcome.scores[measure], best.scores[measure], strict=True)]
    # The best was picked after the fact, and one of many rivals is apt to trail by luck, so each gets less benefit.
    low, high = mean_interval(
        changes,
        draws if outcome.is_random or best.is_random else None,
        bounds=() if measure == "reward" else (-1.0, 1.0),
        miss=0.05 / rivals,
    )
    verdict = "worse" if high < 0 else "cannot tell"
    return {"difference": fmean(changes), "difference_low": low, "difference_high": high, "verdict": verdict}


def summarise(outcomes: list[Outcome], measure: str, draws: list[int]) -> list[Row]:
    """`draws` says which set of random examples each item had."""
    best = max(outcomes, key=lambda outcome: (fmean(outcome.scores[measure]), -sum(outcome.prompt_tokens)))
    return [
        {
            **outcome.strategy,
            "n": len(draws),
            "measure": measure,
            **_figures(outcome, draws if outcome.is_random else None),
            **_against(outcome, best, measure, draws, rivals=len(outcomes) - 1),
            "prompt_tokens": fmean(outcome.prompt_tokens),
            "seconds": outcome.seconds,
        }
        for outcome in outcomes
    ]


def _measured(row: Row) -> tuple[float, float, float]:
    prefix = "" if row["measure"] == "accuracy" else f"{row['measure']}_"
    return row[row["measure"]], row[f"{prefix}low"], row[f"{prefix}high"]


def _varied(rows: list[Row]) -> list[str]:
    return [name for name in ("examples", "pattern") if len({row[name] for row in rows} - {None}) > 1]


def names(rows: list[Row]) -> list[str]:
    """Each strategy in a few words."""
    varied = _varied(rows)
    return [
        ", ".join([row["model"], f"{row['shots']}-shot", *(f"{name} {row[name]}" for name in varied if row[name])])
        for row in rows
    ]


def table(rows: list[Row]) -> list[list[str]]:
    """Cells, the header first."""
    shown = ["model", "shots", *_varied(rows)]
    cells = [[*shown, f"{MEASURE_NAMES[rows[0]['measure']]} (95%)", "against the best", "verdict", "tokens", "seconds"]]
    for row in rows:
        difference = "{difference:+.2f} ({difference_low:+.2f} to {difference_high:+.2f})".format(**row)
        cells.append(
            [
                *("-" if row[name] is None else str(row[name]) for name in shown),
                "{:.2f} ({:.2f} to {:.2f})".format(*_measured(row)),
                "" if row["verdict"] == "best" else difference,
                row["verdict"],
                f"{row['prompt_tokens']:.0f}",
                f"{row['seconds']:.1f}",
            ]
        )
    return cells


def verdict(rows: list[Row]) -> str:
    named = list(zip(names(rows), rows, strict=True))
    best, top = next((name, row) for name, row in named if row["verdict"] == "best")
    close = [name for name, row in named if row["verdict"] == "cannot tell"]
    items = f"{top['n']} item{'s' * (top['n'] != 1)}"
    if top["measure"] != "reward" and not top[top["measure"]]:
        return f"No strategy scored on any of the {items}. Read the replies to see why."
    if len(rows) == 1:
        return f"One strategy was run, on {items}."
    if not close:
        return f"Best on {items}: {best}. It beats every other strategy by more than chance would."
    others = "; or from ".join(close) if len(close) <= 2 else f"{len(close)} others, marked 'cannot tell'"
    return f"Highest on {items}: {best}. The data cannot tell it apart from {others}."


def as_text(rows: list[Row]) -> str:
    return "\n".join([*aligned(table(rows)), "", verdict(rows)])


def plot(rows: list[Row]) -> Any:
    """A matplotlib figure: the measure against the shots, with a line for each model, pattern and kind of example."""
    from matplotlib.figure import Figure  # slow to import, and only a plot needs it

    varied, ticks = _varied(rows), sorted({row["shots"] for row in rows})
    kinds = list(dict.fromkeys(row["examples"] for row in rows if row["examples"])) or [None]
    lines: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row["shots"]):
        for kind in [row["examples"]] if row["shots"] else kinds:  # zero-shot begins every kind's line
            label = ", ".join([row["model"], *(f"{name} {(row | {'examples': kind})[name]}" for name in varied)])
            lines.setdefault(label, []).append(row)
    figure = Figure(figsize=(7.5, 3.4 + 0.2 * len(lines)), dpi=150, layout="constrained")
    axes = figure.subplots()
    drawn: list[Any] = []
    for index, line in enumerate(lines.values()):
        nudge = 0.15 * (index - (len(lines) - 1) / 2) / len(lines)  # so that intervals do not hide each other
        points = list(map(_measured, line))
        reach = [[max(0, mean - low) for mean, low, _ in points], [max(0, high - mean) for mean, _, high in points]]
        places = [ticks.index(row["shots"]) + nudge for row in line]
        marker = "osD^"[index // 10 % 4]  # there are ten colours
        drawn.append(axes.errorbar(places, [mean for mean, _, _ in points], reach, marker=marker, capsize=3))
    axes.set_xticks(range(len(ticks)), list(map(str, ticks)))
    axes.set(xlabel="shots", ylabel=f"{MEASURE_NAMES[rows[0]['measure']]}, with 95% interval")
    if rows[0]["measure"] != "reward":
        axes.set_ylim(bottom=-0.02 * axes.get_ylim()[1])
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    for text in figure.legend(drawn, list(lines), loc="outside lower center", frameon=False).get_texts():
        text.set_parse_math(False)  # a model's name may hold dollar signs
    return figure
