"""A stage's --out folder: claimed before training, and finished when summary.json appears."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tercet.engine import identity, processes
from tercet.files import PARTIAL, read_json, write_json
from tercet.messages import UserError, say

LOCK = ".lock"
CHECKPOINTS = "checkpoints"


def round_folders(run: Path) -> list[Path]:
    """Those of a run's rounds whose PPO is finished. The first round's is the run's own."""
    folders = (run / f"round-{number}" if number > 1 else run for number in count(1))
    return list(takewhile(lambda folder: (folder / "ppo" / "summary.json").is_file(), folders))


def check_is_ours(out: Path, marker: str) -> None:
    """Refuse an --out that is a file, or that holds files but not the one that this command writes first."""
    if out.is_file():
        raise UserError(f"--out {out} is a file, not a folder")
    if (out / marker).is_file():
        stored = read_json(out / marker)
        is_ours = isinstance(stored, dict) and ("identity" if marker == "settings.json" else "format_version") in stored
    else:
        is_ours = not out.is_dir() or {file.name for file in out.iterdir()} <= {LOCK, marker + PARTIAL}
    if not is_ours:
        raise UserError(f"{out} holds files that this command did not write; choose another --out")


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """The system lifts the lock when its process dies. Folders that were made for it and stay empty go again."""
    made = list(takewhile(lambda folder: not folder.exists(), [out, *out.parents]))
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = FileLock(out / LOCK, blocking=False).acquire()
    except Timeout:
        raise UserError(f"another process is writing to {out}; wait for it, or choose another --out") from None
    except OSError as error:
        raise UserError(f"cannot write to {out}: {error.strerror}") from None
    try:
        with lock:
            try:
                yield
            finally:
                with suppress(OSError):  # Windows does not remove an open file
                    (out / LOCK).unlink()
    finally:
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


@contextmanager
def claimed(out: Path, marker: str) -> Iterator[None]:
    """Keep other commands out of a folder that is empty, or that this command made."""
    with ExitStack() as stack:

        def claim() -> None:
            check_is_ours(out, marker)
            stack.enter_context(locked(out))

        processes.on_main(claim)
        yield


class Folder:
    def __init__(self, out: str | Path, settings: Any):
        self.path, self.settings = Path(out), settings
        if self.path.resolve() == Path(settings.model).resolve():
            raise UserError(f"--out is the same folder as --model, {out}; choose another --out")
        for folder in identity.plain_folders(settings):
            if folder.resolve() in self.path.resolve().parents:
                raise UserError(f"--out {out} lies in the input {folder}, and would change it; choose another --out")
        self.record = identity.record_of(settings)

    def changes(self) -> list[str]:
        """How the work in the folder, if there is any to lose, was made otherwise than this would be."""
        check_is_ours(self.path, "settings.json")
        log = self.path / "metrics.jsonl"
        if not (self.path / "summary.json").is_file() and not (log.is_file() and log.stat().st_size):
            return []
        return identity.changes(read_json(self.path / "settings.json"), self.record, self.settings)

    def check_same(self) -> None:
        if changed := self.changes():
            work = "a finished result" if (self.path / "summary.json").is_file() else "an unfinished run"
            raise UserError(
                f"{self.path} holds {work} made with another {', '.join(changed)}; "
                "choose another --out, or delete that folder"
            )

    @contextmanager
    def claimed(self) -> Iterator[dict[str, Any] | None]:
        """Refuses a folder that holds anything but this very stage. Gives its summary, if it is finished."""
        with claimed(self.path, "settings.json"):
            yield processes.on_main(self._summary)

    def begin(self) -> None:
        write_json(self.path / "settings.json", self.record)

    def finish(self, summary: dict[str, Any]) -> dict[str, Any]:
        write_json(self.path / "summary.json", summary)
        shutil.rmtree(self.path / CHECKPOINTS, ignore_errors=True)
        return summary

    def _summary(self) -> dict[str, Any] | None:
        self.check_same()
        if not (self.path / "summary.json").is_file():
            return None
        say(f"{self.path} is already finished; skipping")
        shutil.rmtree(self.path / CHECKPOINTS, ignore_errors=True)
        return read_json(self.path / "summary.json")
