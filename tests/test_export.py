import json
import shutil

import datasets
import huggingface_hub
import peft
import pytest
import torch
import transformers
import trl
from conftest import COLOURS
from tiny import CHATML, call, close, make_model, make_tokenizer, plain_model, read_metrics, refusal, write_rows

from tercet.data.records import Prompt
from tercet.engine.models import load_renderer
from tercet.engine.replies import sample
from tercet.engine.rewards import load_reward
from tercet.exporting.gguf import ollama_template
from tercet.settings import SampleSettings

IDS = torch.tensor([[5, 2, 9, 3, 40]])


def logits(model):
    return model(IDS.to(model.device)).logits


@pytest.mark.parametrize("template", [None, CHATML], ids=["plain", "new tokens"])
def test_one_adapter_on_the_first_model_gives_the_last(demonstrations, reward_model, tmp_path, capsys, template):
    base = make_model(tmp_path / "base", tokenizer=make_tokenizer(template))
    flags = [
        "--data",
        demonstrations,
        "--max-steps=2",
        "--max-new-tokens=4",
        "--learning-rate=0.01",
        "--precision=fp32",
    ]
    call("sft", "--model", base, *flags, "--out", tmp_path / "sft")
    call(
        "ppo", "--model", tmp_path / "sft", "--reward", reward_model, *flags, "--lora-rank=4", "--out", tmp_path / "ppo"
    )
    call("export", "--model", tmp_path / "ppo", "--out", out := tmp_path / "out")
    expected = logits(plain_model(tmp_path / "ppo"))
    close(logits(peft.PeftModel.from_pretrained(plain_model(base), out / "adapter")), expected)
    close(logits(plain_model(out)), expected)
    card = huggingface_hub.ModelCard.load(out / "README.md")
    assert card.data.tags == ["tercet", "sft", "ppo"]
    assert all(part in card.text for part in ("demonstrations.jsonl", "held_out_kl", "kl_coefficient", "## Limits"))
    assert str(tmp_path.parent) not in card.content
    assert "already holds something" in refusal(capsys, "export", "--model", tmp_path / "ppo", "--out", out)
    shutil.rmtree(tmp_path / "sft")
    call("export", "--model", tmp_path / "ppo", "--out", tmp_path / "alone")
    assert "no adapter is written" in capsys.readouterr().err


def test_ollamas_template_has_the_chat_templates_pieces(base, instruct):
    assert ollama_template(load_renderer(base)) == (
        '{{ if .System }}{{ "System: " }}{{ .System }}{{ "\\nUser: " }}{{ else }}{{ "User: " }}{{ end }}'
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ "\\nAssistant:" }}'
        '{{ else if eq .Role "assistant" }}{{ " " }}{{ .Content }}{{ "<eos>\\nUser: " }}{{ end }}{{ end }}'
    )
    assert '{{ .Content }}{{ "<|im_end|>\\n<|im_start|>assistant\\n" }}' in ollama_template(load_renderer(instruct))


def test_a_converter_that_fails_leaves_nothing(sft_model, tmp_path, capsys):
    (tmp_path / "convert_hf_to_gguf.py").write_text("raise SystemExit('unknown tokenizer')")
    message = refusal(capsys, "export", "--model", sft_model, "--out", tmp_path / "out", "--llama-cpp", tmp_path)
    assert "unknown tokenizer" in message
    assert [path.name for path in tmp_path.iterdir()] == ["convert_hf_to_gguf.py"]


def test_a_push_happens_only_when_asked_and_is_private(sft_model, tmp_path, monkeypatch):
    calls, address = [], huggingface_hub.RepoUrl("https://huggingface.co/someone/model")
    for name in ("create_repo", "upload_folder"):
        monkeypatch.setattr(huggingface_hub, name, lambda *_, **options: calls.append(options) or address)
    call("export", "--model", sft_model, "--out", tmp_path / "kept")
    assert not calls
    call("export", "--model", sft_model, "--out", tmp_path / "pushed", "--push", "someone/model")
    assert (calls[0]["private"], calls[1]["folder_path"]) == (True, tmp_path / "pushed")


def share_good(model, data):
    rows = sample(SampleSettings(model=model, data=data, samples_per_prompt=2, max_new_tokens=8))
    return sum(text.startswith("good") for row in rows for text in row["responses"]) / 128


@pytest.mark.parametrize("lora_rank", [8, 0])
def test_dpo_learns_the_preference(sft_model, demonstrations, tmp_path, capsys, lora_rank):
    rows = [{"prompt": f"say {a} {b}", "chosen": "good cat", "rejected": "bad cat"} for a in COLOURS for b in COLOURS]
    comparisons, out = write_rows(tmp_path / "pairs.jsonl", rows), tmp_path / "out"
    flags = [
        "--max-steps=12",
        "--batch-size=16",
        f"--learning-rate={0.005 if lora_rank else 0.001}",
        f"--lora-rank={lora_rank}",
    ]
    call("dpo", "--model", sft_model, "--data", comparisons, *flags, "--out", out)
    assert json.loads(capsys.readouterr().out)["held_out_accuracy"] > 0.7
    assert read_metrics(out)[0]["loss"] == pytest.approx(0.693, abs=0.01)
    assert share_good(out, demonstrations) > share_good(sft_model, demonstrations) + 0.15


def test_dpo_trains_in_its_first_step(sft_model, comparisons, tmp_path):
    call("dpo", "--model", sft_model, "--data", comparisons, "--max-steps=1", "--limit=4", "--out", tmp_path)
    assert (logits(plain_model(tmp_path)) - logits(plain_model(sft_model))).abs().max() > 1e-3


def with_trl(trainer, config, model, data, use, folder, capsys, **options):
    """Train on Tercet's data as `data convert` gives it, and return the losses."""
    call("data", "convert", data, "--as", use, "--to", "trl")
    rows = datasets.Dataset.from_list(list(map(json.loads, capsys.readouterr().out.splitlines())))
    settings = {"max_steps": 25, "learning_rate": 0.005, "logging_steps": 1, "bf16": False, "save_strategy": "no"}
    settings |= {"use_cpu": not torch.cuda.is_available(), "gradient_checkpointing": False, "report_to": []}
    running = trainer(str(model), args=config(str(folder), **settings), train_dataset=rows, **options)
    running.train()
    running.save_model()
    capsys.readouterr()
    return [row["loss"] for row in running.state.log_history if "loss" in row]


def test_trl_trains_tercets_models_and_ppo_takes_trls(
    sft_model, reward_model, demonstrations, comparisons, tmp_path, capsys
):
    sft, reward = tmp_path / "sft", tmp_path / "reward"
    adapter = {"peft_config": peft.LoraConfig(r=4, target_modules="all-linear")}
    losses = with_trl(
        trl.SFTTrainer, trl.SFTConfig, sft_model, demonstrations, "demonstrations", sft, capsys, **adapter
    )
    assert losses[-1] < losses[0]
    losses = with_trl(
        trl.RewardTrainer, trl.RewardConfig, reward_model, comparisons, "comparisons", tmp_path / "more", capsys
    )
    assert losses[0] < 0.3  # it began from what Tercet's had learned
    with_trl(trl.RewardTrainer, trl.RewardConfig, sft_model, comparisons, "comparisons", reward, capsys)

    tokenizer = transformers.AutoTokenizer.from_pretrained(reward)
    scorer = plain_model(reward, transformers.AutoModelForSequenceClassification)
    turns = [{"role": "user", "content": "say red"}, {"role": "assistant", "content": "good cat"}]
    theirs = scorer(**tokenizer.apply_chat_template(turns, return_tensors="pt").to(scorer.device)).logits
    close(load_reward(str(reward), "fp32")([Prompt(prompt="say red")], [["good cat"]]), theirs)

    flags = ["--max-steps=12", "--max-new-tokens=6", "--learning-rate=0.005", "--keep-going"]  # one reply suits all
    call("ppo", "--model", sft, "--reward", reward, "--data", demonstrations, *flags, "--out", tmp_path / "ppo")
    assert share_good(tmp_path / "ppo", demonstrations) > share_good(sft, demonstrations) + 0.15
