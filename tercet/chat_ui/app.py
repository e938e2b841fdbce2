"""The pages, put together and served."""

import os
import sys
import webbrowser
from pathlib import Path
from secrets import compare_digest

import gradio as gr
from starlette.middleware import Middleware

from tercet.chat_ui.chat_page import ChatPage
from tercet.chat_ui.compare_page import ComparePage
from tercet.chat_ui.guard import Guard
from tercet.chat_ui.rank_page import RankPage
from tercet.chat_ui.report_page import ReportPage
from tercet.chat_ui.services import Services
from tercet.chat_ui.side_page import SidePage
from tercet.chat_ui.tasks_page import TasksPage
from tercet.chat_ui.widgets import PRIVATE
from tercet.messages import UserError, say
from tercet.settings import LOOPBACK, ChatSettings

AT_ONCE = 16  # requests of one kind that are served together
QUEUE = 64  # and how many more may wait
# System fonts, since Gradio's own come from Google; and darker notes than its own, which are hard to read.
THEME = gr.themes.Default(
    primary_hue="indigo", font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]
).set(body_text_color_subdued="*neutral_500", body_text_color_subdued_dark="*neutral_400")


def build_app(services: Services, to_rank: bool = False) -> gr.Blocks:
    notice = "A small model gets many facts wrong."
    if services.settings.feedback:
        notice += " <b>Your prompts and thumbs are saved for training, and others may see your prompts under Rank.</b>"
    with gr.Blocks(title="Tercet", fill_width=True, analytics_enabled=False) as app:
        gr.HTML(f"<h1>Tercet</h1><p>{notice}</p>", elem_id="header")
        with gr.Tabs(selected="rank" if to_rank else None):
            with gr.Tab("Chat"):
                chat_page = ChatPage(services)
            with gr.Tab("Side by side"):
                side_page = SidePage(services)
            with gr.Tab("Compare"):
                compare_page = ComparePage(services)
            with gr.Tab("Rank", id="rank") as tab:
                RankPage(services, app, tab, is_first=to_rank)
            with gr.Tab("Tasks"):
                tasks_page = TasksPage(services)
            with gr.Tab("Report") as tab:
                ReportPage(services, tab)
        lists = [chat_page.controls.task, side_page.controls.task, compare_page.task, tasks_page.source]
        for event in (app.load, tasks_page.saving.success):
            event(lambda: [gr.update(choices=services.tasks.names()) for _ in lists], outputs=lists, **PRIVATE)
    app.queue(max_size=QUEUE, default_concurrency_limit=AT_ONCE, api_open=False)
    # Gradio polls its queue a thousand times a second, which interrupts the model, and has no setting for that.
    app._queue.sleep_when_free, app._queue.progress_update_sleep_when_free = 0.02, 0.2
    return app


def launch(app: gr.Blocks, settings: ChatSettings) -> str:
    """Start serving, and return the address."""

    def admits(name: str, password: str) -> bool:
        return compare_digest(f"{name}:{password}".encode(), str(settings.login).encode())

    here = Path(__file__).parent
    try:
        _, address, _ = app.launch(
            server_name=f"[{settings.host}]" if ":" in settings.host else settings.host,
            server_port=settings.port,
            auth=admits if settings.login else None,
            app_kwargs={"middleware": [Middleware(Guard, hosts=None if settings.login else LOOPBACK)]},
            max_threads=8 * AT_ONCE,
            prevent_thread_lock=True,
            quiet=True,
            inline=False,
            # Each of these is on by default, or can be turned on from the environment.
            share=False,
            enable_monitoring=False,
            run_history=False,
            ssr_mode=False,
            mcp_server=False,
            footer_links=[],
            theme=THEME,
            css_paths=here / "style.css",
            head=f"<script>{(here / 'script.js').read_text(encoding='utf-8')}</script>",
        )
    except OSError as error:
        place = f"{settings.host}, port {settings.port}" if settings.port else settings.host
        raise UserError(f"cannot listen on {place}; try another --port or --host") from error
    return address


def chat(settings: ChatSettings) -> None:
    """Serve the pages until interrupted."""
    app = build_app(Services(settings))
    address = launch(app, settings)
    say(f"Chat at {address} (Ctrl-C stops it)")
    if sys.stdout.isatty() and (sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()):
        webbrowser.open(address)
    app.block_thread()
