"""The server behind the pages: many visitors, its limits, and the files that it keeps."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError
from gradio_client.utils import QueueError
from tiny import chat, count_fed, script, write_rows

from tercet.chat_ui import app, guard
from tercet.chat_ui.desk import Desk
from tercet.chat_ui.services import Services
from tercet.cli import main
from tercet.data.journal import Journal
from tercet.engine import choices
from tercet.files import read_jsonl
from tercet.messages import UserError
from tercet.prompting.conversation import Conversation, Strategy
from tercet.settings import ChatSettings


def visitor(address, **options):
    """The address is plain HTTP, and the client would read every certificate again for each request."""
    return Client(address, verbose=False, analytics_enabled=False, ssl_verify=False, **options)


def ask(client, message):
    return client.predict(message, api_name="/chat")[0]


def open_desk(services, models=None):
    desk = Desk(services)
    advance(desk, models)
    return desk


def advance(desk, models=None):
    round_ = desk.next_round(models or list(desk.services.models))
    desk.services.worker.wait(round_.is_ready)
    desk.show(round_)
    return round_


def test_the_choice_of_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert choices.default_models() == [choices.PUBLIC_MODEL]
    for stage in ("sft", "reward_model", "ppo"):
        (tmp_path / "runs/starter" / stage).mkdir(parents=True)
        (tmp_path / "runs/starter" / stage / "summary.json").write_text("{}")
    (tmp_path / "runs/starter/run.json").write_text(json.dumps({"base": "some/base"}))
    assert list(choices.model_choices(choices.default_models())) == ["PPO", "SFT", "base"]
    assert choices.reward_model_of(["some/base", "runs/starter"]) == os.path.normpath("runs/starter/reward_model")


def test_eight_visitors_get_answers_see_only_their_own_text_and_lose_no_ranking(serve, instruct, tmp_path, monkeypatch):
    prompts = script(monkeypatch, lambda prompt: f"heard {prompt.count('secret')} {time.perf_counter_ns()}")
    address = serve(model=instruct, data=write_rows(tmp_path / "many.jsonl", [{"prompt": f"p{n}"} for n in range(50)]))

    def visit(number):
        client = visitor(address)
        ask(client, f"secret{number} a")
        log = ask(client, f"secret{number} b")
        places = ["Rank the replies", [instruct], 1, 2, 2, 4]
        client.predict(*places, api_name="/open_ranking")
        for _ in range(3):
            client.predict(*places, api_name="/save_judgement")
        client.close()
        return json.dumps(log)

    with ThreadPoolExecutor(8) as pool:
        logs = list(pool.map(visit, range(8)))
    for number, log in enumerate(logs):
        assert log.count("secret") == log.count(f"secret{number}") == 2 and "heard 2" in log
    assert all(sum(f"secret{number}" in prompt for number in range(8)) <= 1 for prompt in prompts)
    rows = read_jsonl(tmp_path / "runs/feedback/rankings.jsonl")
    assert len({row["prompt"] for row in rows}) == len(rows) == 24
    assert all(row["ranks"] == [0, 1, 1, 2] for row in rows)
    assert not any("secret" in file.read_text() for file in (tmp_path / "runs/feedback").iterdir())


def test_the_page_reads_no_file_and_loads_no_other_model(serve, base, instruct, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    address = serve(model=base)
    assert address.startswith("http://127.0.0.1:")
    with httpx.Client(base_url=address, trust_env=False) as http:
        assert "default-src 'self'" in http.get("/").headers["content-security-policy"]
        config = http.get("/config").json()
        assert config["analytics_enabled"] is False
        for route in (
            f"/gradio_api/file={tmp_path}/private.txt",
            "/gradio_api/file=private.txt",
            "/monitoring/summary",
        ):
            assert http.get(route).status_code == 404
        assert http.get(f"/static/{'%2e%2e/' * 12}{tmp_path}/private.txt").status_code in (403, 404)
        assert http.post("/gradio_api/upload", files={"files": b"x"}).status_code == 404
        described = {"path": str(tmp_path / "private.txt"), "meta": {"_type": "gradio.FileData"}}
        assert http.post("/gradio_api/queue/join", json={"data": [described], "fn_index": 0}).status_code == 400
        assert http.get("/", headers={"host": "elsewhere.test"}).status_code == 403
    for values in ([str(tmp_path / "prompts.jsonl")], ["chat", instruct]):
        with pytest.raises(AppError, match="not in the list of choices"):
            visitor(address).predict("hi", *values, api_name="/chat")


def test_another_host_needs_a_login_and_a_login_guards_everything(serve, base, monkeypatch):
    for flags, cause in [(["--host", "0.0.0.0"], "needs --login"), (["--login", "ann:"], "NAME:PASSWORD")]:
        with pytest.raises(SystemExit, match=cause):
            main(["chat", "--model", "never/loaded", *flags])
    monkeypatch.setenv("TERCET_LOGIN", "ann:pass:word")
    address = serve(model=base, max_new_tokens=2)
    with httpx.Client(base_url=address, trust_env=False) as http:
        assert http.post("/gradio_api/queue/join", json={"data": [], "fn_index": 0}).status_code == 401
        assert http.get("/config").status_code == 401
        assert http.post("/login", data={"username": "ann", "password": "wrong"}).status_code == 400
    assert len(ask(visitor(address, auth=("ann", "pass:word")), "hi")) == 2


def test_messages_requests_and_the_queue_are_bounded(serve, instruct, monkeypatch):
    monkeypatch.setattr(app, "AT_ONCE", 1)
    monkeypatch.setattr(app, "QUEUE", 1)
    address = serve(model=instruct, max_new_tokens=40)
    for message, cause in [
        ("a" * 50_001, "limit is 50,000"),
        ("cat " * 5000, "room for 4056"),
        (" ", "Type a message"),
    ]:
        with pytest.raises(AppError, match=cause):
            ask(visitor(address), message)
    refusal = httpx.post(f"{address}gradio_api/queue/join", content=b" " * (guard.MOST_BYTES + 1), trust_env=False)
    assert (refusal.status_code, refusal.json()["error"]) == (413, "A request may hold at most 8 MB.")
    script(monkeypatch, lambda prompt: "cat " * 50)
    count_fed(monkeypatch, pause=0.02)
    client = visitor(address)
    faults = [job.exception() for job in [client.submit("hi", api_name="/chat") for _ in range(4)]]
    assert None in faults and {type(fault) for fault in faults if fault} == {QueueError}


@pytest.fixture
def services(base, instruct, tmp_path):
    data = write_rows(
        tmp_path / "data.jsonl", [{"prompt": chat("a", "b", f"p{n}"), "split_group": 7} for n in range(30)]
    )
    settings = ChatSettings(model=[base, instruct], data=data, feedback=tmp_path / "feedback", max_new_tokens=6)
    return Services(settings)


def test_replies_are_shuffled_and_the_next_ones_are_sampled_meanwhile(services):
    desk, orders = open_desk(services), set()
    for _ in range(20):
        [coming] = desk.coming
        services.worker.wait(coming.is_ready, 30)  # nobody has asked for it yet
        assert coming.is_ready()
        orders.add(tuple(candidate.model for candidate in desk.shown.candidates))
        desk.skip()
        assert advance(desk) is coming
    assert len(orders) > 3 and all(order.count(order[0]) == 2 for order in orders)


def test_undo_takes_back_only_ones_own_judgement_and_a_restart_goes_on(services):
    mine, other, path = open_desk(services), open_desk(services), services.feedback.folder / "rankings.jsonl"
    first = mine.shown
    with pytest.raises(UserError, match="every reply a place"):
        mine.rank([1, None, 2, 3])
    mine.rank([1, 2, 3, 4])
    other.rank([4, 4, 1, 1])
    second = advance(mine)
    mine.undo()
    assert mine.shown is first and [(row["ranks"], row["split_group"]) for row in read_jsonl(path)] == [
        ([1, 1, 0, 0], 7)
    ]
    mine.write("the cat")
    assert advance(mine) is second
    restarted = open_desk(Services(services.settings))
    assert (restarted.shown.prompt, len(restarted.shown.candidates)) == (second.prompt, 4)
    assert restarted.feedback.counts == {"rankings": 1, "demonstrations": 1, "skipped": 0}
    mine.leave()
    assert open_desk(services).shown.prompt == second.prompt


def test_a_failed_write_is_not_confirmed_and_leaves_the_file_whole(services, monkeypatch):
    desk, path = open_desk(services), services.feedback.folder / "rankings.jsonl"
    desk.rank([1, 2, 3, 4])
    round_, before = advance(desk), path.read_bytes()

    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        desk.rank([1, 2, 3, 4])
    assert path.read_bytes() == before and desk.shown is round_
    desk.rank([1, 2, 3, 4])
    assert len(read_jsonl(path)) == 2


def test_writers_that_share_a_file_lose_no_row(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"n": -1}')  # as an editor may leave it

    def write(writer):
        journal = Journal(path)  # one each, as separate processes have
        for n in range(5):
            journal.remove(journal.append({"n": "undone"}))
            journal.append({"n": 5 * writer + n})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert sorted(row["n"] for row in read_jsonl(path)) == list(range(-1, 20))


def test_the_guard_refuses_messages_and_never_sends_a_flagged_reply(serve, instruct, guard_model, monkeypatch):
    prompts = script(monkeypatch, lambda prompt: "bad cat " * 4 if prompt.count("say") == 1 else "good cat")
    count_fed(monkeypatch, pause=0.04)  # long enough for a streamed reply to show
    client = visitor(serve(model=instruct, moderation=guard_model))
    with pytest.raises(AppError, match="flagged this message"):
        ask(client, "bad cat")
    assert not prompts
    job = client.submit("say good", api_name="/chat")
    assert "withheld" in str(job.result())
    assert len(job.outputs()) > 1 and "bad" not in str(job.outputs())
    ask(client, "say red")
    assert "bad" not in prompts[-1]


def test_best_of_n_passes_over_flagged_samples(sft_model, guard_model, tmp_path):
    (tmp_path / "r.py").write_text("def bad(prompts, responses): return ['bad' in text for text in responses]")
    values = {"model": sft_model, "feedback": tmp_path, "reward": f"{tmp_path / 'r.py'}:bad"}
    for moderation, expected in ((None, "bad cat"), (guard_model, "good cat")):
        services = Services(ChatSettings(moderation=moderation, **values))
        strategy = Strategy(services.tasks.get("chat"), best_of=12, max_new_tokens=6)
        turn = services.next_turn(Conversation(seed=0), "say red red", strategy, sft_model)
        assert {turn.reply for _ in services.stream([turn], [sft_model])} == {""}
        assert turn.reply == expected
    with pytest.raises(UserError, match="needs --reward"):
        Services(ChatSettings(model=sft_model, feedback=tmp_path, best_of=2))
