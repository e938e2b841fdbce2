import json

import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError
from tiny import CHATML, chat, make_tokenizer

from tercet.chat_ui import choices, page
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.renderer import Renderer
from tercet.engine.sampler import Sampler
from tercet.messages import UserError
from tercet.prompting.replying import stream_reply
from tercet.prompting.tasks import TASKS
from tercet.prompting.templates import fitted_prompt
from tercet.settings import ChatSettings

FRENCH = TASKS["Translate English to French"]
BASE, INSTRUCT = Renderer(make_tokenizer(), 512), Renderer(make_tokenizer(CHATML), 512)


def test_a_base_model_gets_the_completion_form_and_a_chat_model_gets_turns():
    assert fitted_prompt(FRENCH, 0, [], "cheese", BASE, 500)[0].prompt == "Translate English to French:\ncheese =>"
    one_shot = "Translate English to French:\nsea otter => loutre de mer\ncheese =>"
    assert fitted_prompt(FRENCH, 1, [], "cheese", BASE, 500)[0].prompt == one_shot
    turns = chat("Translate English to French:\nsea otter", "loutre de mer", "cheese")
    assert fitted_prompt(FRENCH, 1, [], "cheese", INSTRUCT, 500)[0].prompt == turns
    assert len(fitted_prompt(FRENCH, 5, [], "cheese", INSTRUCT, 500)[0].prompt) == 11


def test_the_oldest_turns_go_when_the_context_is_full():
    history = [(f"question {number}", "cat " * 10) for number in range(100)]
    prompt, ids = fitted_prompt(FRENCH, 0, history, "last", INSTRUCT, 200)
    assert 150 < len(ids) <= 200
    assert prompt.prompt[0]["content"].startswith(FRENCH.instruction)
    assert prompt.prompt[-3:] == chat(*history[-1], "last")
    with pytest.raises(UserError, match="room for 200"):
        fitted_prompt(FRENCH, 5, history, "cat " * 300, INSTRUCT, 200)


def test_a_reply_streams_and_the_model_runs_only_while_it_is_read(base):
    policy, calls = load_policy(base, load_renderer(base), "fp32"), []
    policy.model.base_model.register_forward_hook(lambda *_: calls.append(1))
    stream = stream_reply(policy, TASKS["Chat"], 0, [], "say", 200, 0)
    first, _, third = next(stream), next(stream), next(stream)
    stream.close()
    assert third.startswith(first) and len(calls) == 3


def test_the_choice_of_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert list(choices.model_choices([]).values()) == [choices.PUBLIC_MODEL]
    for stage in ("sft", "ppo"):
        (tmp_path / "runs/starter" / stage).mkdir(parents=True)
        (tmp_path / "runs/starter" / stage / "summary.json").write_text("{}")
    (tmp_path / "runs/starter/run.json").write_text(json.dumps({"base": "some/base"}))
    assert list(choices.model_choices([])) == ["PPO", "SFT", "base"]


def test_the_served_page(base, sft_model, monkeypatch):
    sent, add = [], Sampler.add
    monkeypatch.setattr(Sampler, "add", lambda self, r: sent.append(BASE.tokenizer.decode(r.prompt)) or add(self, r))
    blocks = page.build_page(ChatSettings(model=[sft_model, base], max_new_tokens=8))
    address = page.launch(blocks, None)
    try:
        assert address.startswith("http://127.0.0.1:")
        one, other = (Client(address, verbose=False, analytics_enabled=False) for _ in range(2))

        def ask(client, text, task="Chat", template="zero-shot", model=sft_model):
            log, _ = client.predict(text, task, template, model, 0, api_name="/chat")
            return [turn["content"][0]["text"] for turn in log]

        _, reply = ask(one, "say red red")
        assert reply in ("good cat", "bad cat")
        with pytest.raises(AppError, match="room for"):
            ask(other, "cat " * 600)
        ask(other, "cheese", "Translate English to French", "one-shot", base)
        assert ask(one, "<img src=x>")[:3] == ["say red red", reply, "&lt;img src=x&gt;"]
        assert sent[1:] == [
            "Translate English to French:\nsea otter => loutre de mer\ncheese =>",
            f"User: say red red\nAssistant: {reply}<eos>\nUser: <img src=x>\nAssistant:",
        ]
    finally:
        blocks.close()
