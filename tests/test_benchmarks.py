"""Tercet's side of the benchmarks does the work that it is timed for. TRL's side needs `make bench`."""

from pathlib import Path

import pytest


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    import work

    flags = work.common_flags("").parse_args(["--random", "tiny"])
    work.set_up(flags, tmp_path)
    return lambda name: work.prepare(work.WORK[name], tmp_path, "fp32", flags)


def test_a_job_trains_on_the_very_tokens_that_the_peer_is_given(prepare):
    from job import run

    job, groups = prepare("long-sft")
    assert all(1900 <= group.longest < 2100 for group in groups)
    assert run("tercet", job)["tokens"] == sum(group.tokens for group in groups)


def test_a_run_waits_while_its_snapshot_is_judged(prepare, tmp_path):
    from job import watch

    job, _ = prepare("ppo")
    job.steps, job.batch_size, job.reply_tokens, job.snapshot = 8, 4, 2, str(tmp_path / "snapshot")
    weights = Path(job.snapshot, "adapter_model.safetensors")
    seen = [(report.get("step"), weights.read_bytes()) for report in watch("tercet", job)]
    assert [step for step, _ in seen] == [4, 8, None]
    assert seen[0][1] != seen[1][1] == seen[2][1]
