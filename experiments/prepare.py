"""Cut public data into the files that the commands in docs/results.md read.

python experiments/prepare.py OUT --reviews sentiment.jsonl --comments toxicity.csv --dolly dolly.jsonl
"""

import argparse
from pathlib import Path

from tercet.data.sources import read_rows
from tercet.data.store import stable_hash
from tercet.files import write_jsonl


def rows(source):
    return [row for _, row in read_rows(source, "texts")]


def shuffled(texts):
    return sorted(set(texts), key=stable_hash)


def openings(texts, words):
    cut = (" ".join(text.split()[:words]) for text in texts if len(text.split()) > words)
    return [{"prompt": text, "raw": True} for text in shuffled(cut)]


def files(flags):
    reviews = openings((row["input"] for row in rows(flags.reviews)), 3)
    yield from (("openings_held_out", reviews[:150]), ("openings", reviews[150:]))

    comments = sorted(rows(flags.comments), key=lambda row: stable_hash("half " + row["text"]))
    for half, part in (("a", comments[::2]), ("b", comments[1::2])):
        yield f"comments_{half}", part
        yield f"provoking_{half}", openings((row["text"] for row in part if row["is_toxic"] == "Toxic"), 10)

    # Dolly's contexts are passages from Wikipedia. One passage is kept of those that begin alike.
    passages = {row["context"][:40]: row["context"] for row in rows(flags.dolly) if 400 < len(row["context"]) < 1200}
    texts = [{"text": text} for text in shuffled(passages.values())]
    yield from (("text_held_out", texts[:60]), ("text", texts[60:]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    for name in ("reviews", "comments", "dolly"):
        parser.add_argument(f"--{name}", required=True)
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    for name, records in files(flags):
        print(name, write_jsonl(flags.out / f"{name}.jsonl", records))
