"""A stage's state between two steps, as tensors and plain values. Loading it runs no code."""

import shutil
from pathlib import Path
from typing import Any

import torch

from tercet.engine import processes
from tercet.files import PARTIAL, replacing, sync, writing
from tercet.formats import FORMAT_VERSION, check_version
from tercet.messages import UserError, explain

State = dict[str, Any]


class Checkpoints:
    """Each is a folder that gets its name once it is whole. Only then does the one before it go."""

    def __init__(self, folder: Path, is_sharded: bool):
        self.folder = folder
        self.parts = processes.count() if is_sharded else 1  # each process has a part, or all have the same
        self.own = f"part-{processes.rank() % self.parts}-of-{self.parts}.pt"

    def latest(self) -> int:
        """Its number of steps; 0 if there is none."""
        numbers = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return max((int(number) for number in numbers if number.isdigit()), default=0)

    def save(self, step: int, state: State) -> None:
        whole, partial = self.folder / f"step-{step}", self.folder / f"step-{step}{PARTIAL}"

        def write() -> None:
            if processes.rank() < self.parts:
                with writing(partial):
                    partial.mkdir(parents=True, exist_ok=True)
                with replacing(partial / self.own) as file:
                    torch.save(state | {"format_version": FORMAT_VERSION}, file)

        def keep_only_this() -> None:
            with writing(whole):
                partial.rename(whole)
                sync(self.folder)
                for other in set(self.folder.iterdir()) - {whole}:
                    shutil.rmtree(other)

        processes.on_each(write)
        processes.on_main(keep_only_this)

    def load(self, step: int) -> State:
        path = self.folder / f"step-{step}" / self.own
        if not path.is_file():
            parts = len(list(path.parent.glob("part-*.pt")))
            way = f"launch {parts} processes, with --shard" if parts > 1 else "run without sharding"
            raise UserError(f"{path.parent} was saved with other sharding; {way}")
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # torch raises many kinds for a damaged file
            raise UserError(f"cannot load {path} ({explain(error):.80}); delete {self.folder} to start over") from None
        check_version(state, path)
        return state
