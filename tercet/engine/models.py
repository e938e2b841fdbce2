"""Load policies and scorers, and make them trainable."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import huggingface_hub.utils
import peft
import torch
import transformers
from torch import nn
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.pytorch_utils import Conv1D
from transformers.utils import find_adapter_config_file

from tercet import hub
from tercet.engine import hardware, linear, shards
from tercet.engine.folders import CHECKPOINTS
from tercet.engine.networks import Network, Policy, Scorer
from tercet.engine.renderer import Renderer
from tercet.files import read_json
from tercet.messages import UserError, explain
from tercet.settings import REMOTE_CODE, Precision

UNSTATED_CONTEXT = 2**16  # recurrent models state no limit
FAR_LOGITS = 32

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


def _base_of(name: str) -> str:
    """The whole model under any peft adapters."""
    adapter = find_adapter_config_file(name)
    base = peft.PeftConfig.from_pretrained(name).base_model_name_or_path if adapter else name
    return name if base == name else _base_of(base)


def load_config(name: str) -> Any:
    with loading(name):
        return transformers.AutoConfig.from_pretrained(_base_of(name), **remote_code())


def _has_encoder(config: Any) -> bool:
    return config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING


def _classifies(config: Any) -> bool:
    return any("Classification" in kind for kind in config.architectures or ())


def split_label(name: str) -> tuple[str, str]:
    """A classifier's NAME:LABEL as its parts. Without a label, that part is empty."""
    model, _, label = name.rpartition(":")
    return (model, label) if ":" in Path(name).name and not Path(name).exists() else (name, "")


def is_encoder(name: str) -> bool:
    return _has_encoder(load_config(name))


def is_writer(name: str) -> bool:
    """Whether it is a language model, and not a reward model or a classifier, with or without a :LABEL."""
    if split_label(name)[1]:
        return False
    with loading(name):
        if _base_of(name) != name:
            return peft.PeftConfig.from_pretrained(name).task_type != "SEQ_CLS"
        return not _classifies(load_config(name))


def is_decoder_scorer(name: str) -> bool:
    """Whether it is for `load_scorer`: neither an encoder, nor a classifier with several labels."""
    if split_label(name)[1]:
        return False
    config = load_config(name)
    return not _has_encoder(config) and not (_classifies(config) and config.num_labels > 1)


def load_renderer(name: str, max_length: int | None = None, may_encode: bool = False) -> Renderer:
    """`may_encode` allows an encoder-decoder, which Tercet can prompt but not train."""
    with loading(name):
        config = load_config(name)
        has_encoder = _has_encoder(config)
        if has_encoder and not (may_encode and config.is_encoder_decoder):
            raise UserError(f"{name} is a {config.model_type} model; Tercet needs a decoder-only model")
        has_own = not Path(name).is_dir() or any(Path(name).glob("tokenizer*"))
        tokenizer = transformers.AutoTokenizer.from_pretrained(name if has_own else _base_of(name), **remote_code())
        if tokenizer.eos_token is None or not tokenizer.encode("a", add_special_tokens=False):
            raise UserError(f"{name} has no tokenizer with an end-of-text token")
        unstated = min(tokenizer.model_max_length, UNSTATED_CONTEXT) if has_encoder else UNSTATED_CONTEXT
        context = getattr(config.get_text_config(), "max_position_embeddings", None) or unstated
        return Renderer(tokenizer, min(context, max_length or context), has_encoder=has_encoder)


def _classifier_class(config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        return transformers.AutoModelForSequenceClassification
    # transformers has none for some recurrent and hybrid models; its generic head fits any trunk.
    trunk = transformers.MODEL_MAPPING[type(config)]
    name = trunk.__name__.removesuffix("Model") + "ForSequenceClassification"
    members = {"base_model_prefix": trunk.base_model_prefix, "__module__": trunk.__module__}
    return type(name, (GenericForSequenceClassification, trunk.__base__), members)


def _in_four_bits(dtype: torch.dtype) -> dict[str, Any]:
    if not find_spec("bitsandbytes"):
        raise UserError("--load-in-4bit needs bitsandbytes: pip install bitsandbytes")
    hub.import_bitsandbytes()
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": config, "device_map": {"": hardware.device()}}


def _merged(adapter: str, scorer: bool, new_head: bool) -> Any:
    """In fp32. Merged, so that switching off a later adapter gives this model, not its base."""
    config = peft.PeftConfig.from_pretrained(adapter)
    base, is_scorer = config.base_model_name_or_path, config.task_type == "SEQ_CLS"
    if is_scorer and not scorer:
        raise UserError(f"{adapter} is a reward model or classifier, not a language model")
    model = read_weights(base, torch.float32, scorer, new_head or is_scorer)
    adapted = model if scorer == is_scorer else read_weights(base, torch.float32, scorer=False)
    hub.import_bitsandbytes()
    merged = peft.PeftModel.from_pretrained(adapted, adapter, torch_device="cpu").merge_and_unload()
    if adapted is model:
        return merged
    setattr(model, model.base_model_prefix, merged.base_model)  # a language model's trunk, under a new head
    return model


def read_weights(
    name: str, dtype: torch.dtype, scorer: bool, new_head: bool = False, four_bit: bool = False, by_layer: bool = False
) -> Any:
    with loading(name):
        base = _base_of(name)
        if base != name and four_bit:
            raise UserError(f"--load-in-4bit needs a whole model, and {name} is an adapter")
        if base != name:
            merged = _merged(name, scorer, new_head)
            if by_layer:
                shards.spread(merged, dtype)
            for parameter in merged.parameters():
                parameter.data = parameter.data.to(dtype)
            return merged
        config = load_config(name)
        is_scorer = _classifies(config)
        if scorer and not new_head and not (is_scorer and config.num_labels == 1):
            raise UserError(f"{name} is not a reward model: it has no head that gives one score")
        if is_scorer and not scorer:
            raise UserError(f"{name} is a reward model or classifier, not a language model")
        if scorer:
            config.num_labels = 1
        writer = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        loader = _classifier_class(config) if scorer else writer
        # transformers 5.17 silently leaves out the cap with its default attention.
        attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
        options = remote_code() | (_in_four_bits(dtype) if four_bit else {})
        options["dtype"] = "auto" if by_layer else dtype  # in the type they are stored in, weights stay in the file
        model, report = loader.from_pretrained(
            name, config=config, attn_implementation=attention, output_loading_info=True, **options
        )
        if by_layer:
            shards.spread(model, dtype)
        for layer in model.modules():  # in eval mode, bitsandbytes would repack a layer into a form with no gradient
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False
        missing = set(report["missing_keys"])
        if new_head and "score.weight" in missing:
            missing.remove("score.weight")
            # Not zeros: the trunk would get no gradient until the head had grown.
            nn.init.normal_(model.score.weight, std=model.score.in_features**-0.5)
        if missing:
            raise UserError(f"{name} lacks the weight {min(missing)}")
        return model


def _weight_dtype(dtype: torch.dtype, lora_rank: int | None) -> torch.dtype:
    """Trained weights stay fp32, since small updates round away in bf16."""
    return torch.float32 if lora_rank == 0 else dtype


def _for_inference(model: nn.Module, frozen_part: nn.Module, dtype: torch.dtype) -> None:
    linear.freeze(frozen_part, dtype)
    for parameter in model.parameters():  # while any weight is a view of the file, all of it stays in memory
        parameter.data = parameter.data.clone()


def _centre_head(policy: Policy, name: str) -> None:
    """GPT-2's logits lie near -100, where bf16 counts in halves. Less their mean, they give the same probabilities."""
    exact = read_weights(name, torch.float32, scorer=False).get_output_embeddings().weight.detach()
    centred = (exact - exact.mean(dim=0)).to(policy.device, policy.dtype)
    policy.model.get_output_embeddings().weight = nn.Parameter(centred, requires_grad=False)


def load_policy(
    name: str, renderer: Renderer, precision: Precision, lora_rank: int | None = None, **holding: bool
) -> Policy:
    """`lora_rank` is that of the training to come, which `make_trainable` starts. `holding` goes to `read_weights`."""
    dtype = hardware.compute_dtype(precision)
    model = read_weights(name, _weight_dtype(dtype, lora_rank), scorer=False, **holding).to(hardware.device())
    renderer.add_stops(model.generation_config.eos_token_id)
    policy = Policy(model.requires_grad_(False), renderer, dtype)
    is_rounded = dtype == torch.bfloat16 and lora_rank != 0 and abs(policy.mean_logit) > FAR_LOGITS
    if is_rounded and policy.packs and model.config.tie_word_embeddings:
        _centre_head(policy, name)
    if lora_rank is None and policy.can_freeze:
        _for_inference(model, model, dtype)
    hardware.release_memory()  # the copies made on the way
    return policy


def load_scorer(
    name: str, renderer: Renderer, precision: Precision, lora_rank: int | None = None, **holding: bool
) -> Scorer:
    """With a `lora_rank`, a language model gets a new head to train. Without, a missing head is an error."""
    dtype = hardware.compute_dtype(precision)
    model = read_weights(name, _weight_dtype(dtype, lora_rank), scorer=True, new_head=lora_rank is not None, **holding)
    model.to(hardware.device()).score.float()
    scorer = Scorer(model.requires_grad_(False), renderer, dtype)
    if lora_rank is None:
        # transformers reads the last token that is not padding. TRL often pads with the end token, so skips that too.
        is_adapter = _base_of(name) != name
        scorer.padding = (renderer.tokenizer if is_adapter else model.config.get_text_config()).pad_token_id
    if lora_rank is None and scorer.can_freeze:
        _for_inference(model, model.base_model, dtype)
    hardware.release_memory()
    return scorer


def _adaptable(model: Any, heads: Sequence[str]) -> list[str]:
    """The trunk's linear layers, less those that a Mamba mixer reads directly, bypassing any adapter."""
    is_mamba = any("Mamba" in type(layer).__name__ for layer in model.modules())
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | Conv1D)
        and name.startswith(f"{model.base_model_prefix}.")
        and name.split(".")[1] not in heads
        and not (is_mamba and name.endswith(("out_proj", "dt_proj")))
    ]


def lora_config(model: Any, rank: int, task: str, heads: Sequence[str] = (), **more: Any) -> Any:
    hub.import_bitsandbytes()
    return peft.LoraConfig(
        task_type=task,
        r=rank,
        lora_alpha=2 * rank,
        target_modules=_adaptable(model, heads),
        modules_to_save=[*heads] or None,
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in model.modules()),
        **more,
    )


def make_trainable(network: Network, lora_rank: int, new_tokens: list[int] | None = None) -> None:
    """Train a LoRA adapter and the embeddings of `new_tokens`; at rank 0, everything."""
    model = network.model
    if lora_rank:
        if new_tokens:
            model.tie_weights()  # undoes any centring, since the new rows must fit the source's head too
        names = {layer: name for name, layer in model.named_modules()}
        tables = [model.get_input_embeddings(), model.get_output_embeddings()] if new_tokens else []
        tables = {id(table.weight): table for table in reversed(tables)}.values()  # type: ignore[assignment]
        task = "CAUSAL_LM" if isinstance(network, Policy) else "SEQ_CLS"
        rows = {names[table]: new_tokens for table in tables}
        config = lora_config(model, lora_rank, task, network.heads, trainable_token_indices=rows or None)
        # Past nn.Module's bookkeeping: it wraps the same weights, which would be listed twice.
        network.__dict__["adapter"] = peft.get_peft_model(model, config).eval()
    else:
        model.requires_grad_(True)
    linear.speed_up_training(model, network.dtype)
