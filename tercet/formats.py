"""The version of what Tercet stores: folders, checkpoints and rankings."""

from typing import Any

from tercet.messages import UserError

FORMAT_VERSION = 1


class TooNew(UserError, ValueError):
    """As a ValueError, it gets the place of its row."""


def check_version(stored: Any, name: object) -> None:
    version = stored.get("format_version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise TooNew(
            f"{name} has format version {version}, and this Tercet reads up to {FORMAT_VERSION}; upgrade Tercet"
        )
