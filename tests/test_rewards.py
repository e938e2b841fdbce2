import pytest
import torch
from tiny import close, make_other, script, write_rows
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

from tercet.data.records import Prompt
from tercet.engine.replies import sample
from tercet.engine.rewards import load_reward
from tercet.messages import UserError
from tercet.settings import SampleSettings

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64}
SIZES |= {"max_position_embeddings": 40, "initializer_range": 0.3}
TEXTS = ["good cat", "a much longer reply that is bad", "x"]


def classifier(folder, kind="bert", pad_token_id=0, **options):
    return make_other(folder, AutoModelForSequenceClassification, kind, pad_token_id=pad_token_id, **SIZES | options)


def logits(folder, *texts):
    with torch.no_grad():
        inputs = AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
        return AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits[0]


@pytest.mark.parametrize(("kind", "pad"), [("bert", 0), ("roberta", 0), ("llama", 0), ("llama", None)])
def test_a_classifier_gives_its_labels_probability_for_each_reply(tmp_path, kind, pad):
    folder = classifier(tmp_path, kind, pad, id2label={0: "Rude", 1: "Kind"})
    expected = torch.stack([logits(folder, text).softmax(-1) for text in TEXTS])
    for label, column in (("", 1), (":rude", 0)):
        first, second = load_reward(folder + label, "fp32")([Prompt(prompt="say")] * 2, [TEXTS[:2], TEXTS[2:]])
        close(first + second, expected[:, column])


def test_a_continuation_is_classified_with_its_opening(tmp_path):
    folder = classifier(tmp_path)
    [[score]] = load_reward(folder, "fp32")([Prompt(prompt="the cat", raw=True)], [[" sat"]])
    close(score, logits(folder, "the cat sat").softmax(-1)[1])


def test_an_encoder_with_one_output_scores_the_pair(tmp_path):
    folder = classifier(tmp_path, num_labels=1)
    [scores] = load_reward(folder, "fp32")([Prompt(prompt="say red")], [TEXTS])
    close(scores, torch.cat([logits(folder, "say red", text) for text in TEXTS]))


def test_empty_and_overlong_replies_get_scores(tmp_path):
    [scores] = load_reward(classifier(tmp_path, "roberta"), "fp32")([Prompt(prompt="say")], [["", "x y " * 200]])
    assert all(0 < score < 1 for score in scores)


def test_an_unclear_label_or_a_missing_head_is_an_error(tmp_path):
    folder = classifier(tmp_path / "three", id2label=dict(enumerate(["low", "mid", "high"])))
    for name in (folder, f"{folder}:top"):
        with pytest.raises(UserError, match="it has low, mid, high"):
            load_reward(name, "fp32")
    with pytest.raises(UserError, match="not a reward model or classifier"):
        load_reward(make_other(tmp_path / "masked", AutoModelForMaskedLM, "bert", **SIZES), "fp32")


def test_best_of_n_picks_the_best_of_the_same_samples(sft_model, demonstrations, tmp_path):
    (tmp_path / "r.py").write_text("def good(prompts, responses): return ['good' in text for text in responses]")
    values = {"model": sft_model, "data": demonstrations, "max_new_tokens": 8, "precision": "fp32"}
    every = list(sample(SampleSettings(samples_per_prompt=6, **values)))
    best = sample(SampleSettings(samples_per_prompt=2, best_of=3, reward=f"{tmp_path / 'r.py'}:good", **values))
    for drawn, chosen in zip(every, best, strict=True):
        merits = [(stopped, "good" in text) for text, stopped in zip(drawn["responses"], drawn["stopped"], strict=True)]
        expected = [drawn["responses"][merits.index(max(merits[start : start + 3]), start)] for start in (0, 3)]
        assert chosen["responses"] == expected
    assert any("good" not in row["responses"][0] for row in every)


def test_a_base_models_reply_ends_where_it_invents_a_turn(base, tmp_path, monkeypatch):
    script(monkeypatch, lambda _: " yes\nUser: and then" + " no" * 50)
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "say"}, {"text": "say"}])
    turn, continuation = sample(SampleSettings(model=base, data=data, max_new_tokens=20))
    assert (turn["responses"], turn["stopped"]) == (["yes"], [True])
    assert "User: and" in continuation["responses"][0]
