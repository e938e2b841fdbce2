import json
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch
import yaml
from tiny import call, chat, close, plain_model, read_metrics, refusal, same_outcome, write_rows

from tercet.engine import memory, networks, parallel
from tercet.engine.models import load_config, load_policy, load_renderer, make_trainable
from tercet.engine.packing import Group
from tercet.files import read_json
from tercet.messages import UserError
from tercet.recipe import STARTER

RECIPES = [STARTER, *sorted((Path(__file__).parents[1] / "recipes").glob("*.yaml"))]
with_gloo = pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="uses gloo on the loopback")
REWARDS = """
import os, pathlib, signal
from tercet.engine import sampler

def good(prompts, responses):
    return [float("good" in text) for text in responses]

def mute(prompts, responses):
    "From its first call on, the second process gets only empty replies."
    if os.environ["RANK"] == "1":
        sampler.choose = lambda logits, requests: [0] * len(requests)
    return good(prompts, responses)

calls = []
def fatal(prompts, responses):
    calls.append(1)
    mark = pathlib.Path(__file__).with_name("killed")
    if os.environ.get("RANK") == "1" and len(calls) == 4 and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return good(prompts, responses)
"""


def launch(*commands):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    script = [str(Path(__file__).with_name("ranks.py")), json.dumps(commands, default=str)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        return subprocess.run([sys.executable, *torchrun, *script], capture_output=True, text=True, timeout=240)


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


@with_gloo
def test_two_processes_train_as_one(base, sft_model, reward_model, demonstrations, comparisons, tmp_path):
    """Five rows in batches of four: rows divide unevenly, and in every other step one process has none."""
    (tmp_path / "r.py").write_text(REWARDS)
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"messages": chat("say red", "cat " * n + "mat")} for n in (1, 40, 3, 30, 9)]
    )
    shared = ["--max-steps=4", "--precision=fp32"]
    ppo = ["ppo", "--model", sft_model, "--data", demonstrations, "--max-new-tokens=6", "--precision=fp32"]
    stages = {
        "sft": ["sft", "--model", base, "--data", rows, "--batch-size=4", "--eval-fraction=0", *shared],
        "reward": ["reward-model", "--model", sft_model, "--data", comparisons, "--batch-size=3", *shared],
        "ppo": [*ppo, "--reward", reward_model, "--batch-size=12", "--kl-target=0.1", "--eval-every=2", *shared],
    }
    stages["full"] = [*stages["sft"], "--lora-rank=0", "--activation-checkpointing"]
    stages["critic"] = [*stages["ppo"], "--critic=separate", "--lora-rank=0", "--max-steps=2"]
    ways = {"replicas": [], "shards": ["--shard"]}
    fatal = [*ppo, "--reward", f"{tmp_path}/r.py:fatal", "--batch-size=8", "--max-steps=5", "--save-every=1", "--shard"]
    killed = launch(
        *(
            [*command, *flags, "--out", tmp_path / way / name]
            for way, flags in ways.items()
            for name, command in stages.items()
        ),
        [
            *ppo,
            "--reward",
            f"{tmp_path}/r.py:good",
            "--max-steps=12",
            "--learning-rate=0.005",
            "--out",
            tmp_path / "learns",
        ],
        [*fatal, "--out", tmp_path / "resumed"],
    )
    assert (tmp_path / "killed").exists(), killed.stderr[-3000:]
    assert killed.returncode
    assert len(logged := read_metrics(tmp_path / "resumed")) == 2
    for name, command in stages.items():
        call(*command, "--out", tmp_path / "one" / name)
        for way in ways:
            assert read_json(tmp_path / way / name / "summary.json")["processes"] == 2
            same_outcome(tmp_path / "one" / name, tmp_path / way / name, 3e-4)
    rewards = [row["reward"] for row in read_metrics(tmp_path / "learns")]
    assert fmean(rewards[-2:]) > fmean(rewards[:2]) + 0.25

    done = launch(
        [*fatal, "--out", tmp_path / "resumed"],
        [*fatal, "--out", tmp_path / "unbroken"],
        [*tiny_recipe(STARTER, demonstrations, comparisons, tmp_path), "--model", base, "--out", tmp_path / "run"],
        [*ppo, "--reward", f"{tmp_path}/r.py:mute", "--max-steps=3", "--keep-going", "--out", tmp_path / "mute"],
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert read_metrics(tmp_path / "resumed")[:2] == logged
    same_outcome(tmp_path / "unbroken", tmp_path / "resumed")
    assert read_json(tmp_path / "run" / "summary.json")["stages"]["ppo"]["processes"] == 2
    assert [row["empty_share"] for row in read_metrics(tmp_path / "mute")] == pytest.approx([0.5] * 3, abs=0.05)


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
        for block in parallel.blocks(policy):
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
    shape = memory.Shape.of(load_config(base))
    policy = load_policy(base, load_renderer(base), "fp32", 4)
    assert shape.weights == sum(weight.numel() for weight in policy.parameters())
    make_trainable(policy, 4)
    assert 4 * shape.edges == sum(weight.numel() for weight in policy.parameters() if weight.requires_grad)


def test_memory_is_saved_only_as_needed_and_what_cannot_fit_is_refused_with_advice():
    eight_billion = memory.Shape(8 * 10**9, 7 * 10**9, 2_700_000, 36, 4096, 12288)
    job = memory.Job([eight_billion], [], False, 0, False, 2, 8192, 8, True)

    def ways(available, **changes):
        plan = memory.choose(replace(job, **changes), memory.Plan(), available)
        return plan.activation_checkpointing, plan.shard

    assert [ways(400), ways(80), ways(64, lora_rank=16)] == [(False, False), (True, True), (True, False)]
    with pytest.raises(UserError, match=r"24\.0 GB is available; try --lora-rank 16 --load-in-4bit, or a smaller"):
        ways(24, processes=1)


def test_a_stage_that_cannot_fit_is_refused_before_it_loads(base, demonstrations, tmp_path, capsys, monkeypatch):
    (huge := tmp_path / "huge").mkdir()
    (huge / "config.json").write_text(json.dumps(read_json(Path(base, "config.json")) | {"intermediate_size": 10**10}))
    assert "this needs about" in refusal(
        capsys, "sft", "--model", huge, "--data", demonstrations, "--out", tmp_path / "o"
    )


def test_metrics_reach_tensorboard_when_asked(base, demonstrations, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    call("sft", "--model", base, "--data", demonstrations, "--max-steps=3", "--track=tensorboard", "--out", tmp_path)
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    close(
        [(event.step, event.value) for event in logged], [(row["step"], row["loss"]) for row in read_metrics(tmp_path)]
    )
