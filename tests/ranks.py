"""Several commands in one launch, since starting the processes takes longer than tiny models do.

torchrun --nproc-per-node 2 tests/ranks.py COMMANDS_AS_JSON

After each command, the first process prints the most layers that had their weights at once outside training.
"""

import gc
import json
import os
import sys
import weakref

import tiny
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from tercet import hub
from tercet.engine import hardware
from tercet.evaluation import html_report
from tercet.messages import is_main_process

if torch.cuda.device_count() == 1:  # NCCL lets processes share a GPU only if it takes them for two hosts
    os.environ["NCCL_HOSTID"] = os.environ["RANK"]
hardware.micro_batch_tokens = lambda dtype: 60  # so that the processes take different numbers of passes
html_report.chart = tiny.no_chart
layers, counts, forward = weakref.WeakSet(), [], LlamaMLP.forward


def is_whole(layer):
    weight = layer.down_proj.weight
    return not hasattr(weight, "to_local") and (weight.is_mkldnn or weight.untyped_storage().nbytes() >= weight.nbytes)


def counting(self, states):
    layers.add(self)
    if not torch.is_grad_enabled():
        counts.append(sum(map(is_whole, layers)))
    return forward(self, states)


LlamaMLP.forward = counting
hub.import_bitsandbytes()
for command in json.loads(sys.argv[1]):
    gc.freeze()  # each stage collects garbage several times
    tiny.call(*command)
    if is_main_process():
        print(f"whole layers: {max(counts)}", flush=True)
    layers.clear()
    counts.clear()
