"""A function of the user's, named as file.py:name."""

import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tercet.messages import RewardFailed, UserError


def is_function(location: str) -> re.Match[str] | None:
    return re.fullmatch(r"(.+\.py)(?::(.*))?", location)


def import_function(location: str) -> Callable[..., Any]:
    """What the function raises becomes a message that names it."""
    if not (parts := is_function(location)):
        raise UserError(f"{location} names no function; write it as file.py:name")
    path, name = Path(parts[1]), parts[2] or ""
    spec = importlib.util.spec_from_file_location(f"tercet_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UserError(f"no such file: {path}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # so that it can import its neighbours, as a script can
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"{path} failed to load: {error!r}") from error
    if not callable(getattr(module, name, None)):
        raise UserError(f"{path} has no function {name!r}; write it as file.py:name")

    def call(*arguments: Any) -> Any:
        try:
            return getattr(module, name)(*arguments)
        except Exception as error:
            raise RewardFailed(f"{location} failed: {error!r}") from error

    return call
