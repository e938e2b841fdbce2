"""A random model and random rows, for hosts with no network.

Each token is one word, so a reply keeps its length as text. And with so many tokens, a reply next to never stops early.
"""

from random import Random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tercet.data.records import assistant, user
from tercet.engine import hardware
from tercet.files import write_jsonl

NAMES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
NAMES += ("num_key_value_heads", "tie_word_embeddings", "model_type")
SHAPES = {
    "tiny": (2000, 32, 64, 2, 4, 2, True, "llama"),
    "1.5B": (151_936, 1536, 8960, 28, 12, 2, True, "llama"),  # the sizes of Qwen2.5-1.5B
    "1.7B": (151_936, 2048, 6144, 28, 16, 8, True, "qwen3"),
    "8B": (151_936, 4096, 12288, 36, 32, 8, False, "qwen3"),
}
MEDIANS = {"demonstrations": (50, 70), "rankings": (80, 120), "pairs": (110, 45)}  # tokens in a prompt and a reply
KNOWN = ["<eos>", "<unk>", "User:", "Assistant:"]


def save_model(size, folder):
    sizes = dict(zip(NAMES, SHAPES[size], strict=True))
    words = KNOWN + [f"w{index}" for index in range(len(KNOWN), sizes["vocab_size"])]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(folder)
    config = transformers.AutoConfig.for_model(**sizes, max_position_embeddings=4096, eos_token_id=0, bos_token_id=None)
    torch.manual_seed(0)
    with hardware.device():
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def save_rows(size, count, folder, medians=MEDIANS):
    """Stand-ins for Dolly, OASST1 and HH. Lengths are log-normal."""
    random, vocabulary = Random(0), range(len(KNOWN), SHAPES[size][0])

    def text(median):
        length = 1 + int(median * random.lognormvariate(0, 0.7))
        return " ".join(f"w{index}" for index in random.choices(vocabulary, k=length))

    def ranking(prompt, reply, replies):
        return {"prompt": text(prompt), "responses": [text(reply) for _ in range(replies)], "ranks": [*range(replies)]}

    kinds = {
        "demonstrations": lambda prompt, reply: {"messages": [user(text(prompt)), assistant(text(reply))]},
        "rankings": lambda prompt, reply: ranking(prompt, reply, 4),
        "pairs": lambda prompt, reply: ranking(prompt, reply, 2),
    }
    for name, make in kinds.items():
        write_jsonl(folder / f"{name}.jsonl", (make(*medians[name]) for _ in range(count)))
    return [str(folder / f"{name}.jsonl") for name in kinds]
