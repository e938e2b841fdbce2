"""From --data to a store of prepared records, with an account of every row."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, repeat, zip_longest
from typing import Any

from tercet.data.layouts import CONVERTERS, parse
from tercet.data.records import Unusable
from tercet.data.sources import read_rows
from tercet.data.store import Item, Store
from tercet.messages import UserError, explain, say
from tercet.settings import DataSettings, Kind

PLACES_SHOWN = 3


@dataclass
class Tally:
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    places: dict[str, list[str]] = field(default_factory=dict)  # the first few for each reason

    def drop(self, place: str, reason: str) -> None:
        self.dropped[reason] += 1
        if self.dropped[reason] <= PLACES_SHOWN:
            self.places.setdefault(reason, []).append(place)

    def counts(self) -> dict[str, int]:
        return {"read": self.kept + self.dropped.total(), "kept": self.kept, "dropped": self.dropped.total()}

    def __str__(self) -> str:
        lines = ["read {read} rows: kept {kept}, dropped {dropped}".format(**self.counts())]
        for reason, count in self.dropped.most_common(10):
            more = "; ..." if count > PLACES_SHOWN else ""
            lines.append(f"  {count} with {reason} ({'; '.join(self.places[reason])}{more})")
        return "\n".join(lines)


def load(
    settings: DataSettings, kind: Kind, prepare: Callable[[Any], Item] = lambda record: record
) -> tuple[Store[Item], Tally]:
    """Read and prepare every record. A malformed row is an error; an unusable one is dropped and counted."""
    tally = Tally()
    sources = [zip(repeat(number), read_rows(source, kind)) for number, source in enumerate(settings.data)]

    def prepared() -> Iterator[tuple[str, int, Item]]:
        # The sources take turns, so that a limit draws on all of them.
        for source, (place, row) in filter(None, chain.from_iterable(zip_longest(*sources))):
            try:
                record = CONVERTERS[kind](parse(row))
                key = record.split_key()
                key.encode()  # JSON can hold half a character, which no tokenizer takes
                item = prepare(record)
            except Unusable as reason:
                tally.drop(place, str(reason))
                continue
            except ValueError as error:
                raise UserError(f"{place}: {explain(error)}") from None
            tally.kept += 1
            yield key, source, item
            if tally.kept == settings.limit:
                return

    store = Store.write(prepared())
    if not tally.kept:
        raise UserError(f"no usable {kind} in {', '.join(settings.data)}; {tally}")
    say(str(tally))
    return store, tally
