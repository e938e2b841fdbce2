import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tiny import CHATML, call, chat, close, make_model, make_tokenizer, plain_model, refusal, write_rows

from tercet.data.records import Prompt
from tercet.engine import saving
from tercet.engine.networks import Scorer
from tercet.engine.rewards import load_reward
from tercet.messages import UserError
from tercet.reward_model import score, train
from tercet.reward_model.loss import pair_accuracy, ranking_loss
from tercet.settings import RewardModelSettings, ScoreSettings

ROW = {"prompt": chat("one", "red", "two"), "responses": ["good cat", "bad cat"], "ranks": [0, 1]}


def fit(model, rows, folder, **options):
    data = write_rows(folder.with_suffix(".jsonl"), rows)
    options = {"eval_fraction": 0, "precision": "fp32", "max_steps": 5, "learning_rate": 0.01} | options
    return train(RewardModelSettings(model=model, data=data, out=folder, **options))


def scores(model, rows, tmp_path):
    settings = ScoreSettings(model=model, data=write_rows(tmp_path / "scored.jsonl", rows), precision="fp32")
    return [row["scores"] for row in score(settings)]


@given(st.lists(st.tuples(st.floats(-5, 5), st.integers(0, 4)), min_size=2, max_size=12))
def test_the_loss_is_the_mean_over_untied_pairs(replies):
    pairs = [(high, low) for high, rank in replies for low, other in replies if rank < other]
    values, ranks = torch.tensor(replies).T
    if pairs:
        expected = sum(math.log1p(math.exp(low - high)) for high, low in pairs) / len(pairs)
        close(ranking_loss(values, ranks[:, None] < ranks), expected)


def test_equal_scores_are_half_right():
    ranks = torch.tensor([0, 1, 2])
    close(pair_accuracy(torch.tensor([1.0, 1.0, 0.0]), ranks[:, None] < ranks), 2.5 / 3)


def test_it_learns_and_reports_the_length_rules(reward_model, tmp_path):
    summary = json.loads(Path(reward_model, "summary.json").read_text())
    low, high = summary["accuracy_interval"]
    assert 0.5 < low < summary["accuracy"] == high == 1
    close([summary["longer_wins"], summary["shorter_wins"]], [0.8, 0.2])  # of five pairs, "good" loses one
    [[good, bad]] = scores(reward_model, [{"prompt": "say red sir", "responses": ["good cat", "bad cat"]}], tmp_path)
    assert bad < good and abs(good) < 1  # the best replies are shifted to about 0


def test_a_ranking_of_twelve_is_one_pass_with_its_prompt_once(base, tmp_path, monkeypatch):
    fed, trunk = [], Scorer.trunk
    monkeypatch.setattr(Scorer, "trunk", lambda self, ids, *rest: fed.append(ids.numel()) or trunk(self, ids, *rest))
    row = {"prompt": "cat " * 50, "responses": [f"a {n}" for n in range(12)], "ranks": [n // 2 for n in range(12)]}
    summary = fit(base, [row], tmp_path / "out", max_steps=1)
    _, trained = fed  # the first pass is the trial at loading
    assert 50 < trained <= summary["tokens"] < 130


@pytest.mark.parametrize("template", [None, CHATML, CHATML.replace("<|im_end|>\n", "<eos>")])
def test_plain_transformers_gives_the_same_scores_in_a_padded_batch(tmp_path, template):
    """The source pads with its end token, which with the last template also closes the user's turn."""
    fit(make_model(tmp_path / "base", tokenizer=make_tokenizer(template)), [ROW], tmp_path / "out")
    responses = ["good cat", "bad", "the cat sat on a mat"]
    [ours] = scores(tmp_path / "out", [{"prompt": ROW["prompt"], "responses": responses}], tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    plain = plain_model(tmp_path / "out", transformers.AutoModelForSequenceClassification)
    conversations = [chat("one", "red", "two", response) for response in responses]
    inputs = tokenizer.apply_chat_template(conversations, padding=True, return_tensors="pt")
    close(ours, plain(**inputs.to(plain.device)).logits[:, 0])
    assert abs(ours[0] - ours[1]) > 0.01


def test_a_score_ignores_the_batch_even_without_a_pad_token(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.pad_token = None
    fit(make_model(tmp_path / "base", "gpt2", tokenizer), [ROW], tmp_path / "out")
    short, long = ({"prompt": "a", "responses": ["yes"]}, {"prompt": "cat " * 30, "responses": ["mat " * 20, "no"]})
    close(scores(tmp_path / "out", [long, short], tmp_path)[1], scores(tmp_path / "out", [short], tmp_path)[0])


def test_the_trained_head_survives_into_a_new_process(base, tmp_path, monkeypatch):
    trained, save = [], saving.save

    def score_then_save(scorer, *rest):
        trained.extend(scorer.infer([scorer.renderer.exchange(ROW["prompt"], ROW["responses"])]))
        save(scorer, *rest)

    monkeypatch.setattr(saving, "save", score_then_save)
    fit(base, [ROW], tmp_path / "out")
    flags = [f"--model={tmp_path / 'out'}", f"--data={tmp_path / 'out.jsonl'}", "--precision=fp32"]
    printed = subprocess.check_output([sys.executable, "-m", "tercet", "score", *flags])
    close(json.loads(printed)["scores"], trained[0], 1e-5)
    close(scores(tmp_path / "out" / "adapter", [ROW], tmp_path), trained, 1e-5)


@pytest.mark.parametrize("template", [None, CHATML], ids=["plain", "new tokens"])
def test_an_sft_adapter_starts_a_reward_model_as_its_folder_does(demonstrations, tmp_path, capsys, template):
    base, sft = make_model(tmp_path / "base", tokenizer=make_tokenizer(template)), tmp_path / "sft"
    call("sft", "--model", base, "--data", demonstrations, "--max-steps=3", "--learning-rate=0.01", "--out", sft)
    before = []
    for start in (sft, sft / "adapter"):
        fit(start, [ROW], out := tmp_path / f"from_{start.name}", learning_rate=0)
        before.append(load_file(out / "model.safetensors") | {"score.weight": 0})
    torch.testing.assert_close(*before)
    fit(sft / "adapter", [ROW], out := tmp_path / "trained")
    [[good, bad]] = scores(out / "adapter", [ROW], tmp_path)
    assert good > bad
    assert "not a language model" in refusal(capsys, "sample", "--model", out / "adapter", "--data", demonstrations)


def test_a_missing_head_is_an_error(sft_model, reward_model, tmp_path):
    with pytest.raises(UserError, match="not a reward model"):
        scores(sft_model, [ROW], tmp_path)
    weights = shutil.copytree(reward_model, tmp_path / "headless") / "model.safetensors"
    save_file({name: w.clone() for name, w in load_file(weights).items() if name != "score.weight"}, weights)
    with pytest.raises(UserError, match=r"lacks the weight score\.weight"):
        scores(weights.parent, [ROW], tmp_path)


def test_training_scoring_and_ppo_read_the_same_ids(base, tmp_path, monkeypatch):
    seen, forward = [], Scorer.forward
    monkeypatch.setattr(Scorer, "forward", lambda self, groups: seen.append(groups) or forward(self, groups))
    fit(base, [ROW], tmp_path / "out", max_steps=1)
    scores(tmp_path / "out", [ROW], tmp_path)
    load_reward(str(tmp_path / "out"), "fp32")([Prompt(prompt=ROW["prompt"])], [ROW["responses"]])
    trained, scored, rewarded = seen
    assert trained == scored == rewarded
    assert [reply[-1] for reply in trained[0].replies] == [0, 0]  # the end token


def test_pairs_that_teach_nothing_are_dropped_and_counted(base, tmp_path):
    same_until_the_limit = ROW | {"responses": ["cat " * 60 + "good", "cat " * 60 + "bad"]}
    rows = [ROW, same_until_the_limit, ROW | {"responses": ["a", "a"]}, ROW | {"ranks": [1, 1]}]
    assert fit(base, rows, tmp_path / "out", max_length=40, max_dropped=0.5)["rows"] == {
        "read": 4,
        "kept": 1,
        "dropped": 3,
        "held_out": 0,
    }
