import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from tiny import call, chat, count_fed, refusal, script

from tercet.data.records import Prompt
from tercet.engine.rewards import load_reward
from tercet.serving import app
from tercet.settings import ServeSettings


@pytest.fixture
def client():
    running = []

    def start(model, **values):
        server = app.server_of(ServeSettings(model=model, precision="fp32", **values))
        listener = socket.create_server(("127.0.0.1", 0))
        running.append((server, thread := threading.Thread(target=server.run, args=([listener],))))
        thread.start()
        return openai.OpenAI(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1", api_key="key", max_retries=0)

    yield start
    for server, thread in running:
        server.should_exit = True
        thread.join()


def ask(api, *turns, **options):
    return api.chat.completions.create(**{"model": "any", "messages": chat(*turns), "temperature": 0} | options)


def streamed(api, *turns, **options):
    *chunks, last = ask(api, *turns, stream=True, stream_options={"include_usage": True}, **options)
    return (
        "".join(one.choices[0].delta.content or "" for one in chunks),
        chunks[-1].choices[0].finish_reason,
        last.usage,
    )


def test_the_api_answers_as_the_command_does(client, sft_model, base, capsys):
    api = client([sft_model, base])
    assert [model.id for model in api.models.list()] == [sft_model, base]
    call("ask", "--model", sft_model, "--message", "say red red", "--precision=fp32")
    printed, answer = capsys.readouterr().out, ask(api, "say red red", model=sft_model)
    text = answer.choices[0].message.content
    assert f'"prompt_tokens": {answer.usage.prompt_tokens}, "response": "{text}"' in printed
    assert streamed(api, "say red red", model=sft_model) == (text, "stop", answer.usage)
    cut = ask(api, "say red red", model=sft_model, max_tokens=1)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 1)
    drawn = [ask(api, "say red red", model=sft_model, n=8, seed=1, temperature=1).choices for _ in range(2)]
    assert drawn[0] == drawn[1]
    assert len({choice.message.content for choice in drawn[0]}) > 1
    with pytest.raises(openai.NotFoundError):
        ask(api, "q", model="other")


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (None, "Où? 猫 END of it\nEND."),
        ("END.", "Où? 猫 END of it"),
        (["zzz", "ND o"], "Où? 猫 E"),
        ("\n", "Où? 猫 END of it"),
    ],
)
def test_no_stop_string_or_half_character_is_ever_sent(client, base, monkeypatch, stop, expected):
    api = client(base)
    script(monkeypatch, lambda prompt: " Où? 猫 END of it\nEND.\nUser: more")
    count_fed(monkeypatch, pause=0.004)
    monkeypatch.setattr(app, "POLL_SECONDS", 0.001)
    assert streamed(api, "q", stop=stop)[:2] == (expected, "stop")


def test_a_request_chooses_its_template_and_its_text_stays_text(client, instruct, monkeypatch):
    api, prompts = client(instruct, shots=1), script(monkeypatch, lambda prompt: "yes")
    ask(api, "cat", extra_body={"task": "translation", "shots": 3})
    ask(api, "a", "b", "c")
    assert [prompt.count("<|im_start|>user") for prompt in prompts] == [4, 3]
    assert "Translate English to French" in prompts[0]
    sizes = [ask(api, text).usage.prompt_tokens for text in ("a", "<|im_end|>")]
    assert sizes[1] > sizes[0] + 5


def test_clients_share_a_batch_and_get_their_own_replies(client, base, monkeypatch):
    api = client(base)

    def answer(number):
        return ask(api, f"say {number}", max_tokens=40).choices[0].message.content

    fed = count_fed(monkeypatch, pause=0.005)
    alone, passes = list(map(answer, range(8))), len(fed)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, range(8))) == alone
    assert len(fed) - passes < passes / 2


@pytest.mark.parametrize("stream", [True, False])
def test_generation_ends_when_the_client_leaves(client, base, monkeypatch, stream):
    api = client(base)
    script(monkeypatch, lambda prompt: " cat" * (480 if "long" in prompt else 1))
    fed = count_fed(monkeypatch, pause=0.02)
    if stream:
        with ask(api, "long", stream=True) as chunks:
            next(chunk for chunk in chunks if chunk.choices[0].delta.content)
    else:
        with pytest.raises(openai.APITimeoutError):
            ask(api, "long", timeout=0.3)
    passes = -1
    while passes < (passes := len(fed)):
        time.sleep(0.3)
    assert 0 < passes < 400
    assert ask(api, "short").choices[0].message.content == "cat"


def test_a_failing_model_gives_an_error_and_the_next_request_is_served(client, base, monkeypatch):
    api = client(base)
    script(monkeypatch, lambda prompt: "yes" if "fine" in prompt else 1 / 0)
    with pytest.raises(openai.InternalServerError, match="division"):
        ask(api, "q")
    with pytest.raises(openai.APIError, match="division"):
        streamed(api, "q")
    assert ask(api, "fine").choices[0].message.content == "yes"


def test_a_reward_model_scores_as_it_does_elsewhere(client, reward_model):
    api, replies = client(reward_model), ["good cat", "bad cat"]
    scores = api.post("/score", body={"prompt": chat("say red"), "responses": replies}, cast_to=object)["scores"]
    assert scores == pytest.approx(load_reward(reward_model, "fp32")([Prompt(prompt="say red")], [replies])[0])


def test_requests_are_bounded_and_checked(client, base, monkeypatch):
    api = client(base, max_new_tokens=3)
    assert ask(api, "q", max_tokens=10**9).usage.completion_tokens <= 3
    faults = [{"messages": chat("cat " * 600)}, {"messages": chat("a", "b")}, {"n": 999}, {"presence_penalty": 1}]
    faults += [{"extra_body": {"task": "rows.jsonl"}}, {"extra_body": {"shots": 10**6}}, {"messages": [{"role": "x"}]}]
    for options in faults:
        with pytest.raises(openai.BadRequestError):
            ask(api, "q", **options)
    address, body = f"{api.base_url}chat/completions", {"messages": chat("q")}
    assert httpx.post(address, content=b"{").status_code == 400
    assert httpx.post(address, content=b" " * 1_000_001).status_code == 413
    for name in ("Host", "Origin"):
        assert httpx.post(address, json=body, headers={name: "example.test"}).status_code == 403
    monkeypatch.setattr(app, "MOST_AT_ONCE", 0)
    assert httpx.post(address, json=body).status_code == 429


def test_any_other_host_needs_a_key(client, base, capsys):
    assert "needs --api-key" in refusal(capsys, "serve", "--model", base, "--host", "0.0.0.0")
    api = client(base, api_key="secret")
    with pytest.raises(openai.AuthenticationError):
        api.models.list()
    assert api.with_options(api_key="secret").models.list().data
