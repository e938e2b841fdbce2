"""What ten times the rows cost Tercet, in time and in memory.

python benchmarks/growth.py --only sft pairs ppo
python benchmarks/growth.py --random tiny --scale 10    # so many rows, and so small a model, that the rows dominate
"""

import tempfile
from pathlib import Path

from job import run
from work import WORK, common_flags, prepare, set_up


def main():
    parser = common_flags(__doc__)
    parser.add_argument("--precision", default="auto")
    flags = parser.parse_args()
    scales = flags.scale, 10 * flags.scale
    print("| Work | Rows | Tokens | Start-up, s | Work, s | GB |\n" + "|---" * 6 + "|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        flags.scale = scales[-1]
        set_up(flags, Path(folder))
        for work in (WORK[name] for name in flags.only):
            runs = []
            for flags.scale in scales:
                job, groups = prepare(work, Path(folder), flags.precision, flags)
                runs.append(run("tercet", job) | {"rows": len(groups)})
            styles = {"rows": ",", "tokens": ",", "start_up": ".1f", "seconds": ".1f", "memory_gb": ".1f"}
            cells = [" to ".join(format(result[name], style) for result in runs) for name, style in styles.items()]
            print(f"| {list(work.ours)[-1]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
