import subprocess
import sys
from collections import Counter

import pytest
import torch
from tiny import close, make_other, plain_model
from transformers import AutoModelForSeq2SeqLM

from tercet.engine import hardware
from tercet.engine.decoding import SlotDecoder
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.sampler import Request, Sampler, choose


@pytest.fixture(scope="module")
def policy(base):
    return load_policy(base, load_renderer(base), "fp32")


def test_a_reply_depends_on_its_own_seed_and_not_on_the_batch(policy):
    def requests():
        return [Request([5, 6, 7 + seed % 2], 4 + seed, [1.0, 0.5, 0][seed % 3], seed) for seed in range(7)]

    together = [request.tokens for request in Sampler(policy).complete(requests())]
    alone = [next(Sampler(policy).complete([request])).tokens for request in requests()]
    assert together == alone
    assert together[0][:4] != together[6][:4]  # same prompt and temperature, another seed


def test_tokens_are_drawn_at_their_tempered_probability():
    logits = torch.tensor([0.0, 1.0, -torch.inf, 2.0])
    counts = Counter(choose(logits.expand(8000, 4), [Request([], 1, 0.7, seed) for seed in range(8000)]))
    close([counts[token] / 8000 for token in range(4)], (logits / 0.7).softmax(-1), 0.015)
    assert counts[2] == 0


def test_top_p_keeps_the_fewest_likeliest_tokens_that_reach_it():
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log()
    counts = Counter(choose(logits.expand(4000, 4), [Request([], 1, 1.0, seed, top_p=0.7) for seed in range(4000)]))
    assert set(counts) == {1, 3}
    close(counts[1] / 4000, 0.5 / 0.8, 0.02)


def test_an_encoder_decoder_gives_generates_replies(tmp_path):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "initializer_factor": 3.0}
    ids = {"eos_token_id": 0, "pad_token_id": 2, "decoder_start_token_id": 2}
    folder = make_other(tmp_path, AutoModelForSeq2SeqLM, "t5", **sizes, **ids)
    sampler = Sampler(load_policy(folder, load_renderer(folder, may_encode=True), "fp32"))
    sampler.slots, plain = 3, plain_model(folder, AutoModelForSeq2SeqLM)
    requests = [Request(list(range(10 * n, 11 * n)), 9 - n, 0) for n in (5, 1, 7, 2, 4)]
    for request in sampler.complete(requests):
        expected = plain.generate(
            torch.tensor([request.prompt], device=plain.device), max_new_tokens=request.max_new_tokens
        )
        assert request.tokens == expected[0, 1:].tolist()
    assert len({request.tokens[0] for request in requests}) > 1


def test_what_is_remembered_stays_within_its_budget(policy):
    sampler = Sampler(policy)
    sampler.decoder.remembered_tokens = 50
    for token in range(10, 20):
        list(sampler.complete([Request([token] * 20, 2, 0, remember=True)]))
    assert [ids[0] for ids, _ in sampler.decoder.memory] == [17, 18]  # the last one still has its slot


def test_a_shared_prompt_is_fed_once_and_finished_rows_are_dropped(policy):
    fed = []
    hook = policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    sampler = Sampler(policy)
    sampler.decoder = SlotDecoder(policy, remembered_tokens=100)  # a GPU's graphs keep every row
    list(sampler.complete(Request([5, 6, 7, 8, 9], limit, 0) for limit in (2, 4, 3)))
    hook.remove()
    assert fed == [5, 3, 2, 1]


def test_requests_join_and_leave_without_disturbing_the_others(policy):
    expected = next(Sampler(policy).complete([Request([9, 8], 12, seed=1)])).tokens
    sampler, kept = Sampler(policy), Request([9, 8], 12, seed=1)
    cancelled, never_started = Request([4] * 20, 100, 0), Request([4], 100, 0)
    sampler.add(cancelled)
    sampler.step()
    sampler.add(kept)
    sampler.add(never_started)
    sampler.cancel(never_started)
    sampler.step()
    sampler.step()
    sampler.cancel(cancelled)
    while sampler.step():
        pass
    assert (kept.tokens, len(cancelled.tokens), never_started.tokens) == (expected, 2, [])


def test_a_small_cache_serves_requests_in_turn(policy):
    sampler = Sampler(policy)
    sampler.cache_tokens = 25
    for _ in range(5):
        sampler.add(Request([5] * 8, 4, 0))
    sizes = [len(extended) for extended in iter(sampler.step, [])]
    assert (max(sizes), sum(sizes)) == (2, 20)


@pytest.mark.parametrize(
    ("features", "expected"),
    [({"avx2": True}, torch.float32), ({"avx512_bf16": True}, torch.bfloat16), ({"amx_bf16": True}, torch.bfloat16)],
)
def test_precision_follows_the_processor(monkeypatch, features, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert hardware.compute_dtype("auto") == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="the peak is the GPU's there")
def test_peak_memory_leaves_out_the_process_that_started_this_one():
    held = torch.ones(2**28)
    code = "from tercet.engine import hardware; print(hardware.peak_memory_gb())"
    assert 0.1 < float(subprocess.check_output([sys.executable, "-c", code])) < held.nbytes / 1e9
    assert hardware.peak_memory_gb() > held.nbytes / 1e9
