"""What llama.cpp and Ollama need."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tercet.data.records import Message, Unusable, assistant, user
from tercet.engine.renderer import Renderer
from tercet.messages import UserError, say

CONVERTER = "convert_hf_to_gguf.py"
GGUF = "model.gguf"


def find_converter(llama_cpp: str | None) -> Path | None:
    if llama_cpp is None:
        return Path(found) if (found := shutil.which(CONVERTER)) else None
    converter = Path(llama_cpp, CONVERTER) if Path(llama_cpp).is_dir() else Path(llama_cpp)
    if not converter.is_file():
        raise UserError(f"no such file: {converter}; --llama-cpp should name a checkout of llama.cpp")
    return converter


def convert(converter: Path, folder: Path, kind: str) -> None:
    say(f"converting with {converter}")
    command = [sys.executable, converter, folder, "--outfile", folder / GGUF, "--outtype", kind]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise UserError("llama.cpp's converter failed:\n" + "\n".join(done.stderr.strip().splitlines()[-3:]))


def _around(renderer: Renderer, messages: list[Message]) -> list[str]:
    """What the chat template writes before, between and after messages whose text is one mark."""
    ids = renderer.prompt_ids(messages)
    own = ids[len(renderer.text_ids("")) :]  # Ollama adds the start token itself
    return re.split("§+", renderer.tokenizer.decode(own, clean_up_tokenization_spaces=False))


def ollama_template(renderer: Renderer) -> str:
    """The chat template in Go's language, which Ollama takes in place of Jinja."""

    def literal(text: str) -> str:
        return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if text else ""

    start, to_reply, to_next, opened = _around(renderer, [user("§"), assistant("§"), user("§")])
    try:
        before, after, _ = _around(renderer, [{"role": "system", "content": "§"}, user("§")])
    except (Unusable, ValueError):  # no system turn, so its text opens the first message
        before, after = start, "\n"
    lead = to_reply.removeprefix(opened) if to_reply.startswith(opened) else ""
    return (
        f"{{{{ if .System }}}}{literal(before)}{{{{ .System }}}}{literal(after)}{{{{ else }}}}{literal(start)}"
        "{{ end }}{{ range .Messages }}"
        f'{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}{literal(opened)}'
        f'{{{{ else if eq .Role "assistant" }}}}{literal(lead)}{{{{ .Content }}}}{literal(to_next)}'
        "{{ end }}{{ end }}"
    )


def modelfile(renderer: Renderer, has_gguf: bool) -> str:
    """Without a GGUF file, Ollama converts the folder's weights itself."""
    stops = [f'PARAMETER stop "{renderer.tokenizer.decode([token])}"' for token in sorted(renderer.stop_ids)]
    lines = [f"FROM ./{GGUF}" if has_gguf else "FROM .", f'TEMPLATE """{ollama_template(renderer)}"""', *stops]
    lines.append("PARAMETER repeat_penalty 1")  # Ollama's own default would change what the model learned to say
    return "\n".join(lines) + "\n"
