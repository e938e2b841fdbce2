"""The most memory that each CPU process of a command holds. Pages that are only mapped from a file do not count.

python benchmarks/sharding.py 4 ppo --model M --reward R --data D --out DIR
"""

import sys
import time
from collections import defaultdict
from contextlib import suppress

import psutil

if __name__ == "__main__":
    count, *command = sys.argv[1:]
    torchrun = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node", count]
    job = psutil.Popen([sys.executable, *torchrun, "-m", "tercet", *command])
    peaks: dict[str, float] = defaultdict(float)
    while job.poll() is None:
        with suppress(psutil.Error, KeyError):  # a process that is starting or ending
            for process in job.children():
                rank, memory = process.environ()["RANK"], process.memory_info()
                peaks[rank] = max(peaks[rank], (memory.rss - memory.shared) / 1e9)
        time.sleep(0.05)
    print("peak GB by process:", *(f"{peaks[rank]:.1f}" for rank in sorted(peaks, key=int)))
    sys.exit(job.returncode)
