"""The chat page."""

import os
import sys
import webbrowser
from collections.abc import Iterator
from functools import lru_cache
from html import escape
from typing import Any

import gradio as gr

from tercet.chat_ui.choices import model_choices
from tercet.data.records import Message, Unusable, assistant, user
from tercet.engine.models import load_policy, load_renderer
from tercet.engine.networks import Policy
from tercet.messages import UserError, say
from tercet.prompting.replying import stream_reply
from tercet.prompting.tasks import TASKS
from tercet.prompting.templates import SHOTS, Pair
from tercet.settings import ChatSettings

EXAMPLES = [
    "What is the capital of Italy? Put your reply in double quotes.",
    "Name some fruits. Give exactly 3 bullet points.",
    "Which planet do we live on? Use at most 2 words.",
]
MODELS_IN_MEMORY = 3


def _shown(history: list[Pair]) -> list[Message]:
    """Escaped, since Gradio renders HTML even without Markdown: tags would vanish, and images be fetched."""
    return [turn for asked, answered in history for turn in (user(escape(asked)), assistant(escape(answered)))]


def build_page(settings: ChatSettings) -> gr.Blocks:
    models = model_choices(settings.model)
    renderers = {label: load_renderer(location) for label, location in models.items()}  # checks the names

    @lru_cache(maxsize=MODELS_IN_MEMORY)
    def policy(label: str) -> Policy:
        return load_policy(models[label], renderers[label], settings.precision)

    def respond(
        message: str, history: list[Pair], task: str, template: str, model: str, temperature: float
    ) -> Iterator[tuple[list[Message], list[Pair], Any]]:
        try:
            if not message.strip():
                raise UserError("Type a message first.")
            replies = stream_reply(
                policy(model), TASKS[task], SHOTS[template], history, message, settings.max_new_tokens, temperature
            )
            for count, reply in enumerate(replies):
                turns = [*history, (message, reply)]
                yield _shown(turns), turns, gr.skip() if count else ""  # a refused message stays in the box
        except (UserError, Unusable) as error:
            raise gr.Error(escape(str(error)), print_exception=False) from None

    def use_example(chosen: gr.SelectData) -> str:
        return chosen.value["text"]

    first = next(iter(models))
    policy(first)
    with gr.Blocks(title="Tercet", fill_width=True, analytics_enabled=False, fill_height=True) as page:
        gr.Markdown("## Tercet\nA small model gets many facts wrong. Do not rely on its answers.")
        with gr.Row():
            model = gr.Radio(list(models), value=first, label="Model", min_width=280)
            template = gr.Radio(list(SHOTS), value="zero-shot", label="Template", min_width=380)
            task = gr.Dropdown(list(TASKS), value="Chat", label="Task")
            top = max(1.5, settings.temperature)
            temperature = gr.Slider(0, top, value=settings.temperature, step=0.1, label="Temperature", min_width=200)
        examples = [{"text": text} for text in EXAMPLES]
        log = gr.Chatbot(
            render_markdown=False, latex_delimiters=[], show_label=False, buttons=[], examples=examples, scale=1
        )
        box = gr.Textbox(placeholder="Message", show_label=False, autofocus=True, submit_btn=True, stop_btn=True)
        history = gr.State([])  # each visitor's own (message, reply) pairs, unescaped

        inputs = [box, history, task, template, model, temperature]
        replying = box.submit(respond, inputs, [log, history, box], api_name="chat", show_progress="hidden")
        box.stop(None, cancels=[replying])
        log.clear(lambda: ([], []), outputs=[log, history], cancels=[replying], api_visibility="private")
        log.example_select(use_example, outputs=box, api_visibility="private", show_progress="hidden")
    return page.queue(max_size=32)


def launch(page: gr.Blocks, port: int | None) -> str:
    """Serve on this machine alone, and return the address."""
    _, address, _ = page.launch(
        server_name="127.0.0.1",
        server_port=port,
        share=False,
        prevent_thread_lock=True,
        quiet=True,
        enable_monitoring=False,
        run_history=False,
        max_file_size=1,  # the page takes no files, but Gradio always has an upload route
        ssr_mode=False,
        footer_links=[],
        theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
    )
    return address


def chat(settings: ChatSettings) -> None:
    """Serve the chat until interrupted."""
    page = build_page(settings)
    address = launch(page, settings.port)
    say(f"Chat at {address} (Ctrl-C stops it)")
    if sys.stdout.isatty() and (sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()):
        webbrowser.open(address)
    page.block_thread()
