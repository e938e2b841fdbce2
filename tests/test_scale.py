import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from tiny import call, chat, close, plain_model, read_metrics, refusal, tiny_recipe, write_rows

from tercet.engine import memory, networks, parallel, shards
from tercet.engine.adapters import make_trainable
from tercet.engine.configs import load_config
from tercet.engine.estimate import Job, Plan, Shape
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.packing import Group
from tercet.files import read_json
from tercet.messages import UserError
from tercet.recipe import STARTER

RECIPES = [STARTER, *sorted((Path(__file__).parents[1] / "recipes").glob("*.yaml"))]


@pytest.mark.parametrize("path", RECIPES[1:], ids=lambda path: path.name)
def test_each_recipe_runs_with_a_tiny_model(path, base, demonstrations, comparisons, tmp_path):
    call(*tiny_recipe(path, demonstrations, comparisons, tmp_path), "--model", base, "--out", tmp_path / "out")
    assert read_json(tmp_path / "out" / "summary.json")["stages"]["ppo"]["steps"] == 1


def test_activation_checkpointing_runs_each_layer_twice_with_no_dropout(tmp_path):
    from tiny import disturb, make_model

    model, groups, gradients = make_model(tmp_path, "gpt2", resid_pdrop=0.5), [Group([5, 6], [[7, 8], [9]])], []
    for passes in (1, 2):
        torch.manual_seed(0)
        make_trainable(policy := load_policy(model, load_renderer(model), "fp32", 4), 4)
        disturb(policy)
        if passes == 2:
            parallel.checkpoint_activations(policy)
        seen = []
        for block in shards.blocks(policy):
            block.mlp.register_forward_pre_hook(lambda *_, seen=seen: seen.append(1))
        policy(groups).log_probs.sum().backward()
        assert len(seen) == 2 * passes
        gradients.append(torch.cat([weight.grad.flatten() for weight in policy.parameters() if weight.requires_grad]))
    close(*gradients, 1e-6)


def test_the_logits_of_a_whole_batch_are_never_built(base, monkeypatch):
    policy, sizes = load_policy(base, load_renderer(base), "fp32", 0), []
    make_trainable(policy, 0)
    groups = [Group([start], [list(range(5, 205))]) for start in range(5, 9)]
    whole = policy(groups).log_probs
    for name in ("CPU_CHUNK_LOGITS", "GPU_CHUNK_LOGITS"):
        monkeypatch.setattr(networks, name, 1)
    policy.model.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
    (chunked := policy(groups).log_probs).sum().backward()
    assert max(sizes) == 64
    close(chunked, whole, 1e-5)


def test_every_stage_learns_on_four_bit_weights(sft_model, demonstrations, comparisons, tmp_path, capsys):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    policy = load_policy(sft_model, load_renderer(sft_model), "auto", 4, four_bit=True)
    assert isinstance(policy.model.model.layers[0].mlp.up_proj, bitsandbytes.nn.Linear4bit)
    assert policy.packs

    def train(*command):
        call(*command, "--model", sft_model, "--load-in-4bit", "--learning-rate=0.005", "--out", tmp_path / command[0])
        return json.loads(capsys.readouterr().out)

    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": chat(f"say {n}", "blue mat")} for n in range(40)])
    summary = train("sft", "--data", rows, "--max-steps=20", "--max-new-tokens=4")
    assert summary["held_out_loss"] < summary["held_out_loss_before"] / 2
    assert plain_model(tmp_path / "sft").model.layers[0].mlp.up_proj.weight.shape == (64, 32)
    assert train("reward-model", "--data", comparisons, "--max-steps=20")["accuracy"] > 0.9
    train(
        "ppo", "--data", demonstrations, "--reward", tmp_path / "reward-model", "--max-steps=10", "--max-new-tokens=6"
    )
    rows = read_metrics(tmp_path / "ppo")
    assert abs(rows[0]["kl"]) < 1e-3
    assert rows[-1]["reward"] > rows[0]["reward"]


def test_the_estimate_counts_the_weights_that_training_has(base):
    shape = Shape.of(load_config(base))
    policy = load_policy(base, load_renderer(base), "fp32", 4)
    assert shape.weights == sum(weight.numel() for weight in policy.parameters())
    make_trainable(policy, 4)
    assert 4 * shape.edges == sum(weight.numel() for weight in policy.parameters() if weight.requires_grad)


def test_memory_is_saved_only_as_needed_and_what_cannot_fit_is_refused_with_advice():
    eight_billion = Shape(8 * 10**9, 7 * 10**9, 7 * 10**9, 2_700_000, 36, 4096, 12288)
    job = Job([eight_billion], [], False, 0, False, 2, 8192, 8, True)

    def ways(available, **changes):
        plan = memory.choose(replace(job, **changes), Plan(), available)
        return plan.activation_checkpointing, plan.shard

    assert [ways(400), ways(80), ways(64, lora_rank=16)] == [(False, False), (True, True), (True, False)]
    with pytest.raises(
        UserError, match=r"24\.0 GB is available; try --lora-rank 16 --load-in-4bit, or more GPUs, or a"
    ):
        ways(24, processes=1)


def test_weights_that_outgrow_one_gpu_go_by_layer_and_no_others_do():
    seventy_billion = Shape(70 * 10**9, 68 * 10**9, 68 * 10**9, 13_000_000, 80, 8192, 28672)
    ppo = Job([seventy_billion], [seventy_billion], False, 16, False, 2, 8192, 8, True)
    assert memory.choose(ppo, Plan(), 80).by_layer
    assert not memory.choose(ppo, Plan(), 480).by_layer  # tight, but sampling is much faster so
    with pytest.raises(UserError, match="more GPUs"):
        memory.choose(replace(ppo, processes=2), Plan(), 80)


def test_a_model_too_large_to_save_is_refused_before_training(base, demonstrations, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(memory, "available_gb", lambda: 80)
    monkeypatch.setattr(memory, "_main_gb", lambda: 1e-5)
    assert "of main memory" in refusal(capsys, "sft", "--model", base, "--data", demonstrations, "--out", tmp_path)


def test_a_stage_that_cannot_fit_is_refused_before_it_loads(base, demonstrations, tmp_path, capsys, monkeypatch):
    (huge := tmp_path / "huge").mkdir()
    (huge / "config.json").write_text(json.dumps(read_json(Path(base, "config.json")) | {"intermediate_size": 10**10}))
    assert "this needs about" in refusal(
        capsys, "sft", "--model", huge, "--data", demonstrations, "--out", tmp_path / "o"
    )


def test_dpo_refuses_a_launcher_that_would_shard_it(sft_model, comparisons, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    assert "--use_fsdp" in refusal(capsys, "dpo", "--model", sft_model, "--data", comparisons, "--out", tmp_path)


def test_metrics_reach_tensorboard_when_asked(base, demonstrations, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    call("sft", "--model", base, "--data", demonstrations, "--max-steps=3", "--track=tensorboard", "--out", tmp_path)
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    close(
        [(event.step, event.value) for event in logged], [(row["step"], row["loss"]) for row in read_metrics(tmp_path)]
    )
