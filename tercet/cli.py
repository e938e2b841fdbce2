"""The `tercet` command. Nothing here imports torch, so help and mistakes in flags answer at once."""

import argparse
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
from tercet.messages import UserError, is_main_process

# command: (its settings, the function that it calls)
COMMANDS: dict[str, tuple[Any, str]] = {
    "run": (settings.RunSettings, "tercet.cli:_run"),
    "sft": (settings.SFTSettings, "tercet.sft:train"),
    "reward-model": (settings.RewardModelSettings, "tercet.reward_model:train"),
    "ppo": (settings.PPOSettings, "tercet.ppo:train"),
    "moderation": (settings.ModerationSettings, "tercet.moderation:train"),
    "sample": (settings.SampleSettings, "tercet.engine.replies:sample"),
    "score": (settings.ScoreSettings, "tercet.reward_model:score"),
    "evaluate": (settings.EvaluateSettings, "tercet.cli:_evaluate"),
    "votes": (settings.VoteSettings, "tercet.evaluation.votes:votes"),
    "ask": (settings.AskSettings, "tercet.prompting:ask"),
    "compare": (settings.CompareSettings, "tercet.cli:_compare"),
    "chat": (settings.ChatSettings, "tercet.chat_ui:chat"),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see '{self.prog} --help'\n")


def _add_flags(parser: argparse.ArgumentParser, kind: Any) -> None:
    """A flag for each setting. Values stay text here; pydantic converts and checks them."""
    for name, field in kind.__pydantic_fields__.items():
        flag, text = f"--{name.replace('_', '-')}", field.description
        if field.annotation is bool:
            parser.add_argument(flag, action="store_true", help=text)
        elif name == "recipe":
            parser.add_argument(name, nargs="?", help=text)
        elif get_origin(field.annotation) is list:
            parser.add_argument(flag, nargs="+", action="extend", help=text)
        else:
            has_default = field.default not in (None, PydanticUndefined)
            parser.add_argument(flag, help=f"{text} Default: {field.default}." if has_default else text)
    parser.add_argument("--config", metavar="YAML", help="A file of these settings; flags take precedence.")


def _parser() -> Parser:
    parser = Parser(prog="tercet", description="Turn a pretrained model into an instruction follower with RLHF.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (kind, _) in COMMANDS.items():
        about = kind.__doc__
        _add_flags(commands.add_parser(name, help=about, description=about, argument_default=argparse.SUPPRESS), kind)
    return parser


@cache
def _import_libraries() -> None:
    """Their many objects are never garbage, and searching them would add two seconds to every command."""
    gc.disable()
    import_module("tercet.engine.models")
    gc.freeze()
    gc.enable()


def _run(options: settings.RunSettings) -> None:
    from tercet import pipeline
    from tercet.evaluation.report import describe

    summary = pipeline.run(options)
    print(f"\n{describe(summary)}\n\nModels, every held-out reply and report.html are in {options.out}", flush=True)
    if not options.no_chat:
        from tercet.chat_ui import chat

        values = {"model": [options.out], "port": options.port, "precision": options.precision or "auto"}
        chat(settings.build(settings.ChatSettings, values))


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
    else:
        print(evaluation_text(rows), flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    flags = vars(_parser().parse_args(arguments))
    kind, function = COMMANDS[flags.pop("command")]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSONL is UTF-8, also when Windows redirects it
    try:
        from_file = settings.read_yaml(flags.pop("config")) if "config" in flags else {}
        options = settings.build(kind, from_file | flags)
        _import_libraries()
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
