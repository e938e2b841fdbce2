"""PPO watches itself: held-out figures as it goes, and a stop on collapse."""

import json
import shutil
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import read_metrics, write_rows

from tercet import ppo
from tercet.engine.replies import sample
from tercet.files import read_jsonl
from tercet.ppo.health import Health
from tercet.settings import PPOSettings, SampleSettings

REWARDS = """
def good(prompts, responses): return [float("good" in response) for response in responses]
def silence(prompts, responses): return [-len(response) for response in responses]
def repeats(prompts, responses): return [response.count("cat") for response in responses]
"""
SOUND = {"kl": 0, "length": 20, "distinct_share": 1, "variety": 1, "stop_rate": 0.9}
SOUND |= {"empty_share": 0, "repetition": 0.05, "echo_share": 0.05}


@pytest.fixture
def run(sft_model, demonstrations, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)

    def run(function, out="out", **options):
        defaults = {"model": sft_model, "data": demonstrations, "reward": f"{tmp_path / 'rewards.py'}:{function}"}
        defaults |= {"batch_size": 64, "max_new_tokens": 10, "precision": "fp32", "learning_rate": 0.003}
        return ppo.train(PPOSettings(out=tmp_path / out, **defaults | options))

    return run


def watch(rows, **options):
    """The weight counts the steps, so that it shows which were kept."""
    model = torch.nn.Linear(1, 1, bias=False)
    health = Health(lambda: [model.weight.data], PPOSettings(model="m", data="d", out="o", reward="r", **options))
    for step, row in enumerate(rows):
        model.weight.data.fill_(step)
        health.observe(SOUND | row)
        if health.collapse:
            break
    health.roll_back()
    return health, model.weight.item()


@pytest.mark.parametrize(
    ("name", "sick", "sign"),
    [
        ("empty_share", 0.5, "empty"),
        ("repetition", 0.5, "repeat"),
        ("echo_share", 0.6, "echo"),
        ("stop_rate", 0.1, "stop"),
        ("variety", 0.1, "same"),
        ("length", 3, "shrinking to nothing"),
        ("kl", 60, "run away"),
    ],
)
def test_each_collapse_stops_and_returns_to_before_it_began(name, sick, sign):
    rows = [{}] * 5 + [{name: sick}] * 5
    health, weight = watch(rows)
    assert sign in health.collapse
    assert weight == health.kept_step == 4
    health, weight = watch(rows, keep_going=True)
    assert (health.collapse, weight) == (None, 9)
    assert any(sign in warning for warning in health.warnings.values())


def test_the_kept_weights_are_from_before_the_length_began_to_drift():
    health, weight = watch([{}] * 4 + [{"length": 40}] * 6 + [{"length": 60, "stop_rate": 0.2}] * 3)
    assert (bool(health.collapse), weight) == (True, 3)


def test_a_fault_that_was_there_from_the_start_is_no_collapse():
    assert not watch([{"stop_rate": 0.0, "repetition": 0.6, "kl": 40}] * 10)[0].collapse


def test_a_sound_change_of_length_only_warns_and_the_kl_limit_can_be_set():
    health, _ = watch([{}] * 3 + [{"length": 6, "kl": 10}] * 3)
    assert (health.collapse, [*health.warnings]) == (None, ["are shrinking"])
    assert "run away" in watch([{}] * 3 + [{"kl": 10}] * 3, max_kl=5)[0].collapse


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30), st.sampled_from([8, 64, 256]))
def test_the_kept_weights_never_gave_a_sick_rollout(shares, batch_size):
    shares = [0.0] * 8 + shares
    health, weight = watch([{"empty_share": share} for share in shares], batch_size=batch_size)
    assert not health.collapse or shares[int(weight)] < 0.1


@pytest.mark.parametrize("function", ["silence", "repeats"])
def test_a_reward_for_degenerate_replies_is_caught_and_the_saved_model_is_sound(
    run, demonstrations, tmp_path, capsys, function
):
    def share_sound(name):
        settings = SampleSettings(model=tmp_path / name, data=demonstrations, max_new_tokens=10, temperature=0)
        return fmean(row["stopped"][0] and 0 < len(row["responses"][0].split()) < 4 for row in sample(settings))

    options = {"max_steps": 30, "temperature": 2.0, "lora_rank": 0}
    summary = run(function, **options)
    assert summary["kept_steps"] < summary["steps"] == len(read_metrics(tmp_path / "out")) < 30
    assert f"PPO stopped, because {summary['stopped']}" in capsys.readouterr().err
    assert run(function, "on", keep_going=True, **options)["steps"] == 30
    assert share_sound("on") < 0.2 < 0.8 < share_sound("out")


def test_held_out_prompts_are_judged_as_it_goes_also_by_their_checks(run, tmp_path):
    rows = [{"prompt": f"say {a} {b}", "answers": ["good"]} for a in ("red", "blue", "one", "cat") for b in range(8)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    summary = run("good", data=data, max_steps=12, eval_every=4, eval_fraction=0.4, batch_size=32)
    judged = [row for row in read_metrics(tmp_path / "out") if "held_out_reward" in row]
    assert [row["step"] for row in judged] == [4, 8]
    assert summary["held_out_correct_before"] < summary["held_out_correct"]
    assert (summary["stopped"], summary["kept_steps"]) == (None, 12)
    replies = read_jsonl(tmp_path / "out/replies.jsonl")
    assert fmean("good" in row["after"] for row in replies) == summary["held_out_reward"]


@pytest.mark.parametrize(
    ("figures", "said"),
    [
        ({"accuracy": 0.66, "accuracy_interval": [0.6, 0.7]}, "does no better than a length rule"),
        ({"accuracy": 0.72, "accuracy_interval": [0.6, 0.8]}, "cannot be told apart from a length rule"),
        ({"accuracy": 0.72, "accuracy_interval": [0.6, 0.8], "over_length_rule_interval": [0.01, 0.07]}, None),
        ({"accuracy": None, "auc": 0.7, "auc_interval": [0.6, 0.8], "length_auc": 0.75}, "AUC 0.70 against 0.75"),
    ],
)
def test_a_reward_model_no_better_than_length_is_called_out_before_the_first_step(
    run, reward_model, tmp_path, capsys, figures, said
):
    weak = shutil.copytree(reward_model, tmp_path / "weak")
    rules = {"held_out_loss": 0.6, "longer_wins": 0.32, "shorter_wins": 0.68}
    (weak / "summary.json").write_text(json.dumps(rules | figures))
    warnings = run("good", reward=weak, max_steps=1, batch_size=4)["warnings"]
    before_training = capsys.readouterr().err.partition("ppo:")[0]
    assert (said in before_training and said in warnings[0]) if said else not warnings
