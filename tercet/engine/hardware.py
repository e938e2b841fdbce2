"""The device, and the precision that is fast on it."""

import ctypes
import gc
import os
import platform
import sys
from functools import cache
from pathlib import Path

import psutil
import torch

from tercet.engine import processes
from tercet.settings import Precision

TRIM_THRESHOLD, MMAP_THRESHOLD, MMAP_MAX = -1, -3, -4  # from malloc.h


def device() -> torch.device:
    return processes.state().device if torch.cuda.is_available() else torch.device("cpu")


def compute_dtype(precision: Precision) -> torch.dtype:
    """Without instructions for it, bf16 is emulated and many times slower than fp32."""
    if precision == "auto":
        if torch.cuda.is_available():
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            features = torch.cpu.get_capabilities()
            native = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
        precision = "bf16" if native else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def _set_malloc(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


@cache
def tune_cpu_memory() -> None:
    # oneDNN keeps a kernel for each shape. Packed rows seldom repeat one, so its default caches leak gigabytes.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "128")
    # glibc returns each large tensor to the system, and the page faults cost a tenth of a training step.
    _set_malloc({TRIM_THRESHOLD: 2**31 - 1, MMAP_MAX: 0})


def return_large_tensors() -> None:
    """For shards. glibc seldom reuses the room of a gathered layer, so the heap would grow past the whole model."""
    tune_cpu_memory()
    _set_malloc({MMAP_THRESHOLD: 2**18, MMAP_MAX: 2**16})


def release_memory() -> None:
    """Give back what a finished piece of work held, before the next one adds to it."""
    gc.collect()  # a model's modules refer to each other
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def gpu_batch_tokens(memory: float) -> int:
    return 8192 if memory > 60e9 else 2048


def micro_batch_tokens(dtype: torch.dtype) -> int:
    """Enough tokens to keep the matrix multiplies busy; more would only cost memory."""
    if torch.cuda.is_available():
        return gpu_batch_tokens(torch.cuda.get_device_properties(device()).total_memory)
    return 896 if dtype == torch.bfloat16 else 448


def gpu_bytes() -> int:
    """What torch may use: the free memory, and what it has reserved, which after a training step is most of it."""
    return torch.cuda.mem_get_info(device())[0] + torch.cuda.memory_reserved()


def cache_bytes(weights: int) -> int:
    """The memory that the sampler may spend on keys and values, for a model with about that many weights."""
    return (gpu_bytes() - torch.cuda.memory_allocated()) // 4 if torch.cuda.is_available() else max(2**29, weights)


def peak_memory_gb() -> float:
    """The GPU's peak where there is one, else this process's."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 1e9
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    if sys.platform == "linux":  # where getrusage would count the peak of the process that started this one
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
