import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import chat, read, write_rows

from tercet.data.checks import Check, holds_answer
from tercet.data.layouts import parse
from tercet.data.loading import load
from tercet.data.records import Prompt
from tercet.data.store import Store
from tercet.engine.packing import Group
from tercet.messages import UserError
from tercet.settings import DataSettings

DOLLY = {"instruction": "Who?", "context": "Ann did.", "response": "Ann.", "category": "closed_qa"}


@pytest.mark.parametrize(
    ("row", "kind", "expected"),
    [
        ({"messages": chat("a", "b"), "id": 7}, "demonstrations", {"messages": chat("a", "b")}),
        (DOLLY, "demonstrations", {"messages": chat("Who?\n\nAnn did.", "Ann.")}),
        (DOLLY | {"context": ""}, "prompts", {"prompt": "Who?"}),
        ({"messages": chat("a", "b", "c", "d")}, "prompts", {"prompt": chat("a", "b", "c")}),
        ({"prompt": "a", "responses": ["x", "y"], "ranks": [3, 1]}, "demonstrations", {"messages": chat("a", "y")}),
        ({"prompt": "a", "responses": ["x", "y"], "ranks": [0, 0]}, "comparisons", None),
        ({"prompt": "a", "response": "b", "label": True}, "demonstrations", {"messages": chat("a", "b")}),
        ({"prompt": "a", "checks": [{"kind": "bullets", "value": 2}], "answers": ["b"]}, "prompts", None),
        ({"text": "Once upon", "label": 1}, "prompts", {"prompt": "Once upon", "raw": True}),
        ({"input": "cat", "outputs": ["chat"]}, "prompts", {"prompt": "cat", "answers": ["chat"]}),
        (
            {"prompt": "a", "chosen": "x", "rejected": "y"},
            "comparisons",
            {"prompt": "a", "responses": ["x", "y"], "ranks": [0, 1]},
        ),
    ],
)
def test_layouts(tmp_path, row, kind, expected):
    assert read(write_rows(tmp_path / "rows.jsonl", [row]), kind)[0] == [expected or row]


@pytest.mark.parametrize("replies", [["Yes", "Yeah"], ["Yes", "Yes sir"], ["Yes", ""]])
def test_a_transcript_is_cut_at_its_last_turn(replies):
    start = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Ready?\n\nAssistant: "
    record = parse({"chosen": start + replies[0], "rejected": start + replies[1]})
    assert (record.prompt, record.responses, record.ranks) == (chat("Hi", "Hello", "Ready?"), replies, [0, 1])


def test_oasst_messages_become_whole_rankings(tmp_path):
    def message(name, parent, rank=None, **more):
        role = "prompter" if name.startswith("q") else "assistant"
        return {"message_id": name, "parent_id": parent, "role": role, "text": name, "rank": rank, "lang": "en"} | more

    rows = [message("a1", "q1", 1), message("q1", None), message("a2", "q1", 0), message("a3", "q1", 2, deleted=True)]
    rows += [message("q2", "a2"), message("a4", "q2", 0), message("a5", "q2", 1), message("a6", "q2")]
    rows += [message("q3", None, lang="de"), message("a7", "q3", 0, lang="de"), message("a8", "q3", 1, lang="de")]
    assert read(write_rows(tmp_path / "rows.jsonl", rows) + "?lang=en", "comparisons")[0] == [
        {"prompt": chat("q1"), "responses": ["a1", "a2"], "ranks": [1, 0]},
        {"prompt": chat("q1", "a2", "q2"), "responses": ["a4", "a5"], "ranks": [0, 1]},
    ]


def test_dropped_rows_are_counted_with_their_line_and_reason(tmp_path):
    rows = [{"messages": chat("a", "b")}, {"messages": [{"role": "robot", "content": "x"}]}, DOLLY | {"response": " "}]
    _, tally = read(write_rows(tmp_path / "rows.jsonl", rows), "demonstrations")
    assert tally.counts() == {"read": 3, "kept": 1, "dropped": 2}
    assert f"1 with unknown role 'robot', which --roles can name ({tmp_path / 'rows.jsonl'}, line 2)" in str(tally)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a", ', "not valid JSON"),
        ("[1, 2]", "should be an object"),
        ('{"topic": "a"}', "no known layout has the fields topic"),
        ('{"prompt": "a", "responses": ["x", "y"], "ranks": [0]}', "2 responses but 1 ranks"),
        ('{"prompt": "a", "responses": "x", "ranks": [0]}', "responses"),
        ('{"messages": [{"role": "user"}]}', "content is required"),
        ('{"prompt": "a", "checks": [{"kind": "rhymes"}]}', "unknown check 'rhymes'"),
        ('{"prompt": "\\ud83d"}', "surrogate"),
        ("[" * 100_000, "nested"),
    ],
    ids=range(9),
)
def test_a_malformed_row_is_an_error_that_names_its_line(tmp_path, line, cause):
    path = tmp_path / "rows.jsonl"
    path.write_text(f'{{"prompt": "fine"}}\n\n{line}\n')
    with pytest.raises(UserError, match=f"line 3: .*{cause}"):
        read(path, "prompts")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.jsonl", ("\ufeff" + '{"prompt": "café"}\r\n\r\n{"prompt": "007"}').encode()),
        ("array.json", json.dumps([{"prompt": "café"}, {"prompt": "007"}], indent=2).encode()),
        ("lines.json", b'{"prompt": "caf\\u00e9"}\n{"prompt": "007"}\n'),
    ],
)
def test_json_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read(tmp_path / name, "prompts")[0] == [{"prompt": "café"}, {"prompt": "007"}]


def test_a_hub_id_and_its_options_go_to_datasets(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    (tmp_path / "helpful").mkdir()
    write_rows(tmp_path / "helpful" / "test.jsonl", [DOLLY])
    real = datasets.load_dataset
    hub = {"someone/some-set": str(tmp_path)}
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, **options: real(hub[name], cache_dir=tmp_path / ".cache", **options)
    )
    assert read("someone/some-set?data_dir=helpful&split=test", "prompts")[0] == [{"prompt": "Who?\n\nAnn did."}]


def test_rows_keep_the_digest_that_stored_checkpoints_know_them_by():
    items = [[Group([1, 2], [[3, 400]], {0, 1})], (Group([1], [[2], [3]]), [1, 0]), Prompt(prompt="é")]
    assert Store.write((["a"], 0, item) for item in items).digest.startswith("9d4ce99f8d2b5a3a")  # as in 0.5.0


def test_a_limit_draws_on_every_source(tmp_path):
    files = [write_rows(tmp_path / name, [{"prompt": f"{name}{row}"} for row in range(5)]) for name in "ab"]
    assert [row["prompt"] for row in read(files, "prompts", limit=3)[0]] == ["a0", "b0", "a1"]


@given(st.lists(st.integers(0, 30), min_size=1), st.floats(0.01, 0.99), st.randoms())
def test_a_split_keeps_prompts_whole_and_ignores_order(prompts, fraction, random):
    def split(prompts):
        return [sorted(side) for side in Store.write(([str(prompt)], 0, prompt) for prompt in prompts).split(fraction)]

    training, held_out = split(prompts)
    assert sorted(training + held_out) == sorted(prompts)
    assert training and not set(training) & set(held_out)
    assert bool(held_out) == (len(set(prompts)) > 1)
    assert split(random.sample(prompts, len(prompts))) == [training, held_out]


def test_later_turns_of_a_conversation_split_with_its_first():
    assert parse({"prompt": chat("Why  not", "a", "b")}).split_key() == parse({"prompt": "why not"}).split_key()


@pytest.mark.parametrize(
    ("check", "passes", "fails"),
    [
        (Check("lowercase"), "it is paris.", "it is Paris."),
        (Check("uppercase"), "PARIS!", "PARIs"),
        (Check("no_commas"), "a and b", "a, b"),
        (Check("quotes"), '"a"', '"a" b'),
        (Check("max_words", 2), "- a b", "a b c"),
        (Check("min_words", 3), "a b c", "a b -"),
        (Check("bullets", 2), "- a\n- b", "- a\n- a"),
        (Check("bullets", 2), "Two:\n* a\n* b", "- a\n- b\n- c"),
        (Check("starts_with", "Well"), "Well, yes", "Wells run dry"),
        (Check("ends_with", "Done."), "Yes. Done.", "Done. Yes."),
        (Check("includes", "surely"), "Surely not", "leisurely"),
    ],
)
def test_checks(check, passes, fails):
    assert [check.passes(reply) for reply in (passes, fails, "", '""')] == [True, False, False, False]


def test_an_answer_counts_as_whole_words_in_any_case():
    assert holds_answer("It is NEW YORK.", ["new york"])
    assert not holds_answer("It is often 100.", ["ten", "10"])


def test_reading_a_local_file_tells_nobody(tmp_path, monkeypatch):
    import datasets
    import datasets.load

    datasets.Dataset.from_list([{"prompt": "say red"}]).to_parquet(tmp_path / "rows.parquet")
    sessions = []
    monkeypatch.setattr(datasets.load, "get_session", lambda: sessions.append(1))
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    assert len(load(DataSettings(data=tmp_path / "rows.parquet"), "prompts")[0]) == 1
    assert not sessions
