"""The hub, when there is no network."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from huggingface_hub import constants, get_session

from tercet.messages import say

PATIENCE_SECONDS = 10


@cache
def _is_reachable() -> bool:
    try:
        get_session().head(constants.ENDPOINT, timeout=PATIENCE_SECONDS)
    except Exception:  # the kinds differ between the library's versions
        say(f"{constants.ENDPOINT} cannot be reached, so only cached files are used")
        return False
    return True


@contextmanager
def cached_if_offline() -> Iterator[None]:
    """The libraries find their cache by themselves, but only after minutes of trying again for each file."""
    asked = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = asked or not _is_reachable()
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = asked
