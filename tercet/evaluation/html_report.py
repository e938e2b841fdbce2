"""One HTML file that tells how a stage or a run went. It is made from the folder alone, and needs no network."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from tercet.data.records import as_messages
from tercet.engine.folders import round_folders
from tercet.evaluation.charts import Line, chart
from tercet.evaluation.report import describe, spread_lines
from tercet.evaluation.tables import with_interval
from tercet.files import read_json, read_jsonl, replacing

Row = dict[str, Any]
REPLIES = 24
UNSHOWN = ("_interval", "processes")
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1f2937; background: white; max-width: 76em; margin: 0 auto; }
main { padding: 0 1em 2em; } h2 { margin-top: 1.8em; border-bottom: 1px solid #d1d5db; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(20em, 100%), 1fr)); gap: 1em; }
figure { margin: 0; } figcaption { font-weight: 600; } img { width: 100%; }
pre { overflow-x: auto; font-size: 0.85em; }
table { border-collapse: collapse; margin: 1em 0; font-size: 0.92em; } summary { cursor: pointer; margin: 0.6em 0; }
th, td { padding: 0.25em 0.7em; border-bottom: 1px solid #e5e7eb; text-align: left; vertical-align: top; }
td { white-space: pre-wrap; overflow-wrap: anywhere; }
.warning { padding: 0.5em 0.8em; border-left: 4px solid #d97706; background: #fffbeb; }
"""


def _table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [f"<tr>{''.join(f'<td>{escape(str(cell))}</td>' for cell in row)}</tr>" for row in rows]
    return f"<table><tr><th>{'</th><th>'.join(map(escape, heading))}</th></tr>{''.join(cells)}</table>" if cells else ""


def _line(rows: list[Row], across: str, up: str) -> Line:
    return [(row[across], row[up]) for row in rows if row.get(across) is not None and row.get(up) is not None]


def with_held_out(folder: Path) -> list[Row]:
    """A stage's metrics, and from its summary the held-out figures before the first step and after the last."""
    rows, summary = read_jsonl(folder / "metrics.jsonl"), read_json(folder / "summary.json")
    before = {name.removesuffix("_before"): value for name, value in summary.items() if name.endswith("_before")}
    after = {name: value for name, value in summary.items() if name.startswith("held_out_")}
    return [before | {"step": 0}, *rows, *([] if summary.get("stopped") else [after | {"step": len(rows)}])]


def _ppo_charts(rows: list[Row]) -> list[str]:
    def over_steps(title: str, names: Iterable[str]) -> str:
        return chart(title, "step", {name.removeprefix("reward/"): _line(rows, "step", name) for name in names})

    def reward_against(title: str, name: str, across: str) -> str:
        lines = {
            "training": _line(rows, name, "reward"),
            "held out": _line(rows, f"held_out_{name}", "held_out_reward"),
        }
        return chart(title, across, lines, joined=False)

    return [
        over_steps("Reward", ["reward", "held_out_reward"]),
        reward_against("Reward against KL", "kl", "KL, nats per reply"),
        reward_against("Reward against length", "length", "tokens per reply"),
        over_steps("Each reward, unweighted", [name for name in rows[1] if name.startswith("reward/")]),
        over_steps("The prompts' own checks", ["followed", "correct", "held_out_followed", "held_out_correct"]),
        over_steps("Signs of collapse", ["stop_rate", "variety", "empty_share", "echo_share", "repetition"]),
        over_steps("Losses", ["policy_loss", "value_loss", "ptx_loss"]),
    ]


def _supervised_charts(rows: list[Row], summary: Row) -> list[str]:
    calibrated, curve = _line(summary.get("calibration", []), "confidence", "right"), summary.get("learning_curve", [])
    perfect = [(0.5, 0.5), (1.0, 1.0)] if calibrated else []
    measures = ("accuracy", "auc", "longer_wins", "length_auc")
    return [
        chart(
            "Loss", "step", {"training": _line(rows, "step", "loss"), "held out": _line(rows, "step", "held_out_loss")}
        ),
        chart("Calibration: share right", "confidence", {"held out": calibrated, "perfect": perfect}),
        chart("Held out, by records seen", "records", {name: _line(curve, "records", name) for name in measures}),
    ]


def _figures(summary: Row) -> str:
    numbers = {name: value for name, value in summary.items() if isinstance(value, int | float)}
    rows = [
        (name, value if isinstance(value, int) else with_interval(value, summary.get(f"{name}_interval")))
        for name, value in numbers.items()
        if not name.endswith(UNSHOWN)
    ]
    return f"<details><summary>Figures, with 95% intervals</summary>{_table(['figure', 'value'], rows)}</details>"


def _asked(row: Row) -> str:
    return as_messages(row["prompt"])[-1]["content"]


def _stage(folder: Path, title: str, with_replies: bool = True) -> str:
    summary = read_json(folder / "summary.json")
    rows = with_held_out(folder)
    charts = _ppo_charts(rows) if "episodes" in summary else _supervised_charts(rows, summary)
    warnings = "".join(f'<p class="warning">{escape(warning)}</p>' for warning in summary.get("warnings", []))
    replies = ""
    if with_replies and (folder / "replies.jsonl").is_file():
        shown = read_jsonl(folder / "replies.jsonl")[:REPLIES]
        replies = _table(["held-out prompt", "before", "after"], [(_asked(r), r["before"], r["after"]) for r in shown])
    return f'<h2>{escape(title)}</h2>{warnings}<div class="charts">{"".join(charts)}</div>{_figures(summary)}{replies}'


def _run(folder: Path, summary: Row) -> list[str]:
    rounds = round_folders(folder)[: len(summary.get("rounds", [1]))]
    judged = [folder / "evaluation" / "base", folder / "evaluation" / "sft", rounds[-1] / "evaluation" / "ppo"]
    replies = zip(*(read_jsonl(place / "replies.jsonl")[:REPLIES] for place in judged), strict=True)
    parts = [f"<pre>{escape(describe(summary))}</pre>", _stage(folder / "sft", "Supervised fine-tuning")]
    for number, place in enumerate(rounds, 1):
        which = f", round {number}" * (len(rounds) > 1)
        parts += [_stage(place / "reward_model", f"Reward model{which}"), _stage(place / "ppo", f"PPO{which}", False)]
    rows = [(_asked(models[0]), *(reply["response"] for reply in models)) for models in replies]
    return [*parts, "<h2>Replies, before and after</h2>", _table(["held-out prompt", "base", "SFT", "PPO"], rows)]


def report(folder: Path) -> str:
    """For the folder of a finished run, of one stage, or of a stage repeated with several seeds."""
    summary = read_json(folder / "summary.json")
    if (folder / "run.json").is_file():
        parts = _run(folder, summary)
    elif (folder / "seeds.json").is_file():
        parts = ["<pre>", escape("\n".join(spread_lines(summary["seeds"], summary["spread"]))), "</pre>"]
        parts += [_stage(folder / f"seed-{seed}", f"Seed {seed}") for seed in summary["seeds"]]
    else:
        parts = [_stage(folder, "Training")]
    title = escape(f"Tercet: {folder.resolve().name}")
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    head += f"<title>{title}</title><style>{STYLE}</style>"
    return f'<!doctype html><html lang="en">{head}<main><h1>{title}</h1>{"".join(parts)}</main></html>'


def write_report(folder: Path) -> None:
    with replacing(folder / "report.html") as file:
        file.write(report(folder).encode())
