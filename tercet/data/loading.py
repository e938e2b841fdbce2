"""From --data to a store of prepared records, with an account of every row."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, repeat, zip_longest
from typing import Any

from tercet.data.kinds import CONVERTERS
from tercet.data.reading import Entry, at, read_entries
from tercet.data.records import Record, Unusable, Unwanted
from tercet.data.rows import Names
from tercet.data.sources import read_rows
from tercet.data.store import Store
from tercet.messages import UserError, progress, say
from tercet.settings import DataSettings, Kind, TrainSettings

PLACES_SHOWN = 3
REASONS_SHOWN = 10


@dataclass
class Tally:
    """It counts rows of the source, of which a record may take several."""

    kept: int = 0
    records: int = 0
    lost: int = 0  # those of the dropped rows that are a sign of a fault
    layouts: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    shortened: Counter[str] = field(default_factory=Counter)  # kept records, by reason
    places: dict[str, list[str]] = field(default_factory=dict)  # the first few for each reason
    most_places: int = PLACES_SHOWN
    place: str = ""  # of the latest record

    def keep(self, entry: Entry, shortened: str) -> None:
        self.kept, self.records, self.place = self.kept + entry.rows, self.records + 1, entry.place
        if shortened:
            self.shortened[shortened] += 1
            self._note(shortened, entry.place)

    def drop(self, entry: Entry, reason: Unusable) -> None:
        self.dropped[str(reason)] += entry.rows
        self.lost += 0 if isinstance(reason, Unwanted) else entry.rows
        self._note(str(reason), entry.place)

    def counts(self) -> dict[str, int]:
        return {"read": self.kept + self.dropped.total(), "kept": self.kept, "dropped": self.dropped.total()}

    def refusal(self, most: float) -> str | None:
        """Why training should not start."""
        if (share := self.lost / max(1, self.lost + self.kept)) <= most:
            return None
        enough = min(1, int(share * 100 + 1) / 100)
        return f"{share:.0%} of the rows cannot be used; mend what is listed, or pass --max-dropped {enough} to go on"

    def __str__(self) -> str:
        made = f" (as {self.records} records)" * (self.records != self.kept)
        lines = ["read {read} rows: kept {kept}{made}, dropped {dropped}".format(made=made, **self.counts())]
        lines += [f"  {n} with {why} ({self._where(why)})" for why, n in self.dropped.most_common(REASONS_SHOWN)]
        lines += [f"  {n} kept, but {why} ({self._where(why)})" for why, n in self.shortened.most_common()]
        return "\n".join(lines)

    def _note(self, reason: str, place: str) -> None:
        if len(places := self.places.setdefault(reason, [])) <= self.most_places:
            places.append(place)

    def _where(self, reason: str) -> str:
        places = self.places[reason]
        return "; ".join(places[: self.most_places]) + "; ..." * (len(places) > self.most_places)


def prepared[Item](
    settings: DataSettings, kind: Kind, prepare: Callable[[Any], Item], tally: Tally, names: Names
) -> Iterator[tuple[list[str], int, Item]]:
    """Each record's split keys, source and prepared form. A malformed row is an error; an unusable one is counted."""
    opened = [read_entries(read_rows(source, kind, names), names) for source in settings.data]
    sources = [zip(repeat(number), entries) for number, entries in enumerate(opened)]
    # The sources take turns, so that a limit draws on all of them.
    for source, entry in filter(None, chain.from_iterable(zip_longest(*sources))):
        tally.layouts[entry.layout] += entry.rows
        with at(entry.place):
            try:
                if isinstance(entry.record, Unusable):
                    raise entry.record
                record = CONVERTERS[kind](entry.record)
                keys = record.split_keys() if isinstance(record, Record) else [record.split_key()]
                "".join(keys).encode()  # JSON can hold half a character, which no tokenizer takes
                item = prepare(record)
            except Unusable as reason:
                tally.drop(entry, reason)
                continue
        tally.keep(entry, getattr(record, "shortened", "") or getattr(entry.record, "shortened", ""))
        yield keys, source, item
        if tally.records == settings.limit:
            break
    if names.unseen:
        raise UserError(f"--columns names {min(names.unseen)}, and the data has no such column")


def load[Item](
    settings: DataSettings, kind: Kind, prepare: Callable[[Any], Item] = lambda record: record
) -> tuple[Store[Item], Tally]:
    """Read and prepare every record. For training, too many unusable ones are an error."""
    tally, names = Tally(), Names(settings.columns, settings.roles)
    with progress("reading", None, "record", prepared(settings, kind, prepare, tally, names), delay=5) as entries:
        store = Store.write(entries)
    if not tally.records:
        found = f", read as {', '.join(tally.layouts)}" * bool(tally.layouts)
        raise UserError(f"no usable {kind} in {', '.join(settings.data)}{found}; {tally}")
    if isinstance(settings, TrainSettings) and (refusal := tally.refusal(settings.max_dropped)):
        raise UserError(f"{refusal}\n{tally}")
    for name in tally.layouts:
        if "(" in name:  # it was recognised by names that are not its own, so the user should see it
            say(f"layout: {name}")
    say(str(tally))
    return store, tally
