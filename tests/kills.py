"""Kill a command at random moments, run it again until it finishes, and compare with an unbroken run.

python tests/kills.py FOLDER KILLS COMMAND...
"""

import gc
import json
import os
import random
import signal
import sys
import time
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path

import tiny

from tercet.evaluation import html_report


def attempt(command, out, seconds):
    """Forked, so that the libraries are imported only once. Returns whether it finished."""
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        try:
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
    assert os.waitstatus_to_exitcode(status[1]) in (0, -signal.SIGKILL)
    return not status[1]


def main(folder, wanted, command):
    html_report.chart = tiny.no_chart
    with redirect_stdout(sys.stderr):
        tiny.call(*command, "--out", folder / "unbroken")  # here, so that the forks find everything imported
    gc.freeze()
    started = time.monotonic()
    assert attempt(command, folder / "timed", 1e9)
    seconds, draws, seen = time.monotonic() - started, random.Random(0), {"kills": 0, "resumed": 0, "in_a_save": 0}
    for number in count():
        out = folder / f"killed-{number}"
        while not attempt(command, out, draws.uniform(0, seconds * 0.7) if seen["kills"] < wanted else 1e9):
            seen["kills"] += 1
            seen["resumed"] += any(path.suffix == "" for path in out.glob("checkpoints/*"))
            seen["in_a_save"] += any(out.rglob("*.partial"))
        tiny.same_outcome(folder / "unbroken", out)
        assert {path.name for path in out.iterdir()} == {path.name for path in (folder / "unbroken").iterdir()}
        if seen["kills"] >= wanted:
            return print(json.dumps(seen | {"runs": number + 1}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
