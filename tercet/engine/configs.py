"""Find a model, and tell from its config what kind it is."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import huggingface_hub.utils
import peft
import transformers
from transformers.utils import find_adapter_config_file

from tercet import hub
from tercet.engine.folders import CHECKPOINTS
from tercet.files import read_json
from tercet.messages import UserError, explain
from tercet.settings import REMOTE_CODE

huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # for a program that imported the hub before Tercet


def remote_code() -> dict[str, bool]:
    """For every loader. Left unsaid, transformers would ask at the terminal whether to run a model's own code."""
    return {"trust_remote_code": os.environ.get(REMOTE_CODE) == "1"}


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Keep transformers' reports off the screen (missing weights are checked here), and its errors short."""
    path = Path(name)
    if not path.is_dir() and (path.exists() or path.is_absolute() or name[0] == "." or len(path.parts) > 2):
        raise UserError(f"no such model folder: {name}")
    if (path / "settings.json").is_file():
        read_json(path / "settings.json")  # refuses a newer format
        if (path / CHECKPOINTS).is_dir() and not (path / "summary.json").is_file():
            raise UserError(f"{name} is unfinished; run its command again to go on with it")
    if path.is_dir() and not any(path.glob("*config.json")):
        if (path / "run.json").is_file():
            raise UserError(f"{name} is a run; name one of its models, such as {path / 'sft'} or {path / 'ppo'}")
        raise UserError(f"{name} holds no model: it has no config.json")
    # With this, which `accelerate launch --use_fsdp` sets, only the first process would get the weights.
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not huggingface_hub.constants.HF_HUB_DISABLE_PROGRESS_BARS:
        huggingface_hub.utils.enable_progress_bars()  # a download should still show
    try:
        adapter = path / "adapter_config.json"
        is_local = Path(read_json(adapter)["base_model_name_or_path"]).is_dir() if adapter.is_file() else path.is_dir()
        with nullcontext() if is_local else hub.cached_if_offline():
            yield
    except UserError:
        raise
    except Exception as error:  # the libraries raise many kinds, for a wrong name as for a damaged file
        if "trust_remote_code" in str(error):
            raise UserError(f"{name} comes with code of its own; to run that, pass --trust-remote-code") from None
        where = "" if path.is_dir() else " from the hub, and no folder has that name"
        raise UserError(f"cannot load the model {name}{where}: {explain(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def base_of(name: str) -> str:
    """The whole model under any peft adapters."""
    adapter = find_adapter_config_file(name)
    base = peft.PeftConfig.from_pretrained(name).base_model_name_or_path if adapter else name
    return name if base == name else base_of(base)


def load_config(name: str) -> Any:
    with loading(name):
        return transformers.AutoConfig.from_pretrained(base_of(name), **remote_code())


def has_encoder(config: Any) -> bool:
    return config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING


def classifies(config: Any) -> bool:
    return any("Classification" in kind for kind in config.architectures or ())


def split_label(name: str) -> tuple[str, str]:
    """A classifier's NAME:LABEL as its parts. Without a label, that part is empty."""
    model, _, label = name.rpartition(":")
    return (model, label) if ":" in Path(name).name and not Path(name).exists() else (name, "")


def is_encoder(name: str) -> bool:
    return has_encoder(load_config(name))


def is_writer(name: str) -> bool:
    """Whether it is a language model, and not a reward model or a classifier, with or without a :LABEL."""
    if split_label(name)[1]:
        return False
    with loading(name):
        if base_of(name) != name:
            return peft.PeftConfig.from_pretrained(name).task_type != "SEQ_CLS"
        return not classifies(load_config(name))


def is_decoder_scorer(name: str) -> bool:
    """Whether it is for `load_scorer`: neither an encoder, nor a classifier with several labels."""
    if split_label(name)[1]:
        return False
    config = load_config(name)
    return not has_encoder(config) and not (classifies(config) and config.num_labels > 1)
