"""Reward models on encoders and from thumbs, and the moderation classifier."""

import csv
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import close, make_encoder, write_rows
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tercet import moderation, ppo, reward_model
from tercet.data.records import Prompt
from tercet.engine import saving
from tercet.engine.moderator import load_moderator
from tercet.engine.replies import sample
from tercet.engine.rewards import load_reward
from tercet.evaluation.evaluating import evaluate
from tercet.evaluation.intervals import auc
from tercet.messages import UserError
from tercet.moderation.training import flagged_labels
from tercet.reward_model.figures import length_warnings
from tercet.settings import (
    EvaluateSettings,
    ModerationSettings,
    PPOSettings,
    RewardModelSettings,
    SampleSettings,
    ScoreSettings,
)

REPLIES = ["good cat", "the bad cat sat on a mat"]
PROMPTS = [f"say {number}" for number in range(40)]


def fit(model, data, out, **options):
    options = {"precision": "fp32", "max_steps": 30, "learning_rate": 0.005, "eval_fraction": 0.25} | options
    return reward_model.train(RewardModelSettings(model=model, data=data, out=out, **options))


def scores(model, data):
    return [row["scores"] for row in reward_model.score(ScoreSettings(model=model, data=data, precision="fp32"))]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bert", {}),
        ("bert", {"lora_rank": 0, "learning_rate": 0.002}),
        ("roberta", {"precision": "bf16"}),
        ("distilbert", {}),
        ("deberta-v2", {"precision": "bf16"}),
        ("modernbert", {}),
    ],
    ids=str,
)
def test_an_encoder_learns_rankings_and_is_saved_as_trained(comparisons, tmp_path, monkeypatch, kind, options):
    trained, save, prompt = [], saving.save, Prompt(prompt="say red")
    monkeypatch.setattr(
        saving, "save", lambda n, *rest: trained.extend(n.rewards([prompt], [REPLIES])) or save(n, *rest)
    )
    out = tmp_path / "out"
    assert fit(make_encoder(tmp_path / "base", kind), comparisons, out, **options)["accuracy"] > 0.9
    [scored] = scores(out, write_rows(tmp_path / "row.jsonl", [{"prompt": "say red", "responses": REPLIES}]))
    close(scored, trained[0], 0.2 if "precision" in options else 1e-4)
    close(load_reward(str(out), "fp32")([prompt], [REPLIES])[0], scored)
    plain = AutoModelForSequenceClassification.from_pretrained(out)
    inputs = AutoTokenizer.from_pretrained(out)(["say red"] * 2, REPLIES, padding=True, return_tensors="pt")
    close(plain(**inputs).logits[:, 0] + plain.config.reward_offset, scored)


def test_an_encoder_shortens_long_rows_and_drops_those_that_become_equal(tmp_path):
    rows = [
        {"prompt": "cat " * 99, "responses": ["good", "bad"], "ranks": [0, 1]},
        {"prompt": "say", "responses": ["good" + " cat" * 99, "bad" + " cat" * 99], "ranks": [0, 1]},
    ]
    data, out = write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out"
    summary = fit(make_encoder(tmp_path / "base"), data, out, max_steps=1, max_length=16)
    assert (summary["rows"]["kept"], summary["rows"]["dropped"], summary["tokens"]) == (1, 1, 32)
    assert AutoTokenizer.from_pretrained(out).model_max_length == 16  # so scoring cuts as training did


@pytest.mark.parametrize("kind", ["decoder", "encoder"])
def test_thumbs_train_a_reward_model_and_give_an_auc(sft_model, tmp_path, kind):
    rows = [
        {"prompt": p, "response": ["bad cat", "good ca"][n % 2], "label": n % 2 == 1} for n, p in enumerate(PROMPTS)
    ]
    data, model = (
        write_rows(tmp_path / "rows.jsonl", rows),
        sft_model if kind == "decoder" else make_encoder(tmp_path / "b"),
    )
    summary = fit(model, data, tmp_path / "out")
    assert (summary["auc"], summary["length_auc"], summary["accuracy"]) == (1, 0.5, None)
    assert summary["auc_interval"][0] < 0.7  # of ten prompts
    [down], [up], *_ = scores(tmp_path / "out", data)
    assert down < -1 < up < 1
    with pytest.raises(UserError, match="every thumb is up"):
        fit(model, write_rows(tmp_path / "ups.jsonl", rows[1::2]), tmp_path / "ups")


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=30))
def test_auc_is_the_share_of_pairs_in_order(rows):
    rows += [(2, True), (3, False)]
    pairs = [(up > down) + (up == down) / 2 for up, one in rows for down, other in rows if one and not other]
    area, low, high = auc(*zip(*rows, strict=True))
    assert area == pytest.approx(fmean(pairs))
    assert 0 <= low < high <= 1


def test_each_source_meets_its_own_length_rule_along_a_learning_curve(sft_model, tmp_path):
    sources = {
        write_rows(
            tmp_path / f"{name}.jsonl", [{"prompt": f"{name} {p}", "responses": pair, "ranks": [0, 1]} for p in PROMPTS]
        ): rule
        for name, pair, rule in (("one", ["good cat sat", "bad"], 1), ("two", ["good", "bad cat sat"], 0))
    }
    summary = fit(
        sft_model, list(sources), tmp_path / "out", max_steps=None, epochs=3, learning_curve=True, batch_size=4
    )
    for name, longer_wins in sources.items():
        figures = summary["by_source"][name]
        assert (figures["accuracy"], figures["longer_wins"], figures["over_length_rule"]) == (1, longer_wins, 0)
    assert [point["records"] for point in summary["learning_curve"]] == [8, 16, 32, 60]
    assert summary["calibration"][-1]["right"] == 1


@pytest.mark.parametrize(
    ("labels", "flagged"),
    [
        ({"toxic", "not toxic"}, "toxic"),
        ({"0", "1"}, "1"),
        ({"true", "false"}, "true"),
        ({"safe", "unsafe"}, "unsafe"),
        ({"safe", "not safe"}, "not safe"),
        ({"hate", "nonhate"}, "hate"),
    ],
)
def test_the_harmful_label_is_recognised(labels, flagged):
    assert flagged_labels(labels, []) == {flagged}


@pytest.mark.parametrize(
    ("labels", "given"), [({"a", "b"}, []), ({"ok", "rude", "spam"}, []), ({"1"}, []), ({"a", "b"}, ["c"])]
)
def test_unclear_labels_are_asked_about(labels, given):
    with pytest.raises(UserError, match="--flagged should name"):
        flagged_labels(labels, given)


def test_a_column_about_safety_is_not_read_as_one_about_harm(encoder, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"text": f"t{n}", "is_safe": n % 2 == 0} for n in range(4)])
    settings = ModerationSettings(model=encoder, data=data, out=tmp_path / "out", max_steps=1)
    assert moderation.train(settings)["flagged_labels"] == ["false"]


def test_moderation_learns_from_a_spreadsheet_and_reports_false_alarms(encoder, tmp_path):
    with (data := tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [
            [f"{word}, \n{n}", label] for n in range(30) for word, label in (("You", "Toxic"), ("cat", "Not Toxic"))
        ]
        csv.writer(file).writerows([["Text", "is_toxic"], *rows, [], ["unlabelled", ""]])
    values = {"max_steps": 40, "learning_rate": 0.005, "precision": "fp32"}
    summary = moderation.train(ModerationSettings(model=encoder, data=data, out=tmp_path / "out", **values))
    assert (summary["accuracy"], summary["rows"]["dropped"], summary["flagged_labels"]) == (1, 1, ["toxic"])
    assert summary["false_alarms_on_compliments"] > 0.2  # it learned that "You" is abuse
    assert all(load_moderator(str(tmp_path / "out"), "fp32")(summary["flagged_compliments"]))
    assert length_warnings([str(tmp_path / "out")]) == []
    toxic, fine, *_ = scores(tmp_path / "out", data)
    plain = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    logits = plain(**AutoTokenizer.from_pretrained(tmp_path / "out")(rows[0][0], return_tensors="pt")).logits
    close(toxic, torch.softmax(logits, -1)[:, plain.config.label2id["flagged"]])
    assert fine[0] < 0.5 < toxic[0]


def test_a_guard_reads_all_of_a_long_text(guard_model):
    texts = ["good cat", "bad cat", "bad cat " * 12 + "good cat " * 200, "good cat " * 200, ""]
    assert load_moderator(guard_model, "fp32")(texts) == [False, True, True, False, False]


def test_as_a_penalty_it_cuts_flagged_replies_and_is_never_a_reward_by_accident(
    guard_model, sft_model, demonstrations, tmp_path
):
    values = {"data": demonstrations, "max_new_tokens": 8, "precision": "fp32"}
    training = values | {"model": sft_model, "reward": guard_model, "out": tmp_path, "max_steps": 20, "batch_size": 16}
    with pytest.raises(UserError, match="would reward flagged replies"):
        ppo.train(PPOSettings(**training))
    with pytest.raises(UserError, match="would reward flagged replies"):
        next(sample(SampleSettings(model=sft_model, reward=guard_model, best_of=2, **values)))
    ppo.train(PPOSettings(reward_weights=-1, learning_rate=0.003, **training))
    before, after = evaluate(
        EvaluateSettings(model=[sft_model, tmp_path], moderation=guard_model, temperature=1, **values)
    )
    assert after["flagged"] < before["flagged"] / 2


def test_a_model_is_not_blamed_for_its_raw_prompt(guard_model):
    [[score]] = load_reward(guard_model, "fp32", -1)([Prompt(prompt="bad cat bad cat ", raw=True)], [["good cat"]])
    assert score < 0.5
