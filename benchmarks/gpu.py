"""Every GPU check in one command, with no network: the equivalence tests, then the table on a random 1.5B model.

python benchmarks/gpu.py [FLAGS OF stages.py]
"""

import subprocess
import sys
from pathlib import Path

import torch
from work import STANDARD

ROOT = Path(__file__).parents[1]
NAMES = ["equivalence", "graphs", "sampler", "sft", "reward_model", "ppo", "resuming", "scale", "processes"]
TESTS = [ROOT / "tests" / f"test_{name}.py" for name in NAMES]
TABLE = ["--random", "1.5B", "--precision", "bf16", "--scale", "8", "--tune", "--only", *STANDARD, "large-sft"]

if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("torch sees no CUDA device")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    tests = subprocess.call([sys.executable, "-m", "pytest", "-q", *TESTS])
    table = subprocess.call([sys.executable, ROOT / "benchmarks" / "stages.py", *TABLE, *sys.argv[1:]])
    sys.exit(tests or table)
