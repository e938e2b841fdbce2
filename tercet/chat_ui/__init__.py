"""The Gradio pages."""

from tercet.chat_ui.app import chat

__all__ = ["chat"]
