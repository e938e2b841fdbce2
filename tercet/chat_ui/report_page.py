"""The Report page: how the offered models were trained."""

from functools import cache
from html import escape
from pathlib import Path

import gradio as gr

from tercet.chat_ui import views
from tercet.chat_ui.services import Services
from tercet.chat_ui.widgets import PRIVATE, handler
from tercet.evaluation.html_report import report
from tercet.messages import UserError

NONE = "Only models that Tercet trained have a report. Name a finished run or stage in --model."


def _has_report(folder: Path) -> bool:
    return (folder / "summary.json").is_file() and any(
        (folder / name).is_file() for name in ("run.json", "metrics.jsonl")
    )


class ReportPage:
    def __init__(self, services: Services, tab: gr.Tab):
        names = dict.fromkeys([*services.names, *filter(None, [services.settings.reward])])
        self.names = [name for name in names if _has_report(Path(name))]
        if not self.names:
            gr.HTML(views.text(NONE, "note"))
            return
        self.report = cache(lambda name: services.worker.call(report, Path(name)))  # matplotlib takes one thread
        picker = gr.Dropdown(self.names, label="Run", filterable=False, visible=len(self.names) > 1)
        gr.on([tab.select, picker.input], self.show, picker, gr.HTML(elem_id="report"), **PRIVATE)

    @handler
    def show(self, name: str | None) -> str:
        try:
            page = self.report(name or self.names[0])
        except OSError as error:
            raise UserError(f"The report needs {error.filename}: {error.strerror}.") from None
        return f'<iframe title="Training report" sandbox srcdoc="{escape(page)}"></iframe>'
