import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import pytest
import torch
from tiny import call, chat, read_metrics, same_outcome, tiny_recipe, write_rows

from tercet.files import read_json, read_jsonl
from tercet.recipe import STARTER

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback")]

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
TORCHRUN = "-m torch.distributed.run --master-addr 127.0.0.1 --master-port {port}"
TWO_NODES = [f"{TORCHRUN} --nnodes 2 --node-rank {node} --nproc-per-node 1" for node in range(2)]
ACCELERATE = "-m accelerate.commands.launch --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}"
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


def launch(launchers, *commands):
    """The first launcher's outcome, once all have ended."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = [str(Path(__file__).with_name("ranks.py")), json.dumps(commands, default=str)]

    def run(launcher):
        line, variables = launcher.format(port=port).split(), os.environ | LOOPBACK
        return subprocess.run(
            [sys.executable, *line, *script], capture_output=True, text=True, timeout=240, env=variables
        )

    with ThreadPoolExecutor() as pool:
        first, *_ = pool.map(run, launchers)
    return first


def whole_layers(outcome):
    return list(map(int, re.findall(r"^whole layers: (\d+)", outcome.stdout, re.MULTILINE)))


@pytest.fixture
def ppo(sft_model, demonstrations, tmp_path):
    (tmp_path / "r.py").write_text(REWARDS)
    return ["ppo", "--model", sft_model, "--data", demonstrations, "--max-new-tokens=6", "--precision=fp32"]


def test_two_nodes_train_as_one_process(base, sft_model, reward_model, comparisons, ppo, tmp_path):
    """Five rows in batches of four: rows divide unevenly, and in every other step one process has none."""
    rows = [{"messages": chat("say red", "cat " * n + "mat")} for n in (1, 40, 3, 30, 9)]
    rows, shared = write_rows(tmp_path / "rows.jsonl", rows), ["--max-steps=4", "--precision=fp32"]
    stages = {
        "sft": ["sft", "--model", base, "--data", rows, "--batch-size=4", "--eval-fraction=0", *shared],
        "reward": ["reward-model", "--model", sft_model, "--data", comparisons, "--batch-size=3", *shared],
        "ppo": [*ppo, "--reward", reward_model, "--batch-size=12", "--kl-target=0.1", "--eval-every=2", *shared],
    }
    stages["full"] = [*stages["sft"], "--lora-rank=0", "--activation-checkpointing"]
    stages["critic"] = [*stages["ppo"], "--critic=separate", "--lora-rank=0", "--max-steps=2"]
    ways = {"replicas": [], "shards": ["--shard"], "layers": ["--by-layer"]}
    runs = {tmp_path / way / name: [*stages[name], *ways[way]] for way in ways for name in stages}
    fatal = [*ppo, "--reward", f"{tmp_path}/r.py:fatal", "--batch-size=8", "--max-steps=5", "--save-every=1"]
    learning = [*ppo, "--reward", f"{tmp_path}/r.py:good", "--max-steps=12", "--learning-rate=0.005"]
    runs |= {tmp_path / "learns": learning, tmp_path / "resumed": [*fatal, "--shard"]}

    killed = launch(TWO_NODES, *([*command, "--out", out] for out, command in runs.items()))
    assert (tmp_path / "killed").exists(), killed.stderr[-3000:]
    assert killed.returncode  # on the node that was not hit
    assert len(logged := read_metrics(tmp_path / "resumed")) == 2
    for name, command in stages.items():
        call(*command, "--out", tmp_path / "one" / name)
        for way in ways:
            assert read_json(tmp_path / way / name / "summary.json")["processes"] == 2
            same_outcome(tmp_path / "one" / name, tmp_path / way / name, 3e-4)
    for out, most in zip(list(runs)[:-1], whole_layers(killed), strict=True):
        assert (most == 1) == (out.parent.name == "layers"), out
    rewards = [row["reward"] for row in read_metrics(tmp_path / "learns")]
    assert fmean(rewards[-2:]) > fmean(rewards[:2]) + 0.25

    done = launch(
        [f"{ACCELERATE} --use_fsdp"], *([*fatal, "--out", tmp_path / name] for name in ("resumed", "unbroken"))
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert read_metrics(tmp_path / "resumed")[:2] == logged
    same_outcome(tmp_path / "unbroken", tmp_path / "resumed", 3e-4 * torch.cuda.is_available())  # it sums in any order


def test_a_run_and_its_evaluation_go_by_layer_under_accelerate(
    base, sft_model, reward_model, demonstrations, comparisons, ppo, tmp_path, capsys
):
    run = [*tiny_recipe(STARTER, demonstrations, comparisons, tmp_path), "--model", base]
    evaluate = ["evaluate", "--model", base, f"{sft_model}?best_of=2", sft_model, "--data", demonstrations, "--json"]
    evaluate += ["--judge", reward_model, "--reward", reward_model, "--limit=5", "--max-new-tokens=6"]
    evaluate += ["--precision=fp32"]
    mute = [*ppo, "--reward", f"{tmp_path}/r.py:mute", reward_model, "--max-steps=2", "--keep-going"]
    two = tmp_path / "two"
    commands = [*run, "--out", two], [*evaluate, "--replies", two / "replies.jsonl"], [*mute, "--out", two / "mute"]

    done = launch([f"{ACCELERATE} --multi_gpu"], *([*command, "--by-layer"] for command in commands))
    assert done.returncode == 0, done.stderr[-3000:]
    assert whole_layers(done) == [1, 1, 1]
    assert [row["empty_share"] for row in read_metrics(two / "mute")] == pytest.approx([0.5] * 2, abs=0.05)

    call(*run, "--out", one := tmp_path / "one")
    for stage in ("sft", "reward_model", "ppo"):
        assert read_json(two / stage / "summary.json")["processes"] == 2
        same_outcome(one / stage, two / stage, 3e-4)
    capsys.readouterr()
    call(*evaluate, "--replies", one / "replies.jsonl")
    for name in ("rankings/rankings.jsonl", "evaluation/ppo/replies.jsonl", "replies.jsonl"):
        assert read_jsonl(two / name) == read_jsonl(one / name)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"model"')]
    alone = map(json.loads, capsys.readouterr().out.splitlines())
    for row, expected in zip(rows, alone, strict=True):
        assert [row["win_rate"], row["kl"] or 0] == pytest.approx([expected["win_rate"], expected["kl"] or 0], 1e-3)
