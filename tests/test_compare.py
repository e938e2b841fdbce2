"""`tercet compare`: what it sends, how it scores, and whether its intervals and verdicts can be trusted."""

import json
import re
from collections import Counter

import numpy as np
import pytest
from tiny import close, count_fed, make_other, script, write_rows
from transformers import AutoModelForSeq2SeqLM

from tercet.cli import main
from tercet.engine import sampler
from tercet.evaluation.intervals import share_interval, student_t, wilson
from tercet.files import read_jsonl
from tercet.messages import UserError
from tercet.prompting import compare, results
from tercet.prompting.measures import exact_match, token_f1
from tercet.settings import CompareSettings


def doubles(folder, count):
    return write_rows(folder / "task.jsonl", [{"input": f"n{n}", "outputs": [str(2 * n)]} for n in range(count)])


def double(prompt):
    return f" {2 * int(re.findall(r'n([0-9]+)', prompt)[-1])}"


def run(model, task, **settings):
    return compare(CompareSettings(model=model, task=task, instruction="Double:", precision="fp32", **settings))


def test_the_command_tells_a_better_strategy_from_an_equal_one(base, tmp_path, monkeypatch, capsys):
    script(monkeypatch, lambda prompt: f"{double(prompt)}.\nn1 => 2" if prompt.count("=>") > 1 else " no")
    flags = ["compare", "--model", base, "--task", doubles(tmp_path, 50), "--limit", "40", "--shots", "0", "1", "5"]
    main([*flags, "--json", "--plot", str(tmp_path / "new/plot.png"), "--replies", str(tmp_path / "replies.jsonl")])
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    figures = [(row["model"], row["shots"], row["n"], row["accuracy"], row["verdict"]) for row in rows]
    assert figures == [(base, 0, 40, 0, "worse"), (base, 1, 40, 1, "best"), (base, 5, 40, 1, "cannot tell")]
    close([rows[1]["low"], rows[1]["high"]], wilson(1, 40))
    assert rows[0]["difference"] == -1 and rows[0]["prompt_tokens"] < rows[1]["prompt_tokens"]
    assert (tmp_path / "new/plot.png").read_bytes().startswith(b"\x89PNG")
    replies = read_jsonl(tmp_path / "replies.jsonl")
    assert (len(replies), replies[-1]["input"], replies[-1]["response"]) == (120, "n39", "78.")
    main(flags)
    assert f"cannot tell it apart from {base}, 5-shot" in capsys.readouterr().out


def test_no_prompt_holds_its_own_item(base, tmp_path, monkeypatch):
    prompts = script(monkeypatch, double)
    run(base, doubles(tmp_path, 3), shots=2, examples=["fixed", "random"])
    assert [sorted(re.findall("n[0-9]", prompt)) for prompt in prompts] == [["n0", "n1", "n2"]] * 6
    with pytest.raises(UserError, match="3 shots need 3 other items"):
        run(base, doubles(tmp_path, 3), shots=3)


def test_models_and_patterns_get_the_same_items_and_examples(base, instruct, tmp_path, monkeypatch):
    prompts = script(monkeypatch, double)
    rows = run([base, instruct], doubles(tmp_path, 20), shots=[0, 3], patterns=["none", "step-by-step"])
    assert [row["accuracy"] for row in rows] == [1] * 8  # the working is not mistaken for the answer
    seen = Counter(tuple(re.findall("n[0-9]+", prompt)) for prompt in prompts)
    assert (len(seen), set(seen.values())) == (40, {6})  # two models, and two passes for step-by-step


def test_shared_examples_are_computed_once_however_the_items_are_batched(base, tmp_path, monkeypatch):
    rows = [{"input": f"{n} " + "the cat sat " * 20, "outputs": ["yes"]} for n in range(5)]
    task = write_rows(
        tmp_path / "task.jsonl", [*({"input": f"x{n}", "outputs": ["no"]} for n in range(60)), *rows][::-1]
    )
    script(monkeypatch, lambda prompt: "")
    monkeypatch.setattr(sampler, "CPU_SLOTS", 7)
    fed = count_fed(monkeypatch)
    [row] = run(base, task, shots=5, examples="fixed")
    assert sum(fed) < 6 * row["prompt_tokens"] + 60 * 6  # each example has its own prompt; the 60 others share one


def test_free_text_is_ranked_by_f1_or_by_a_reward(instruct, tmp_path, monkeypatch):
    task = write_rows(tmp_path / "task.jsonl", [{"input": f"n{n}", "outputs": ["the red cat"]} for n in range(30)])
    script(monkeypatch, lambda prompt: "red\ncat" if "the red cat" in prompt else "a cat on a mat")
    zero, one = run(instruct, task, shots=[0, 1], measure="f1")
    assert (zero["f1"], one["f1"], one["accuracy"], zero["verdict"]) == (0.25, 0.8, 0, "worse")
    assert one["f1_low"] < 0.8 < one["f1_high"]
    source = "def long(prompts, responses):\n    return [len(p) + len(r) for p, r in zip(prompts, responses)]\n"
    (tmp_path / "reward.py").write_text(source)
    zero, one = run(instruct, task, shots=[0, 1], reward=f"{tmp_path}/reward.py:long")
    assert (one["measure"], one["difference"], one["verdict"]) == ("reward", -7, "worse")  # after the same prompts


def test_an_encoder_decoder_is_a_baseline(base, tmp_path, monkeypatch):
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 2}
    t5 = make_other(tmp_path / "t5", AutoModelForSeq2SeqLM, "t5", **sizes)
    prompts = script(monkeypatch, double)
    assert [row["accuracy"] for row in run([t5, base], doubles(tmp_path, 2), shots=1)] == [1, 1]
    assert prompts[0] == "Double:\nInput: n0 Output: 0\nInput: n1 Output:<eos>"


def test_mistakes_are_refused_before_any_model_runs(base, tmp_path, monkeypatch):
    fed, task = count_fed(monkeypatch), doubles(tmp_path, 200)
    unanswered = write_rows(tmp_path / "open.jsonl", [{"prompt": "say red"}])
    for settings, cause in [
        ({"shots": [0, 150]}, "with 150 shots, the item 'n0' takes"),
        ({"plot": "plot.txt"}, "should end in"),
        ({"replies": task}, "the task's own file"),
        ({"measure": "reward"}, "needs --reward"),
        ({"task": unanswered}, "no accepted answer"),
    ]:
        with pytest.raises(UserError, match=cause):
            run(base, **{"task": task} | settings)
    assert not fed


@pytest.mark.parametrize(
    ("answer", "accepted", "matches", "f1"),
    [
        (' "Loutre  de MER."', "loutre de mer", 1, 1),
        ("cafe\u0301", "café", 1, 1),
        ("cafe", "café", 0, 0),
        ("It is positive", "positive", 0, 0.5),
        ("", "?", 0, 0),
        ("-5", "5", 0, 1),
        (".5", "5", 0, 1),
        ("cat cat cat", "the cat", 0, 0.4),
        ("红猫", "红狗", 0, 0.5),
    ],
)
def test_measures(answer, accepted, matches, f1):
    assert (exact_match(answer, ["other", accepted]), token_f1(answer, ["other", accepted])) == (matches, f1)


def test_students_t_equals_the_tables():
    close([student_t(1), student_t(9), student_t(19, 0.001), student_t(10**6)], [12.706, 2.262, 3.883, 1.96], 2e-3)


def lucky(random, draws):
    """Right half of the time on average, but far more often with some examples than with others."""
    return (random.random(len(draws)) < random.beta(2, 2, 10)[draws]).astype(float).tolist()


def test_an_interval_covers_the_luck_of_the_examples():
    random, draws = np.random.default_rng(0), [index % 10 for index in range(200)]
    runs = [lucky(random, draws) for _ in range(500)]

    def coverage(intervals):
        return np.mean([low <= 0.5 <= high for low, high in intervals])

    assert 0.93 < coverage(share_interval(hits, draws) for hits in runs) < 0.99
    assert coverage(share_interval(hits) for hits in runs) < 0.75  # over the items alone


def test_equal_strategies_are_seldom_told_apart():
    random, draws = np.random.default_rng(0), [index % 10 for index in range(100)]
    wronged = 0
    for _ in range(200):
        outcomes = [
            results.Outcome({"examples": "random"}, {"accuracy": lucky(random, draws)}, [1], 0) for _ in range(6)
        ]
        wronged += results.summarise(outcomes, "accuracy", draws)[0]["verdict"] == "worse"
    assert wronged <= 10


def test_the_plot_has_a_line_for_each_kind_of_example(base, tmp_path, monkeypatch):
    script(monkeypatch, lambda prompt: double(prompt) if prompt.count("=>") > 2 else "")
    rows = run(base, doubles(tmp_path, 4), shots=[2, 0, 1], examples=["fixed", "random"])
    figure = results.plot([row | {"model": "_a $\\x$"} for row in rows])
    figure.savefig(tmp_path / "plot.svg")
    assert [list(bars.lines[0].get_ydata()) for bars in figure.axes[0].containers] == [[0, 0, 1]] * 2
    assert figure.legends[0].get_texts()[1].get_text() == "_a $\\x$, examples random"
