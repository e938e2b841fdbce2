import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny import CHATML, chat, close, make_model, make_tokenizer, plain_model, read_metrics, write_rows

from tercet import sft
from tercet.engine import hardware
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.packing import Group
from tercet.messages import UserError
from tercet.settings import SFTSettings

UNEVEN = [{"messages": chat("one", "a")}, {"messages": chat("two", "the cat sat on a mat " * 3)}]


def train(model, rows, folder, **options):
    folder.mkdir(exist_ok=True)
    data = write_rows(folder.with_suffix(".jsonl"), rows)
    return sft.train(
        SFTSettings(model=model, data=data, out=folder, **{"eval_fraction": 0, "precision": "fp32"} | options)
    )


def plain_reply(folder, text):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), plain_model(folder)
    inputs = tokenizer.apply_chat_template(chat(text), add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs.to(model.device), max_new_tokens=12)
    return tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :])


def test_a_base_model_learns_to_answer_and_stop_in_plain_transformers(sft_model):
    summary = json.loads(Path(sft_model, "summary.json").read_text())
    assert summary["held_out_loss"] < summary["held_out_loss_before"] / 3
    assert summary["stop_rate"] == 1
    assert summary["steps"] == len(read_metrics(Path(sft_model))) == 80
    assert plain_reply(sft_model, "say red red") in (" good cat<eos>", " bad cat<eos>")


def test_the_loss_is_the_cross_entropy_of_every_reply_token_and_end_token(base, tmp_path):
    """The pad id is the end id here, and the batch has two lengths."""
    rows = [{"messages": chat("one", "the cat sat")}, {"messages": chat("two", "yes")}]
    train(base, rows, tmp_path / "out", max_steps=1)
    tokenizer, model, terms = make_tokenizer(), plain_model(base), []
    for row in rows:
        asked, answered = (turn["content"] for turn in row["messages"])
        prompt, reply = tokenizer.encode(f"User: {asked}\nAssistant:"), tokenizer.encode(f" {answered}<eos>")
        ids = torch.tensor(prompt + reply, device=model.device)
        logits = model(ids[None]).logits[0, len(prompt) - 1 : -1]
        terms += torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none").tolist()
    assert len(terms) == 4 + 2
    close(read_metrics(tmp_path / "out")[0]["loss"], sum(terms) / 6, 1e-5)


@pytest.mark.parametrize("tied", [True, False])
def test_lora_learns_chat_tokens_that_pretraining_never_saw(tmp_path, tied):
    model = make_model(tmp_path / "base", tokenizer=make_tokenizer(CHATML), tie_word_embeddings=tied)
    untrained = plain_model(model)
    with torch.no_grad():  # as in real base models: the unseen tokens share one embedding
        untrained.lm_head.weight[1:4] = untrained.model.embed_tokens.weight[1:4] = 0
    untrained.save_pretrained(model)
    rows = [{"messages": chat(word, f"the {word}")} for word in ("cat", "mat", "red", "sir")]
    train(model, rows, tmp_path / "out", max_steps=80, learning_rate=0.01)
    assert plain_reply(tmp_path / "out", "mat") == "the mat<|im_end|>"


def same_training(first, second):
    for one, other in zip(read_metrics(first), read_metrics(second), strict=True):
        close([one["loss"], one["gradient_norm"]], [other["loss"], other["gradient_norm"]], 1e-5)
    close(*(torch.cat([w.flatten() for w in load_file(f / "model.safetensors").values()]) for f in (first, second)))


def test_accumulation_changes_neither_loss_nor_gradient(base, tmp_path, monkeypatch):
    train(base, UNEVEN, tmp_path / "whole", max_steps=3)
    monkeypatch.setattr(hardware, "micro_batch_tokens", lambda dtype: 1)
    train(base, UNEVEN, tmp_path / "split", max_steps=3)
    same_training(tmp_path / "whole", tmp_path / "split")


def test_packed_rows_do_not_see_each_other(base):
    policy = load_policy(base, load_renderer(base), "fp32")
    second = Group([9, 8], [[7, 6, 5]])
    for first in (Group([20, 21], [[22]]), Group([30, 31], [[32]])):
        close(policy.infer([first, second]).log_probs[1:], policy.infer([second]).log_probs)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_tiny_updates_to_a_bf16_checkpoint_are_kept(tmp_path, lora_rank):
    model = make_model(tmp_path / "base", dtype=torch.bfloat16)
    train(model, UNEVEN, tmp_path / "out", max_steps=1, learning_rate=1e-6, lora_rank=lora_rank, precision="bf16")
    name = "model.layers.0.mlp.up_proj.weight"
    before, after = (load_file(Path(folder, "model.safetensors"))[name] for folder in (model, tmp_path / "out"))
    assert after.dtype == torch.float32
    assert (before != after).float().mean() > 0.9
    assert (before - after).abs().max() < 1e-5


def test_a_row_over_the_limit_is_dropped_not_truncated(base, tmp_path):
    long = {"messages": chat("cat " * 40, "yes")}
    summary = train(base, [long, UNEVEN[0]], tmp_path / "out", max_length=16, max_dropped=0.5)
    assert summary["rows"] == {"read": 2, "kept": 1, "dropped": 1, "held_out": 0}
    with pytest.raises(UserError, match=r"more than 16 tokens \(--max-length"):
        train(base, [long], tmp_path / "none", max_length=16)


def test_the_seed_decides_the_training_but_not_the_split(base, tmp_path):
    rows = [{"messages": chat(f"say {number}", f"the {number}")} for number in range(20)]
    first, again, other = (
        train(base, rows, tmp_path / name, seed=seed, batch_size=4, eval_fraction=0.2, max_new_tokens=2)
        for name, seed in (("a", 1), ("b", 1), ("c", 2))
    )
    assert first["held_out_loss"] == pytest.approx(again["held_out_loss"], abs=1e-6)
    assert first["held_out_loss"] != pytest.approx(other["held_out_loss"], abs=1e-6)
    assert first["held_out_loss_before"] == other["held_out_loss_before"]
