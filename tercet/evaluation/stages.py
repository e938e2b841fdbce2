"""What surrounds every training command: its folder, repeats with other seeds, and its report."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from tercet.engine import faults, hardware, processes
from tercet.engine.folders import Folder, claimed
from tercet.engine.log import check_trackers
from tercet.evaluation.html_report import write_report
from tercet.files import write_json
from tercet.formats import FORMAT_VERSION
from tercet.messages import say
from tercet.settings import TrainSettings, seed_list

Summary = dict[str, Any]


def spread(runs: Sequence[Summary]) -> dict[str, dict[str, float]]:
    """For each figure that every run has: its mean, standard deviation and range."""
    columns = {name: [run.get(name) for run in runs] for name in runs[0]}
    numbers: dict[str, Any] = {name: of for name, of in columns.items() if {*map(type, of)} <= {int, float}}
    return {name: {"mean": fmean(of), "sd": stdev(of), "min": min(of), "max": max(of)} for name, of in numbers.items()}


def stage[Settings: TrainSettings](train: Callable[[Settings, Folder], Summary]) -> Callable[[Settings], Summary]:
    def once(settings: Settings) -> Summary:
        check_trackers(settings.track)
        folder = Folder(settings.out, settings)
        with folder.claimed() as finished, faults.explaining_memory():
            summary = finished or train(settings, folder)
            if processes.on_main(lambda: not (folder.path / "report.html").is_file()):
                processes.on_main(lambda: write_report(folder.path))
        return summary

    def for_each_seed(settings: Settings) -> Summary:
        if not settings.seeds:
            return once(settings)
        out, seeds, runs = Path(settings.out), seed_list(settings.seeds, settings.seed), []
        repeats = [replace(settings, seeds=[], seed=seed, out=str(out / f"seed-{seed}")) for seed in seeds]

        def begin() -> None:
            for earlier in out.glob("seed-*"):  # runs with other settings are no repeats
                Folder(earlier, replace(repeats[0], seed=int(earlier.name.removeprefix("seed-")))).check_same()
            write_json(out / "seeds.json", {"format_version": FORMAT_VERSION})

        with claimed(out, "seeds.json"):
            processes.on_main(begin)
            for repeat in repeats:
                say(f"\n== Seed {repeat.seed}")
                runs.append(once(repeat))
                hardware.release_memory()
            summary = {"seeds": seeds, "spread": spread(runs), "runs": runs}
            processes.on_main(lambda: conclude(out, summary))
        return summary

    for_each_seed.__doc__, for_each_seed.__name__ = train.__doc__, train.__name__
    return for_each_seed


def conclude(out: Path, summary: Summary) -> None:
    write_json(out / "summary.json", summary)
    write_report(out)
