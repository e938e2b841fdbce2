"""Several commands in one launch, since starting the processes takes longer than tiny models do.

torchrun --nproc-per-node 2 tests/ranks.py COMMANDS_AS_JSON
"""

import json
import sys

import tiny

from tercet.engine import hardware
from tercet.evaluation import html_report

hardware.micro_batch_tokens = lambda dtype: 60  # so that the processes take different numbers of passes
html_report.chart = tiny.no_chart
for command in json.loads(sys.argv[1]):
    tiny.call(*command)
