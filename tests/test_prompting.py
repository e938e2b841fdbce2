"""Templates, examples, patterns and tasks, and a conversation through them."""

import json
from dataclasses import replace

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import CHATML, SIZES, chat, count_fed, make_model, make_other, make_tokenizer, script, write_rows

from tercet.cli import main
from tercet.data.kinds import as_demonstration
from tercet.data.layouts import parse
from tercet.data.records import TaskItem
from tercet.engine.models import load_renderer
from tercet.engine.renderer import Renderer
from tercet.messages import UserError
from tercet.prompting import ask, library
from tercet.prompting.conversation import Conversation, Strategy
from tercet.prompting.examples import choose_examples
from tercet.prompting.patterns import make_pattern
from tercet.prompting.tasks import BUILT_IN, Task, load_task
from tercet.prompting.templates import Template
from tercet.settings import AskSettings, PatternName

FRENCH, CHAT = load_task("translation"), load_task("chat")
BASE, INSTRUCT = Renderer(make_tokenizer(), 512), Renderer(make_tokenizer(CHATML), 512)
PATTERNS = PatternName.__args__


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return make_other(tmp_path_factory.mktemp("embedder"), transformers.AutoModel, "bert", **SIZES)


def task_of(*inputs):
    return Task("Repeat:", [TaskItem(input=text, outputs=[f"{text}!"]) for text in inputs])


def sent(template, message, renderer):
    return renderer.tokenizer.decode(template.render(message, renderer))


def replies(model, *messages, **settings):
    return list(ask(AskSettings(model=model, message=list(messages), precision="fp32", **settings)))


def test_a_base_model_gets_the_completion_form_and_a_chat_model_gets_turns():
    assert sent(Template(FRENCH), "cheese", BASE) == "Translate English to French:\ncheese =>"
    one_shot = Template(FRENCH, FRENCH.examples[:1])
    assert sent(one_shot, "cheese", BASE) == "Translate English to French:\nsea otter => loutre de mer\ncheese =>"
    turns = chat("Translate English to French:\nsea otter", "loutre de mer", "cheese")
    assert one_shot.render("cheese", INSTRUCT) == INSTRUCT.prompt_ids(turns)


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "chat"])
def test_a_built_in_task_has_sixty_distinct_answered_items(name):
    assert len(load_task(name).examples) >= 60


@given(st.lists(st.sampled_from(["a", "A", " a", "b", "c", "d d", "D  d"]), min_size=1), st.integers(0, 3), st.data())
def test_an_item_is_never_its_own_example(embedder, inputs, shots, data):
    task, selection = task_of(*inputs), data.draw(st.sampled_from(["fixed", "random", "similar"]))
    keys = [item.split_key() for item in task.items]
    arguments = (task, inputs, shots, selection, range(len(inputs)), embedder)
    if shots >= len(set(keys)):
        with pytest.raises(UserError, match=f"{shots} shots need {shots} other items"):
            choose_examples(*arguments)
        return
    for key, examples in zip(keys, choose_examples(*arguments), strict=True):
        assert len({example.split_key() for example in examples} - {key}) == len(examples) == shots


def test_random_examples_follow_the_seed_and_more_shots_add_to_them():
    one, five = (choose_examples(FRENCH, ["x", "y", "z"], shots, "random", [1, 1, 2]) for shots in (1, 5))
    assert five[0] == five[1] != five[2]
    assert one == [examples[:1] for examples in five]


def test_the_most_similar_example_stands_next_to_the_input(embedder):
    task = task_of("one two one two", "the cat sat on a mat", "red blue green", "yes sir")
    [examples] = choose_examples(task, ["the cat sat on a red"], 3, "similar", embedder=embedder)
    assert examples[-1].input == "the cat sat on a mat"


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("renderer", [BASE, INSTRUCT])
def test_a_pattern_combines_with_examples(name, renderer):
    pattern = make_pattern(name, "a {cook}", "It is {0} o'clock.", "a {terse} style")
    text = sent(Template(FRENCH, FRENCH.examples[:2], pattern), "{cheese}", renderer)
    assert all(part in text for part in ("loutre de mer", "pain", pattern.wrap("{cheese}"), pattern.system))
    assert text.endswith(pattern.opening)
    assert (text == sent(Template(FRENCH, FRENCH.examples[:2]), "{cheese}", renderer)) == (name == "none")


def test_a_template_that_refuses_a_system_turn_gets_it_in_the_first_message():
    strict = "{% if messages[0]['role'] == 'system' %}{{ raise_exception('no') }}{% endif %}" + CHATML
    renderer = Renderer(make_tokenizer(strict), 512)
    assert Template(CHAT, system="Be brief.").render("hi", renderer) == renderer.prompt_ids(chat("Be brief.\nhi"))


def test_the_oldest_turns_go_and_the_system_prompt_and_last_message_stay(tmp_path):
    renderer = load_renderer(make_model(tmp_path, "gpt2", max_position_embeddings=1024))
    conversation, strategy = Conversation(), Strategy(CHAT, system="Be brief.", max_new_tokens=100)
    for number in range(40):  # over 2,000 tokens
        conversation.add(conversation.next_turn(f"question {number}", strategy, renderer))
        conversation.turns[-1].reply = "cat " * 40
    turn = conversation.next_turn("last", strategy, renderer)
    text = renderer.tokenizer.decode(turn.draft.prompt)
    assert 950 < len(turn.draft.prompt) + turn.draft.request.max_new_tokens <= 1024
    assert text.startswith("System: Be brief.") and text.endswith("User: last\nAssistant:")
    assert [f"question {number}\n" in text for number in range(40)] == [n >= turn.left_out[0] for n in range(40)]
    with pytest.raises(UserError, match="room for 924"):
        conversation.next_turn("cat " * 1000, strategy, renderer)


def test_a_later_turn_feeds_only_what_is_new(instruct, monkeypatch):
    script(monkeypatch, lambda prompt: "the cat sat")
    fed = count_fed(monkeypatch)
    rows = replies(instruct, *["say red"] * 10)
    prefills = [count for count in fed[1:] if count > 1]  # after the trial at loading
    assert len(prefills) == 10 and rows[-1]["prompt_tokens"] > 10 * prefills[0]
    assert max(prefills[1:]) <= prefills[0] + 2  # with the last reply's end


def test_a_base_models_reply_ends_before_the_example_or_turn_that_it_invents(base, monkeypatch):
    script(monkeypatch, lambda prompt: " fromage\nbread => pain" if prompt.endswith("=>") else " a\nb\nUser: more")
    assert replies(base, "cheese", task="translation")[0]["response"] == "fromage"
    assert replies(base, "hi")[0]["response"] == "a\nb"


def test_only_a_chat_sends_earlier_turns(instruct, monkeypatch):
    script(monkeypatch, lambda prompt: "yes")
    assert "first" in replies(instruct, "first", "second")[1]["prompt"]
    assert "first" not in replies(instruct, "first", "second", task="translation")[1]["prompt"]


def test_the_model_asks_its_questions_once(instruct, monkeypatch):
    script(monkeypatch, lambda prompt: " Who?")
    first, second = replies(instruct, "Plan a dinner.", "Two people.", pattern="ask-first")
    assert first["response"].endswith("questions for you:\n1. Who?")
    assert second["prompt"].startswith(first["prompt"] + " Who?") and second["prompt"].count("Do not answer") == 1


@pytest.mark.parametrize("working", [" Two and two.", " Two and two.\nanswer: 5 and so on"])
def test_step_by_step_is_cued_for_its_answer(instruct, monkeypatch, working):
    script(monkeypatch, lambda prompt: " 4" if prompt.endswith("Answer:") else working)
    [row] = replies(instruct, "2 + 2?", pattern="step-by-step")
    assert row["response"] == "Let's think step by step. Two and two.\n\nAnswer: 4"


def test_the_ask_command(base, capsys):
    main(["ask", "--model", base, "--task", "translation", "--shots", "1", "--message", "cheese", "sea otter"])
    first, second = (json.loads(line)["prompt"] for line in capsys.readouterr().out.splitlines())
    assert first == "Translate English to French:\nsea otter => loutre de mer\ncheese =>"
    assert second == "Translate English to French:\nbread => pain\nsea otter =>"


def test_a_task_file_as_people_type_it(tmp_path):
    rows = [
        {"input": " 2 + 2 ", "output": 4},
        {"input": 7, "outputs": "seven"},
        {"input": "2 + 2", "outputs": ["four"]},
    ]
    rows += [{"prompt": "3 + 3", "answers": ["6"]}, {"messages": chat("1 + 1", "2")}]
    task = load_task(write_rows(tmp_path / "sums.jsonl", rows), "Add:")
    expected = [("2 + 2", ["4", "four"]), ("7", ["seven"]), ("3 + 3", ["6"]), ("1 + 1", ["2"])]
    assert (task.instruction, [(item.input, item.outputs) for item in task.items]) == ("Add:", expected)
    with pytest.raises(UserError, match="built-in tasks are"):
        load_task("translaton")


def test_an_instruction_beside_the_input_is_kept_for_training():
    row = {"instruction": "Add:", "input": "1 + 1", "output": "2", "history": [["hi", "yes"]], "system": "Count."}
    assert as_demonstration(parse(row)).messages[1:] == chat("hi", "yes", "Add:\n\n1 + 1", "2")
    row = {"instruction": "Add:", "input": "1 + 1", "outputs": ["2"]}
    assert as_demonstration(parse(row)).messages == chat("Add:\n1 + 1", "2")


def test_typed_items():
    typed = "Input\tOutput\r\n\r\nmouse\tmice\r\n cactus=>cacti | cactuses \n007 => NA"
    expected = [("mouse", ["mice"]), ("cactus", ["cacti", "cactuses"]), ("007", ["NA"])]
    assert [(item.input, item.outputs) for item in library.read_lines(typed)] == expected
    for bad in ("a => b\nmouse, mice", "a => b\nx => y => z", "a => b\n => y"):
        with pytest.raises(UserError, match="Line 2"):
            library.read_lines(bad)


awkward = st.lists(st.sampled_from(["a", "é", " ", "=>", "=", ">", "|", "\t", "\n", '{"', "input", "}"]), min_size=1)
awkward = awkward.map(lambda parts: "".join(parts).strip()).filter(bool)


@given(st.dictionaries(awkward, st.lists(awkward, max_size=3, unique=True), min_size=1))
def test_any_task_survives_the_editor_and_saving(tmp_path_factory, answers):
    items = [TaskItem(input=text, outputs=outputs) for text, outputs in answers.items()]
    assert library.read_lines(library.as_lines(items)) == items
    path = write_rows(tmp_path_factory.mktemp("task") / "mine.jsonl", Task("Do it:", items, "f1").rows())
    task = load_task(path)
    assert (task.instruction, task.items, task.measure) == ("Do it:", items, "f1")


def test_saved_tasks_return_and_replace_nothing_unasked(tmp_path):
    tasks, mine = library.TaskLibrary(tmp_path / "tasks", []), task_of("a", "b")
    tasks.save("My task", mine, overwrite=False)
    for name, cause in [
        ("my TASK", "already saved"),
        ("sentiment", "built-in"),
        ("../up", "name has"),
        ("", "name has"),
    ]:
        with pytest.raises(UserError, match=cause):
            tasks.save(name, task_of("c"), overwrite=False)
    assert library.TaskLibrary(tmp_path / "tasks", []).get("My task").items == mine.items
    tasks.save("my task", replace(mine, instruction="New:"), overwrite=True)
    assert library.TaskLibrary(tmp_path / "tasks", []).get("My task").instruction == "New:"
    with pytest.raises(UserError, match="from the list"):
        tasks.get(str(tmp_path / "tasks" / "My task.jsonl"))
