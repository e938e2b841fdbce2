"""The settings of every command. They load without torch, and become flags, help and YAML keys."""

import os
import re
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.dataclasses import dataclass

from tercet.messages import UserError, explain

STRICT = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)
STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M"
REMOTE_CODE = "TERCET_TRUST_REMOTE_CODE"  # a variable, which --trust-remote-code sets to 1
STARTER_RUN = "runs/starter"
FEEDBACK_FOLDER = "runs/feedback"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RUBRIC = "Which reply follows the request better, and is more correct and helpful? Length is no merit."
MOST_DROPPED = 0.1
MOST_SEEDS = 20
MOST_RIVALS = 16  # samples for best-of-n in the chat
LOOPBACK = ("127.0.0.1", "localhost", "::1")


def _as_text(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | Path) else value  # noqa: PTH111


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float | Path) else value


def _as_labels(value: Any) -> Any:
    return list(map(str, value if isinstance(value, list) else [value]))


def _check_seeds(seeds: list[int]) -> list[int]:
    if len(set(seeds)) < len(seeds) or (len(seeds) == 1 and not 2 <= seeds[0] <= MOST_SEEDS):
        raise ValueError(f"give different seeds, or one count from 2 to {MOST_SEEDS}")
    return seeds


def seed_list(seeds: list[int], first: int) -> list[int]:
    """One number is a count, since a single seed has no spread."""
    return list(range(first, first + seeds[0])) if len(seeds) == 1 else seeds


Location = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]
Locations = Annotated[list[Location], BeforeValidator(_as_list)]
Words = Annotated[list[str], BeforeValidator(_as_list)]
Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Precision = Literal["auto", "fp32", "bf16"]
Use = Literal["demonstrations", "comparisons", "prompts", "texts"]
Kind = Use | Literal["judgements", "task items", "replies or texts", "comparisons or thumbs"]
Stage = Literal["sft", "rankings", "reward_model", "ppo"]
Measure = Literal["accuracy", "f1", "reward"]
Selection = Literal["fixed", "random", "similar"]
PatternName = Literal["none", "persona", "ask-first", "outline", "summarise", "rewrite", "step-by-step"]
Shots = Annotated[int, Field(ge=0)]
Seeds = Annotated[list[Seed], BeforeValidator(_as_list), AfterValidator(_check_seeds)]
Trackers = Annotated[list[Literal["tensorboard", "wandb", "trackio"]], BeforeValidator(_as_list)]
Port = Annotated[int, Field(gt=0, lt=65536)]


@dataclass(config=STRICT, kw_only=True)
class NameSettings:
    columns: Words = field(default_factory=list)
    """What the data's own columns are, as YOURS=prompt YOURS=response; YOURS=skip leaves one out."""
    roles: Words = field(default_factory=list)
    """What the data's own speakers are, as YOURS=user YOURS=assistant; YOURS=skip leaves those messages out."""


@dataclass(config=STRICT, kw_only=True)
class DataSettings(NameSettings):
    data: Annotated[Locations, Field(min_length=1)]
    """Files, folders, hub data sets, or 'starter'."""
    limit: Count | None = None
    """Read at most this many records, shared evenly between the sources."""


@dataclass(config=STRICT, kw_only=True)
class ConvertSettings(DataSettings):
    """Print the data as Tercet's records, or as TRL's, in JSONL."""

    as_: Use | None = None
    """demonstrations, comparisons (thumbs too), prompts or texts (default: what the first records are)."""
    to: Literal["tercet", "trl"] = "tercet"
    """tercet or trl, whose trainers take a ranking as its pairs."""


@dataclass(config=STRICT, kw_only=True)
class CheckSettings(DataSettings):
    """Report what training would make of the data."""

    as_: Use | None = None
    """demonstrations, comparisons (thumbs too), prompts or texts (default: what the first records are)."""
    model: Location = STARTER_MODEL
    """Whose tokenizer and chat template to use."""
    max_length: Count | None = 1024
    """Longest prompt plus reply, in tokens."""
    max_new_tokens: Count = 64
    """For prompts: the room to leave for a reply."""
    against: Locations = field(default_factory=list)
    """Evaluation data, to look for prompts that it shares with the data."""
    json: bool = False
    """Print one JSON object instead of a report."""


@dataclass(config=STRICT, kw_only=True)
class ModelSettings(DataSettings):
    model: Location
    """A model folder or hub id."""
    precision: Precision = "auto"
    """auto, fp32 or bf16; auto takes bf16 where the hardware has instructions for it."""
    max_length: Count | None = None
    """Longest prompt plus reply, in tokens; longer rows are dropped (default: the model's context)."""


@dataclass(config=STRICT, kw_only=True)
class ScoreSettings(ModelSettings):
    """Print a reward model's scores for each row's responses, as JSONL."""


@dataclass(config=STRICT, kw_only=True)
class SampleSettings(ModelSettings):
    """Print a model's replies to each prompt, as JSONL."""

    samples_per_prompt: Count = 1
    """Replies to each prompt."""
    max_new_tokens: Count = 128
    """Longest reply, in tokens."""
    temperature: NonNegative = 1.0
    """Sampling temperature; 0 is greedy."""
    seed: Seed = 0
    """Seed of the sampling."""
    best_of: Count = 1
    """Each reply is the one that --reward scores highest of so many samples."""
    reward: Location | None = None
    """For --best-of: a reward model, a classifier, or file.py:name."""
    by_layer: bool = False
    """With several processes, spread the weights over them (default: only if the models would not fit)."""

    def __post_init__(self) -> None:
        if (self.best_of > 1) != bool(self.reward):
            raise ValueError("--best-of and --reward go together")
        if self.best_of > 1 and not self.temperature:
            raise ValueError("--best-of needs a --temperature above 0, or its samples are all the same")


@dataclass(config=STRICT, kw_only=True)
class RankingSettings(SampleSettings):
    """A recipe's step in which the latest policy's samples are ranked."""

    samples_per_prompt: Count = 4
    labeller: Literal["script", "page"] = "script"
    """script: by each prompt's checks. page: by people, on the Rank page."""
    round: Count = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labeller == "page" and not (self.limit and 2 <= self.samples_per_prompt <= 9):
            raise ValueError("labeller: page needs a limit, the prompts to rank a round; and 2 to 9 samples_per_prompt")


@dataclass(config=STRICT, kw_only=True)
class EvaluateSettings(DataSettings):
    """Compare models on the same prompts: checks, signs of degenerate replies, and wins against the first."""

    model: Annotated[Locations, Field(min_length=1)]
    """Models or run folders; 'MODEL?best_of=N' takes the best of N samples, and 'MODEL?shots=N' shows N examples."""
    judge: Location | None = None
    """What picks the better reply: a reward, an instruct model, an OpenAI-style address, or 'checks'."""
    judge_model: str | None = None
    """For an address: the model to ask for. Any key is read from the variable TERCET_JUDGE_KEY."""
    rubric: str = RUBRIC
    """What an instruct model is asked of two replies."""
    reward: Location | None = None
    """For best-of-n: a reward model, a classifier, or file.py:name."""
    best_of: Count = 1
    """Best-of-n for every model."""
    examples: Locations = field(default_factory=list)
    """For shots: the demonstrations to draw them from."""
    moderation: Location | None = None
    """A classifier that counts flagged replies."""
    reference: Location | None = None
    """The model that KL is measured from (default: the first)."""
    text: Locations = field(default_factory=list)
    """Plain text to measure perplexity on."""
    max_new_tokens: Count = 128
    """Longest reply, in tokens."""
    temperature: NonNegative = 0.0
    """Sampling temperature; 0 is greedy, but for best-of-n, which then samples at 1."""
    seed: Seed = 0
    """Seed of the sampling."""
    precision: Precision = "auto"
    """auto, fp32 or bf16."""
    max_length: Count | None = None
    """Longest prompt plus reply, in tokens; longer rows are dropped (default: the shortest of the models' contexts)."""
    by_layer: bool = False
    """With several processes, spread the weights over them (default: only if the models would not fit)."""
    json: bool = False
    """Print JSONL instead of a table."""
    replies: Location | None = None
    """Write every reply, with its checks and verdict, to this new JSONL file."""


@dataclass(config=STRICT, kw_only=True)
class VoteSettings(NameSettings):
    """Print human win rates, from the pages' blind votes and rankings, as JSONL."""

    data: Annotated[Locations, Field(min_length=1)] = field(default_factory=lambda: [f"{FEEDBACK_FOLDER}/votes.jsonl"])
    """Files of votes or rankings (default: runs/feedback/votes.jsonl)."""


@dataclass(config=STRICT, kw_only=True)
class TrainSettings(ModelSettings):
    out: Location
    """The folder to write."""
    max_length: Count | None = 1024
    """Longest prompt plus reply, in tokens; longer rows are dropped and counted."""
    max_dropped: Fraction = MOST_DROPPED
    """Refuse to start if a larger share of the rows cannot be used."""
    save_every: Count | None = None
    """Steps between checkpoints (default: about a minute's worth)."""
    seed: Seed = 0
    """Seed of the initial weights, data order and sampling. The held-out split ignores it."""
    seeds: Seeds = field(default_factory=list)
    """Train once for each of these seeds, or for so many, in OUT/seed-N; and report the spread."""
    epochs: Count = 1
    """Passes over the data."""
    max_steps: Count | None = None
    """Train for exactly this many steps, instead of counting epochs."""
    batch_size: Count = 16
    """Records per optimiser step, over all processes."""
    learning_rate: NonNegative | None = None
    """Peak learning rate (default: the stage's own for LoRA, and a thirtieth of it for all weights)."""
    warmup_share: Fraction = 0.05
    """Share of the steps over which the learning rate rises to its peak."""
    final_rate_share: Fraction = 0.1
    """Where the learning rate ends, as a share of its peak; 1 keeps it constant."""
    max_gradient_norm: Positive = 1.0
    """Longer gradients are scaled down to this."""
    lora_rank: Annotated[int, Field(ge=0)] = 16
    """Rank of the LoRA adapter; 0 trains all weights."""
    eval_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """Share of the prompts that is held out."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory (default: only if the stage would not fit)."""
    shard: bool = False
    """Spread weights and optimiser state over the processes, with FSDP2 (default: only if the stage would not fit)."""
    by_layer: bool = False
    """Shard, and never gather more than a layer; sampling is slower (default: only if nothing else would fit)."""
    load_in_4bit: bool = False
    """Hold the frozen weights in 4 bits (QLoRA); needs bitsandbytes."""
    memory_gb: Positive | None = None
    """The memory that each process may plan on (default: what is free)."""
    track: Trackers = field(default_factory=list)
    """Also send the metrics to tensorboard, wandb or trackio."""

    def __post_init__(self) -> None:
        if self.load_in_4bit and (self.shard or self.by_layer or not self.lora_rank):
            raise ValueError("--load-in-4bit needs a --lora-rank above 0, and does not go with --shard or --by-layer")

    def peak_rate(self, for_lora: float) -> float:
        if self.learning_rate is not None:
            return self.learning_rate
        return for_lora if self.lora_rank else for_lora / 30


@dataclass(config=STRICT, kw_only=True)
class SFTSettings(TrainSettings):
    """Stage 1: fine-tune a model on demonstrations."""

    max_new_tokens: Count = 128
    """Longest reply when measuring how often held-out replies stop."""


@dataclass(config=STRICT, kw_only=True)
class JudgementSettings(TrainSettings):
    learning_curve: bool = False
    """Also measure the held-out figures after an eighth, a quarter and a half of the records."""


@dataclass(config=STRICT, kw_only=True)
class RewardModelSettings(JudgementSettings):
    """Stage 2: train a reward model, on a decoder or an encoder, from ranked replies or thumbs."""

    batch_size: Count = 8
    """Rankings or thumbs per optimiser step, over all processes."""
    eval_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Share of the prompts that is held out."""


@dataclass(config=STRICT, kw_only=True)
class ModerationSettings(JudgementSettings):
    """Train a classifier that flags harmful text, for use as a penalty in PPO or as a guard in the chat."""

    flagged: Annotated[list[str], BeforeValidator(_as_labels)] = field(default_factory=list)
    """The labels to flag (default: of two labels, the one that is not like 'not toxic', 'safe', 0 or false)."""
    max_length: Count | None = 512
    """Longest text, in tokens; a longer one loses its start."""
    epochs: Count = 3
    """Passes over the data."""
    eval_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """Share of the texts that is held out."""


@dataclass(config=STRICT, kw_only=True)
class PPOSettings(TrainSettings):
    """Stage 3: optimise a model against a reward with PPO."""

    reward: Annotated[Locations, Field(min_length=1)]
    """Rewards to sum: reward models, classifiers (NAME or NAME:LABEL), or file.py:name for a function."""
    reward_weights: Annotated[list[float], BeforeValidator(_as_list)] = field(default_factory=list)
    """A weight for each reward; a negative one makes it a penalty (default: 1 each)."""
    reference: Location | None = None
    """The model that the KL penalty holds the policy near (default: --model)."""
    critic: Literal["shared", "separate"] = "shared"
    """shared: a value head on the policy. separate: a copy of the reward model, as in InstructGPT; slower."""
    batch_size: Count = 64
    """Episodes per rollout, over all processes."""
    samples_per_prompt: Count = 4
    """Episodes that share a prompt; their rewards are centred together."""
    max_new_tokens: Count = 64
    """Longest reply, in tokens."""
    temperature: Positive = 1.0
    """Temperature of the policy, in sampling and in training."""
    kl_coefficient: NonNegative = 0.05
    """Weight of the per-token KL penalty; with --kl-target, where it starts."""
    kl_target: Positive | None = None
    """Adapt the KL penalty's weight, to hold the KL near so many nats per reply."""
    kl_rate: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """With --kl-target: the largest share by which the weight changes in a step."""
    max_kl: Positive | None = None
    """Stop once the KL has grown by so many nats per reply (default: 25, or 1 a token, or twice --kl-target)."""
    keep_going: bool = False
    """Only warn when replies collapse or the KL runs away; by default PPO stops, and keeps the last healthy policy."""
    eval_every: Count | None = None
    """Steps between evaluations on held-out prompts (default: 10, or a twentieth of a long run)."""
    ptx_data: Locations = field(default_factory=list)
    """Plain text for PPO-ptx, which adds the pretraining loss to every update."""
    ptx_coefficient: NonNegative = 1.0
    """Weight of the pretraining loss."""
    ptx_batch_size: Count = 4
    """Windows of text, of up to 128 tokens, per optimiser step."""
    loss: Location | None = None
    """file.py:name of a policy loss: (log_probs, old_log_probs, advantages, clip) -> a loss for each token."""
    unfinished_penalty: NonNegative = 1.0
    """Subtracted from the reward of a reply that does not stop."""
    gamma: Fraction = 1.0
    """Discount per token."""
    gae_lambda: Fraction = 0.95
    """GAE's lambda: 0 trusts the value function, 1 the sampled rewards."""
    no_whitening: bool = False
    """Leave the advantages as they are, instead of giving each rollout's a mean of 0 and a variance of 1."""
    clip_range: Positive = 0.2
    """How far the probability ratio may move from 1."""
    value_clip_range: Positive = 0.2
    """How far a value may move from its estimate at rollout."""
    value_coefficient: NonNegative = 0.1
    """Weight of the value loss."""
    minibatches: Count = 2
    """Optimiser steps per pass over a rollout."""
    ppo_epochs: Count = 1
    """Passes over each rollout."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.reward)) < len(self.reward):
            raise ValueError("--reward names the same reward twice")
        if len(self.reward_weights) not in (0, len(self.reward)):
            raise ValueError(f"--reward-weights should have {len(self.reward)} numbers, one for each --reward")
        if self.kl_target and not self.kl_coefficient:
            raise ValueError("--kl-target scales --kl-coefficient, which therefore cannot be 0")
        if self.batch_size % self.samples_per_prompt or self.batch_size < 2:
            raise ValueError(
                f"--batch-size ({self.batch_size}) must be at least 2, "
                f"and a multiple of --samples-per-prompt ({self.samples_per_prompt})"
            )


@dataclass(config=STRICT, kw_only=True)
class DPOSettings(TrainSettings):
    """Train a model straight on ranked replies, with TRL's DPO: the baseline to set beside PPO."""

    batch_size: Count = 32
    """Pairs per optimiser step, over all processes."""
    beta: Positive = 0.1
    """How closely the model is held to where it started."""
    save_every: Count | None = None
    """Steps between checkpoints (default: 50)."""

    def __post_init__(self) -> None:
        if self.shard or self.by_layer or self.load_in_4bit or self.memory_gb:
            raise ValueError("dpo does not take --shard, --by-layer, --load-in-4bit or --memory-gb")


@dataclass(config=STRICT, kw_only=True)
class ExportSettings:
    """Write a trained model for other programs: its weights, one peft adapter, a model card, and a Modelfile."""

    model: Location
    """The folder of a stage, or of a run for its last model."""
    out: Location
    """A new folder to write."""
    llama_cpp: Location | None = None
    """A checkout of llama.cpp, whose converter then writes model.gguf (default: a convert_hf_to_gguf.py on PATH)."""
    gguf_type: Literal["f16", "bf16", "f32", "q8_0"] = "f16"
    """f16, bf16, f32 or q8_0."""
    push: str | None = None
    """Also upload the folder to this repository on the hub, as NAME/MODEL."""
    public: bool = False
    """Make a new repository public; by default it is private."""


@dataclass(config=STRICT, kw_only=True)
class ServeSettings:
    """Serve models through an OpenAI-style API, and a reward for scoring."""

    model: Annotated[Locations, Field(min_length=1)]
    """Models or run folders; a reward model among them serves as --reward."""
    reward: Location | None = None
    """What /v1/score uses: a reward model, a classifier, or file.py:name (default: a run folder's reward model)."""
    port: Port = 8000
    """The port."""
    host: str = LOOPBACK[0]
    """The address to listen on; any but this machine's own needs --api-key."""
    api_key: str | None = field(default_factory=lambda: os.environ.get("TERCET_API_KEY"), repr=False)
    """What clients must give as their key (default: the variable TERCET_API_KEY)."""
    task: Location = "chat"
    """The template of requests that name none: chat, a built-in task, or a file of task items."""
    shots: Shots = 0
    """Examples before the message, in requests that name no number."""
    examples: Selection = "fixed"
    """Which examples: fixed (the task's first), random, or similar (to the message)."""
    embedder: Location = EMBEDDER
    """The model that finds similar examples."""
    max_new_tokens: Count = 1024
    """Longest reply, in tokens, whatever a request asks for."""
    temperature: NonNegative = 1.0
    """For requests that name none; 0 is greedy."""
    precision: Precision = "auto"
    """auto, fp32 or bf16."""

    def __post_init__(self) -> None:
        if self.host not in LOOPBACK and not self.api_key:
            raise ValueError(f"other machines can reach --host {self.host!r}, so it needs --api-key")


@dataclass(config=STRICT, kw_only=True)
class TemplateSettings:
    task: Location
    """A file of task items, or translation, sentiment, questions, summarising, grammar, entities, politeness."""
    instruction: str | None = None
    """The task's description (default: the task's own)."""
    persona: str = "a careful expert"
    """For the persona pattern: who the model is."""
    context: str = ""
    """For the persona pattern: what the model should know."""
    style: str = "plain, simple English"
    """For the rewrite pattern: the style to rewrite in."""
    embedder: Location = EMBEDDER
    """The model that finds similar examples."""
    seed: Seed = 0
    """Seed of the random examples and of the sampling."""
    precision: Precision = "auto"
    """auto, fp32 or bf16."""
    temperature: NonNegative = 0.0
    """Sampling temperature; 0 is greedy."""


@dataclass(config=STRICT, kw_only=True)
class AskSettings(TemplateSettings):
    """Send messages through a prompt template, and print each prompt with its reply, as JSONL."""

    model: Location
    """A model folder or hub id."""
    message: Annotated[list[str], BeforeValidator(_as_list), Field(min_length=1)]
    """The message; several are the turns of one conversation."""
    task: Location = "chat"
    """chat, a file of task items, or translation, sentiment, questions, summarising, grammar, entities, politeness."""
    shots: Shots = 0
    """Examples before the message."""
    examples: Selection = "fixed"
    """Which examples: fixed (the task's first), random, or similar (to the message)."""
    pattern: PatternName = "none"
    """none, persona, ask-first, outline, summarise, rewrite or step-by-step."""
    system: str = ""
    """A system prompt."""
    max_new_tokens: Count = 256
    """Longest reply, in tokens."""


@dataclass(config=STRICT, kw_only=True)
class CompareSettings(TemplateSettings):
    """Compare models, shot counts and prompt patterns on the same items."""

    model: Annotated[Locations, Field(min_length=1)]
    """Models or run folders."""
    shots: Annotated[list[Shots], BeforeValidator(_as_list), Field(min_length=1)] = field(
        default_factory=lambda: [0, 1, 5]
    )
    """Numbers of examples (default: 0 1 5)."""
    patterns: Annotated[list[PatternName], BeforeValidator(_as_list), Field(min_length=1)] = field(
        default_factory=lambda: ["none"]
    )
    """Any of none (the default), persona, ask-first, outline, summarise, rewrite and step-by-step."""
    examples: Annotated[list[Selection], BeforeValidator(_as_list), Field(min_length=1)] = field(
        default_factory=lambda: ["random"]
    )
    """Any of random (the default), fixed (the task's first items) and similar (to the input)."""
    draws: Annotated[int, Field(ge=2)] | None = None
    """Sets of random examples, each for an equal share of the items (default: one per 20 items, at least 10)."""
    measure: Measure | None = None
    """What ranks the strategies: accuracy, f1 or reward (default: reward with --reward, else the task's own)."""
    reward: Location | None = None
    """A reward model, or file.py:name for a function (prompts, responses) -> list[float]."""
    limit: Count | None = None
    """Test only the first so many items; examples still come from all."""
    max_new_tokens: Count | None = None
    """Longest answer, in tokens (default: room for the task's longest answer, or 128 for a reward)."""
    json: bool = False
    """Print JSONL instead of a table."""
    plot: Location | None = None
    """Draw the measure against the shots, in this .png, .svg or .pdf file."""
    replies: Location | None = None
    """Write every prompt, reply and score to this JSONL file."""


@dataclass(config=STRICT, kw_only=True)
class ChatSettings(NameSettings):
    """Chat, compare prompt strategies and rank replies in the browser."""

    model: Locations = field(default_factory=list)
    """Models or run folders (default: runs/starter if it exists, else a small public model)."""
    port: Port | None = None
    """The port (default: the first free one from 7860)."""
    host: str = LOOPBACK[0]
    """The address to listen on; any but this machine's own needs --login."""
    login: str | None = field(default_factory=lambda: os.environ.get("TERCET_LOGIN"), repr=False)
    """NAME:PASSWORD that visitors must give (default: the variable TERCET_LOGIN)."""
    reward: Location | None = None
    """A reward model or file.py:name that scores each reply (default: a run folder's reward model)."""
    best_of: Annotated[int, Field(gt=0, le=MOST_RIVALS)] = 1
    """Where the page's "Best of" starts: a reply is the one that the reward scores highest of so many samples."""
    moderation: Location | None = None
    """A classifier that guards the chat: flagged messages are refused, and flagged replies withheld."""
    task: Locations = field(default_factory=list)
    """Files of task items to offer beside the built-in tasks."""
    data: Locations = field(default_factory=list)
    """Prompts to rank replies to, after any saved from the chat (default: the starter prompts)."""
    feedback: Location | None = None
    """Save the chat's prompts and thumbs in this folder; rankings and tasks go there too, not to runs/feedback."""
    samples_per_prompt: Annotated[int, Field(ge=2, le=9)] = 4
    """Replies to rank for each prompt, 2 to 9."""
    embedder: Location = EMBEDDER
    """The model that finds similar examples."""
    precision: Precision = "auto"
    """auto, fp32 or bf16."""
    max_new_tokens: Count = 256
    """Longest reply, in tokens."""
    temperature: NonNegative = 0.0
    """Where the page's temperature slider starts; 0 is greedy."""

    def __post_init__(self) -> None:
        if self.login is not None and not all(self.login.partition(":")):
            raise ValueError("--login should be NAME:PASSWORD")
        if self.host not in LOOPBACK and not self.login:
            raise ValueError(f"other machines can reach --host {self.host!r}, so it needs --login NAME:PASSWORD")


@dataclass(config=STRICT, kw_only=True)
class RunSettings:
    """Run every stage of a recipe, evaluate the models, then open the chat."""

    recipe: Location | None = None
    """A YAML recipe (default: the starter recipe)."""
    out: Location = STARTER_RUN
    """The folder to write. Finished stages are skipped, and one that has changed is redone."""
    no_chat: bool = False
    """Stop after the evaluation."""
    port: Port | None = None
    """The chat's port."""
    model: Location | None = None
    """Start from this model instead of the recipe's."""
    seed: Seed | None = None
    """Replace the recipe's seed."""
    seeds: Seeds = field(default_factory=list)
    """Also repeat the later stages with each of these seeds, or with so many; and report the spread."""
    repeat: Stage = "ppo"
    """Where --seeds begins: sft, rankings, reward_model or ppo. The stages before it are reused."""
    rounds: Annotated[int, Field(gt=0, le=100)] | None = None
    """Times to sample, rank, and train the reward model and PPO, each from the last (default: the recipe's, or 1)."""
    precision: Precision | None = None
    """Replace the recipe's precision: auto, fp32 or bf16."""
    lora_rank: Annotated[int, Field(ge=0)] | None = None
    """Replace the LoRA rank of every stage."""
    max_steps: Count | None = None
    """Train every stage for this many steps, for a quick trial."""
    max_dropped: Fraction | None = None
    """Replace the share of unusable rows at which a stage refuses to start."""
    save_every: Count | None = None
    """Steps between checkpoints, in every stage."""
    track: Trackers = field(default_factory=list)
    """Also send every stage's metrics to tensorboard, wandb or trackio."""
    by_layer: bool | None = None
    """With several processes, never gather more than a layer (default: only if nothing else would fit)."""
    limit: Count | None = None
    """Read at most this many records in every stage, for a quick trial."""


def build[Settings](kind: type[Settings], values: dict[str, Any], where: str = "") -> Settings:
    try:
        return kind(**values)
    except ValidationError as error:
        cause = explain(error)
        if not where and error.errors()[0]["loc"]:
            name, space, rest = cause.partition(" ")
            name = re.sub(r"\.\d+", "", name)  # which of a flag's values; the message shows it
            cause = f"--{name.replace('_:', ':').replace('_', '-')}{space}{rest}"
        raise UserError(f"{where}{cause}") from None


def read_yaml(path: str | Path) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            values = yaml.safe_load(file)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    return named_values(values, str(path))


def named_values(values: Any, where: str) -> dict[str, Any]:
    """A YAML mapping, whose names may be spelled with - or _."""
    if not isinstance(values, dict):
        raise UserError(f"{where} should hold 'name: value' lines")
    return {str(name).replace("-", "_"): value for name, value in values.items()}
