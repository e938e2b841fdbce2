"""Figures as text for the terminal."""

from typing import Any

Row = dict[str, Any]
# field: (heading, digits)
COLUMNS = {
    "followed": ("followed", 2),
    "correct": ("correct", 2),
    "win_rate": ("wins", 2),
    "length_controlled": ("at equal length", 2),
    "flagged": ("flagged", 2),
    "stopped": ("stopped", 2),
    "tokens": ("tokens", 1),
    "empty": ("empty", 2),
    "echo": ("echo", 2),
    "repetition": ("repetition", 2),
    "variety": ("variety", 2),
    "kl": ("KL", 1),
    "perplexity": ("perplexity", 1),
}


def number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def with_interval(value: float | None, interval: list[float] | None, digits: int = 2) -> str:
    return number(value, digits) + (f" ({interval[0]:.{digits}f} to {interval[1]:.{digits}f})" if interval else "")


def aligned(cells: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in cells]


def _cautions(row: Row) -> list[str]:
    notes = []
    if row["judge_was_trained_against"]:
        notes.append("was trained against this judge, or chosen by it, so its wins do not show that it got better")
    if row["judged"] is not None and row["judged"] < row["n"]:
        notes.append(f"got a verdict on only {row['judged']} of {row['n']} prompts")
    if row["judged"] and row["win_rate_interval"][0] > 0.5 >= row["length_controlled_interval"][0]:
        notes.append("wins, but length may account for that")
    return [f"{row['model']} {note}." for note in notes]


def evaluation_text(rows: list[Row]) -> str:
    """A line for each measure, and a column for each model."""
    cells = [["", *(row["model"] for row in rows)]]
    for name, (heading, digits) in COLUMNS.items():
        if any(row[name] is not None for row in rows):
            cells.append([heading, *(with_interval(row[name], row.get(f"{name}_interval"), digits) for row in rows)])
    against = f" Wins are against {rows[0]['model']}." if rows[0]["win_rate"] else ""
    notes = [note for row in rows for note in _cautions(row)]
    return "\n".join([*aligned(cells), "", f"{rows[0]['n']} prompts, with 95% intervals.{against}", *notes])
