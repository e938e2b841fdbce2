"""Load policies and scorers."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import nn
from transformers.modeling_layers import GenericForSequenceClassification

from tercet import hub
from tercet.engine import hardware, linear, shards
from tercet.engine.configs import base_of, classifies, has_encoder, load_config, loading, remote_code
from tercet.engine.networks import Policy, Scorer
from tercet.engine.renderer import Renderer
from tercet.messages import UserError
from tercet.settings import Precision

UNSTATED_CONTEXT = 2**16  # recurrent models state no limit
FAR_LOGITS = 32


def load_renderer(name: str, max_length: int | None = None, may_encode: bool = False) -> Renderer:
    """`may_encode` allows an encoder-decoder, which Tercet can prompt but not train."""
    with loading(name):
        config = load_config(name)
        encodes = has_encoder(config)
        if encodes and not (may_encode and config.is_encoder_decoder):
            raise UserError(f"{name} is a {config.model_type} model; Tercet needs a decoder-only model")
        has_own = not Path(name).is_dir() or any(Path(name).glob("tokenizer*"))
        tokenizer = transformers.AutoTokenizer.from_pretrained(name if has_own else base_of(name), **remote_code())
        if tokenizer.eos_token is None or not tokenizer.encode("a", add_special_tokens=False):
            raise UserError(f"{name} has no tokenizer with an end-of-text token")
        unstated = min(tokenizer.model_max_length, UNSTATED_CONTEXT) if encodes else UNSTATED_CONTEXT
        context = getattr(config.get_text_config(), "max_position_embeddings", None) or unstated
        return Renderer(tokenizer, min(context, max_length or context), has_encoder=encodes)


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
        base = base_of(name)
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
        is_scorer = classifies(config)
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
            # Not zeros: the trunk would get no gradient until the head had grown. By layer, the head is already on
            # the GPU, whose generator would give the same seed other numbers.
            drawn = torch.empty_like(model.score.weight, device="cpu").normal_(std=model.score.in_features**-0.5)
            model.score.weight.data.copy_(drawn)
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
        is_adapter = base_of(name) != name
        scorer.padding = (renderer.tokenizer if is_adapter else model.config.get_text_config()).pad_token_id
    if lora_rank is None and scorer.can_freeze:
        _for_inference(model, model.base_model, dtype)
    hardware.release_memory()
    return scorer
