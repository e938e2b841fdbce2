"""The `data convert` command."""

import json
from collections.abc import Iterator
from itertools import islice, permutations
from statistics import mode
from typing import Any

from tercet.data import starter
from tercet.data.loading import load
from tercet.data.reading import read_entries
from tercet.data.records import AnyRecord, Comparison, Demonstration, Prompt, Rating, Text, Unusable, assistant
from tercet.data.rows import Names
from tercet.data.sources import read_rows
from tercet.data.turns import until_last_reply
from tercet.messages import UserError, quiet
from tercet.settings import ConvertSettings, DataSettings, Use

USES: dict[type, Use] = {Comparison: "comparisons", Rating: "comparisons", Prompt: "prompts", Text: "texts"}


def own_use(settings: DataSettings) -> Use:
    """What most of the first records are."""
    source, names = settings.data[0], Names(settings.columns, settings.roles)
    if source in starter.NAMES:
        return "demonstrations" if source == "starter" else "prompts"
    if source.startswith("/dev/"):
        raise UserError("a pipe can be read only once, so it needs --as")
    with quiet():
        entries = read_entries(read_rows(source, "texts" if source.endswith(".txt") else "", names), names)
        kinds = (type(entry.record) for entry in entries if not isinstance(entry.record, Unusable))
        return mode([USES.get(kind, "demonstrations") for kind in islice(kinds, 20)] or ["demonstrations"])


def for_trl(record: AnyRecord) -> Iterator[dict[str, Any]]:
    """In TRL's conversational forms."""
    match record:
        case Comparison(ranks=None):
            raise Unusable("no ranks")
        case Comparison(ranks=list(ranks)):
            for (rank, chosen), (other, rejected) in permutations(zip(ranks, record.responses, strict=True), 2):
                if rank < other and chosen != rejected:
                    yield {
                        "prompt": record.conversation(),
                        "chosen": [assistant(chosen)],
                        "rejected": [assistant(rejected)],
                    }
        case Rating():
            yield {"prompt": record.conversation(), "completion": [assistant(record.response)], "label": record.label}
        case Demonstration():
            yield {"messages": until_last_reply(record.messages)}
        case Prompt():
            yield {"prompt": record.prompt if record.raw else record.conversation()}
        case Text():
            yield {"text": record.text}


def convert(settings: ConvertSettings) -> Iterator[dict[str, Any]]:
    """Nothing is printed unless the whole of the data can be read."""

    def rows(record: Any) -> list[dict[str, Any]]:
        made = list(for_trl(record)) if settings.to == "trl" else [record.as_json()]
        if not made:
            raise Unusable("only tied or identical responses")
        json.dumps(made, ensure_ascii=False).encode()  # half a character raises here, where the line is known
        return made

    use = settings.as_ or own_use(settings)
    for made in load(settings, "comparisons or thumbs" if use == "comparisons" else use, rows)[0]:
        yield from made
