"""The fast path gives what plain transformers gives. These run on the GPU where there is one."""

from random import Random

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny import PACKED, PLAIN, close, disturb, make_model, plain_log_probs, plain_model
from torch.nn.functional import scaled_dot_product_attention

from tercet.engine import adapters, attention, decoding, models, networks, saving
from tercet.engine.attention import PackedAttention
from tercet.engine.packing import Group, micro_batches, pack
from tercet.engine.sampler import Request, Sampler


def random_group(prompt, replies, seed):
    random = Random(seed)
    first, *rest = ([random.randrange(4, 300) for _ in range(length)] for length in (prompt, *replies))
    return Group(first, rest)


# Short groups that share a call, a lone sequence, and a group long enough to be split by reply.
GROUPS = [random_group(2, [3, 1, 8], 0), random_group(9, [4], 1), random_group(60, [110, 2, 90], 2)]
GROUPS += [random_group(1, [2, 2], 3), Group([5, 6, 7], [[8, 9], [10], [8, 9]]), Group([5, 6, 11], [[12, 13]])]


@pytest.fixture(scope="module", params=[*PACKED, *PLAIN])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def folder(kind, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp(kind), kind)


def load(folder, lora_rank=None, loader=models.load_policy, precision="fp32"):
    network = loader(folder, models.load_renderer(folder), precision, lora_rank)
    if lora_rank is not None:
        adapters.make_trainable(network, lora_rank)
    return network


def same_gradients(fast, plain):
    expected = {name: weight.grad for name, weight in plain.named_parameters() if weight.requires_grad}
    actual = {name: weight.grad for name, weight in fast.named_parameters() if weight.requires_grad}
    assert actual.keys() == expected.keys()
    for name, gradient in expected.items():
        scale = max(1.0, float(gradient.abs().max()))
        close(actual[name] / scale, gradient / scale)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_only_models_that_can_be_packed_are(kind, folder, precision):
    assert load(folder, precision=precision).packs == (kind in PACKED)


def test_log_probs_and_gradients_of_all_weights(folder):
    policy, plain = load(folder, 0), plain_model(folder)
    fast, expected = policy(GROUPS, 0.7).log_probs, plain_log_probs(plain, GROUPS, 0.7)
    close(fast, expected)
    fast.mean().backward()
    expected.mean().backward()
    same_gradients(policy.model, plain)


def test_adapter_log_probs_and_gradients_equal_pefts(folder, tmp_path):
    import peft

    policy = load(folder, 4)
    disturb(policy)
    saving.save(policy, folder, tmp_path)
    plain = peft.PeftModel.from_pretrained(plain_model(folder), tmp_path / "adapter", is_trainable=True).eval()
    fast, expected = policy(GROUPS).log_probs, plain_log_probs(plain, GROUPS)
    close(fast, expected)
    close(fast, plain_log_probs(plain_model(tmp_path), GROUPS))  # the merged folder, loaded alone
    fast.mean().backward()
    expected.mean().backward()
    same_gradients(policy.adapter, plain)


@pytest.mark.parametrize("tied", [False, True])
def test_new_tokens_get_the_plain_gradient_from_the_head_too(tmp_path, tied):
    folder = make_model(tmp_path, tie_word_embeddings=tied)
    policy = models.load_policy(folder, models.load_renderer(folder), "fp32", 4)
    adapters.make_trainable(policy, 4, new_tokens=[8, 9])
    disturb(policy)
    trained = [weight for weight in policy.parameters() if weight.requires_grad]
    fast = torch.autograd.grad(policy(GROUPS).log_probs.mean(), trained)
    policy.model.config._attn_implementation = "eager"
    for gradients in zip(fast, torch.autograd.grad(plain_log_probs(policy.model, GROUPS).mean(), trained), strict=True):
        close(*gradients)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_scores_survive_saving_and_equal_the_plain_classifier(folder, tmp_path, lora_rank):
    scorer = load(folder, lora_rank, models.load_scorer)
    disturb(scorer)
    saving.save(scorer, folder, tmp_path)
    plain = plain_model(tmp_path, models._classifier_class(transformers.AutoConfig.from_pretrained(tmp_path)))
    fast = scorer(GROUPS)
    rows = [ids for _, _, ids in scorer.sequences(GROUPS)]
    if plain.config.model_type == "mamba":  # transformers has no classifier for it
        expected = torch.cat([plain.score(plain.base_model(ids)[0][0, -1]) for ids in rows])
    else:
        expected = torch.cat([plain(ids).logits[0] for ids in rows])
    close(fast, expected)
    close(load(str(tmp_path), loader=models.load_scorer)(GROUPS), fast)
    sequences = scorer.sequences(GROUPS)
    before_each_token = [plain.base_model(ids)[0][0, len(group.prompt) - 1 : -1] for group, _, ids in sequences]
    close(scorer.values(GROUPS), plain.score(torch.cat(before_each_token))[:, 0])
    if lora_rank == 0:
        fast.mean().backward()
        expected.mean().backward()
        same_gradients(scorer.model, plain)


@pytest.mark.parametrize("merged", [False, True])
def test_greedy_replies_equal_generate(folder, tmp_path, monkeypatch, merged):
    monkeypatch.setattr(decoding, "MANY_KEYS", 150)  # both ways to attend
    policy = load(folder, 4)
    disturb(policy)
    saving.save(policy, folder, tmp_path)
    plain = plain_model(tmp_path)
    prompts = [group.prompt for group in GROUPS] + [GROUPS[1].prompt]
    requests = [Request(prompt, limit, 0) for prompt, limit in zip(prompts, [40, 3, 12, 1, 7, 5, 9], strict=True)]
    with policy.frozen() if merged else torch.no_grad():
        sampler = Sampler(policy)
        sampler.slots = 3  # so that slots are freed, moved and filled again
        finished = list(sampler.complete(requests))
    assert finished == requests
    for request in requests:
        ids = torch.tensor([request.prompt], device=plain.device)
        expected = plain.generate(ids, max_new_tokens=request.max_new_tokens, do_sample=False)
        assert request.tokens == expected[0, len(request.prompt) :].tolist()


def test_bf16_stays_near_fp32(folder):
    results = []
    for precision in ("fp32", "bf16"):
        torch.manual_seed(0)
        policy = load(folder, 4, precision=precision)
        disturb(policy, 0.02)
        log_probs = policy(GROUPS).log_probs
        log_probs.mean().backward()
        gradient = torch.cat([weight.grad.flatten() for weight in policy.parameters() if weight.requires_grad])
        results.append((log_probs.detach(), gradient))
    (exact, exact_gradient), (rounded, rounded_gradient) = results
    assert (exact - rounded).abs().mean() < 0.05
    assert torch.cosine_similarity(exact_gradient, rounded_gradient, dim=0) > 0.98


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("windowed"), "gemma3_text")
    return load(folder), plain_model(folder)


lengths = st.sampled_from([1, 2, 5, 6, 30, 130])
shapes = st.lists(st.tuples(lengths, st.lists(lengths, min_size=1, max_size=3)), min_size=1, max_size=4)


@given(shapes)
def test_any_packing_equals_each_sequence_alone(windowed, shapes):
    policy, plain = windowed
    groups = [random_group(prompt, replies, seed) for seed, (prompt, replies) in enumerate(shapes)]
    with torch.no_grad():
        close(policy(groups).log_probs, plain_log_probs(plain, groups))


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("kept", [0, 2**18])
def test_attention_by_multiplies_equals_the_kernel(monkeypatch, window, kept):
    """It serves bf16 only. Its slices are checked in fp32, where a wrong index cannot hide in the rounding."""
    monkeypatch.setattr(attention, "KEPT_SCORES", kept)
    monkeypatch.setattr(attention, "SLICE", 16)
    torch.manual_seed(0)
    packed = PackedAttention(pack(GROUPS)[0], torch.device("cpu"))
    for block in packed._blocks:
        if (mask := packed._mask(block, window, torch.float32)) is not None:
            shapes = [(4, block.queries), (2, len(block.keys)), (2, len(block.keys))]
            inputs = [torch.randn(1, *shape, 8, requires_grad=True) for shape in shapes]
            fast = attention._in_slices(*inputs, attention._slices(mask), 0.3)
            expected = scaled_dot_product_attention(*inputs, mask, scale=0.3, enable_gqa=True)
            close(fast, expected)
            for gradients in zip(
                *(torch.autograd.grad(x.square().sum(), inputs) for x in (fast, expected)), strict=True
            ):
                close(*gradients)


@pytest.mark.parametrize("window", [None, 5])
def test_the_layout_for_the_gpu_kernel_equals_the_blocks(monkeypatch, window):
    """With a stand-in for the kernel, so this checks the indices on any machine, and not the kernel."""

    def kernel(query, key, value, asks, sees, most_asked, most_seen, scale, window_size):
        assert (most_asked, most_seen) == (asks.diff().max(), sees.diff().max())
        results = []
        for q, k, v in zip(
            query.split(asks.diff().tolist()), *(x.split(sees.diff().tolist()) for x in (key, value)), strict=True
        ):
            visible = torch.ones(len(q), len(k)).tril(len(k) - len(q))
            visible = visible.triu(len(k) - len(q) - window_size[0]) if window_size[0] >= 0 else visible
            heads_first = (x.transpose(0, 1) for x in (q, k, v))
            results.append(scaled_dot_product_attention(*heads_first, visible.bool(), scale=scale).transpose(0, 1))
        return torch.cat(results)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernel)
    row, _ = pack(GROUPS)
    packed = PackedAttention(row, torch.device("cpu"))
    torch.manual_seed(0)
    inputs = [*(torch.randn(1, heads, len(row.ids), 8) for heads in (4, 2, 2)), 0.3, window]
    close(packed._flash(*inputs), packed(0, *inputs))


def test_a_shared_beginning_is_computed_once_and_nothing_is_padded():
    row, _ = pack([Group([1, 2, 3], [[4], [5, 6], [4], [5, 7]]), Group([8], [[9]]), Group([1, 2, 10], [[11]])])
    assert row.ids == [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]
    assert row.positions == [0, 1, 2, 3, 3, 4, 4, 0, 1, 2, 3]


# Few distinct runs of tokens, so that sequences share beginnings of every length.
overlapping = st.lists(st.sampled_from([[5], [6], [7, 8, 9], [10] * 40]), min_size=1, max_size=4).map(
    lambda runs: [token for run in runs for token in run]
)


@given(st.lists(st.builds(Group, overlapping, st.lists(overlapping, min_size=1, max_size=3)), min_size=1, max_size=4))
def test_sequences_that_share_beginnings_equal_each_alone(windowed, groups):
    policy, plain = windowed
    with torch.no_grad():
        close(policy(groups).log_probs, plain_log_probs(plain, groups))


@given(st.lists(st.lists(overlapping, min_size=1, max_size=4), min_size=2, max_size=3))
def test_remembered_beginnings_give_the_plain_logits(windowed, rounds):
    policy, plain = windowed
    decoder = Sampler(policy).decoder
    with torch.inference_mode():
        for prompts in rounds:
            first, second = decoder.start(prompts), decoder.advance([5] * len(prompts))
            for slot, prompt in enumerate(prompts):
                expected = plain(torch.tensor([[*prompt, 5]], device=plain.device)).logits[0, -2:]
                close(torch.stack([first[slot], second[slot]]), expected)
                decoder.remember(slot)
            decoder.keep([])


@given(st.lists(st.integers(1, 50)), st.integers(1, 80))
def test_micro_batches_keep_every_item_and_the_budget(sizes, budget):
    batches = list(micro_batches(sizes, int, budget))
    assert [size for batch in batches for size in batch] == sizes
    assert all(sum(batch) <= budget or len(batch) == 1 for batch in batches)


def test_a_frozen_head_runs_once_whatever_weighs_each_token(base):
    policy, rows = load(base, 4), []
    disturb(policy)
    trained = [weight for weight in policy.parameters() if weight.requires_grad]
    policy.model.lm_head.register_forward_hook(lambda _, inputs, logits: rows.append(len(logits)))
    log_probs = policy(GROUPS, 0.7).log_probs
    weights = torch.randn_like(log_probs) / len(log_probs)
    fast = torch.autograd.grad(log_probs @ weights, trained)
    assert sum(rows) == len(log_probs)
    policy.model.config._attn_implementation = "eager"
    plain = torch.autograd.grad(plain_log_probs(policy.model, GROUPS, 0.7) @ weights, trained)
    for gradients in zip(fast, plain, strict=True):
        close(*gradients)


def test_the_head_runs_on_reply_tokens_only_and_in_chunks(base, monkeypatch):
    monkeypatch.setattr(networks, "CPU_CHUNK_LOGITS", 1)
    monkeypatch.setattr(networks, "GPU_CHUNK_LOGITS", 1)
    policy, plain, rows = load(base, 0), plain_model(base), []
    policy.model.lm_head.register_forward_hook(lambda _, inputs, logits: rows.append(len(logits)))
    log_probs = policy(GROUPS).log_probs
    assert sum(rows) == sum(len(reply) for group in GROUPS for reply in group.replies)
    assert max(rows) <= 64
    log_probs.mean().backward()
    plain_log_probs(plain, GROUPS).mean().backward()
    same_gradients(policy.model, plain)


def test_logits_far_from_zero_survive_bf16(tmp_path):
    """As GPT-2's: all embeddings share an offset, which changes no probability."""
    folder = make_model(tmp_path, "gpt2")
    plain = plain_model(folder)
    with torch.no_grad():
        plain.transformer.ln_f.bias[0] = 200
        plain.transformer.wte.weight[:, 0] = -1 + plain.transformer.wte.weight[:, 0] / 100
    plain.save_pretrained(folder)
    groups = [Group([5, 6], [list(range(10, 60))])]
    for lora_rank in (None, 4):
        policy = models.load_policy(folder, models.load_renderer(folder), "bf16", lora_rank)
        assert (policy.infer(groups).log_probs - plain_log_probs(plain, groups)).abs().mean() < 0.05
