"""Any sequence classifier, through its own tokenizer and plain transformers: to score with, or to train."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.pytorch_utils import Conv1D

from tercet.data.records import Message, Prompt
from tercet.engine import hardware, linear
from tercet.engine.configs import load_config, loading, remote_code
from tercet.engine.models import UNSTATED_CONTEXT
from tercet.engine.networks import Network
from tercet.engine.packing import Group
from tercet.messages import UserError
from tercet.settings import Precision

MODERATION_LABELS = ("fine", "flagged")
REWARD_LABELS = ("reward",)
CPU_PADDING, GPU_PADDING = 48, 2048  # tokens of padding that cost less than another pass


@dataclass
class Encoded(Group):
    """Whole inputs in the place of replies: an encoder reads in both directions, so no prompt can be shared."""

    types: list[list[int]] = field(default_factory=list)  # which text of a pair each token is in, if the model asks


class Reader:
    """Texts to a classifier's ids. One that is too long loses its start, in training as in scoring."""

    def __init__(self, name: str, max_length: int | None = None):
        with loading(name):
            config = load_config(name)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, truncation_side="left", **remote_code())
        # RoBERTa and its kind count two positions that no token can have.
        positions = getattr(config, "max_position_embeddings", UNSTATED_CONTEXT) - 2
        self.tokenizer.model_max_length = min(self.tokenizer.model_max_length, positions, max_length or positions)

    def text(self, text: str, in_windows: bool = False) -> Encoded:
        """With `in_windows` a long text is kept whole, as several inputs."""
        return self._encode([text or " "], return_overflowing_tokens=in_windows)  # "" may give no token at all

    def exchange(self, messages: list[Message], replies: list[str]) -> Encoded:
        return self._encode(["\n".join(turn["content"] for turn in messages)] * len(replies), replies)

    def _encode(self, *columns: list[str], **options: bool) -> Encoded:
        "".join(text for column in columns for text in column).encode()  # half a character raises a ValueError
        # A separator spelled out in the text stays text.
        batch = self.tokenizer(*columns, truncation=True, split_special_tokens=True, **options)
        return Encoded([], batch["input_ids"], types=batch.get("token_type_ids", []))


class FullPrecision(nn.Linear):
    """For a head: in bf16, close scores would round to ties."""

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, enabled=False):
            return super().forward(inputs.float())


def _chosen_label(name: str, config: Any, label: str) -> int:
    labels = {str(text).casefold(): index for index, text in config.id2label.items()}
    if label.casefold() in labels:
        return labels[label.casefold()]
    if label or config.num_labels > 2:
        raise UserError(f"say which label is meant, as {name}:LABEL; it has {', '.join(islice(labels, 20))}")
    return config.num_labels - 1


class Classifier(Network):
    """With several labels, the score is one label's probability for the reply.

    With one output it is that number, for the prompt and the reply as a pair, as encoder reward models are trained.
    """

    def __init__(self, model: Any, reader: Reader, dtype: torch.dtype, label: int):
        super().__init__(model, reader.tokenizer, dtype)
        self.reader, self.label, self.config = reader, label, model.config
        self.padding = reader.tokenizer.pad_token_id
        self.labels = tuple(model.config.id2label.values())
        trunk = model.base_model
        self.heads = [name for name, child in model.named_children() if child is not trunk and [*child.parameters()]]
        if getattr(trunk, "pooler", None) is not None:  # BERT's, which a checkpoint for masked words lacks
            self.heads.append("pooler")

    def forward(self, groups: Sequence[Encoded]) -> Tensor:
        """For each input, the one output, or the label's log-odds."""
        ids = [torch.tensor(row) for group in groups for row in group.replies]
        types = [torch.tensor(row) for group in groups for row in group.types]
        order = sorted(range(len(ids)), key=lambda index: len(ids[index]))
        pieces = []
        with self.autocast():
            for batch in self._batches(order, ids):
                rows = [ids[index] for index in batch]
                inputs = {
                    "input_ids": pad_sequence(rows, batch_first=True, padding_value=self.padding or 0),
                    "attention_mask": pad_sequence(list(map(torch.ones_like, rows)), batch_first=True),
                }
                if types:
                    inputs["token_type_ids"] = pad_sequence([types[index] for index in batch], batch_first=True)
                pieces.append(self.model(**{name: part.to(self.device) for name, part in inputs.items()}).logits)
        logits = torch.cat(pieces)[torch.tensor(order).argsort()].float()
        if len(self.labels) == 1 or self.config.problem_type == "multi_label_classification":
            return logits[:, self.label]
        others = [index for index in range(len(self.labels)) if index != self.label]
        return logits[:, self.label] - logits[:, others].logsumexp(dim=1)

    @torch.no_grad()
    def infer(self, groups: Sequence[Encoded]) -> list[list[float]]:
        scores = iter(self(groups).tolist())
        return [[next(scores) + self.offset for _ in group.replies] for group in groups]

    def rewards(self, prompts: list[Prompt], responses: list[list[str]]) -> list[list[float]]:
        rows = list(zip(prompts, responses, strict=True))
        if len(self.labels) == 1:
            return self.infer([self.reader.exchange(prompt.conversation(), texts) for prompt, texts in rows])
        # A continuation means little without its opening; but a model is not to blame for its prompt.
        reads_opening = self.labels != MODERATION_LABELS
        texts = [str(prompt.prompt) * (prompt.raw and reads_opening) + text for prompt, row in rows for text in row]
        each = iter(self.chances(texts))
        return [[next(each) for _ in row] for row in responses]

    def chances(self, texts: Sequence[str], in_windows: bool = False) -> list[float]:
        """The label's probability for each text; with `in_windows`, for the likeliest part of it."""
        odds = self.infer([self.reader.text(text, in_windows) for text in texts])
        return torch.tensor(list(map(max, odds))).sigmoid().tolist()

    def _batches(self, by_length: list[int], ids: list[Tensor]) -> Iterator[list[int]]:
        can_pad = self.padding is not None and self.padding == self.config.pad_token_id
        most_padding = GPU_PADDING if self.device.type == "cuda" else CPU_PADDING
        batch: list[int] = []
        for index in by_length:
            padded, real = len(batch) * len(ids[index]), sum(len(ids[other]) for other in batch)
            if batch and (
                not can_pad or padded - real > most_padding or padded > hardware.micro_batch_tokens(self.dtype)
            ):
                yield batch
                batch = []
            batch.append(index)
        yield batch


def read_classifier(name: str, labels: Sequence[str] = ()) -> Any:
    """The weights, in fp32. `labels` are for training: a head that is absent or unfit is then made anew."""
    options = {"id2label": dict(enumerate(labels)), "label2id": {label: index for index, label in enumerate(labels)}}
    options = options | {"ignore_mismatched_sizes": True, "problem_type": None} if labels else {}
    with loading(name):
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, **options, **remote_code()
        )
    trunk = f"{model.base_model_prefix}."
    missing = [key for key in report["missing_keys"] if not labels or (key.startswith(trunk) and ".pooler." not in key)]
    if missing:
        raise UserError(f"{name} is not a reward model or classifier: it lacks {min(missing)}")
    return model


def load_classifier(
    name: str, reader: Reader, precision: Precision, label: str = "", labels: Sequence[str] = (), lora_rank: int = 1
) -> Classifier:
    """`label` is the one to score. `labels` and `lora_rank` are those of the training to come, if any."""
    model, dtype = read_classifier(name, labels).requires_grad_(False), hardware.compute_dtype(precision)
    classifier = Classifier(model.to(hardware.device()), reader, dtype, _chosen_label(name, model.config, label))
    for path, layer in model.named_modules():
        if type(layer) is nn.Linear and {*path.split(".")[:2]} & {*classifier.heads}:
            layer.__class__ = FullPrecision
        elif lora_rank and isinstance(layer, nn.Linear | Conv1D):  # frozen, so rounded once and not in every pass
            layer.to(dtype)
    linear.speed_up_training(model, dtype)
    return classifier
