"""The Gradio chat."""

from tercet.chat_ui.page import chat

__all__ = ["chat"]
