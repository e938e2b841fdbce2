"""Small line charts, as images that a page carries within itself."""

from base64 import b64encode
from html import escape
from io import BytesIO

Line = list[tuple[float, float]]
MOST_POINTS = 400


def _thinned(line: Line) -> Line:
    """A long run's steps are averaged, so that the file stays small."""
    size = -(-len(line) // MOST_POINTS)
    runs = [line[start : start + size] for start in range(0, len(line), size)]
    return [(sum(x for x, _ in run) / len(run), sum(y for _, y in run) / len(run)) for run in runs]


def chart(title: str, across: str, lines: dict[str, Line], joined: bool = True) -> str:
    """Empty if there is nothing to draw. Unless `joined`, the first line is drawn as dots."""
    from matplotlib import rc_context  # slow to import, and only a report needs it
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    lines = {label: _thinned(line) for label, line in lines.items() if line}
    if not lines:
        return ""
    image = BytesIO()
    with rc_context({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9}):
        axes = Figure(figsize=(4.4, 3.2)).add_axes((0.13, 0.15, 0.83, 0.69), xlabel=across)
        drawn = []
        for index, line in enumerate(lines.values()):
            style = "o-" if len(line) < 25 else "-"
            drawn += axes.plot(*zip(*line, strict=True), style if joined or index else ".", markersize=4, linewidth=1.3)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=across == "step"))
        axes.yaxis.set_major_locator(MaxNLocator(5))
        axes.spines[["top", "right"]].set_visible(False)
        if len(lines) > 1:
            labels = [label[-26:] for label in lines]
            axes.legend(
                drawn, labels, loc="lower left", bbox_to_anchor=(-0.1, 1), ncols=2, frameon=False, labelspacing=0.1
            )
        axes.figure.savefig(image, format="svg")  # type: ignore[union-attr]
    source = f"data:image/svg+xml;base64,{b64encode(image.getvalue()).decode()}"
    return f'<figure><figcaption>{escape(title)}</figcaption><img alt="{escape(title)}" src="{source}"></figure>'
