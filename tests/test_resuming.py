import json
import os
import shutil
import signal
import socket
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from threading import Thread

import pytest
import torch
from filelock import FileLock
from tiny import call, make_model, read_metrics, refusal, same_outcome, write_rows

from tercet import hub
from tercet.engine import loop, saving
from tercet.engine.models import load_renderer
from tercet.messages import UserError
from tercet.settings import REMOTE_CODE

on_linux = pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="forks, on a CPU")
NOISE = "import random\ndef noise(prompts, responses): return [random.random() for _ in responses]\n"


@pytest.fixture
def commands(base, sft_model, reward_model, demonstrations, comparisons, tmp_path):
    (tmp_path / "rewards.py").write_text(NOISE)
    text = write_rows(tmp_path / "text.jsonl", [{"text": f"the cat sat on {n} mats"} for n in range(9)])
    ppo = [
        "ppo",
        "--model",
        sft_model,
        "--data",
        demonstrations,
        "--reward",
        reward_model,
        f"{tmp_path}/rewards.py:noise",
    ]
    ppo += ["--critic=separate", "--kl-target=0.5", "--ptx-data", text, "--batch-size=8", "--eval-every=2"]
    return {
        "sft": ["sft", "--model", base, "--data", demonstrations, "--max-steps=12", "--max-new-tokens=2"],
        "reward-model": [
            "reward-model",
            "--model",
            sft_model,
            "--data",
            comparisons,
            "--max-steps=12",
            "--learning-curve",
        ],
        "ppo": [*ppo, "--max-steps=6", "--max-new-tokens=6", "--learning-rate=0.003"],
        "dpo": ["dpo", "--model", sft_model, "--data", comparisons, "--max-steps=6", "--batch-size=8"],
    }


@pytest.fixture
def after_step(monkeypatch):
    """Calls a function once, when the row of that step has been logged."""

    def arrange(step, happen):
        add, waiting = loop.Log.add, [happen]

        def adding(log, row):
            add(log, row)
            if row["step"] == step and waiting:
                waiting.pop()()

        monkeypatch.setattr(loop.Log, "add", adding)

    return arrange


def fail(error):
    def raising(*_, **__):
        raise error

    return raising


@pytest.fixture(scope="module")
def kill():
    """Calls a function of kills.py in another process: this one has threads, so is not safe to fork."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        yield lambda way, *arguments: pool.submit(getattr(import_module("kills"), way), *arguments).result()


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("stage", ["sft", "reward-model", "ppo"])
def test_a_run_that_is_killed_at_random_ends_exactly_as_an_unbroken_one(kill, commands, tmp_path, stage):
    assert kill("at_random", tmp_path, [*commands[stage], "--save-every=1"], 20)["resumed"]


@on_linux
@pytest.mark.parametrize("stage", ["sft", pytest.param("dpo", marks=pytest.mark.slow)])
def test_a_kill_before_any_change_to_the_folder_loses_nothing(kill, commands, tmp_path, stage):
    command = [*commands[stage], "--max-steps=2", "--save-every=1", "--limit=4", "--lora-rank=0"]
    assert kill("at_each_change", tmp_path, command)["kills"] > 20


@on_linux
@pytest.mark.parametrize("name", ["sft", "export"])
def test_a_kill_while_the_weights_are_written_leaves_no_stray_copy(kill, commands, sft_model, tmp_path, name):
    command = [*commands["sft"], "--max-steps=1", "--lora-rank=1"] if name == "sft" else [name, "--model", sft_model]
    left = kill("in_the_weights", tmp_path / "runs", command)
    assert name == "export" or "adapter_model.safetensors" in left  # so it was not a checkpoint that was too large
    assert {path.name for path in (tmp_path / "runs").iterdir()} == {"unbroken", "killed"}


@pytest.mark.skipif(sys.platform == "win32", reason="has no umask")
@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o664), (0o077, 0o600)])
def test_weights_are_as_readable_as_any_new_file(commands, tmp_path, umask, mode):
    usual = os.umask(umask)
    try:
        call(*commands["sft"], "--max-steps=1", "--out", tmp_path / "out" / "sft")
        call("export", "--model", tmp_path / "out" / "sft", "--out", tmp_path / "out" / "exported")
    finally:
        os.umask(usual)
    assert len(list(tmp_path.glob("out/**/*.safetensors"))) == 4
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("out/**/*") if path.is_file()} == {mode}


@pytest.mark.parametrize(
    ("stage", "number", "flags"),
    [("sft", signal.SIGINT, ["--lora-rank=0"]), ("ppo", signal.SIGTERM, []), ("dpo", signal.SIGINT, [])],
)
def test_a_signal_saves_and_exits(commands, after_step, tmp_path, capsys, stage, number, flags):
    command, out = [*commands[stage], *flags], tmp_path / "out"
    call(*command, "--out", tmp_path / "unbroken")
    after_step(3, lambda: signal.raise_signal(number))
    assert refusal(capsys, *command, "--out", out).startswith(f"{128 + number} ")
    logged = read_metrics(out)
    assert len(logged) in (3, 4)
    assert "an unfinished run made with another seed" in refusal(capsys, *command, "--out", out, "--seed=1")
    assert "is unfinished" in refusal(capsys, "sample", "--model", out, "--data", "starter")
    call(*command, "--out", out, "--save-every=2")
    assert read_metrics(out)[: len(logged)] == logged  # with their timings, so they were not taken again
    if not torch.cuda.is_available():
        same_outcome(tmp_path / "unbroken", out)
    assert not (out / "checkpoints").exists()


def test_a_stop_for_collapse_is_remembered(sft_model, demonstrations, after_step, tmp_path, capsys):
    (tmp_path / "r.py").write_text("def short(prompts, responses): return [-len(text) for text in responses]")
    command = ["ppo", "--model", sft_model, "--data", demonstrations, "--reward", f"{tmp_path}/r.py:short"]
    command += ["--max-steps=30", "--max-new-tokens=6", "--learning-rate=0.02", "--max-kl=0.5", "--precision=fp32"]
    call(*command, "--out", tmp_path / "unbroken")
    summary = json.loads(capsys.readouterr().out)
    assert summary["kept_steps"] < summary["steps"] < 30
    after_step(summary["steps"], lambda: signal.raise_signal(signal.SIGTERM))
    refusal(capsys, *command, "--out", tmp_path / "out")
    call(*command, "--out", tmp_path / "out")
    assert json.loads(capsys.readouterr().out)["stopped"] == summary["stopped"]
    same_outcome(tmp_path / "unbroken", tmp_path / "out", 1e-3 * torch.cuda.is_available())


@on_linux
@pytest.mark.parametrize(("step", "cause"), [(5, "checkpoint after 4 steps"), (12, "cannot write")])
def test_a_full_disk_leaves_the_last_checkpoint(commands, monkeypatch, after_step, tmp_path, capsys, step, cause):
    import resource

    command, out, usual = (
        [*commands["sft"], "--save-every=2"],
        tmp_path / "out",
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    call(*command, "--out", tmp_path / "unbroken")

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, usual[1]))

    save, waiting = saving.save, [fill_disk]
    if step == 12:  # while the finished model is written
        monkeypatch.setattr(saving, "save", lambda *args: [waiting and waiting.pop()(), save(*args)])
    else:
        after_step(step, fill_disk)
    try:
        message = refusal(capsys, *command, "--out", out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert "File too large" in message and cause in message
    assert [path.parent.name for path in out.glob("checkpoints/*/*")] == [f"step-{step // 2 * 2}"]
    call(*command, "--out", out)
    same_outcome(tmp_path / "unbroken", out)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(lambda sums: torch.empty(2**46), "out of memory"), (lambda sums: sums["loss"].mul_(torch.nan), "not finite")],
)
def test_no_memory_or_a_loss_that_is_not_finite_leaves_the_last_checkpoint(
    commands, after_step, monkeypatch, tmp_path, capsys, fault, cause
):
    from tercet.sft import training

    loss = training.summed_loss
    after_step(
        5, lambda: monkeypatch.setattr(training, "summed_loss", lambda *args: [sums := loss(*args), fault(sums)][0])
    )
    message = refusal(capsys, *commands["sft"], "--save-every=2", "--out", tmp_path / "out")
    assert cause in message and "checkpoint after 4 steps" in message
    [path] = (tmp_path / "out").glob("checkpoints/*/*")
    assert all(weight.isfinite().all() for weight in torch.load(path, weights_only=True)["weights"])


@pytest.mark.parametrize("stage", ["sft", "reward-model", "ppo"])
def test_a_diverged_model_is_never_a_finished_one(commands, tmp_path, capsys, stage):
    assert "not finite" in refusal(capsys, *commands[stage], "--learning-rate=1e30", "--out", tmp_path / "out")
    assert not (tmp_path / "out" / "summary.json").exists()


def test_a_changed_reward_or_data_folder_is_refused(commands, base, after_step, tmp_path, capsys):
    after_step(2, lambda: signal.raise_signal(signal.SIGINT))
    refusal(capsys, *commands["ppo"], "--out", tmp_path / "out")
    (tmp_path / "rewards.py").write_text(NOISE.replace("random.random()", "1.0"))
    assert "another reward" in refusal(capsys, *commands["ppo"], "--out", tmp_path / "out")
    (tmp_path / "data").mkdir()
    command = ["sft", "--model", base, "--data", tmp_path / "data", "--out", tmp_path / "sft"]
    write_rows(tmp_path / "data" / "rows.jsonl", [{"prompt": "q", "response": "a"}])
    call(*command)
    write_rows(tmp_path / "data" / "rows.jsonl", [{"prompt": "q", "response": "b"}])
    assert "another folder contents" in refusal(capsys, *command)
    assert "lies in the input" in refusal(capsys, *command, "--out", tmp_path / "data" / "out")


def test_a_second_process_on_a_folder_is_refused(commands, tmp_path, capsys):
    (out := tmp_path / "out").mkdir()
    with FileLock(out / ".lock"):
        assert "another process is writing" in refusal(capsys, *commands["sft"], "--out", out)
        assert "another process is writing" in refusal(capsys, "run", "--out", out)
    assert not (out / "settings.json").exists()


def test_a_newer_format_is_refused(sft_model, commands, tmp_path, capsys):
    newer = Path(shutil.copytree(sft_model, tmp_path / "newer"))
    (newer / "settings.json").write_text(json.dumps({"format_version": 2}))
    for command in (["sample", "--data", "starter", "--model"], [*commands["sft"], "--out"]):
        assert "format version 2, and this Tercet reads up to 1" in refusal(capsys, *command, newer)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_runs_no_code(commands, after_step, tmp_path, capsys, monkeypatch):
    trap, out = tmp_path / "ran", tmp_path / "out"
    after_step(2, lambda: signal.raise_signal(signal.SIGINT))
    refusal(capsys, *commands["sft"], "--out", out)
    torch.save(Trap(trap), next(out.glob("checkpoints/*/*")))
    assert "cannot load" in refusal(capsys, *commands["sft"], "--out", out)

    model = Path(make_model(tmp_path / "model"))
    (model / "model.safetensors").unlink()
    torch.save({"weight": Trap(trap)}, model / "pytorch_model.bin")
    assert "cannot load" in refusal(capsys, "sample", "--model", model, "--data", "starter", "--limit=1")

    (tmp_path / "recipe.yaml").write_text(f"model: !!python/object/apply:os.mkdir ['{trap}']")
    assert "not valid YAML" in refusal(capsys, "run", tmp_path / "recipe.yaml", "--out", tmp_path / "run")

    (model / "own.py").write_text(f"import os\nos.mkdir({str(trap)!r})\n")
    (model / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    monkeypatch.setattr("builtins.input", lambda _: "y")
    with pytest.raises(UserError, match="pass --trust-remote-code"):
        load_renderer(str(model))
    assert not trap.exists()
    monkeypatch.setenv(REMOTE_CODE, "1")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    with pytest.raises(UserError):
        load_renderer(str(model))
    assert trap.exists()


def test_a_cached_model_loads_after_one_try_of_a_dead_network(base, tmp_path, monkeypatch):
    repository, tries = tmp_path / "models--someone--tiny", []
    shutil.copytree(base, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub, "_is_reachable", cache(hub._is_reachable.__wrapped__))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args, **_: [tries.append(args), fail(OSError())()])
    call("sample", "--model", "someone/tiny", "--data", "starter", "--limit=1", "--max-new-tokens=1")
    assert len(tries) == 1


def test_a_hub_is_asked_however_long_the_user_would_wait_for_it(tmp_path, monkeypatch):
    import huggingface_hub

    class NoSuchFile(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    monkeypatch.setattr(hub, "_is_reachable", lambda: True)
    with HTTPServer(("127.0.0.1", 0), NoSuchFile) as server:
        Thread(target=server.handle_request, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        with hub.cached_if_offline(), pytest.raises(huggingface_hub.errors.RemoteEntryNotFoundError):
            huggingface_hub.hf_hub_download("someone/tiny", "config.json", endpoint=address, cache_dir=tmp_path)


def test_local_work_opens_no_connection(commands, tmp_path, monkeypatch):
    import huggingface_hub.constants

    tried = []
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.delenv("CI", raising=False)
    for owner, name in ((socket.socket, "connect"), (socket, "getaddrinfo")):
        monkeypatch.setattr(owner, name, lambda *args, **_: [tried.append(args), fail(OSError())()])
    for stage in ("ppo", "dpo"):
        call(*commands[stage], "--max-steps=1", "--out", tmp_path / stage)
    call("export", "--model", tmp_path / "ppo", "--out", tmp_path / "exported")
    assert not tried
