"""One piece of work for one side, run in a fresh process. Light, so that it adds nothing to a side's start-up."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path


@dataclass
class Job:
    stage: str
    model: str
    reward_model: str
    rows: str  # a file of Tercet's records
    precision: str
    lora_rank: int
    batch_size: int
    steps: int = 1  # of PPO
    reply_tokens: int = 64
    learning_rate: float = 3e-4
    snapshot: str | None = None  # a folder for the adapter, saved every few steps for `watch`
    card_gb: float | None = None  # the GPU's memory, as Tercet is to see it
    options: dict = field(default_factory=dict)  # the side's own settings

    @property
    def token_ids(self):
        """The same rows as Tercet renders them, for the peer."""
        return Path(self.rows).with_suffix(".ids")


class Clock:
    """From the first batch to the last update, less the time in which a snapshot is saved and judged."""

    EVERY = 4

    def __init__(self, job):
        self.job, self.steps = job, 0

    def start(self):
        self.began, self.zero = time.time(), time.perf_counter()

    def tick(self, save_adapter=None):
        self.seconds = time.perf_counter() - self.zero
        self.steps += 1
        if self.steps == 1:
            self.first_step = self.seconds
        if self.job.snapshot and self.steps % self.EVERY == 0:
            save_adapter(self.job.snapshot)
            self.report(step=self.steps)
            input()
            self.zero = time.perf_counter() - self.seconds

    def report(self, **figures):
        times = {"began": self.began, "seconds": self.seconds, "first_step": self.first_step}
        print("\nRESULT", json.dumps(times | figures), flush=True)


def watch(side, job, old_trl=None):
    """Yield what a side's process reports. It waits while each report is handled, and ends with this generator."""
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    if side == "trl" and job.stage == "ppo":
        paths = [str(Path(old_trl).resolve()), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment["PYTHONPATH"] = os.pathsep.join(paths)
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, Path(__file__).with_name(f"with_{side}.py"), json.dumps(asdict(job)), out]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        launched = time.time()
        with subprocess.Popen(command, text=True, env=environment, **pipes) as process:
            try:
                for line in process.stdout:
                    if line.startswith("RESULT"):
                        result = json.loads(line.removeprefix("RESULT"))
                        yield result | {"start_up": result["began"] - launched}
                        if "step" in result:
                            print(file=process.stdin, flush=True)
            except GeneratorExit:
                process.kill()
                raise
        if process.returncode:
            errors.seek(0)
            raise RuntimeError(f"{side} failed on {job}\n{errors.read()[-3000:]}")


def run(side, job, old_trl=None):
    [result] = watch(side, job, old_trl)
    print(side, job.stage, job.precision, job.options, result, file=sys.stderr, flush=True)
    return result
