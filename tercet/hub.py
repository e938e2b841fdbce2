"""Keep the libraries from reaching for the hub where they should not."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from huggingface_hub import constants, get_session

from tercet.messages import say

PATIENCE_SECONDS = 10
LONGEST_WAIT_SECONDS = 2**31 // 1000  # 24 days; httpcore2 2.19 cannot connect with a longer timeout


@cache
def _is_reachable() -> bool:
    try:
        get_session().head(constants.ENDPOINT, timeout=PATIENCE_SECONDS)
    except Exception:  # the kinds differ between the library's versions
        say(f"{constants.ENDPOINT} cannot be reached, so only cached files are used")
        return False
    return True


@cache
def import_bitsandbytes() -> None:
    """Call before peft does. On some processors its import tries to fetch a kernel from the hub, and to run it."""
    if find_spec("bitsandbytes"):
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        fetcher = sys.modules.get("kernels")
        sys.modules["kernels"] = None  # type: ignore[assignment]
        try:
            import_module("bitsandbytes")
        finally:
            del sys.modules["kernels"]
            sys.modules.update({"kernels": fetcher} if fetcher else {})


@contextmanager
def cached_if_offline() -> Iterator[None]:
    """The libraries find their cache by themselves, but only after minutes of trying again for each file."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT_SECONDS)
    asked = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = asked or not _is_reachable()
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = asked
