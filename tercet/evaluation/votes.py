"""A human win rate, from blind judgements that name the model behind each reply."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, combinations
from statistics import fmean
from typing import Any, NamedTuple

from tercet.data.kinds import as_comparison
from tercet.data.layouts import parse
from tercet.data.reading import at
from tercet.data.rows import Names
from tercet.data.sources import read_rows
from tercet.evaluation.win_rates import win_figures
from tercet.messages import UserError
from tercet.settings import VoteSettings


class Reply(NamedTuple):
    rank: int
    text: str


def _second_wins(first: Reply, second: Reply) -> float:
    """Equal texts tie, whichever was picked."""
    return 0.5 if first.rank == second.rank or first.text == second.text else float(second.rank < first.rank)


def _outcomes(row: Any, names: Names | None) -> Iterator[tuple[tuple[str, str], float, int]]:
    """For each two models in a judgement: the second's share of wins, and by how much its replies are longer."""
    record, models = as_comparison(parse(row, names)), row.get("models")
    if not record.ranks or not isinstance(models, list) or len(models) != len(record.ranks):
        raise ValueError("a vote needs responses, ranks and models, with an entry for each reply")
    replies = defaultdict(list)
    for model, rank, text in zip(models, record.ranks, record.responses, strict=True):
        replies[str(model)].append(Reply(rank, text))
    for first, second in combinations(sorted(replies, reverse=True), 2):
        pairs = [(one, other) for one in replies[first] for other in replies[second]]
        wins = fmean(_second_wins(one, other) for one, other in pairs)
        yield (first, second), wins, round(fmean(len(other.text) - len(one.text) for one, other in pairs))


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
