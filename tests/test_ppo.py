import json
import math
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch
from tiny import close, disturb, make_model, make_tokenizer, plain_log_probs, plain_model, read_metrics, write_rows

from tercet import ppo, sft
from tercet.engine import models, sampler, saving
from tercet.engine.packing import Group
from tercet.engine.replies import sample
from tercet.evaluation.evaluating import evaluate
from tercet.messages import UserError
from tercet.ppo import rollout
from tercet.reward_model import score
from tercet.settings import EvaluateSettings, PPOSettings, SampleSettings, ScoreSettings, SFTSettings

REWARDS = """
def good(prompts, responses):
    assert all(prompt.startswith("say") for prompt in prompts)
    return [float("good" in response) for response in responses]
def huge(prompts, responses): return [1000 * score for score in good(prompts, responses)]
def short(prompts, responses): return [-len(response) for response in responses]
def long(prompts, responses): return [len(response) for response in responses]
def nan(prompts, responses): return [float("nan")] * len(responses)
def few(prompts, responses): return [1.0]
def calls(prompts, responses, seen=[]):
    seen.append(1)
    return good(prompts, responses) if len(seen) < 4 else [float("inf")] * len(responses)
def words(prompts, responses): return ["good"] * len(responses)
def reversed_loss(log_probs, old_log_probs, advantages, clip): return advantages * log_probs
def mean_loss(log_probs, old_log_probs, advantages, clip): return (advantages * log_probs).mean()
def broken(prompts, responses): return 1 / 0
"""


@pytest.fixture
def run(sft_model, demonstrations, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)

    def run(function="good", out="out", **options):
        defaults = {"model": sft_model, "data": demonstrations, "reward": f"{tmp_path / 'rewards.py'}:{function}"}
        defaults |= {"max_steps": 2, "batch_size": 16, "max_new_tokens": 8, "precision": "fp32", "learning_rate": 0.003}
        summary = ppo.train(PPOSettings(out=tmp_path / out, **defaults | options))
        return summary, read_metrics(tmp_path / out)

    return run


@pytest.fixture
def rollouts(monkeypatch):
    seen, real = [], rollout.Explorer.rollout

    def watched(explorer, prompts, seed, samples):
        episodes = real(explorer, prompts, seed, samples)
        seen.extend([episodes] * (seed != "held out"))
        return episodes

    monkeypatch.setattr(rollout.Explorer, "rollout", watched)
    return seen


def share_good(model, data):
    """Both rewards value "good" as highly as "good cat", so rounding decides which of them a policy settles on."""
    rows = sample(SampleSettings(model=model, data=data, samples_per_prompt=2, max_new_tokens=8))
    return fmean(response.startswith("good") for row in rows for response in row["responses"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lora_rank": 0, "learning_rate": 0.001},
        {"samples_per_prompt": 1},
        {"precision": "bf16"},
        {"function": "huge"},
    ],
    ids=str,
)
def test_it_learns_from_a_function(run, sft_model, demonstrations, tmp_path, options):
    _, rows = run(max_steps=20, **options)
    assert share_good(sft_model, demonstrations) < 0.6
    assert share_good(tmp_path / "out", demonstrations) > 0.8
    assert abs(rows[0]["kl"]) < 1e-5 < rows[-1]["kl"]
    logged = {"reward", "kl", "clip_fraction", "entropy", "explained_variance", "length", "stop_rate", "value_loss"}
    assert logged <= rows[0].keys()


def test_it_learns_from_a_reward_model(run, reward_model, demonstrations, tmp_path):
    summary, _ = run(reward=reward_model, max_steps=25, eval_fraction=0.25)
    assert summary["held_out_reward"] > summary["held_out_reward_before"]
    assert share_good(tmp_path / "out", demonstrations) > 0.8


def test_the_value_function_learns(run):
    """The reward is settled by the first token, so the later values can know it."""
    _, rows = run(max_steps=30, batch_size=32, kl_coefficient=1.0, value_coefficient=1.0)
    assert rows[0]["explained_variance"] == 0
    assert fmean(row["explained_variance"] for row in rows[-5:]) > 0.3


def test_a_larger_kl_coefficient_keeps_the_policy_nearer(run):
    free, held = (run(out=str(weight), max_steps=20, kl_coefficient=weight)[1] for weight in (0, 5))
    assert fmean(row["kl"] for row in held[-5:]) < fmean(row["kl"] for row in free[-5:]) / 2


@pytest.mark.parametrize(
    ("kind", "dropout"), [("llama", {"attention_dropout": 0.1}), ("gpt2", {}), ("bloom", {"hidden_dropout": 0.1})]
)
def test_the_ratio_is_one_before_any_update(run, tmp_path, kind, dropout):
    model = make_model(tmp_path / "model", kind, **dropout)  # GPT-2 has 0.1 everywhere by default
    for row in run(model=model, minibatches=1, clip_range=1e-4)[1]:  # so any token off by 1e-4 would be clipped
        close(row["ratio"], 1)
        assert row["clip_fraction"] == 0


def test_sampler_and_trainer_agree_at_a_temperature(run, rollouts, monkeypatch):
    drawn, choose = {}, sampler.choose

    def record(logits, requests):
        tokens = choose(logits, requests)
        for request, row, token in zip(requests, logits, tokens, strict=True):
            drawn.setdefault(request, []).append(float((row / request.temperature).log_softmax(-1)[token]))
        return tokens

    monkeypatch.setattr(sampler, "choose", record)
    _, rows = run(temperature=0.7, eval_fraction=0, max_steps=3)
    assert {request.temperature for request in drawn} == {0.7}
    close([value for values in drawn.values() for value in values], torch.cat([r.log_probs for r in rollouts]))
    assert abs(rows[0]["kl"]) < 1e-5


def test_a_checkpoints_generation_filters_are_ignored(run, rollouts, sft_model, tmp_path):
    config = shutil.copytree(sft_model, tmp_path / "filtered") / "generation_config.json"
    filters = {"do_sample": True, "top_k": 1, "min_new_tokens": 6, "repetition_penalty": 2.0}
    config.write_text(json.dumps(json.loads(config.read_text()) | filters))
    run(max_steps=1)
    run(max_steps=1, model=config.parent, out="other")
    assert rollouts[0].groups == rollouts[1].groups
    assert len(set(rollouts[1].texts)) > 1


def test_prompt_lengths_shift_neither_log_probs_nor_values(tmp_path):
    folder = make_model(tmp_path, "gpt2")
    policy, plain = models.load_policy(folder, models.load_renderer(folder), "fp32", 0), plain_model(folder)
    policy.add_value_head()
    disturb(policy.value_head, 1.0)
    groups = [Group([5, 6], [[7, 8, 9], [4]]), Group(list(range(10, 19)), [[20, 21]])]
    together = policy.infer(groups)
    close(together.log_probs, plain_log_probs(plain, groups))
    states = [plain.base_model(ids)[0][0, len(group.prompt) - 1 : -1] for group, _, ids in policy.sequences(groups)]
    close(together.values, policy.value_head(16 * torch.nn.functional.normalize(torch.cat(states)))[:, 0])


@pytest.mark.parametrize(("start", "lora_rank"), [("", 4), ("adapter", 4), ("", 0)])
def test_the_reference_is_the_sft_model_throughout(run, rollouts, base, demonstrations, tmp_path, start, lora_rank):
    sft_model = tmp_path / "sft"
    sft.train(SFTSettings(model=base, data=demonstrations, out=sft_model, learning_rate=0.01, eval_fraction=0))
    _, rows = run(model=Path(sft_model, start), lora_rank=lora_rank, max_steps=4)
    assert abs(rows[0]["kl"]) < 1e-5 < abs(rows[-1]["kl"])
    for episodes in rollouts:
        close(episodes.reference_log_probs, plain_log_probs(plain_model(sft_model), episodes.groups))


def test_a_second_round_can_keep_the_first_reference(run, rollouts, sft_model, tmp_path):
    run(max_steps=5)
    run(model=tmp_path / "out", reference=sft_model, out="second", max_steps=1)
    close(rollouts[-1].reference_log_probs, plain_log_probs(plain_model(sft_model), rollouts[-1].groups))
    assert not torch.allclose(rollouts[-1].reference_log_probs, rollouts[-1].log_probs, atol=1e-3)


def test_the_output_loads_alone_and_equals_the_trained_policy(run, monkeypatch, tmp_path):
    groups, final, save = [Group([5, 6], [[7, 8, 9]])], [], saving.save
    monkeypatch.setattr(saving, "save", lambda p, *rest: final.append(p.infer(groups).log_probs) or save(p, *rest))
    run(max_steps=4)
    shutil.rmtree(tmp_path / "out" / "adapter")
    close(plain_log_probs(plain_model(tmp_path / "out"), groups), final[0])


def test_a_reward_model_with_another_vocabulary_scores_the_text(run, rollouts, reward_model, tmp_path):
    run(
        model=make_model(tmp_path / "model", tokenizer=make_tokenizer(size=265)),
        reward=reward_model,
        max_steps=1,
        data=write_rows(tmp_path / "one.jsonl", [{"prompt": "say red"}]),
    )
    data = write_rows(tmp_path / "texts.jsonl", [{"prompt": "say red", "responses": rollouts[0].texts}])
    [row] = score(ScoreSettings(model=reward_model, data=data, precision="fp32"))
    close(rollouts[0].scores, row["scores"])


def test_an_unfinished_reply_keeps_its_reward_less_the_penalty():
    zeros = torch.zeros(3)
    episodes = rollout.Episodes([Group([1], [[2], [3], [4]])], ["a"] * 3, [True, False, False], [1, 1, 4], *[zeros] * 4)
    settings = PPOSettings(
        model="m", data="d", out="o", reward="r", batch_size=3, samples_per_prompt=3, unfinished_penalty=3
    )
    [experience], _ = rollout.assign_credit(episodes, settings, 0.05)
    close(experience.per_token[3], [1, -2, 1])
    close(experience.per_token[2], torch.tensor([1, -2, 1]) / 2**0.5)
    [unwhitened], _ = rollout.assign_credit(episodes, replace(settings, no_whitening=True), 0.05)
    close(unwhitened.per_token[2], [1, -2, 1])


def test_the_schedule_can_be_set(run):
    _, rows = run(max_steps=4, warmup_share=0.5, final_rate_share=1)
    assert [row["learning_rate"] for row in rows] == [0.0015, 0.003, 0.003, 0.003]


@pytest.mark.parametrize(("function", "sign"), [("short", "shrinking"), ("long", "ballooning")])
def test_degenerate_replies_are_logged_and_warned_of(run, capsys, function, sign):
    options = {"kl_coefficient": 0, "unfinished_penalty": 0, "lora_rank": 0, "temperature": 2.0}
    summary, rows = run(function, max_steps=40, max_new_tokens=24, **options)
    assert any(sign in warning for warning in summary["warnings"])
    assert f"warning: replies are {sign}" in capsys.readouterr().err
    assert all(
        math.isfinite(row[name]) for row in rows for name in ("loss", "length", "empty_share", "stop_rate", "kl")
    )


def test_identical_replies_are_warned_of(run):
    summary, _ = run(
        max_steps=30, samples_per_prompt=16, kl_coefficient=0, lora_rank=0, temperature=2.0, keep_going=True
    )
    assert any("identical" in warning for warning in summary["warnings"])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ("nan", "not finite"),
        ("few", "1 scores for"),
        ("broken", "ZeroDivisionError"),
        ("absent", "no function"),
        ("words", "list of numbers"),
    ],
)
def test_a_faulty_reward_function_is_named(run, function, cause):
    with pytest.raises(UserError, match=cause):
        run(function)


def test_a_model_that_cannot_be_packed_trains_too(run, tmp_path):
    _, rows = run("short", model=make_model(tmp_path / "model", "mamba"), max_steps=3, batch_size=8, max_new_tokens=3)
    assert rows[0]["kl"] == 0 != rows[-1]["kl"]


@pytest.mark.parametrize("options", [{"samples_per_prompt": 1}, {"lora_rank": 0}], ids=str)
def test_a_separate_critic_learns_values_and_the_reward_stays_fixed(
    run, reward_model, demonstrations, tmp_path, rollouts, options
):
    _, rows = run(reward=reward_model, critic="separate", max_steps=30, learning_rate=0.001, **options)
    assert share_good(tmp_path / "out", demonstrations) > 0.8
    assert abs(rows[0]["kl"]) < 1e-5
    assert fmean(row["value_loss"] for row in rows[-5:]) < fmean(row["value_loss"] for row in rows[:2]) / 2
    groups, texts = rollouts[-1].groups, rollouts[-1].texts
    untrained = models.load_scorer(reward_model, models.load_renderer(reward_model), "fp32")
    close(rollouts[0].values, untrained.values(rollouts[0].groups))
    assert (rollouts[-1].values - untrained.values(groups).cpu()).abs().mean() > 0.1
    first = texts.index("good cat")
    close(rollouts[-1].scores[first], [score for row in untrained.infer(groups) for score in row][first])


def test_a_separate_critic_needs_a_reward_model(run):
    with pytest.raises(UserError, match="names a function"):
        run(critic="separate")


def test_a_folder_from_before_a_setting_existed_stands_for_its_default(run, reward_model, tmp_path):
    first, _ = run(reward=reward_model)
    record = json.loads((tmp_path / "out/settings.json").read_text())
    for name in ("critic", "reward_weights", "ptx_data", "kl_target", "loss"):
        del record["identity"][name], record["settings"][name]
    (tmp_path / "out/settings.json").write_text(json.dumps(record))
    assert run(reward=reward_model)[0] == first
    with pytest.raises(UserError, match="another critic"):
        run(reward=reward_model, critic="separate")


def test_rewards_are_summed_by_weight_and_logged_apart(run, reward_model, demonstrations, tmp_path):
    good = f"{tmp_path / 'rewards.py'}:good"
    summary, rows = run(reward=[reward_model, good], reward_weights=[0.01, -2], max_steps=20)
    for row in rows:
        close(row["reward"], 0.01 * row[f"reward/{reward_model}"] - 2 * row[f"reward/{good}"])
    assert f"held_out_reward/{good}" in summary
    assert share_good(tmp_path / "out", demonstrations) < 0.2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reward": ["a", "b"], "reward_weights": [1]}, "should have 2 numbers"),
        ({"reward": ["a", "a"]}, "twice"),
        ({"kl_target": 1, "kl_coefficient": 0}, "cannot be 0"),
    ],
)
def test_settings_that_disagree_are_refused(run, options, cause):
    with pytest.raises(ValueError, match=cause):
        run(**options)


@pytest.mark.parametrize("steps", [9, 2], ids=["in a rollout", "on the held-out prompts"])
def test_a_reward_that_fails_later_leaves_the_model_so_far(run, sft_model, tmp_path, steps):
    with pytest.raises(UserError, match=r"not finite; the model after 2 steps is in .*interrupted"):
        run("calls", max_steps=steps)
    groups = [Group([5, 6], [[7, 8, 9]])]
    kept, start = (plain_log_probs(plain_model(name), groups) for name in (tmp_path / "out/interrupted", sft_model))
    assert (kept - start).abs().max() > 1e-3
    assert not (tmp_path / "out/summary.json").exists()


def test_the_kl_penalty_adapts_toward_its_target(run):
    options = {"max_steps": 50, "batch_size": 32, "kl_coefficient": 0.2, "keep_going": True}
    free, low = run(out="free", **options)[1], run(out="low", kl_target=0.15, **options)[1]
    assert {row["kl_coefficient"] for row in free} == {0.2}
    assert low[1]["kl_coefficient"] < 0.2 < low[-1]["kl_coefficient"]
    assert 0.05 < fmean(row["kl"] for row in low[-15:]) < 0.3 < fmean(row["kl"] for row in free[-15:])


def test_the_users_loss_replaces_the_policy_loss(run, demonstrations, tmp_path):
    run(loss=f"{tmp_path / 'rewards.py'}:reversed_loss", max_steps=15)
    assert share_good(tmp_path / "out", demonstrations) < 0.2
    with pytest.raises(UserError, match="a loss for each token"):
        run(loss=f"{tmp_path / 'rewards.py'}:mean_loss", out="mean")


def test_ptx_keeps_plain_text_likely_and_still_learns(run, demonstrations, tmp_path):
    text = tmp_path / "text.txt"
    text.write_bytes("\ufeffthe cat sat on a mat\r\n\r\nred blue green one two\r\n".encode())
    run(max_steps=20, out="plain")
    _, rows = run(max_steps=20, ptx_data=text)
    models_ = [tmp_path / "plain", tmp_path / "out"]
    plain, ptx = evaluate(EvaluateSettings(model=models_, data=demonstrations, text=text, limit=4, max_new_tokens=4))
    assert ptx["perplexity"] < plain["perplexity"] / 2
    assert rows[-1]["ptx_loss"] < rows[0]["ptx_loss"]
    assert share_good(tmp_path / "out", demonstrations) > 0.7


def test_a_continuation_is_not_penalised_for_going_on(run, base, rollouts, tmp_path):
    run("long", model=base, data=write_rows(tmp_path / "raw.jsonl", [{"text": "the cat"}]), max_steps=1)
    assert max(rollouts[0].lengths) == 8
    assert all(rollouts[0].stopped)
