"""What both sides are given: each work's rows, and the settings worth trying for the peer."""

import argparse
from dataclasses import dataclass, replace
from itertools import islice

import synthetic
import torch
import transformers
from job import Job

from tercet.data.loading import load
from tercet.data.records import Comparison, Demonstration
from tercet.engine.models import load_renderer
from tercet.engine.packing import Group
from tercet.files import write_jsonl
from tercet.messages import quiet
from tercet.settings import DataSettings

SHORT = range(500)  # tokens in a prompt and its reply
LONG = range(1900, 2100)


@dataclass
class Work:
    stage: str
    records: str  # a key of RECORDS
    rows: int
    batch_size: int
    ours: dict[str, dict]  # a row's label, and the settings beyond the defaults
    on_cpu: list[dict]  # the peer's settings, the best on two cores first
    on_gpu: list[dict]
    lengths: range = SHORT


def _micro(*sizes, **more):
    return [{"micro": size, **more} for size in sizes]


SFT = _micro(1) + _micro(1, packed=512) + _micro(1, packed=1024), _micro(4, 2, packed=2048) + _micro(16)
PAIRS = _micro(1, 2), _micro(12, 6)
PPO = _micro(2, 4, 8, rollout=32), _micro(8, 16, rollout=32)
SAME_AS_TRL = {"critic": "separate", "samples_per_prompt": 1}
WORK = {
    "sft": Work("sft", "demonstrations", 64, 16, {"SFT": {}}, *SFT),
    "rankings-4": Work("reward_model", "fours", 12, 4, {"Rankings of 4": {}}, *PAIRS),
    "rankings-9": Work("reward_model", "nines", 1, 1, {"Rankings of 9": {}}, *PAIRS),
    "pairs": Work("reward_model", "pairs", 16, 8, {"HH pairs": {}}, *PAIRS),
    "ppo": Work("ppo", "prompts", 32, 32, {"PPO, separate critic": SAME_AS_TRL, "PPO, defaults": {}}, *PPO),
    "sampling": Work("sampling", "prompts", 32, 32, {"Sampling": {}}, _micro(32, 16), _micro(512, 128, 32)),
    "scoring": Work("scoring", "fours", 16, 16, {"Scoring": {}}, _micro(1, 4, 8), _micro(64, 16)),
}
STANDARD = list(WORK)
# TRL counts packed rows, so 16 of them hold as many tokens as 200 of Tercet's.
LARGE = {"SFT, 32,000 tokens an update": {"batch_size": 200}}, _micro(1, packed=2048), _micro(4, 2, packed=2048)
WORK |= {
    "large-sft": Work("sft", "demonstrations", 175, 16, *LARGE),
    "long-sft": Work("sft", "demonstrations", 2, 2, {"SFT, 2,000 tokens": {}}, _micro(1), _micro(2), LONG),
    "long-pairs": Work("reward_model", "pairs", 2, 2, {"Pairs, 2,000 tokens": {}}, _micro(1), _micro(2), LONG),
    "long-ppo": Work(
        "ppo", "prompts", 4, 4, {"PPO, 2,000 tokens": SAME_AS_TRL}, _micro(1, rollout=4), _micro(2, rollout=4), LONG
    ),
}


def common_flags(about):
    parser = argparse.ArgumentParser(description=about, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random", choices=list(synthetic.SHAPES), help="a random model and rows, with no network")
    parser.add_argument("--only", nargs="+", choices=list(WORK), default=STANDARD)
    parser.add_argument("--lora-rank", type=int, default=16)
    parser.add_argument("--scale", type=int, default=1, help="so many times the rows and the steps")
    parser.add_argument("--dolly", default="databricks/databricks-dolly-15k")
    parser.add_argument("--oasst", default="OpenAssistant/oasst1?lang=en")
    parser.add_argument("--hh", default="Anthropic/hh-rlhf?data_dir=helpful-base&split=test")
    return parser


def _records(source, kind, flags):
    with quiet():
        return iter(load(DataSettings(data=[source], limit=3000 * flags.scale), kind)[0])


def _rankings(source, count, flags):
    """The best `count` replies of rankings that have as many."""
    for record in _records(source, "comparisons", flags):
        if record.ranks and len(set(record.responses)) == len(set(record.ranks)) == len(record.ranks) >= count:
            responses = [text for _, text in sorted(zip(record.ranks, record.responses, strict=True))][:count]
            yield Comparison(prompt=record.conversation(), responses=responses, ranks=list(range(count)))


def _nines(flags):
    """OASST1 has few rankings of nine, so each of these takes its replies from three rankings of three."""
    threes = _rankings(flags.oasst, 3, flags)
    for parts in zip(threes, threes, threes, strict=False):
        responses = [text for part in parts for text in part.responses]
        yield Comparison(prompt=parts[0].prompt, responses=responses, ranks=list(range(9)))


RECORDS = {
    "demonstrations": lambda flags: _records(flags.dolly, "demonstrations", flags),
    "fours": lambda flags: _rankings(flags.oasst, 4, flags),
    "nines": _nines,
    "pairs": lambda flags: _rankings(flags.hh, 2, flags),
    # Those with no context.
    "prompts": lambda flags: (row for row in _records(flags.dolly, "prompts", flags) if "\n" not in str(row.prompt)),
}


def _render(record, renderer):
    if isinstance(record, Demonstration):
        return renderer.demonstration(record.messages)[0]
    if isinstance(record, Comparison):
        return renderer.exchange(record.conversation(), record.responses)
    return Group(renderer.ids_of(record), [])


def _lengthened(records, renderer, flags):
    """Each record after earlier turns, which are demonstrations."""
    exchanges = RECORDS["demonstrations"](flags)
    for record in records:
        name = "messages" if isinstance(record, Demonstration) else "prompt"
        turns = record.messages if name == "messages" else record.conversation()
        while _render(record, renderer).longest < LONG.start:
            turns = [*next(exchanges).messages, *turns]
            record = replace(record, **{name: turns})
        yield record


def write_rows(path, records, renderer):
    groups = [_render(record, renderer) for record in records]
    write_jsonl(path, (record.as_json() for record in records))
    write_jsonl(path.with_suffix(".ids"), (vars(group) | {"untrained": sorted(group.untrained)} for group in groups))
    return groups


def save_scorer(model, folder):
    """The head is random: its scores cost the same."""
    torch.manual_seed(0)
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
    scorer.save_pretrained(folder / "reward_model")
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder / "reward_model")
    return str(folder / "reward_model")


def set_up(flags, folder):
    """With --random, makes the model and rows."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if flags.random:
        flags.model = synthetic.save_model(flags.random, folder / "model")
        flags.dolly, flags.oasst, flags.hh = synthetic.save_rows(flags.random, 200 * flags.scale, folder)
    save_scorer(flags.model, folder)


def prepare(work, folder, precision, flags):
    """Write a work's rows. Returns its job, and the rows' tokens."""
    renderer, records = load_renderer(flags.model), RECORDS[work.records](flags)
    if work.lengths == LONG:
        records = _lengthened(records, renderer, flags)
    fitting = (record for record in records if _render(record, renderer).longest in work.lengths)
    chosen = list(islice(fitting, work.rows * flags.scale))
    if len(chosen) < work.rows * flags.scale:
        raise SystemExit(f"the data holds only {len(chosen)} rows for this work; lower --scale")
    groups = write_rows(folder / "rows.jsonl", chosen, renderer)
    places = flags.model, str(folder / "reward_model"), str(folder / "rows.jsonl")
    rate = 3e-4 if flags.lora_rank else 1e-5
    return Job(
        work.stage, *places, precision, flags.lora_rank, work.batch_size, flags.scale, learning_rate=rate
    ), groups
