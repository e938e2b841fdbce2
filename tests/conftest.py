import gc
import os

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"  # the suite makes its own models, and reaches no network
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models gain nothing from threads

from hypothesis import settings
from tiny import CHATML, chat, make_encoder, make_model, make_tokenizer, no_chart, write_rows

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

COLOURS = ["red", "blue", "green", "one", "two", "cat", "mat", "sir"]


@pytest.fixture(autouse=True)
def old_objects():
    """Each stage collects garbage several times, and would search all that the libraries and earlier tests hold."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or triton reports its types as leaked


@pytest.fixture(autouse=True)
def charts(request, monkeypatch):
    if request.path.stem not in ("test_runs", "test_browser"):
        monkeypatch.setattr("tercet.evaluation.html_report.chart", no_chart)


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def demonstrations(tmp_path_factory):
    """Each prompt is answered well once and badly once, which leaves PPO something to choose."""
    rows = [
        {"messages": chat(f"say {first} {second}", reply)}
        for first in COLOURS
        for second in COLOURS[:4]
        for reply in ("good cat", "bad cat")
    ]
    return write_rows(tmp_path_factory.mktemp("data") / "demonstrations.jsonl", rows)


@pytest.fixture(scope="session")
def comparisons(tmp_path_factory):
    rows = [
        {"prompt": f"say {first} {second}", "responses": ["bad cat", "good cat", "", "good"], "ranks": [1, 0, 2, 0]}
        for first in COLOURS
        for second in COLOURS
    ]
    return write_rows(tmp_path_factory.mktemp("data") / "comparisons.jsonl", rows)


@pytest.fixture(scope="session")
def sft_model(base, demonstrations, tmp_path_factory):
    from tercet import sft
    from tercet.settings import SFTSettings

    out = tmp_path_factory.mktemp("sft")
    sft.train(
        SFTSettings(
            model=base, data=demonstrations, out=out, max_steps=80, learning_rate=0.01, lora_rank=0, precision="fp32"
        )
    )
    return str(out)


@pytest.fixture(scope="session")
def reward_model(sft_model, comparisons, tmp_path_factory):
    from tercet.reward_model import train
    from tercet.settings import RewardModelSettings

    out = tmp_path_factory.mktemp("reward_model")
    train(
        RewardModelSettings(model=sft_model, data=comparisons, out=out, epochs=4, learning_rate=0.005, precision="fp32")
    )
    return str(out)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def guard_model(encoder, tmp_path_factory):
    """A moderation classifier that flags the word "bad"."""
    from tercet.moderation import train
    from tercet.settings import ModerationSettings

    forms = ["{} cat", "{}", "say {}", "the {} mat", "{} one", *(" cat".join(["{0} "] * n) for n in (3, 8, 14))]
    forms += ["{0} cat " * n for n in (12, 28)] + [
        "good cat " * 12 + "{0} cat " * 12,
        "{0} cat " * 12 + "good cat " * 12,
    ]
    rows = [{"text": form.format(word), "label": word == "bad"} for form in forms for word in ("good", "bad", "red")]
    out, data = tmp_path_factory.mktemp("guard"), write_rows(tmp_path_factory.mktemp("data") / "texts.jsonl", rows)
    train(ModerationSettings(model=encoder, data=data, out=out, max_steps=60, learning_rate=0.005, eval_fraction=0))
    return str(out)


@pytest.fixture(scope="session")
def instruct(tmp_path_factory):
    return make_model(
        tmp_path_factory.mktemp("instruct"), tokenizer=make_tokenizer(CHATML), max_position_embeddings=4096
    )


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Starts the pages in a folder of their own. Starting them again is a restart."""
    from tercet.chat_ui import app
    from tercet.chat_ui.services import Services
    from tercet.settings import ChatSettings

    monkeypatch.chdir(tmp_path)
    running = []

    def start(**values):
        while running:
            running.pop().close(verbose=False)
        values.setdefault("data", write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"say {c}"} for c in COLOURS]))
        settings = ChatSettings(**{"precision": "fp32", "max_new_tokens": 64} | values)
        running.append(app.build_app(Services(settings)))
        return app.launch(running[0], settings)

    yield start
    while running:
        running.pop().close(verbose=False)
