"""Tiny models and tokenizers, made on the spot, and plain transformers as the measure of right."""

import json
import time

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tercet.cli import main
from tercet.data.loading import load
from tercet.engine import hardware, sampler
from tercet.engine.networks import Policy
from tercet.files import read_jsonl
from tercet.settings import DataSettings

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
CORPUS = "User: Assistant: A: yes no Yeah sir the cat sat on a mat good bad say red blue green one two user assistant"
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
GROUPED = SIZES | {"num_key_value_heads": 2}
PACKED = {
    "llama": GROUPED,
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "gpt_neox": SIZES,
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 16},
    "mistral": GROUPED | {"sliding_window": 5},
    "gemma3_text": GROUPED
    | {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
}
PLAIN = {
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},
    "gemma2": GROUPED | {"head_dim": 8, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "granite": GROUPED | {"logits_scaling": 4.0},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
}


def make_tokenizer(template=None, adds_bos=False, size=320):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    controls = ["<eos>", "<bos>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=controls, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([CORPUS], trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", bos_token="<bos>", pad_token="<eos>", chat_template=template
    )


def make_model(folder, kind="llama", tokenizer=None, dtype=torch.float32, **changes):
    tokenizer = tokenizer or make_tokenizer()
    ids = {"vocab_size": len(tokenizer), "eos_token_id": 0, "bos_token_id": 1, "pad_token_id": None}
    # Weights large enough that a wrong position or mask shows in the output.
    values = (PACKED | PLAIN)[kind] | ids | {"max_position_embeddings": 512, "initializer_range": 0.15} | changes
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **values))
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_other(folder, loader, kind, **sizes):
    """A model that is no decoder."""
    tokenizer = make_tokenizer()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes)
    loader.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def make_encoder(folder, kind="bert"):
    """A model for masked words, with no head for classifying. BERT's tokenizer marks the two texts of a pair."""
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A <|im_end|>",
        pair="<bos> $A <|im_end|> $B:1 <|im_end|>:1",
        special_tokens=[("<bos>", 1), ("<|im_end|>", 3)],
    )
    if kind == "bert":
        tokenizer.init_kwargs["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    sizes = {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 64} if kind == "distilbert" else SIZES
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3, "cls_token_id": 1, "sep_token_id": 3}
    values = sizes | ids | {"max_position_embeddings": 64, "initializer_range": 0.1}
    make_other(folder, transformers.AutoModelForMaskedLM, kind, **values)
    tokenizer.save_pretrained(folder)
    return str(folder)


def script(monkeypatch, reply_to):
    """The models still run, but say `reply_to(prompt)` and stop. Returns the list that collects their prompts."""
    tokenizer, prompts, replies = make_tokenizer(), [], {}

    def choose(logits, requests):
        for request in requests:
            if not request.tokens:
                prompts.append(tokenizer.decode(request.prompt))
                replies[request] = [*tokenizer.encode(reply_to(prompts[-1])), tokenizer.eos_token_id]
        return [replies[request][len(request.tokens)] for request in requests]

    monkeypatch.setattr(sampler, "choose", choose)
    return prompts


def count_fed(monkeypatch, pause=0.0):
    """Returns the list that collects the number of tokens in each pass through a policy."""
    fed, trunk = [], Policy.trunk

    def counting(self, ids, *rest):
        fed.append(ids.numel())
        time.sleep(pause)
        return trunk(self, ids, *rest)

    monkeypatch.setattr(Policy, "trunk", counting)
    return fed


def plain_model(folder, loader=transformers.AutoModelForCausalLM):
    model = loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model.to(hardware.device()).eval()


def plain_log_probs(model, groups, temperature=1.0):
    """Each reply after its prompt, alone and unpadded."""
    rows = []
    for group in groups:
        for reply in group.replies:
            ids = torch.tensor(group.prompt + reply, device=model.device)
            log_probs = (model(ids[None]).logits[0] / temperature).log_softmax(-1)
            rows += [log_probs[len(group.prompt) + t - 1, reply[t]] for t in group.trained(reply)]
    return torch.stack(rows)


def disturb(network, scale=0.05):
    """Stand in for training: move every trainable weight."""
    torch.manual_seed(1)
    with torch.no_grad():
        for parameter in network.parameters():
            if parameter.requires_grad:
                parameter += scale * torch.randn_like(parameter)


def close(actual, expected, tolerance=1e-4):
    actual, expected = (torch.as_tensor(value).float().cpu() for value in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def read_metrics(folder):
    return read_jsonl(folder / "metrics.jsonl")


def read(data, kind, **options):
    store, tally = load(DataSettings(data=data, **options), kind)
    return [record.as_json() for record in store], tally


def call(*arguments):
    main([str(argument) for argument in arguments])


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        call(*arguments)
    assert stop.value.code
    return f"{stop.value.code} {capsys.readouterr().err}"


def no_chart(*_, **__):
    """In the place of a report's charts, which take longer to draw than a tiny model takes to train."""
    return ""


def outcome(folder):
    """A stage's weights, and its log without the timings."""
    return load_file(folder / "model.safetensors"), [row | {"seconds": 0} for row in read_metrics(folder)]


def same_outcome(first, second, tolerance=0.0):
    torch.testing.assert_close(outcome(first), outcome(second), atol=tolerance, rtol=tolerance)


def chat(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


def tiny_recipe(path, demonstrations, comparisons, folder):
    """A shipped recipe, with small local data in the place of the hub's."""
    recipe = yaml.safe_load(path.read_text())
    for name, section in recipe.items():
        if isinstance(section, dict) and "data" in section:
            if "starter" not in str(section["data"]):
                section["data"] = demonstrations if name == "sft" else comparisons
            section |= {"max_new_tokens": 4} if name != "reward_model" else {}
            section |= {"batch_size": 8} if "batch_size" in section else {}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return ["run", folder / "recipe.yaml", "--no-chat", "--max-steps=1", "--limit=12", "--precision=fp32"]
