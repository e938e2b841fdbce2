"""The Tasks page: type a task in, or read it from a file, and save it."""

import tempfile
from base64 import b64decode
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr

from tercet.chat_ui import views, widgets
from tercet.chat_ui.services import Services
from tercet.chat_ui.widgets import PRIVATE, QUIET, handler
from tercet.messages import UserError, quiet
from tercet.prompting import library
from tercet.prompting.tasks import Task, load_task

MOST_BYTES = 2_000_000  # of a task, typed or from a file
ENDINGS = (".jsonl", ".json")  # nothing compressed, whose size says nothing of what it holds
MEASURES = [("accuracy (exact match)", "accuracy"), ("token F1 (free text)", "f1"), ("reward", "reward")]


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise UserError(f"The page takes tasks of up to {MOST_BYTES // 10**6} MB. Name a larger file with --task.")


class TasksPage:
    def __init__(self, services: Services):
        self.tasks = services.tasks
        with gr.Row():
            with gr.Column(scale=2, min_width=320):
                name = gr.Textbox(label="Name", max_lines=1)
                instruction = gr.Textbox(label="Description", placeholder="Write the plural of the noun:")
                measure = gr.Radio(MEASURES, value="accuracy", label="Measure")
                overwrite = gr.Checkbox(label="Replace a saved task of this name")
                save = gr.Button("Save task", variant="primary")
                status = gr.HTML(views.text("Every visitor can use a saved task.", "note"), elem_id="task-status")
            with gr.Column(scale=5):
                with gr.Row(equal_height=True):
                    self.source = widgets.task_picker(services, None, "Start from")
                    upload = gr.Button("Read a file (JSONL or JSON)")
                items = gr.Textbox(
                    label="Items",
                    info="One a line, with | between accepted answers. Columns pasted from a spreadsheet work too.",
                    placeholder="mouse => mice\ncactus => cacti | cactuses",
                    lines=16,
                    max_lines=16,
                    autoscroll=False,
                )
        form = [name, instruction, measure, items]
        self.source.input(self.copy, self.source, form, **PRIVATE)
        # The browser reads the file and sends it as text, so the server needs no upload route.
        file = [gr.Textbox(visible=False), gr.Textbox(visible=False)]
        choose = f"() => tercet.chooseFile('{','.join(ENDINGS)}', {MOST_BYTES + 1})"
        upload.click(self.read_file, file, form, js=choose, api_name="read_task", **QUIET)
        self.saving = save.click(
            self.save, [*form, overwrite], status, api_name="save_task", concurrency_limit=1, **QUIET
        )

    @handler
    def copy(self, name: str) -> list[str]:
        return self._form(name, self.tasks.get(name))

    @handler
    def read_file(self, name: str, encoded: str) -> Any:
        if not name:  # the visitor chose none
            return gr.skip()
        content, ending = b64decode(encoded), Path(name).suffix.lower()
        _check_size(len(content))
        if ending not in ENDINGS:
            raise UserError("The page reads JSONL and JSON files. Paste a spreadsheet's columns as items.")
        with tempfile.TemporaryDirectory() as folder, quiet():
            path = Path(folder, f"task{ending}")
            path.write_bytes(content)
            try:
                task = load_task(str(path))
            except UserError as error:
                raise UserError(str(error).replace(str(path), name)) from None
        if task.dropped:
            gr.Warning(escape(task.dropped.replace(str(path), name)), duration=None)
        return self._form(Path(name).stem, task)

    @handler
    def save(self, name: str, instruction: str, measure: Any, lines: str, overwrite: bool) -> str:
        _check_size(len(f"{instruction}{lines}".encode()))
        task = Task((instruction or "").strip(), library.read_lines(lines or ""), measure)
        path = self.tasks.save(name or "", task, overwrite)
        return views.text(f"Saved {len(task.items)} items in {path}. The other pages now offer it.")

    def _form(self, name: str, task: Task) -> list[str]:
        return [name, task.instruction, task.measure, library.as_lines(task.items)]
