"""The `tercet` command. Nothing here imports torch, so help and mistakes in flags answer at once."""

import argparse
import atexit
import gc
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, NoReturn, get_origin

from pydantic_core import PydanticUndefined
from tqdm import tqdm

from tercet import settings
from tercet.engine.faults import explaining_memory
from tercet.messages import UserError, is_main_process

# command: (its settings, the function that it calls)
COMMANDS: dict[str, tuple[Any, str]] = {
    "run": (settings.RunSettings, "tercet.cli:_run"),
    "sft": (settings.SFTSettings, "tercet.sft:train"),
    "reward-model": (settings.RewardModelSettings, "tercet.reward_model:train"),
    "ppo": (settings.PPOSettings, "tercet.ppo:train"),
    "dpo": (settings.DPOSettings, "tercet.dpo:train"),
    "moderation": (settings.ModerationSettings, "tercet.moderation:train"),
    "data check": (settings.CheckSettings, "tercet.cli:_check"),
    "data convert": (settings.ConvertSettings, "tercet.data.converting:convert"),
    "sample": (settings.SampleSettings, "tercet.engine.replies:sample"),
    "score": (settings.ScoreSettings, "tercet.reward_model:score"),
    "evaluate": (settings.EvaluateSettings, "tercet.cli:_evaluate"),
    "votes": (settings.VoteSettings, "tercet.evaluation.votes:votes"),
    "ask": (settings.AskSettings, "tercet.prompting:ask"),
    "compare": (settings.CompareSettings, "tercet.cli:_compare"),
    "chat": (settings.ChatSettings, "tercet.chat_ui:chat"),
    "serve": (settings.ServeSettings, "tercet.serving:serve"),
    "export": (settings.ExportSettings, "tercet.exporting:export"),
}
GROUPS = {"data": "Check data before training on it, or convert it."}
WITHOUT_TORCH = {"data convert"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see '{self.prog} --help'\n")


def _help(kind: Any, name: str) -> str:
    """pydantic reads a field's docstring only for the class that declares it."""
    fields = (getattr(base, "__pydantic_fields__", {}).get(name) for base in kind.__mro__)
    return next(field.description for field in fields if field and field.description).replace("%", "%%")


def _add_flags(parser: argparse.ArgumentParser, kind: Any, takes_data: bool) -> None:
    """A flag for each setting. Values stay text here; pydantic converts and checks them."""
    for name, field in kind.__pydantic_fields__.items():
        flag, text = f"--{name.rstrip('_').replace('_', '-')}", _help(kind, name)
        if name == "data" and takes_data:
            parser.add_argument("sources", nargs="*", metavar="DATA", help=text)
        if field.annotation in (bool, bool | None):
            parser.add_argument(flag, action="store_true", help=text)
        elif name == "recipe":
            parser.add_argument(name, nargs="?", help=text)
        elif get_origin(field.annotation) is list:
            parser.add_argument(flag, nargs="+", action="extend", help=text)
        else:
            has_default = field.default not in (None, PydanticUndefined)
            text = f"{text} Default: {field.default}." if has_default else text
            parser.add_argument(flag, dest=name, metavar=name.rstrip("_").upper(), help=text)
    if "model" in kind.__pydantic_fields__:
        parser.add_argument("--trust-remote-code", action="store_true", help="Let a model run code that comes with it.")
    parser.add_argument("--config", metavar="YAML", help="A file of these settings; flags take precedence.")


def _parser() -> Parser:
    parser = Parser(prog="tercet", description="Turn a pretrained model into an instruction follower with RLHF.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    groups = {"": commands}
    for name, (kind, _) in COMMANDS.items():
        (group, _, word), about = name.rpartition(" "), kind.__doc__
        if group not in groups:
            groups[group] = commands.add_parser(group, help=GROUPS[group]).add_subparsers(
                required=True, metavar="COMMAND"
            )
        command = groups[group].add_parser(word, help=about, description=about, argument_default=argparse.SUPPRESS)
        command.set_defaults(command=name)
        _add_flags(command, kind, takes_data=group == "data")
    return parser


@cache
def _import_libraries() -> None:
    """Their many objects are never garbage, and searching them would add two seconds to every command."""
    gc.disable()
    import_module("tercet.engine.models")
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # or triton reports its types as leaked


def _run(options: settings.RunSettings) -> None:
    from tercet import pipeline
    from tercet.evaluation.report import describe

    summary = pipeline.run(options)
    if not is_main_process():
        return
    print(f"\n{describe(summary)}\n\nModels, every held-out reply and report.html are in {options.out}", flush=True)
    if not options.no_chat and "WORLD_SIZE" not in os.environ:
        from tercet.chat_ui import chat

        values = {"model": [options.out], "port": options.port, "precision": options.precision or "auto"}
        chat(settings.build(settings.ChatSettings, values))


def _check(options: settings.CheckSettings) -> Iterator[dict[str, Any]]:
    from tercet.inspection import as_text, check

    report = check(options)
    if options.json:
        yield report
    else:
        print(as_text(report), flush=True)
    if not report["records"]:
        raise UserError(report["refusal"])


def _compare(options: settings.CompareSettings) -> Iterator[dict[str, Any]]:
    from tercet.prompting import compare, results

    rows = compare(options)
    if options.json:
        yield from rows
    else:
        print(results.as_text(rows), flush=True)


def _evaluate(options: settings.EvaluateSettings) -> Iterator[dict[str, Any]]:
    from tercet.evaluation.evaluating import evaluate
    from tercet.evaluation.tables import evaluation_text

    rows = evaluate(options)
    if options.json:
        yield from rows
    elif is_main_process():
        print(evaluation_text(rows), flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    flags = vars(_parser().parse_args(arguments))
    kind, function = COMMANDS[command := flags.pop("command")]
    if sources := flags.pop("sources", None):
        flags["data"] = sources + flags.get("data", [])
    if flags.pop("trust_remote_code", False):
        os.environ[settings.REMOTE_CODE] = "1"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSONL is UTF-8, also when Windows redirects it
    try:
        from_file = settings.read_yaml(flags.pop("config")) if "config" in flags else {}
        options = settings.build(kind, from_file | flags)
        if command not in WITHOUT_TORCH:
            _import_libraries()
        with explaining_memory("try a smaller model, or shorter texts"):
            result = resolve_name(function)(options)
            for row in result if isinstance(result, Iterator) else [result]:
                if row and is_main_process():
                    tqdm.write(json.dumps(row, ensure_ascii=False))  # to stdout, clear of the progress bar
                    sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        sys.exit(f"tercet: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
