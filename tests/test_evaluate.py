import json
import math
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import chat, close, make_model, make_tokenizer, plain_model, script, write_rows

from tercet import ppo, sft
from tercet.cli import main
from tercet.data.records import Prompt
from tercet.evaluation import judges, quality
from tercet.evaluation.evaluating import evaluate
from tercet.evaluation.win_rates import length_controlled
from tercet.files import read_jsonl
from tercet.messages import UserError
from tercet.settings import EvaluateSettings, PPOSettings, SFTSettings

REWARDS = """
def good(prompts, responses): return [float("good" in response) for response in responses]
def long(prompts, responses): return [len(response) for response in responses]
"""


@pytest.fixture(scope="module")
def rewards(tmp_path_factory):
    path = tmp_path_factory.mktemp("rewards") / "rewards.py"
    path.write_text(REWARDS)
    return {name: f"{path}:{name}" for name in ("good", "long")}


@pytest.fixture(scope="module")
def ppo_model(sft_model, demonstrations, rewards, tmp_path_factory):
    out = tmp_path_factory.mktemp("ppo")
    values = {"max_steps": 20, "batch_size": 16, "max_new_tokens": 8, "precision": "fp32", "learning_rate": 0.003}
    ppo.train(PPOSettings(model=sft_model, data=demonstrations, reward=rewards["good"], out=out, **values))
    return str(out)


@pytest.fixture
def run(demonstrations):
    defaults = {"data": demonstrations, "max_new_tokens": 8, "temperature": 1, "precision": "fp32"}
    return lambda *models, **options: evaluate(EvaluateSettings(model=list(models), **defaults | options))


def test_a_better_model_wins_and_the_same_model_ties(run, sft_model, ppo_model, rewards, tmp_path):
    models = sft_model, ppo_model, sft_model, f"{sft_model}?best_of=4"
    rows = run(*models, judge=rewards["good"], reward=rewards["good"], replies=tmp_path / "replies.jsonl")
    first, better, same, best = rows
    assert better["win_rate_interval"][0] > 0.5 < best["win_rate_interval"][0]
    assert first["win_rate"] == same["win_rate"] == 0.5
    assert first["kl"] == same["kl"] == 0
    assert 0.3 < better["kl"] < 1.2  # to make one of two replies sure costs ln 2
    assert [row["judge_was_trained_against"] for row in rows] == [False, True, False, True]
    wins = [reply["win"] for reply in read_jsonl(tmp_path / "replies.jsonl") if reply["model"] == ppo_model]
    assert sum(wins) / len(wins) == better["win_rate"]


def test_the_trained_reward_is_known_in_a_mixture_and_through_later_stages(
    run, sft_model, reward_model, demonstrations, rewards, tmp_path
):
    values = {"data": demonstrations, "max_steps": 1, "max_new_tokens": 4}
    ppo.train(PPOSettings(model=sft_model, reward=[rewards["good"], reward_model], out=tmp_path / "a", **values))
    sft.train(SFTSettings(model=tmp_path / "a", out=tmp_path / "b", **values))
    for judge, expected in ((reward_model, True), (rewards["good"], True), (rewards["long"], False)):
        assert run(tmp_path / "b", judge=judge, limit=2)[0]["judge_was_trained_against"] == expected


def test_the_command_prints_a_table_with_its_caution_or_json(sft_model, ppo_model, demonstrations, rewards, capsys):
    flags = ["evaluate", "--model", sft_model, ppo_model, "--data", demonstrations, "--judge", rewards["good"]]
    main([*flags, "--max-new-tokens", "8"])
    assert f"{ppo_model} was trained against this judge" in capsys.readouterr().out
    main([*flags, "--max-new-tokens", "8", "--json"])
    assert [json.loads(line)["model"] for line in capsys.readouterr().out.splitlines()] == [sft_model, ppo_model]


def test_echoes_loops_and_silence_are_counted(run, base, tmp_path, monkeypatch):
    said = {"one": " Say one.", "two": " a b c a b c a b c", "red": "", "cat": " the mat"}
    script(monkeypatch, lambda prompt: said[prompt.split()[2]])
    rows = [{"prompt": f"say {word}", "answers": ["mat"], "checks": [{"kind": "lowercase"}]} for word in said]
    [row] = run(base, data=write_rows(tmp_path / "rows.jsonl", rows), max_new_tokens=30)
    assert (row["echo"], row["empty"], row["correct"], row["followed"]) == (0.25, 0.25, 0.25, 0.5)
    close(row["repetition"], (1 - 3 / 7) / 4)
    assert quality.variety(["a b c", "a b d"]) == 0.75


def test_perplexity_is_plain_transformers(run, base, tmp_path):
    text = "the cat sat on a mat"
    ids = torch.tensor([make_tokenizer().encode(text)], device=plain_model(base).device)
    [row] = run(base, text=write_rows(tmp_path / "text.jsonl", [{"text": text}]), limit=2)
    assert row["perplexity"] == pytest.approx(math.exp(plain_model(base)(ids, labels=ids).loss.item()), rel=1e-3)


def test_other_tokenizers_share_the_prompts_that_fit_both_and_get_no_kl(run, base, tmp_path):
    other = make_model(tmp_path / "other", tokenizer=make_tokenizer(size=265), max_position_embeddings=48)
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "say red"}, {"prompt": "say red " * 20}])
    assert [(row["n"], row["kl"]) for row in run(base, other, data=data)] == [(1, 0), (1, None)]


def test_an_existing_file_is_not_overwritten_with_replies(run, base, demonstrations):
    with pytest.raises(UserError, match="a new file"):
        run(base, replies=demonstrations)


def simulated(edge, liking_for_length, longer_by, count=600):
    random = Random(0)
    differences = [round(random.gauss(longer_by, 30)) for _ in range(count)]
    odds = [math.exp(edge + liking_for_length * math.tanh(difference / 35)) for difference in differences]
    return [float(random.random() < one / (1 + one)) for one in odds], differences


def test_length_control_removes_a_win_by_length_and_keeps_a_real_one():
    wins, differences = simulated(edge=0, liking_for_length=3, longer_by=25)
    _, low, high = length_controlled(wins, differences)
    assert low < 0.5 < high < 0.7 < sum(wins) / len(wins)
    _, low, high = length_controlled(*simulated(edge=1, liking_for_length=3, longer_by=25))
    assert 0.6 < low < 1 / (1 + math.exp(-1)) < high


def test_a_model_that_is_always_longer_and_always_wins_is_not_called_better():
    assert length_controlled([1.0] * 300, [40 + index % 20 for index in range(300)])[1] < 0.5


@given(st.lists(st.tuples(st.sampled_from([0.0, 0.5, 1.0]), st.integers(-500, 500)), min_size=1, max_size=40))
def test_swapping_the_models_mirrors_the_controlled_rate(pairs):
    rate, low, high = length_controlled(*zip(*pairs, strict=True))
    mirrored = length_controlled([1 - win for win, _ in pairs], [-difference for _, difference in pairs])
    assert 0 <= low < rate < high <= 1
    assert mirrored == pytest.approx((1 - rate, 1 - high, 1 - low))


@pytest.fixture
def server():
    """An OpenAI-style judge on this machine, which answers with `answer(question)`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            judge.seen.append((self.path, body["model"], self.headers["Authorization"]))
            answer = judge.answer(body["messages"][0]["content"])
            self.send_response(200 if answer else 500)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": answer}}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as judge:
        judge.seen, judge.flags = [], {"judge": f"http://127.0.0.1:{judge.server_port}/v1", "judge_model": "m"}
        threading.Thread(target=judge.serve_forever, args=[0.01]).start()
        yield judge
        judge.shutdown()


def test_a_judge_at_an_address_is_asked_in_both_orders(run, server, sft_model, ppo_model, rewards, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "another provider's")
    monkeypatch.delenv("TERCET_JUDGE_KEY", raising=False)
    server.answer = lambda question: "A." if re.search('Reply A: ".*good', question) else "Reply B is better"
    by_rubric, by_scores = (
        run(sft_model, ppo_model, **flags)[1] for flags in (server.flags, {"judge": rewards["good"]})
    )
    assert by_rubric["win_rate"] == by_scores["win_rate"] > 0.6
    assert set(server.seen) == {("/v1/chat/completions", "m", None)}
    monkeypatch.setenv("TERCET_JUDGE_KEY", "secret")
    server.answer = lambda _: "A"
    assert run(sft_model, ppo_model, **server.flags)[1]["win_rate"] == 0.5
    assert server.seen[-1][2] == "Bearer secret"


def test_a_judge_that_rambles_or_fails_gives_no_made_up_verdict(run, server, sft_model, ppo_model):
    server.answer = lambda _: "A fine question"
    row = run(sft_model, ppo_model, **server.flags)[1]
    assert row["judged"] < row["n"]
    server.answer = lambda _: None
    with pytest.raises(UserError, match=r"the judge failed.*500"):
        run(sft_model, ppo_model, **server.flags)


def test_a_local_instruct_model_judges_by_its_answers(base, tmp_path):
    prompt, rubric = Prompt(prompt="say"), "Which?"
    rows = [
        {"messages": chat(judges.question(rubric, prompt, *replies), letter)}
        for replies, letter in ((("good", "bad"), "A"), (("bad", "good"), "B"))
    ]
    values = {"lora_rank": 0, "learning_rate": 0.005, "max_steps": 80, "eval_fraction": 0, "precision": "fp32"}
    sft.train(SFTSettings(model=base, data=write_rows(tmp_path / "rows.jsonl", rows), out=tmp_path / "out", **values))
    settings = EvaluateSettings(model="m", data="d", rubric=rubric, precision="fp32")
    judge = judges.load_judge(str(tmp_path / "out"), settings, None)
    pairs = [("bad", "good"), ("good", "bad"), ("bad", "bad"), ("good", "bad " * 600)]
    assert judges.wins(judge, [(prompt, *pair) for pair in pairs]) == [1, 0, 0.5, None]
    with pytest.raises(UserError, match="no chat template"):
        judges.load_judge(base, settings, None)


def test_shots_go_before_the_prompt_and_never_hold_it(run, base, tmp_path, monkeypatch):
    prompts = script(monkeypatch, lambda _: " yes")
    examples = write_rows(tmp_path / "examples.jsonl", [{"messages": chat(f"q{n}", f"a{n}")} for n in range(3)])
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "q1"}])
    [row] = run(f"{base}?shots=2", data=data, examples=examples)
    assert row["model"] == f"{base}, 2-shot"
    assert sorted(re.findall(r"a\d", prompts[0])) == ["a0", "a2"]
    assert re.fullmatch(r"(User: q\d\nAssistant: a\d\n){2}User: q1\nAssistant:", prompts[0])  # with no end tokens
    for name, cause in ((f"{base}?shots=9", "--examples has 3"), (f"{base}?shot=1", "may be followed by")):
        with pytest.raises(UserError, match=cause):
            run(name, data=data, examples=examples)


def test_the_prompts_own_checks_can_judge(run, sft_model, ppo_model, rewards, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"say {n}", "answers": ["good"]} for n in range(30)])
    by_checks, by_scores = (run(sft_model, ppo_model, data=data, judge=one)[1] for one in ("checks", rewards["good"]))
    assert by_checks["win_rate"] == by_scores["win_rate"] > 0.5
    with pytest.raises(UserError, match="needs prompts with checks"):
        run(sft_model, ppo_model, judge="checks")


def test_a_reward_with_no_weight_was_only_watched(run, sft_model, demonstrations, rewards, tmp_path):
    values = {"data": demonstrations, "max_steps": 1, "max_new_tokens": 4, "reward_weights": [1, 0]}
    ppo.train(PPOSettings(model=sft_model, reward=[rewards["good"], rewards["long"]], out=tmp_path, **values))
    assert not run(tmp_path, judge=rewards["long"], limit=2)[0]["judge_was_trained_against"]


def test_votes_give_a_win_rate_whichever_side_a_model_was_on(tmp_path, capsys):
    def vote(models, ranks):
        return {"prompt": "say", "responses": [f"r{n}" for n in range(len(ranks))], "ranks": ranks, "models": models}

    rows = [vote(["PPO", "SFT"], [0, 1]), vote(["SFT", "PPO"], [1, 0]), vote(["SFT", "PPO"], [0, 0])]
    rows += [vote(["SFT", "SFT", "PPO", "PPO"], [0, 1, 2, 3]), vote(["PPO", "PPO"], [0, 1])]
    main(["votes", "--data", write_rows(tmp_path / "votes.jsonl", rows)])
    row = json.loads(capsys.readouterr().out)
    assert (row["model"], row["against"], row["judged"], row["win_rate"]) == ("PPO", "SFT", 4, 2.5 / 4)
    main(["votes", "--data", write_rows(tmp_path / "votes.jsonl", [rows[0] | {"responses": ["same", "same"]}])])
    assert json.loads(capsys.readouterr().out)["win_rate"] == 0.5
    with pytest.raises(SystemExit, match="line 1: a vote needs"):
        main(["votes", "--data", write_rows(tmp_path / "votes.jsonl", [vote(None, [0, 1])])])
