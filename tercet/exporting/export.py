"""The `export` command."""

import shutil
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from tercet.engine.choices import model_choices
from tercet.engine.configs import is_writer
from tercet.engine.folders import LOCK, locked
from tercet.engine.identity import was_trained_from
from tercet.engine.models import load_renderer
from tercet.exporting import gguf, lineage
from tercet.exporting.card import card
from tercet.files import PARTIAL, filling
from tercet.messages import UserError, explain, say
from tercet.settings import ExportSettings

# The stage's other files hold local paths, and prompts from the data.
MODEL_FILES = ("*.safetensors", "*.safetensors.index.json", "config.json", "generation_config.json")


def _write(chain: list[lineage.Stage], folder: Path, converter: Path | None, kind: str) -> None:
    model, adapted = chain[-1].folder, lineage.adapted(chain)
    renderer = load_renderer(str(model))
    renderer.add_stops(transformers.GenerationConfig.from_pretrained(model).eos_token_id)
    for path in (path for pattern in MODEL_FILES for path in model.glob(pattern)):
        shutil.copyfile(path, folder / path.name)
    renderer.tokenizer.save_pretrained(folder)
    if converter:
        gguf.convert(converter, folder, kind)
    else:
        say(f"no GGUF file is written: for llama.cpp, pass --llama-cpp FOLDER, where its {gguf.CONVERTER} is")
    if adapted and not was_trained_from(adapted[0].folder, adapted[0].source):
        say(f"no adapter is written: {adapted[0].source}, which it needs, is gone or has changed")
        adapted = []
    elif not adapted:
        say("no adapter is written: the last stage trained all weights")
    if adapted:
        lineage.write_adapter(adapted, folder / "adapter")
        renderer.tokenizer.save_pretrained(folder / "adapter")
    (folder / "Modelfile").write_text(gguf.modelfile(renderer, bool(converter)), encoding="utf-8")
    base = adapted[0].source if adapted else None
    (folder / "README.md").write_text(card(folder.name, chain, base), encoding="utf-8")


def _push(folder: Path, repository: str, is_public: bool) -> str:
    try:
        address = huggingface_hub.create_repo(repository, private=not is_public, exist_ok=True)
        huggingface_hub.upload_folder(repo_id=address.repo_id, folder_path=folder)
    except Exception as error:  # the library raises many kinds, for a missing login as for a dead network
        raise UserError(f"{folder} is written, but could not be pushed to {repository}: {explain(error)}") from None
    return str(address)


def export(settings: ExportSettings) -> dict[str, Any]:
    """Write `settings.out`, and return its files. They appear once all are whole."""
    model, out = next(iter(model_choices([settings.model]).values())), Path(settings.out).resolve()
    if not is_writer(model) or not (chain := lineage.stages(model)):
        raise UserError(f"{settings.model} is not a finished folder of sft, ppo, dpo or run")
    if out.is_file() or (out.is_dir() and {path.name for path in out.iterdir()} - {LOCK, PARTIAL}):
        raise UserError(f"{settings.out} already holds something; choose another --out")
    converter = gguf.find_converter(settings.llama_cpp)
    with locked(out), filling(out) as partial:
        _write(chain, partial, converter, settings.gguf_type)
    result = {"out": settings.out, "files": sorted(path.name for path in out.iterdir())}
    return result | ({"pushed": _push(out, settings.push, settings.public)} if settings.push else {})
