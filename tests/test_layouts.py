import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import call, chat, read, refusal, write_rows

from tercet.data.layouts import parse
from tercet.data.loading import load
from tercet.engine.models import load_renderer
from tercet.messages import UserError
from tercet.reward_model.judgements import load_judgements
from tercet.settings import DataSettings
from tercet.sft.training import prepare

SYSTEM = [{"role": "system", "content": "s"}]
PAIR = {"prompt": chat("q"), "responses": ["good", "bad"], "ranks": [0, 1]}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}
TEXTS = st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip)


def said(*turns):
    return [{"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(turns)]


def reply(text):
    return chat("", text)[1:]


@pytest.fixture
def rows(tmp_path):
    return lambda *rows: write_rows(tmp_path / "rows.jsonl", rows)


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"instruction": "q", "input": "i", "output": "a", "history": [["x", "y"]]}, chat("x", "y", "q\n\ni", "a")),
        ({"conversations": said("q", "a"), "system": "s"}, SYSTEM + chat("q", "a")),
        ({"prompt": "q", "completion": "a"}, chat("q", "a")),
        ({"prompt": chat("q"), "completion": reply("a")}, chat("q", "a")),
        ({"Question": "q", "ANSWER ": 7, "link": "l"}, chat("q", "7")),
        ({"Frage": "q", "Antwort": "a"}, chat("q", "a")),
        ({"messages": [{"role": "User", "content": [{"type": "text", "text": "q"}]}, *reply("a")]}, chat("q", "a")),
        ({"messages": json.dumps(chat("q", "a"))}, chat("q", "a")),
        ({"messages": chat("q") + chat("r", "a") + reply("b")}, chat("q\n\nr", "a\n\nb")),
        ({"messages": [*chat("q", "a", "r"), CALL, {"role": "tool", "content": "1"}, *reply("b")]}, chat("q", "a")),
    ],
)
def test_demonstrations(rows, row, messages):
    assert read(rows(row), "demonstrations")[0] == [{"messages": messages}]


@pytest.mark.parametrize(
    ("row", "changes"),
    [
        ({"prompt": chat("q"), "chosen": reply("good"), "rejected": reply("bad")}, {}),
        ({"chosen": chat("q", "good"), "rejected": chat("q", "bad")}, {}),
        ({"prompt": "q", "chosen": chat("q", "good"), "rejected": chat("q", "bad"), "messages": chat("q", "good")}, {}),
        ({"conversations": said("q"), "chosen": said("", "good")[1], "rejected": said("", "bad")[1]}, {}),
        ({"prompt": "\n\nHuman: q\n\nAssistant:", "chosen": " good", "rejected": " bad"}, {}),
        ({"system": "s", "question": "q", "chosen": "good", "rejected": "bad"}, {"prompt": SYSTEM + chat("q")}),
        ({"instruction": "q", "input": "", "output": ["good", "bad"]}, {"prompt": "q"}),
        ({"chosen": "It is great", "rejected": "It is grim"}, {"prompt": "It is", "responses": ["great", "grim"]}),
        (
            {
                "prompt": "\n\nHuman: q\n\nAssistant: ",
                "answers": [{"answer": "good", "rank": 1.0}, {"answer": "bad", "rank": 2.0}],
            },
            {},
        ),
        (
            {
                "instruction": "q",
                "completions": [{"response": "good", "overall_score": 10}, {"response": "bad", "overall_score": "9"}],
            },
            {"prompt": "q"},
        ),
        ({"prompt": chat("q"), "responses": ["good", "bad"], "scores": [0.5, -2]}, {}),
    ],
)
def test_comparisons_put_the_best_first(rows, row, changes):
    assert read(rows(row), "judgements")[0] == [PAIR | changes]


@pytest.mark.parametrize(("column", "values"), [("helpfulness", [1, 4, 1, 2]), ("rank", [3, 1, 3, 2])])
def test_scored_rows_of_one_prompt_are_one_ranking_wherever_they_lie(rows, column, values):
    asked = "q\n<extra_id_1>Assistant\na\n<extra_id_1>User\nr"
    scored = [{"prompt": asked, "response": text, column: value} for text, value in zip("abcd", values, strict=True)]
    scored[3]["prompt"] = asked.replace("q", " q ")
    records, tally = read(rows(*scored[:2], scored[0] | {"prompt": "alone"}, *scored[2:]), "judgements")
    assert records == [{"prompt": chat("q", "a", "r"), "responses": [*"abcd"], "ranks": [2, 0, 2, 1]}]
    assert (tally.counts(), tally.refusal(0)) == ({"read": 5, "kept": 4, "dropped": 1}, None)


def test_an_oasst_tree_gives_its_rankings_and_accounts_for_its_messages(rows):
    def message(name, *replies, **more):
        role = "prompter" if name[0] == "q" else "assistant"
        return {"message_id": name, "role": role, "text": name, "replies": replies} | more

    later = message("q2", message("c", rank=0), message("d", rank=1), message("e", rank=2, deleted=True))
    tree = message("q", message("a", later, rank=1), message("b", rank=0))
    records, tally = read(rows({"message_tree_id": "t", "prompt": tree}), "judgements")
    assert [(row["prompt"], row["ranks"]) for row in records] == [(chat("q"), [1, 0]), (chat("q", "a", "q2"), [0, 1])]
    assert tally.counts() == {"read": 7, "kept": 6, "dropped": 1}


def test_a_thumbs_log_keeps_its_thumbs_and_leaves_out_the_unrated(rows):
    log = [{"question": "q", "answer": "a", "feedback": thumb} for thumb in ("Thumbs_Up", "down", "👍", -1, None, "")]
    records, tally = read(rows(*log), "judgements")
    assert [record["label"] for record in records] == [True, False, True, False]
    assert (tally.dropped, tally.refusal(0)) == ({"no ranks or thumb": 2}, None)
    assert [len(read(rows(*log), kind)[0]) for kind in ("demonstrations", "prompts")] == [2, 6]


@pytest.mark.parametrize(("values", "cause"), [([1, 4], "add --columns rating=score"), ([1, 0, -1], "both 0 and -1")])
def test_ratings_that_may_not_be_thumbs_are_refused(rows, values, cause):
    with pytest.raises(UserError, match=cause):
        read(rows(*({"prompt": "q", "response": "a", "rating": value} for value in values)), "judgements")


@pytest.mark.parametrize("order", [1, -1])
def test_a_pair_that_has_lost_its_prompt_is_not_given_the_start_of_its_replies(rows, order):
    pair = {"chosen": "It is blue.", "rejected": "It is green."}
    with pytest.raises(UserError, match="line 2: some pairs have a prompt field and some have none"):
        read(rows(*[pair | {"prompt": "The sky?"}, pair][::order]), "judgements")


@pytest.mark.parametrize("order", [1, -1], ids=["oldest first", "newest first"])
@pytest.mark.parametrize("time", ["2025-03-04 10:0{}", "4/3/2025 10:0{}", "{}"])
def test_a_support_export_becomes_conversations(rows, order, time):
    log = [(7, "Agent", "Welcome"), (7, "Customer", "Hi"), (8, "Customer", "q"), (7, "Customer", "Broken")]
    log += [(7, "Note", "private"), (7, "Agent", "Fixed"), (8, "Agent", "a"), (7, "Customer", "Thanks")]
    named = [
        {"Ticket ID": id_, "Who": who, "Body": text, "Created At": time.format(at // 2)}
        for at, (id_, who, text) in enumerate(log)
    ]
    records, tally = read(rows(*named[::order]), "demonstrations", columns="Who=role", roles="note=skip")
    assert records == [{"messages": chat("Hi\n\nBroken", "Fixed")}, {"messages": chat("q", "a")}]
    assert tally.counts() == {"read": 8, "kept": 8, "dropped": 0}


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        ({"id": "1", "body": "a"}, {}, "no known layout"),
        ({"answer": "a", "topic": "q"}, {}, "no known layout"),
        ({"prompt": "q", "answer": "a"}, {"columns": "answr=response"}, "answr, and the data has no such column"),
        ({"prompt": "q"}, {"columns": "prompt=Frage"}, "should be YOUR_NAME=NAME"),
        ({"prompt": None, "chosen": "It is a", "rejected": "It is b"}, {}, "1 with no user text"),
        ({"prompt": "Total", "response": "", "score": 11}, {}, "1 with no response, as in a row of totals"),
        ({"messages": [*chat("q"), CALL]}, {}, "1 with a tool call"),
        (PAIR | {"format_version": 2}, {}, "line 1: .* format version 2, .* upgrade Tercet"),
    ],
)
def test_what_could_be_misread_is_refused(rows, row, options, cause):
    with pytest.raises(UserError, match=cause):
        read(rows(row), "demonstrations", **options)


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=9))
def test_a_higher_score_is_a_better_rank(scores):
    ranks = parse({"prompt": "q", "responses": list(map(str, scores)), "scores": scores}).ranks
    assert min(ranks) == 0
    assert [[a > b for b in scores] for a in scores] == [[a < b for b in ranks] for a in ranks]


FIELDS = "prompt response responses ranks scores chosen rejected messages label score instruction input output role"
FIELDS += " content text conversation_id history answers completions message_id message_tree_id parent_id rank checks"
NAMES = st.sampled_from(FIELDS.split())
LEAVES = (
    st.none() | st.booleans() | st.integers(-1, 2) | st.sampled_from(["", "a", "user", "assistant", "[", "Human: a"])
)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3), max_leaves=6
)


@pytest.mark.parametrize("kind", ["demonstrations", "judgements", "prompts", "texts", "task items"])
@given(st.data())
def test_any_row_is_kept_dropped_or_refused_with_a_message(tmp_path_factory, kind, data):
    from tercet.data.rows import LAYOUTS

    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    for layout in data.draw(st.lists(st.sampled_from(LAYOUTS), min_size=3, max_size=3)):
        row = data.draw(st.fixed_dictionaries(dict.fromkeys((name.rstrip("*") for name in layout.fields), VALUES)))
        try:
            tally = read(write_rows(path, [data.draw(st.dictionaries(NAMES, VALUES, max_size=2)) | row]), kind)[1]
            assert tally.counts()["kept"] >= 1
        except UserError as error:
            assert path.name in str(error)


@pytest.mark.parametrize("opening", ["Hi", "hello there!", "I need help with my order"])
def test_a_split_keeps_a_conversation_whole_but_parts_those_that_only_open_alike(rows, opening):
    count = 40 if "help" in opening else 8
    turns = [(opening, "Yes?", f"question {n}", "a", "more") for n in range(count)]
    store, _ = load(
        DataSettings(data=rows(*({"prompt": chat(*of[:end])} for of in turns for end in (3, 5)))), "prompts"
    )
    training, held_out = ([record.prompt[2]["content"] for record in side] for side in store.split(0.25))
    assert len(held_out) == count / 2
    assert not {*training} & {*held_out}


def test_pairs_of_one_prompt_share_it_and_their_replies(rows, base):
    verdicts = ["ab", "ac", "bc", "ab", "cb"]
    pairs = [{"prompt": "q", "chosen": won, "rejected": lost} for won, lost in verdicts]
    data = rows(*pairs[:2], pairs[0] | {"prompt": "other"}, *pairs[2:])
    store, tally = load_judgements(DataSettings(data=data), load_renderer(base))
    assert (tally.kept, len(store), len(store[0].group.replies)) == (6, 2, 3)
    assert store[0].better == [[0, 2, 1], [0, 0, 1], [0, 1, 0]]


@given(st.lists(TEXTS, min_size=2, max_size=8), st.integers(20, 120))
def test_a_long_conversation_keeps_the_whole_replies_that_fit(base, texts, limit):
    record = parse({"messages": chat("q", "a", *texts)})
    replies = [turn["content"] for turn in record.messages if turn["role"] == "assistant"]
    renderer = load_renderer(base, limit)
    [group] = prepare(record, renderer)
    trained = [group.replies[0][place] for place in group.trained(group.replies[0])]
    assert group.longest <= limit
    assert trained[-1] == renderer.end_id
    assert bool(record.shortened) == (trained.count(renderer.end_id) < len(replies))


def test_training_refuses_when_much_would_be_dropped_and_says_what_to_change(rows, base, tmp_path, capsys):
    data = rows(*[{"prompt": "q", "response": "a"}] * 8, *[{"prompt": "cat " * 40, "response": "a"}] * 2)
    command = ["sft", "--model", base, "--data", data, "--max-length", 30, "--out", tmp_path / "out"]
    message = refusal(capsys, *command)
    assert all(part in message for part in ("20% of the rows", "--max-dropped 0.21", "--max-length", "line 9"))
    assert not (tmp_path / "out").exists()
    call(*command, "--max-dropped", 0.21, "--max-steps", 1, "--max-new-tokens", 2)
    assert json.loads(capsys.readouterr().out)["rows"]["dropped"] == 2


def test_the_check_finds_what_is_wrong_with_rankings(rows, base, tmp_path, capsys):
    pair = {"prompt": "q", "chosen": "long one", "rejected": "no"}
    turned = pair | {"chosen": "no", "rejected": "long one"}
    data = rows(
        pair, pair | {"prompt": "r"}, pair, turned, pair | {"rejected": "long one"}, pair | {"prompt": "cat " * 99}
    )
    against = write_rows(tmp_path / "held_out.jsonl", [{"prompt": " R"}])
    call("data", "check", data, "--model", base, "--against", against, "--max-length", 40, "--json")
    report = json.loads(capsys.readouterr().out)
    lines = {
        name: [int(at[-1]) for at in report[name]["places"]] for name in ("duplicates", "contradictions", "overlap")
    }
    assert lines == {"duplicates": [3], "contradictions": [1, 3, 4], "overlap": [2]}
    assert [report[name] for name in ("as", "read", "kept", "dropped", "longer_wins")] == ["comparisons", 6, 4, 2, 0.75]
    assert [found["places"][0][-1] for found in report["reasons"].values()] == ["5", "6"]
    assert "20% of the rows" in report["refusal"]


def test_the_check_marks_the_trained_tokens(rows, base, capsys):
    call(
        "data",
        "check",
        rows({"conversations": said("q\x1b", "a", "r", "b")}),
        "--as",
        "demonstrations",
        "--model",
        base,
    )
    assert capsys.readouterr().out.endswith("User: q\\x1b\nAssistant:⟦ a<eos>⟧\nUser: r\nAssistant:⟦ b<eos>⟧\n")


@pytest.mark.parametrize("to", ["tercet", "trl"])
def test_converted_records_read_back_the_same(rows, tmp_path, capsys, to):
    data = rows(PAIR, thumb := {"prompt": chat("q"), "response": "a", "label": False})
    call("data", "convert", data, "--as", "comparisons", "--to", to)
    (tmp_path / "converted.jsonl").write_text(capsys.readouterr().out)
    assert read(tmp_path / "converted.jsonl", "judgements")[0] == [PAIR, thumb]
