"""The starter set's promises, and the scripted labeller."""

import pytest

from tercet.data import starter
from tercet.data.checks import RULES, Check, holds_answer
from tercet.data.records import Prompt
from tercet.engine.replies import Reply
from tercet.evaluation.following import judge
from tercet.evaluation.intervals import paired_difference, wilson
from tercet.reward_model.labeller import rank

DEMONSTRATIONS = starter.rows("starter", "demonstrations")
TRAINING, HELD_OUT, REWORDED, NEW = ([Prompt(**row) for row in starter.rows(name, "prompts")] for name in starter.NAMES)


def test_sizes():
    assert len({str(row["messages"]) for row in DEMONSTRATIONS}) >= 800
    assert sum(len(row["messages"]) > 3 for row in DEMONSTRATIONS) >= 20
    assert len({prompt.split_group for prompt in HELD_OUT}) >= 400


def test_no_held_out_question_is_trained_on():
    trained = [prompt.prompt for prompt in TRAINING]
    trained += [turn["content"] for row in DEMONSTRATIONS for turn in row["messages"]]
    everything = "\n".join(trained).casefold()
    assert [prompt.split_group for prompt in HELD_OUT if prompt.split_group.casefold() in everything] == []


def test_no_prompt_gives_its_answer_away_and_each_can_be_satisfied():
    for prompt in TRAINING + HELD_OUT:
        assert not holds_answer(prompt.prompt, prompt.answers), prompt
        judged = judge(prompt, Reply(prompt.candidates[0], 1, stopped=True))
        assert judged["followed"] and judged["correct"], prompt
        assert not prompt.checks[0].passes(prompt.candidates[1]), prompt


def test_sft_sees_every_wording_of_every_constraint():
    asked = "\n".join(row["messages"][0]["content"] for row in DEMONSTRATIONS)
    wordings = starter.constraints.WORDINGS
    assert wordings.keys() == RULES.keys() - {"excludes"} == {prompt.checks[0].kind for prompt in HELD_OUT}
    for wording in (wording for several in wordings.values() for wording in several):
        assert max(wording.split("{}"), key=len) in asked


def test_the_new_wordings_and_constraint_are_new():
    trained = "\n".join([*(prompt.prompt for prompt in TRAINING), *map(str, DEMONSTRATIONS)])
    for wording in (wording for several in starter.constraints.NEW_WORDINGS.values() for wording in several):
        assert max(wording.split("{}"), key=len) not in trained
    usual = {prompt.split_group: prompt for prompt in HELD_OUT}
    for prompt in REWORDED:
        assert prompt.checks == usual[prompt.split_group].checks and prompt.prompt != usual[prompt.split_group].prompt
    assert {prompt.checks[0].kind for prompt in NEW} == {"excludes"}
    assert min(len(REWORDED), len(NEW)) > 300
    assert not any(holds_answer(prompt.prompt, prompt.answers) for prompt in REWORDED + NEW)


def test_the_labeller_puts_empty_echoing_and_cut_off_replies_last():
    prompt = Prompt(prompt="Capital of France? Use lowercase.", checks=[Check("lowercase")], answers=["Paris"])
    best, wrong, loud, both = (rank(prompt, Reply(text, 1, True)) for text in ("paris", "rome", "Paris", "Rome"))
    assert best < wrong == loud < both
    assert rank(prompt, Reply('"paris"', 1, True)) > best  # nobody asked for quotes
    for reply in (Reply("", 1, True), Reply("capital of france?", 1, True), Reply("paris is", 1, False)):
        assert rank(prompt, reply) > both


def test_a_reply_that_does_not_stop_has_not_followed():
    prompt = Prompt(prompt="?", checks=[Check("lowercase")], answers=["a"])
    judged = judge(prompt, Reply("a b", 2, stopped=False))
    assert (judged["followed"], judged["correct"]) == (False, True)


def test_intervals():
    assert wilson(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson(1.0, 5)[0] < 0.6
    assert paired_difference([0, 0], [1, 1])["low"] < 0  # two wins prove nothing
    gain = paired_difference([0] * 100, [1] * 30 + [0] * 70)
    assert (gain["change"], gain["low"], gain["high"]) == pytest.approx((0.3, 0.21, 0.39), abs=0.01)
