"""Any sequence classifier as a reward, through its own tokenizer and plain transformers."""

from itertools import islice
from typing import Any

import torch
import transformers

from tercet.data.records import Prompt
from tercet.engine import hardware
from tercet.engine.models import UNSTATED_CONTEXT, loading
from tercet.messages import UserError

BATCH_SIZE = 16


def _chosen_label(name: str, config: Any, label: str) -> int:
    labels = {str(text).casefold(): index for index, text in config.id2label.items()}
    if label.casefold() in labels:
        return labels[label.casefold()]
    if label or config.num_labels > 2:
        raise UserError(f"say which label to reward, as {name}:LABEL; it has {', '.join(islice(labels, 20))}")
    return config.num_labels - 1


class Classifier:
    """With several labels, the score is one label's probability for the reply.

    With one output it is that number, for the prompt and the reply as a pair, as encoder reward models are trained.
    """

    def __init__(self, name: str, label: str = ""):
        with loading(name):
            self.label = _chosen_label(name, transformers.AutoConfig.from_pretrained(name), label)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, truncation_side="left")
            model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                name, dtype=torch.float32, output_loading_info=True
            )
        if report["missing_keys"]:
            raise UserError(f"{name} is not a reward model or classifier: it lacks {min(report['missing_keys'])}")
        self.model, self.config = model.to(hardware.device()).eval(), model.config
        # RoBERTa and its kind count two positions that no token can have.
        positions = getattr(self.config, "max_position_embeddings", UNSTATED_CONTEXT) - 2
        self.context = min(self.tokenizer.model_max_length, positions)
        can_pad = self.tokenizer.pad_token_id is not None and self.tokenizer.pad_token_id == self.config.pad_token_id
        self.batch_size = BATCH_SIZE if can_pad else 1

    def __call__(self, prompts: list[Prompt], responses: list[list[str]]) -> list[list[float]]:
        inputs = [self._texts(prompt, text) for prompt, row in zip(prompts, responses, strict=True) for text in row]
        order = sorted(range(len(inputs)), key=lambda index: sum(map(len, inputs[index])))  # for little padding
        scores: dict[int, float] = {}
        for start in range(0, len(order), self.batch_size):
            batch = order[start : start + self.batch_size]
            scores.update(zip(batch, self._score([inputs[index] for index in batch]), strict=True))
        each = (scores[index] for index in range(len(inputs)))
        return [[next(each) for _ in row] for row in responses]

    def _texts(self, prompt: Prompt, reply: str) -> tuple[str, ...]:
        asked = "\n".join(turn["content"] for turn in prompt.conversation())
        if self.config.num_labels == 1:
            return asked, reply
        return (asked + reply if prompt.raw else reply or " ",)  # some tokenizers make nothing of an empty text

    @torch.inference_mode()
    def _score(self, inputs: list[tuple[str, ...]]) -> list[float]:
        batch = self.tokenizer(
            *map(list, zip(*inputs, strict=True)),
            padding=self.batch_size > 1,
            padding_side="right",
            truncation=True,
            max_length=self.context,
            split_special_tokens=True,  # a separator spelled out in the text stays text
            return_tensors="pt",
        )
        logits = self.model(**batch.to(self.model.device)).logits
        if self.config.num_labels > 1:
            is_multiple = self.config.problem_type == "multi_label_classification"
            logits = logits.sigmoid() if is_multiple else logits.softmax(dim=-1)
        return logits[:, self.label].tolist()
