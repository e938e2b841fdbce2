import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import CHATML, chat, make_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tercet.data.records import Prompt, Unusable
from tercet.engine.renderer import BREAK, Renderer
from tercet.prompting.tasks import Task
from tercet.prompting.templates import Template

# Like Qwen3's, it opens the latest reply with a block that it leaves out of earlier ones.
REWRITING = CHATML.replace(
    "m['content']", "('<think>' if loop.last and m['role'] == 'assistant' else '') + m['content']"
)
SPACED = (
    "{% for m in messages %}{{ ('A: ' + m['content'] + eos_token) "
    "if m['role'] == 'assistant' else m['content'] + '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}A: {% endif %}"
)
RENDERERS = {
    name: Renderer(make_tokenizer(template), 512)
    for name, template in {"plain": None, "chatml": CHATML, "rewriting": REWRITING, "spaced": SPACED}.items()
}
texts = st.lists(st.sampled_from(["<eos>", "<|im_end|>", "<bos>", " ", "\n", "yes", "{{ x }}"]) | st.text(max_size=4))
texts = texts.map("".join).filter(lambda text: BREAK not in text)


def labels(groups):
    return [group.replies[0][place] for group in groups for place in group.trained(group.replies[0])]


@pytest.mark.parametrize("template", [None, "{{ bos_token }}" + CHATML])
def test_one_bos_and_the_same_prompt_in_every_stage_and_the_chat(template):
    renderer = Renderer(make_tokenizer(template, adds_bos=True), 512)
    ids = renderer.ids_of(Prompt(prompt="say red"))
    assert (ids[0], ids.count(1)) == (1, 1)
    assert renderer.demonstration(chat("say red", "red"))[0].prompt == ids
    assert renderer.exchange(chat("say red"), ["red"]).prompt == ids
    assert Template(Task("", [], is_chat=True)).render("say red", renderer) == ids
    assert renderer.text_ids("say").count(1) == 1


def test_no_token_spans_the_prompt_and_the_reply():
    renderer = RENDERERS["spaced"]
    prompt = renderer.prompt_ids(chat("say"))
    assert renderer.tokenizer.encode("say\nA: yes")[: len(prompt)] != prompt  # together, " yes" is one token
    [group] = renderer.demonstration(chat("say", "yes"))
    assert group.prompt == prompt
    assert renderer.tokenizer.decode(labels([group])) == "yes<eos>"


@pytest.mark.parametrize(
    ("name", "expected", "sequences"),
    [
        ("plain", " red<eos> blue<eos>", 1),
        ("chatml", "red<|im_end|>blue<|im_end|>", 1),
        ("rewriting", "<think>red<|im_end|><think>blue<|im_end|>", 2),
    ],
)
def test_labels_cover_both_replies_and_their_end_tokens_and_no_user_text(name, expected, sequences):
    renderer = RENDERERS[name]
    groups = renderer.demonstration(chat("one", "red", "two", "blue"))
    assert renderer.tokenizer.decode(labels(groups)) == expected
    assert len(groups) == sequences
    second_prompt = renderer.prompt_ids(chat("one", "red", "two"))
    assert (groups[-1].prompt + groups[-1].replies[0])[: len(second_prompt)] == second_prompt


@pytest.mark.parametrize("name", RENDERERS)
@given(asked=texts, answered=texts)
def test_text_stays_text_and_comes_back_whole(name, asked, answered):
    renderer = RENDERERS[name]

    def controls(group):
        return [token for token in group.prompt + group.replies[0] if token in renderer.control_ids]

    [group] = renderer.demonstration(chat(asked, answered))
    assert controls(group) == controls(renderer.demonstration(chat("a", "b"))[0])
    assert asked in renderer.tokenizer.decode(group.prompt)
    assert renderer.decode(group.replies[0]) == answered
    assert not renderer.control_ids.intersection(renderer.text_ids(asked))


@pytest.mark.parametrize("name", ["plain", "chatml"])
def test_a_reward_model_reads_what_the_chat_template_gives(name):
    renderer = RENDERERS[name]
    group = renderer.exchange(chat("one", "red", "two"), ["blue"])
    expected = renderer.tokenizer.apply_chat_template(chat("one", "red", "two", "blue"))["input_ids"]
    assert group.prompt + group.replies[0] == expected


def test_a_sentencepiece_style_tokenizer_adds_no_space_inside_a_conversation():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    corpus = ["User: say </ s> it\nAssistant: yes"]
    backend.train_from_iterator(corpus, trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False))
    renderer = Renderer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>"), 512)
    [group] = renderer.demonstration(chat("say </s> it", "yes"))
    assert renderer.tokenizer.decode(group.prompt + group.replies[0]) == "User: say </s> it\nAssistant: yes</s>"
    assert renderer.decode(group.replies[0]) == "yes"


def test_turns_that_the_template_refuses_are_unusable_with_its_reason():
    strict = "{% if messages[0]['role'] == 'system' %}{{ raise_exception('no system turn') }}{% endif %}" + CHATML
    with pytest.raises(Unusable, match="no system turn"):
        Renderer(make_tokenizer(strict), 512).prompt_ids([{"role": "system", "content": "x"}, *chat("a")])
