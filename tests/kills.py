"""Kill a command, run it again until it finishes, and compare with an unbroken run.

python tests/kills.py FOLDER KILLS COMMAND...

KILLS is a number of random moments, or "all" for the moment before each change to the command's files.
"""

import gc
import hashlib
import json
import os
import random
import resource
import shutil
import signal
import sys
import time
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path

import tiny

from tercet.evaluation import html_report

CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate"}  # Python's audit events


def attempt(command, out, seconds=1e9, prepare=lambda: None):
    """Forked, so that the libraries are imported only once. Returns whether it finished."""
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        try:
            prepare()
            tiny.call(*command, "--out", out)
        except BaseException as error:
            print(repr(error), file=sys.stderr)
            os._exit(1)
        os._exit(0)
    end = time.monotonic() + seconds
    while not (status := os.waitpid(child, os.WNOHANG))[0]:
        if time.monotonic() > end:
            os.kill(child, signal.SIGKILL)
        time.sleep(0.001)
    assert os.waitstatus_to_exitcode(status[1]) in (0, -signal.SIGKILL, -signal.SIGXFSZ), f"cannot go on in {out}"
    return not status[1]


def contents(folder):
    """Every file and folder, with the log's rows and the weights."""

    def of(path):
        if path.name == "metrics.jsonl":
            return [row | {"seconds": 0} for row in tiny.read_metrics(path.parent)]
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.suffix == ".safetensors" else None

    return {str(path.relative_to(folder)): of(path) for path in folder.rglob("*")}


def unbroken(folder, command):
    """Returns a check that a folder is the same as an unbroken run's."""
    html_report.chart = tiny.no_chart
    with redirect_stdout(sys.stderr):
        tiny.call(*command, "--out", folder / "unbroken")  # here, so that the forks find everything imported
    gc.freeze()
    expected = contents(folder / "unbroken")

    def check(out):
        found = contents(out)
        differing = [name for name in found | expected if found.get(name, "absent") != expected.get(name, "absent")]
        assert not differing, f"{out} differs from an unbroken run in {differing}"

    return check


def at_random(folder, command, wanted):
    check, started = unbroken(folder, command), time.monotonic()
    assert attempt(command, folder / "timed")
    seconds, draws, seen = time.monotonic() - started, random.Random(0), {"kills": 0, "resumed": 0}
    for number in count():
        out = folder / f"killed-{number}"
        while not attempt(command, out, draws.uniform(0, seconds * 0.7) if seen["kills"] < wanted else 1e9):
            seen["kills"] += 1
            seen["resumed"] += any(path.suffix == "" for path in out.glob("checkpoints/*"))
        check(out)
        if seen["kills"] >= wanted:
            return seen | {"runs": number + 1}


def at_each_change(folder, command):
    """A copy of the folder as it stands is what a kill would leave, so one run gives every moment."""
    check, out, moments = unbroken(folder, command), folder / "killed", folder / "moments"
    states, copying = [[]], []

    def copy(event, arguments):
        if copying or not (event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))):
            return
        copying.append(event)
        if (state := sorted((path, path.stat().st_size) for path in out.rglob("*"))) != states[-1]:
            states.append(state)
            shutil.copytree(out, moments / f"{len(states):04}")
        copying.clear()

    assert attempt(command, out, prepare=lambda: sys.addaudithook(copy))
    for moment in sorted(moments.iterdir()):
        shutil.rmtree(out)
        shutil.copytree(moment, out)
        assert attempt(command, out)
        check(out)
    return {"kills": len(list(moments.iterdir()))}


def in_the_weights(folder, command):
    """safetensors writes outside Python. The system kills a process whose file outgrows its limit."""
    check, out = unbroken(folder, command), folder / "killed"
    size = (folder / "unbroken" / "model.safetensors").stat().st_size

    def limit():
        os.dup2(1, 2)  # to nowhere: the limit would hold for a file of captured messages too
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size - 1, size - 1))

    assert not attempt(command, out, prepare=limit)
    left = [path.name for path in out.rglob("*")]
    assert attempt(command, out)
    check(out)
    return left


if __name__ == "__main__":
    _, place, kills, *words = sys.argv
    result = at_each_change(Path(place), words) if kills == "all" else at_random(Path(place), words, int(kills))
    print(json.dumps(result))
