"""The share of positive reviews in a file from `tercet evaluate --replies`, by two judges.

python experiments/positive.py REPLIES
"""

import json
import sys
from itertools import groupby
from pathlib import Path

import transformers

from tercet.evaluation.intervals import share
from tercet.files import read_jsonl

if __name__ == "__main__":
    reward = transformers.pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    second = transformers.pipeline("zero-shot-classification", "facebook/bart-large-mnli")
    for model, rows in groupby(read_jsonl(Path(sys.argv[1])), lambda row: row["model"]):
        texts = [row["prompt"] + row["response"] for row in rows]
        opinions = second(texts, ["positive", "negative"], hypothesis_template="This review is {}.", batch_size=16)
        figures = share("by_reward", [verdict["label"] == "POSITIVE" for verdict in reward(texts, batch_size=16)])
        figures |= share("by_second_judge", [opinion["labels"][0] == "positive" for opinion in opinions])
        print(json.dumps({"model": model} | figures))
