"""A human win rate, from blind judgements that name the model behind each reply."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, combinations
from statistics import fmean
from typing import Any

from tercet.data.kinds import as_comparison
from tercet.data.layouts import parse
from tercet.data.reading import at
from tercet.data.rows import Names
from tercet.data.sources import read_rows
from tercet.evaluation.win_rates import win_figures
from tercet.messages import UserError
from tercet.settings import VoteSettings


def _outcomes(row: Any, names: Names | None) -> Iterator[tuple[tuple[str, str], float, int]]:
    """For each two models in a judgement: the second's share of wins, and by how much its replies are longer."""
    record, models = as_comparison(parse(row, names)), row.get("models")
    if not record.ranks or not isinstance(models, list) or len(models) != len(record.ranks):
        raise ValueError("a vote needs responses, ranks and models, with an entry for each reply")
    replies = defaultdict(list)
    for model, rank, text in zip(models, record.ranks, record.responses, strict=True):
        replies[str(model)].append((rank, len(text)))
    for first, second in combinations(sorted(replies, reverse=True), 2):
        pairs = [(one, other) for one in replies[first] for other in replies[second]]
        wins = fmean((1 + (other[0] < one[0]) - (other[0] > one[0])) / 2 for one, other in pairs)
        yield (first, second), wins, round(fmean(other[1] - one[1] for one, other in pairs))


def tally(rows: Iterable[tuple[str, Any]], names: Names | None = None) -> list[dict[str, Any]]:
    """A row for each two models that have met. One judgement counts once, however many replies it ranks."""
    meetings = defaultdict(list)
    for place, row in rows:
        with at(place):
            for pair, *outcome in _outcomes(row, names):
                meetings[pair].append(outcome)
    return [
        {"model": second, "against": first} | win_figures([win for win, _ in met], [int(more) for _, more in met])
        for (first, second), met in meetings.items()
    ]


def votes(settings: VoteSettings) -> Iterator[dict[str, Any]]:
    names = Names(settings.columns, settings.roles)
    rows = tally(chain.from_iterable(read_rows(source, "comparisons", names) for source in settings.data), names)
    if not rows:
        raise UserError("no judgement there compares two different models")
    yield from rows
