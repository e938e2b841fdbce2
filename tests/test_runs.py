"""Rounds, repeats with other seeds, and the report."""

import json
import re
from base64 import b64decode
from statistics import stdev

import pytest
import yaml
from tiny import read_metrics, write_rows

from tercet import pipeline, ppo, sft
from tercet.engine.choices import model_choices, reward_model_of
from tercet.evaluation.charts import chart
from tercet.files import read_json, read_jsonl
from tercet.messages import UserError
from tercet.recipe import read_recipe
from tercet.settings import PPOSettings, RunSettings, SFTSettings

MARKUP = '<script>alert(1)</script> <img src="x">'


@pytest.fixture(scope="module")
def recipe(sft_model, demonstrations, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipe")
    colours = ["red", "blue", "green", "one", "two", "cat", "mat", "sir"]
    rows = [{"prompt": f"say {one} {other}", "answers": ["good"]} for one in colours for other in colours]
    prompts = {"data": write_rows(folder / "prompts.jsonl", rows), "max_new_tokens": 6}
    held_out = write_rows(folder / "held_out.jsonl", [*rows[::2], {"prompt": MARKUP, "answers": ["good"]}][::-1])
    recipe = {
        "model": sft_model,
        "precision": "fp32",
        "sft": {"data": demonstrations, "max_steps": 1, "max_new_tokens": 4},
        "rankings": prompts | {"limit": 24},
        "reward_model": {"max_steps": 10, "learning_rate": 0.005},
        "ppo": prompts | {"max_steps": 5, "batch_size": 16, "learning_rate": 0.002},
        "evaluation": prompts | {"data": held_out, "temperature": 1},
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


@pytest.fixture(scope="module")
def two_rounds(recipe, tmp_path_factory):
    """One round, and then the same folder is asked for two."""
    out = tmp_path_factory.mktemp("run")
    pipeline.run(RunSettings(recipe=recipe, out=out))
    first = (out / "ppo/model.safetensors").stat().st_mtime_ns
    pipeline.run(RunSettings(recipe=recipe, out=out, rounds=2))
    assert (out / "ppo/model.safetensors").stat().st_mtime_ns == first
    return out


def test_a_second_round_goes_on_from_the_first_with_new_prompts_and_the_sft_reference(two_rounds):
    summary, second = read_json(two_rounds / "summary.json"), two_rounds / "round-2"
    assert summary["models"]["sft"]["correct"] < summary["rounds"][0]["correct"] < summary["rounds"][1]["correct"]
    assert summary["models"]["ppo"] == summary["rounds"][1]
    assert read_metrics(second / "ppo")[0]["kl"] > 0.01
    assert read_json(second / "rankings/settings.json")["settings"]["model"] == str(two_rounds / "ppo")
    asked = [{row["prompt"] for row in read_jsonl(one / "rankings/rankings.jsonl")} for one in (two_rounds, second)]
    assert all(asked) and not asked[0] & asked[1]
    assert model_choices([str(two_rounds)])["PPO"] == str(second / "ppo")
    assert reward_model_of([str(two_rounds)]) == str(second / "reward_model")


def test_later_rounds_can_have_their_own_settings(recipe, tmp_path):
    def with_later(**changes):
        (tmp_path / "r.yaml").write_text(yaml.safe_dump(yaml.safe_load(recipe.read_text()) | {"later_rounds": changes}))
        return RunSettings(recipe=tmp_path / "r.yaml", rounds=3, out=tmp_path / "out")

    assert [one.ppo.max_steps for one in read_recipe(with_later(ppo={"max-steps": 9})).rounds] == [5, 9, 9]
    for changes, cause in (({"sft": {}}, "no step of a round"), ({"ppo": {"data": "absent.jsonl"}}, "no such file")):
        with pytest.raises(UserError, match=cause):
            pipeline.run(with_later(**changes))
    assert not (tmp_path / "out").exists()


def test_rounds_need_a_labeller(recipe, tmp_path):
    (tmp_path / "r.yaml").write_text("model: m\nrounds: 2")
    with pytest.raises(UserError, match="need a rankings section"):
        read_recipe(RunSettings(recipe=tmp_path / "r.yaml"))


def test_a_runs_report_is_whole_in_itself_and_keeps_text_as_text(two_rounds):
    page = (two_rounds / "report.html").read_text(encoding="utf-8")
    for title in (
        "Loss",
        "Reward against KL",
        "Reward against length",
        "Calibration",
        "PPO, round 2",
        "before and after",
    ):
        assert title in page
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page
    sources = re.findall(r'(?:src|href)="([^"]*)', page)
    assert len(sources) > 10 and all(source.startswith("data:image/svg+xml") for source in sources)
    assert "<td>say " in (two_rounds / "ppo/report.html").read_text(encoding="utf-8")


def test_a_chart_of_a_long_run_stays_small_and_takes_any_label():
    line = [(step, step % 7) for step in range(200_000)]
    drawn = chart("t", "step", {"$a_$ <b>": line, "_b": line})
    assert len(drawn) < 60_000
    assert b"$a_$ &lt;b&gt;" in b64decode(re.search('base64,([^"]*)', drawn)[1])


def test_seeds_repeat_a_stage_and_give_the_spread(base, demonstrations, tmp_path):
    values = {"model": base, "data": demonstrations, "max_steps": 2, "max_new_tokens": 2, "precision": "fp32"}
    summary = sft.train(SFTSettings(out=tmp_path / "out", seeds=2, seed=5, **values))
    losses = [run["held_out_loss"] for run in summary["runs"]]
    assert summary["seeds"] == [5, 6]
    assert summary["spread"]["held_out_loss"]["sd"] == stdev(losses) > 0
    assert sft.train(SFTSettings(out=tmp_path / "alone", seed=6, **values))["held_out_loss"] == losses[1]
    more = sft.train(SFTSettings(out=tmp_path / "out", seeds=[5, 6, 9], **values))
    assert more["runs"][:2] == summary["runs"]  # down to their timings, so they were not run again
    assert "Seed 9" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    with pytest.raises(UserError, match="another batch_size"):
        sft.train(SFTSettings(out=tmp_path / "out", seeds=[1, 2], batch_size=2, **values))
    for out, seeds in (("alone", [1, 2]), ("out", [])):
        with pytest.raises(UserError, match="did not write"):
            sft.train(SFTSettings(out=tmp_path / out, seeds=seeds, **values))


@pytest.mark.parametrize("seeds", [[0], [1], [42], [3, 3]], ids=str)
def test_seeds_that_give_no_spread_or_a_surprising_count_are_refused(seeds):
    with pytest.raises(ValueError, match="different seeds, or one count"):
        SFTSettings(model="m", data="d", out="o", seeds=seeds)


def test_a_run_repeats_its_later_stages_and_reuses_the_earlier(recipe, tmp_path):
    summary = pipeline.run(RunSettings(recipe=recipe, out=tmp_path, seeds=[0, 1], repeat="reward_model", max_steps=2))
    assert sorted(path.name for path in (tmp_path / "seed-1").iterdir()) == ["evaluation", "ppo", "reward_model"]
    settings = json.loads((tmp_path / "seed-1/ppo/settings.json").read_text())["settings"]
    assert (settings["seed"], settings["model"]) == (1, str(tmp_path / "sft"))
    assert settings["reward"] == [str(tmp_path / "seed-1/reward_model")]
    assert summary["spread"]["sft correct"]["sd"] == 0 < summary["spread"]["kl"]["sd"]
    assert "Over the seeds 0, 1" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_stage_from_before_reports_gets_one(sft_model, demonstrations, reward_model, tmp_path):
    settings = PPOSettings(
        model=sft_model, data=demonstrations, reward=reward_model, out=tmp_path, max_steps=1, max_new_tokens=2
    )
    summary = ppo.train(settings)
    del summary["stopped"], summary["kept_steps"]
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    for name in ("report.html", "replies.jsonl"):
        (tmp_path / name).unlink()
    assert ppo.train(settings) == summary
    assert "Reward against KL" in (tmp_path / "report.html").read_text(encoding="utf-8")
