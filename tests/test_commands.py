import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from tiny import call, plain_model, refusal, write_rows

from tercet.cli import COMMANDS
from tercet.engine.models import read_weights
from tercet.messages import progress, say
from tercet.recipe import STARTER, read_recipe
from tercet.settings import RunSettings

RECIPES = [STARTER, *sorted((Path(__file__).parents[1] / "recipes").glob("*.yaml"))]


def test_help_and_settings_load_without_torch():
    script = "import sys, tercet.cli, tercet.recipe; tercet.cli._parser().format_help(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"


def test_a_command_prints_nothing_after_its_own_last_words(tmp_path):
    command = ["score", "--model", tmp_path, "--data", write_rows(tmp_path / "rows.jsonl", [{"prompt": "a"}])]
    said = subprocess.run([sys.executable, "-m", "tercet", *command], capture_output=True, text=True).stderr
    assert re.fullmatch(r"tercet: .*config\.json.*\n", said), said  # which only loading the model finds out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--data", "absent.jsonl"], "no such file: absent.jsonl"),
        (["--data", "nobody/no-such-set"], "cannot load the data nobody/no-such-set"),
        (["--model", "nobody/no-such-model"], "cannot load the model nobody/no-such-model"),
        (["--model", "./absent"], "no such model folder: ./absent"),
        (["--epochs", "0"], "--epochs: Input should be greater than 0"),
        (["--learning-rate", "nan"], "--learning-rate"),
        (["--precision", "fp8"], "'auto', 'fp32' or 'bf16'"),
        (["--track", "wandb", "paper"], "--track: Input should be 'tensorboard'"),
        (["--epocs", "2"], "unrecognized arguments: --epocs"),
        (["--config", "absent.yaml"], "cannot read absent.yaml"),
    ],
)
def test_a_mistake_gets_a_short_message_and_writes_nothing(base, demonstrations, tmp_path, capsys, flags, cause):
    message = refusal(capsys, "sft", "--model", base, "--data", demonstrations, "--out", tmp_path / "out", *flags)
    assert cause in message
    assert len(message) < 400
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_has_help(command, capsys):
    with pytest.raises(SystemExit):
        call(*command.split(), "--help")
    text = " ".join(capsys.readouterr().out.split())
    assert "None" not in text
    assert "--limit" not in text or "Read at most" in text or "Test only" in text


def test_a_run_in_the_place_of_a_model_points_to_its_models(tmp_path, capsys):
    (tmp_path / "run.json").write_text("{}")
    assert f"{tmp_path / 'ppo'}" in refusal(capsys, "ask", "--model", tmp_path, "--message", "hi")


def test_a_message_does_not_bring_out_a_bar_that_is_not_due(capsys):
    for _ in progress("reading", None, "record", range(2), delay=60):
        say("note")
    assert capsys.readouterr().err.split() == ["note", "note"]


def test_a_missing_flag_is_named(capsys):
    assert "--reward is required" in refusal(capsys, "ppo", "--model=m", "--data=d", "--out=o")


def test_flags_beat_the_config_file(base, demonstrations, tmp_path, capsys):
    (tmp_path / "sft.yaml").write_text(
        f"data: {demonstrations}\nmax-steps: 5\nlearning_rate: 1e-4\nmax_new_tokens: 2\n"
    )
    call("sft", "--config", tmp_path / "sft.yaml", "--model", base, "--out", tmp_path / "out", "--max-steps", 2)
    assert json.loads(capsys.readouterr().out)["steps"] == 2
    stored = json.loads((tmp_path / "out" / "settings.json").read_text())
    assert (stored["format_version"], stored["settings"]["learning_rate"]) == (1, 1e-4)


def test_nothing_is_overwritten(base, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", [{"instruction": "a", "response": "b"}])
    command = ["sft", "--model", base, "--data", data, "--out"]
    assert "same folder as --model" in refusal(capsys, *command, base)
    assert "did not write" in refusal(capsys, *command, tmp_path)
    assert "did not write" in refusal(capsys, "run", "--model", base, "--no-chat", "--out", base)
    call(*command, tmp_path / "out")
    assert "another seed" in refusal(capsys, *command, tmp_path / "out", "--seed", 1)
    write_rows(tmp_path / "rows.jsonl", [{"instruction": "a", "response": "c"}])
    assert "another data" in refusal(capsys, *command, tmp_path / "out")


def test_samples_can_be_scored(sft_model, reward_model, demonstrations, tmp_path, capsys):
    call("sample", "--model", sft_model, "--data", demonstrations, "--limit", 3, "--samples-per-prompt", 5)
    (tmp_path / "samples.jsonl").write_text(capsys.readouterr().out, encoding="utf-8")
    call("score", "--model", reward_model, "--data", tmp_path / "samples.jsonl")
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["prompt"] for row in rows] == ["say red red", "say red red", "say red blue"]
    scored = [dict(zip(row["responses"], row["scores"], strict=True)) for row in rows]
    assert any({"good cat", "bad cat"} <= row.keys() for row in scored)
    assert all(row.get("good cat", 99) > row.get("bad cat", -99) for row in scored)


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.name)
def test_shipped_recipes_parse(path):
    recipe = read_recipe(RunSettings(recipe=path, out="out", seed=3))
    first = recipe.rounds[0]
    assert first.ppo.reward == [first.reward_model.out]
    assert recipe.sft.seed == first.reward_model.seed == first.ppo.seed == 3


def test_the_starter_recipe_runs_and_then_skips_what_is_finished(base, tmp_path, capsys):
    command = ["run", "--model", base, "--out", tmp_path, "--no-chat", "--max-steps", 2, "--limit", 12]
    call(*command)
    assert re.search(r"PPO against SFT.*followed, no_commas: [01]", capsys.readouterr().out, re.DOTALL)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert all(
        0 <= summary["models"][name][rate] <= 1 for name in ("base", "sft", "ppo") for rate in ("followed", "correct")
    )

    def written():
        return [(tmp_path / stage / "metrics.jsonl").stat().st_mtime_ns for stage in ("sft", "reward_model", "ppo")]

    before = written()
    (tmp_path / "ppo" / "summary.json").unlink()  # as if it had been interrupted
    call(*command)
    assert [old == new for old, new in zip(before, written(), strict=True)] == [True, True, False]


@pytest.fixture
def own_recipe(base, demonstrations, comparisons, tmp_path):
    def write(**sections):
        recipe = {"model": base, "max_steps": 2, "sft": {"data": demonstrations, "max_new_tokens": 4}}
        recipe |= {"reward_model": {"data": comparisons}, "ppo": {"data": comparisons, "max_new_tokens": 4}}
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe | sections))
        return tmp_path / "recipe.yaml"

    return write


def test_a_changed_stage_redoes_itself_and_those_after_it_and_keeps_what_was_there(own_recipe, comparisons, tmp_path):
    out = tmp_path / "out"

    def weights(folder):
        return [(folder / stage / "model.safetensors").read_bytes() for stage in ("sft", "reward_model", "ppo")]

    call("run", own_recipe(), "--out", out, "--no-chat")
    first, made = weights(out), (out / "sft" / "summary.json").stat().st_mtime_ns
    changed = own_recipe(reward_model={"data": comparisons, "learning_rate": 0.01})
    call("run", changed, "--out", out, "--no-chat")
    second = weights(out)
    assert (out / "sft" / "summary.json").stat().st_mtime_ns == made
    assert [old == new for old, new in zip(first, second, strict=True)] == [True, False, False]
    assert (out / "earlier/1/ppo/model.safetensors").read_bytes() == first[2]
    assert (out / "earlier/1/summary.json").is_file()
    call("run", changed, "--out", out, "--no-chat", "--seed", 1)
    assert weights(out / "earlier/2") == second != weights(out)
    for kept in ("earlier/1/ppo", "earlier/2/ppo"):  # each adapter still lies on the model that it was trained on
        adapted = read_weights(str(out / kept / "adapter"), torch.float32, scorer=False)
        torch.testing.assert_close(adapted.state_dict(), plain_model(out / kept).cpu().state_dict())


def test_a_recipe_without_checks_reports_no_made_up_rates(own_recipe, tmp_path, capsys):
    call("run", own_recipe(), "--out", tmp_path / "out", "--no-chat")
    ppo = json.loads((tmp_path / "out" / "summary.json").read_text())["models"]["ppo"]
    assert (ppo["n"], ppo["followed"], ppo["correct"]) == (3, None, None)
    assert "no checks or answers" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"ppo": {"data": "absent.jsonl"}}, "no such file: absent.jsonl"),
        ({"ppo": {"data": "starter", "klcoef": 1}}, "ppo.klcoef is not a known name"),
        ({"ppo": {"data": "starter", "reward": "absent.py:f"}}, "no such file: absent.py"),
        ({"ppo": {"data": "starter", "reward": ["reward_model", "absent.py:f"]}}, "no such file: absent.py"),
        ({"ppo": {"data": "starter", "loss": "absent.py:f"}}, "no such file: absent.py"),
        ({"ppo": {"data": "starter", "ptx_data": "absent.txt"}}, "no such file: absent.txt"),
        ({"reward_model": {"data": "starter"}}, "holds no judgements"),
        ({"ppo": {"data": "starter", "memory_gb": 0.1}}, "this needs about"),
        ({"reward_model": {}}, "reward_model.data is required"),
        ({"rewards": {}}, "rewards is not a known name"),
    ],
)
def test_a_mistake_in_a_later_stage_is_found_before_any_training(own_recipe, tmp_path, capsys, sections, cause):
    assert cause in refusal(capsys, "run", own_recipe(**sections), "--out", tmp_path / "out", "--no-chat")
    assert not (tmp_path / "out").exists()


def test_a_recipe_can_add_to_its_own_reward_model(own_recipe):
    recipe = read_recipe(RunSettings(recipe=own_recipe(ppo={"data": "starter", "reward": ["reward_model", "other"]})))
    assert recipe.rounds[0].ppo.reward == [recipe.rounds[0].reward_model.out, "other"]


def test_a_flag_beats_a_recipe_however_its_names_are_spelled(own_recipe):
    path = own_recipe(ppo={"data": "starter", "max-steps": 5})
    assert read_recipe(RunSettings(recipe=path)).rounds[0].ppo.max_steps == 5
    assert read_recipe(RunSettings(recipe=path, max_steps=7)).rounds[0].ppo.max_steps == 7
