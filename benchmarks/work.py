"""What both sides are given: the jobs, and their rows in Tercet's own records."""

import json
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

import torch
import transformers

from tercet.data.loading import load
from tercet.data.records import Comparison
from tercet.engine.folders import write_jsonl
from tercet.engine.models import load_renderer
from tercet.engine.packing import Group
from tercet.messages import quiet
from tercet.settings import DataSettings

LONGEST = 500  # tokens in a prompt and its reply
REPLY_TOKENS = 64


@dataclass
class Job:
    stage: str
    model: str
    rows: str
    precision: str
    lora_rank: int
    batch_size: int
    options: dict

    def as_text(self):
        return json.dumps(asdict(self))

    @property
    def reward_model(self):
        return str(Path(self.rows).with_name("reward_model"))


@dataclass
class Work:
    stage: str
    rows: int
    batch_size: int
    ours: dict[str, dict]  # a row's label, and the settings beyond the defaults
    peers: dict[str, list[dict]]  # by precision: TRL's settings, the best first


def _both(*options):
    return {"fp32": list(options), "bf16": list(options)}


PAIRS = _both({"micro": 1}, {"micro": 2})
WORK = {
    "sft": Work(
        "sft", 32, 16, {"SFT": {}}, _both({"micro": 1}, {"micro": 1, "packed": 512}, {"micro": 1, "packed": 1024})
    ),
    "rankings-4": Work("reward_model", 4, 4, {"Rankings of 4": {}}, PAIRS),
    "rankings-9": Work("reward_model", 1, 1, {"Rankings of 9": {}}, PAIRS),
    "pairs": Work("reward_model", 16, 8, {"HH pairs": {}}, PAIRS),
    "ppo": Work(
        "ppo",
        32,
        32,
        {"PPO, separate critic": {"critic": "separate", "samples_per_prompt": 1}, "PPO, defaults": {}},
        _both(
            {"micro": 4, "rollout": 32},
            {"micro": 8, "rollout": 32},
            {"micro": 4, "rollout": 16},
        ),
    ),
    "sampling": Work("sampling", 32, 32, {"Sampling, against `generate`": {}}, _both({"micro": 32}, {"micro": 16})),
}


def _records(source, kind):
    with quiet():
        return iter(load(DataSettings(data=[source], limit=3000), kind)[0])


def _rankings(source, count):
    """The best `count` replies of rankings that have as many."""
    for record in _records(source, "comparisons"):
        if record.ranks and len(set(record.responses)) == len(set(record.ranks)) == len(record.ranks) >= count:
            responses = [text for _, text in sorted(zip(record.ranks, record.responses, strict=True))][:count]
            yield Comparison(prompt=record.conversation(), responses=responses, ranks=list(range(count)))


def _nines(source):
    """OASST1 has few rankings of nine, so each of these takes its replies from three rankings of three."""
    threes = _rankings(source, 3)
    for parts in zip(threes, threes, threes, strict=False):
        responses = [text for part in parts for text in part.responses]
        yield Comparison(prompt=parts[0].prompt, responses=responses, ranks=list(range(9)))


def _save_reward_model(model, folder):
    """With a random head: its scores mean nothing, and cost the same."""
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def _operations(model, lora_rank, groups, has_head):
    """The multiplies that training cannot do without, in FLOP, with each prompt and each reply counted once."""
    with torch.device("meta"):
        shape = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model))
    trunk = shape.base_model.num_parameters(exclude_embeddings=True) * sum(group.tokens for group in groups)
    head = shape.get_output_embeddings().weight.numel() * sum(len(group.replies[0]) for group in groups)
    return (4 if lora_rank else 6) * (trunk + head * has_head)  # frozen weights need no gradient


def prepare(name, folder, flags):
    """Write a work's rows. Returns their file, and the FLOP of training on them (0 where that is not fixed)."""
    work, renderer = WORK[name], load_renderer(flags.model)
    if work.stage == "sft":
        pairs = ((row, renderer.demonstration(row.messages)[0]) for row in _records(flags.dolly, "demonstrations"))
    elif work.stage == "reward_model":
        sources = {
            "rankings-4": _rankings(flags.oasst, 4),
            "rankings-9": _nines(flags.oasst),
            "pairs": _rankings(flags.hh, 2),
        }
        pairs = ((row, renderer.exchange(row.conversation(), row.responses)) for row in sources[name])
    else:
        prompts = (row for row in _records(flags.dolly, "prompts") if "\n" not in row.prompt)  # those with no context
        pairs = ((row, Group(renderer.ids_of(row), [])) for row in prompts)
    chosen = list(islice((pair for pair in pairs if pair[1].longest < LONGEST), work.rows))
    path = folder / f"{name}.jsonl"
    write_jsonl(path, (row.as_json() for row, _ in chosen))
    if work.stage == "ppo":
        _save_reward_model(flags.model, path.with_name("reward_model"))
    if work.stage in ("ppo", "sampling"):
        return path, 0
    return path, _operations(flags.model, flags.lora_rank, [group for _, group in chosen], work.stage == "sft")
