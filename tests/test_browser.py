"""Every page, driven in a real browser."""

import json
import re
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml
from playwright.sync_api import expect, sync_playwright
from tiny import chat, count_fed, script, write_rows

from tercet import pipeline, reward_model, sft
from tercet.engine import sampler
from tercet.files import read_jsonl
from tercet.settings import RewardModelSettings, RunSettings, ScoreSettings, SFTSettings

CHROMIUM = shutil.which("chromium")
FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
HOSTILE = '<think>a</think> <script>alert(1)</script> ![x](/x.png) <img src="/y.png"> ${7*7} {{x}} $a$ &amp;\n    *b*'
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="the browser tests need chromium on PATH")
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*FLAGS.split(), "--disable-sync"])


@pytest.fixture
def visit(browser, serve):
    """Serves the pages and opens them. No test may make them fetch an image, leave the server or raise."""
    contexts, faults = [], []

    def open_page(width=1280, **settings):
        for context in contexts:
            context.close()
        address = serve(**settings)
        contexts.append(browser.new_context(viewport={"width": width, "height": 900}))
        page = contexts[-1].new_page()
        own = re.compile(f"({re.escape(address)}(?!.*[xy]\\.png)|blob:|data:)")
        page.on("request", lambda request: own.match(request.url) or faults.append(request.url))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        with page.expect_response(lambda response: "queue/data" in response.url):  # the list of tasks
            page.goto(address)
        page.wait_for_timeout(400)
        expect(page.get_by_label("Chat message")).to_be_visible()
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults


def reveal(heading):
    """Gradio builds a tab or section when it is first opened, and drops input that comes in that instant."""
    heading.click()
    heading.page.wait_for_timeout(400)


def shown(page, label):
    return page.get_by_label(label, exact=True).locator("visible=true")


def pick(page, label, option, index=0):
    shown(page, label).nth(index).click()
    page.get_by_role("option", name=option, exact=True).click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).locator("visible=true").last.click()


def send(page, message, label="Chat message"):
    expect(page.locator(".stop-button:visible")).to_have_count(0)
    page.wait_for_timeout(200)  # Gradio takes a new message only once it has closed the last one's event
    page.get_by_label(label).fill(message)
    page.get_by_label(label).press("Enter")


def download(page, button):
    with page.expect_download() as started:
        press(page, button)
    return read_jsonl(Path(started.value.path()))


def toast(page):
    return page.locator(".toast-body").first


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def ceases(fed):
    """Whether the model's passes end within a second."""
    time.sleep(1)
    count = len(fed)
    time.sleep(0.5)
    return len(fed) == count < 900


def test_a_conversation(visit, instruct, tmp_path, monkeypatch):
    prompts = script(monkeypatch, lambda prompt: f"reply {len(prompts)}")
    page = visit(model=instruct, feedback="saved")
    texts = page.locator("#log .text")
    expect(page.locator("#header")).to_contain_text("prompts and thumbs are saved")
    reveal(page.get_by_text("System prompt, examples and sampling"))
    page.get_by_label("System prompt").fill("Be brief.")
    send(page, "a < b")
    expect(page.locator("#meter")).to_contain_text("of 4,096 tokens")
    send(page, "second")
    expect(texts).to_have_text(["a < b", "reply 1", "second", "reply 2"])
    turns = ["system\nBe brief.", "user\na < b", "assistant\nreply 1", "user\nsecond"]
    assert prompts[-1] == "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"
    page.get_by_text("The exact prompt").click()
    expect(page.locator("#prompt")).to_contain_text("second")
    assert "".join(page.locator("#prompt span").all_text_contents()) == prompts[-1]

    press(page, "Retry")
    expect(texts).to_have_text(["a < b", "reply 1", "second", "reply 3"])
    assert prompts[-1] == prompts[-2]
    page.get_by_label("Edit").first.click()
    expect(page.locator("#log textarea")).to_have_value("a < b")
    page.locator("#log textarea").fill("a <c> d")
    page.locator("#log").get_by_label("Submit").click()
    expect(texts).to_have_text(["a <c> d", "reply 4"])
    system = {"role": "system", "content": "Be brief."}
    assert download(page, "Export") == [{"messages": [system, *chat("a <c> d", "reply 4")]}]

    ratings = tmp_path / "saved/ratings.jsonl"
    for thumb, labels in [("Like", [True]), ("Dislike", [False])]:
        page.get_by_label(thumb, exact=True).click()
        eventually(lambda labels=labels: ratings.exists() and [row["label"] for row in read_jsonl(ratings)] == labels)
    assert read_jsonl(ratings)[0]["response"] == "reply 4"
    press(page, "Clear")
    expect(texts).to_have_count(0)
    page.get_by_text("Translate “cheese”").click()
    expect(texts).to_have_text(["cheese", "reply 5"])
    assert "French:\nsea otter<|im_end|>" in prompts[-1] and "<c>" not in prompts[-1]
    expect(shown(page, "Task")).to_have_value("translation")
    assert len(read_jsonl(tmp_path / "saved/prompts.jsonl")) == 4
    reveal(page.get_by_role("tab", name="Rank"))
    expect(page.locator("#rank-prompt")).to_contain_text("a < b")  # the chat's prompts come first


def test_markup_stays_text_on_every_page(visit, instruct, tmp_path, monkeypatch):
    prompts = script(monkeypatch, lambda prompt: f"{HOSTILE}{len(prompts)}")
    task = write_rows(tmp_path / "task.jsonl", [{"input": HOSTILE, "outputs": [HOSTILE], "measure": "f1"}])
    page = visit(model=instruct, task=task, data=task, max_new_tokens=200)
    send(page, HOSTILE)
    expect(page.locator("#meter")).to_contain_text("tokens")
    assert page.locator("#log .text").all_text_contents() == [HOSTILE, f"{HOSTILE}1"]
    expect(page.get_by_label("Like", exact=True)).to_have_count(0)
    page.get_by_text("The exact prompt").click()
    expect(page.locator("#prompt")).to_contain_text(HOSTILE)
    reveal(page.get_by_role("tab", name="Compare"))
    pick(page, "Task", task)
    for shots in ("1", "5"):
        shown(page, shots).uncheck()
    press(page, "Run")
    expect(page.locator("#replies td").nth(1)).to_contain_text(HOSTILE)
    reveal(page.get_by_role("tab", name="Rank"))
    expect(page.locator("#rank .text").filter(has_text=HOSTILE)).to_have_count(5)
    expect(page.locator("#rank-status")).not_to_contain_text("nothing to rank")
    assert not (tmp_path / "runs").exists()  # without --feedback, chatting saves nothing


def test_stop_a_closed_tab_and_a_failure_each_end_the_reply(visit, instruct, monkeypatch):
    script(
        monkeypatch,
        lambda prompt: "yes" if prompt.endswith("next<|im_end|>\n<|im_start|>assistant\n") else "cat " * 1000,
    )
    fed = count_fed(monkeypatch, pause=0.02)
    page = visit(model=instruct, max_new_tokens=1000)
    last = page.locator("#log .text").last

    send(page, "go")
    expect(last).to_contain_text("cat cat cat")
    page.locator(".stop-button").click()
    assert ceases(fed)
    send(page, "next")
    expect(last).to_have_text("yes")

    choose = sampler.choose
    with monkeypatch.context() as patch:
        patch.setattr(sampler, "choose", lambda logits, rows: choose(logits, rows) if not rows[0].tokens else 1 / 0)
        send(page, "fail")
        expect(toast(page)).to_contain_text("The model failed: division by zero")
    page.wait_for_timeout(1000)  # the toast comes before the event that restores the message box
    send(page, "next")
    expect(last).to_have_text("yes")

    send(page, "go")
    expect(last).to_contain_text("cat cat cat")
    page.close()
    assert ceases(fed)


def test_side_by_side(visit, base, instruct, monkeypatch):
    script(monkeypatch, lambda prompt: f" {prompt.count('=>')} arrows, {prompt.count('<|im_end|>')} turns")
    page = visit(model=[instruct, base])
    reveal(page.get_by_role("tab", name="Side by side"))
    texts = page.locator(".side .bot .text:visible")
    pick(page, "Task", "translation")
    pick(page, "Template", "one-shot", 0)
    send(page, "cheese", "Message to every column")
    expect(texts).to_have_text(["2 arrows, 0 turns", "0 arrows, 1 turns"])
    press(page, "Zero, one and few shots")
    expect(shown(page, "Template")).to_have_count(3)
    expect(texts).to_have_count(0)
    send(page, "cheese", "Message to every column")
    expect(texts).to_have_text([f"0 arrows, {turns} turns" for turns in (1, 3, 11)])


def test_a_task_of_ones_own_is_saved_and_compared(visit, base, tmp_path, monkeypatch):
    script(monkeypatch, lambda prompt: f" {prompt.split()[-2]}s" if prompt.count("=>") > 1 else " no")
    page = visit(model=base)
    reveal(page.get_by_role("tab", name="Tasks"))

    def upload(name, content):
        with page.expect_file_chooser() as chooser:
            page.get_by_text("Read a file").click()
        chooser.value.set_files({"name": name, "mimeType": "text/plain", "buffer": content})

    upload("big.jsonl", b" " * 3_000_000)
    expect(toast(page)).to_contain_text("up to 2 MB")
    rows = [*({"input": f"é{n}", "output": f"é{n}s"} for n in range(19)), {"input": "", "output": "s"}]
    upload("plurals.jsonl", "\n".join(map(json.dumps, rows)).encode())
    expect(page.get_by_text("1 with a blank input (plurals.jsonl, line 20)")).to_be_visible()
    items = page.get_by_label("Items")
    expect(items).to_have_value(re.compile("^é0 => é0s\n"))
    items.fill(items.input_value() + "\nmouse => mice")
    page.get_by_label("Description").fill("Write the plural:")
    press(page, "Save task")
    expect(page.locator("#task-status")).to_contain_text("Saved 20 items")
    assert read_jsonl(tmp_path / "runs/feedback/tasks/plurals.jsonl")[-1]["instruction"] == "Write the plural:"

    reveal(page.get_by_role("tab", name="Compare"))
    pick(page, "Task", "plurals")
    with monkeypatch.context() as patch:
        fed = count_fed(patch, pause=0.3)
        press(page, "Run")
        expect(page.locator("#comparison")).to_contain_text("of 60 replies")
        press(page, "Stop")
        expect(page.locator("#comparison")).to_contain_text("did not finish")
        assert ceases(fed)
    press(page, "Run")
    expect(page.locator(".verdict")).to_contain_text("cannot tell it apart")
    expect(page.locator("#plot img")).to_be_visible()
    expect(page.locator("#replies tr").last).to_have_text("mousemousesmice0.00")
    pick(page, "Replies of", f"{base}, 0-shot")
    expect(page.locator("#replies tr").last).to_have_text("mousenomice0.00")
    assert [row["accuracy"] for row in download(page, "Download the table as JSONL")] == [0, 0.95, 0.95]


def test_rank_replies_train_on_them_and_see_the_scores_in_the_chat(visit, sft_model, tmp_path, monkeypatch):
    places = {"good cat": 1, "good": 1, "bad cat": 3, "bad": 4}
    prompts = script(monkeypatch, lambda prompt: " " + list(places)[len(prompts) % 4])
    page, folder = visit(model=sft_model), tmp_path / "runs/feedback"
    reveal(page.get_by_role("tab", name="Rank"))
    status, cards = page.locator("#rank-status"), page.locator(".card")

    def wanted(prompt):
        expect(page.locator("#rank-prompt .text")).to_have_text(prompt)
        expect(cards.locator("input:checked")).to_have_count(0)
        return [str(places[text]) for text in cards.locator(".text").all_text_contents()]

    for index, place in enumerate(wanted("say red")):  # by mouse
        cards.nth(index).get_by_label(place, exact=True).check()
    assert sft_model not in "".join(card.inner_html() for card in cards.all())
    press(page, "Save")
    expect(status).to_contain_text("Saved. 1 ranked")
    assert len(read_jsonl(folder / "rankings.jsonl")) == 1
    wanted("say blue")
    page.keyboard.type("4321\n")  # by keyboard, wrongly
    wanted("say green")
    page.keyboard.press("u")
    for prompt in ("say blue", "say green", "say one"):
        page.keyboard.type("".join(wanted(prompt)) + "\n")
    wanted("say two")
    page.keyboard.press("s")
    wanted("say cat")
    page.get_by_label("Write a reply").check()
    press(page, "Start from B")
    expect(page.get_by_label("Your reply")).to_have_value(re.compile("good|bad"))
    page.get_by_label("Your reply").fill("")
    page.get_by_label("Your reply").press_sequentially("sir 1 u")
    press(page, "Save")
    expect(status).to_contain_text("4 ranked, 1 written, 1 skipped")
    for row in read_jsonl(folder / "rankings.jsonl"):
        assert dict(zip(row["responses"], row["ranks"], strict=True)) == {
            "good cat": 0,
            "good": 0,
            "bad cat": 1,
            "bad": 2,
        }
    assert [row["messages"] for row in read_jsonl(folder / "demonstrations.jsonl")] == [chat("say cat", "sir 1 u")]

    common = {"model": sft_model, "eval_fraction": 0, "precision": "fp32"}
    tuned = sft.train(SFTSettings(data=folder / "demonstrations.jsonl", out=tmp_path / "sft", max_steps=1, **common))
    assert tuned["rows"]["kept"] == 1
    trained = tmp_path / "reward"
    reward_model.train(RewardModelSettings(data=folder / "rankings.jsonl", out=trained, max_steps=30, **common))
    unseen = write_rows(tmp_path / "unseen.jsonl", [{"prompt": "say mat", "responses": ["good cat", "bad"]}])
    [row] = reward_model.score(ScoreSettings(model=trained, data=unseen, precision="fp32"))
    assert row["scores"][0] > row["scores"][1]

    page = visit(model=sft_model, reward=trained)
    for reply, score in zip(row["responses"], row["scores"], strict=True):
        script(monkeypatch, lambda prompt, reply=reply: f" {reply}")
        send(page, "say mat")
        expect(page.locator("#log .note")).to_have_text(f"reward {score:+.2f}")
        press(page, "Clear")
        expect(page.locator("#log .text")).to_have_count(0)
    reveal(page.get_by_role("tab", name="Rank"))
    expect(page.locator("#rank-prompt .text")).to_have_text("say mat")  # where the ranking stopped


def test_no_page_is_wider_than_a_phone(visit, instruct, monkeypatch):
    script(monkeypatch, lambda prompt: "x" * 60)
    page = visit(width=390, model=instruct)
    send(page, "y" * 200)
    expect(page.locator("#meter")).to_contain_text("tokens")
    for name, part in [
        ("Chat", "#log"),
        ("Side by side", ".side"),
        ("Compare", "#comparison"),
        ("Rank", ".card"),
        ("Tasks", "#task-status"),
    ]:
        reveal(page.get_by_role("tab", name=name))
        expect(page.locator(part).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
    expect(page.locator("#rank-status")).to_contain_text("nothing to rank")  # all the samples were alike


def test_a_blind_vote_hides_the_models_until_it_is_cast(visit, sft_model, base, tmp_path):
    page = visit(model=[sft_model, base], max_new_tokens=6)
    reveal(page.get_by_role("tab", name="Side by side"))
    reveal(page.get_by_role("button", name="Blind vote"))
    cards, votes = page.locator(".block.ballot"), tmp_path / "runs/feedback/votes.jsonl"
    for count in range(1, 4):
        send(page, "say red blue", "Message for a blind vote")
        expect(page.get_by_role("button", name="Tie")).to_be_enabled()
        assert sft_model not in str(cards.all_inner_texts())
        press(page, f"{'AB'[cards.nth(1).inner_text().endswith(' cat')]} is better")
        expect(page.locator("#standings td").nth(2)).to_have_text(str(count))
        expect(cards.filter(has_text=sft_model)).to_contain_text(" cat")
    assert [row["models"][row["ranks"].index(0)] for row in read_jsonl(votes)] == [sft_model] * 3
    expect(page.locator("#standings")).to_contain_text("0.00 (0.00 to 0.56)")  # the base model's wins


def test_best_of_n_and_the_report(visit, sft_model, reward_model):
    page = visit(model=sft_model, reward=reward_model, max_new_tokens=6)
    pick(page, "Best of", "16")
    send(page, "say red blue")
    expect(page.locator("#log")).to_contain_text(re.compile("good.*best of 16"))
    reveal(page.get_by_role("tab", name="Report"))
    report = page.frame_locator("#report iframe")
    expect(report.get_by_alt_text("Loss")).to_be_visible()
    pick(page, "Run", reward_model)
    expect(report.get_by_alt_text("Calibration: share right")).to_be_visible()


def test_a_run_waits_for_rankings_from_the_page(browser, sft_model, demonstrations, tmp_path, capfd):
    prompts = {"data": demonstrations, "max_new_tokens": 6}
    recipe = {"model": sft_model, "max_steps": 1, "sft": prompts, "ppo": prompts}
    recipe["rankings"] = prompts | {"labeller": "page", "limit": 4, "samples_per_prompt": 2}  # two distinct prompts
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    running = ThreadPoolExecutor().submit(
        pipeline.run, RunSettings(recipe=tmp_path / "recipe.yaml", out=tmp_path / "run", port=port)
    )
    eventually(lambda: "Rank the replies at" in capfd.readouterr().err)
    with browser.new_page() as page:
        page.goto(f"http://127.0.0.1:{port}")
        for prompt in ("say red red", "say red blue"):
            expect(page.locator("#rank-prompt")).to_contain_text(prompt)
            page.wait_for_timeout(400)
            for key in ("1", "2", "Enter"):
                page.keyboard.press(key)
        stages = running.result(timeout=60)["stages"]
    assert stages["rankings"] == {"rankings": 2, "labelled_by": "page"}
    assert stages["reward_model"]["rows"]["kept"] == 2
