"""The Chat page."""

import json
from collections.abc import Iterator
from typing import Any

import gradio as gr

from tercet.chat_ui import views, widgets
from tercet.chat_ui.services import Services
from tercet.chat_ui.widgets import PRIVATE, QUIET, Choice, Controls, Values, handler, while_replying
from tercet.messages import UserError
from tercet.prompting.conversation import Conversation

# What the first screen offers: (label, message, task, template, pattern)
EXAMPLES = [
    ("Translate “cheese” into French, one-shot", "cheese", "translation", "one-shot", "none"),
    (
        "Name fruits, in bullets",
        "Name some fruits. Give exactly 3 bullet points.",
        "chat",
        "zero-shot",
        "none",
    ),
    ("Judge a review, few-shot", "The plot dragged, and I left early.", "sentiment", "few-shot", "none"),
    ("Plan a dinner, asking me questions first", "Plan a dinner for me.", "chat", "zero-shot", "ask-first"),
]


class ChatPage:
    def __init__(self, services: Services):
        self.services = services
        self.conversation = gr.State(Conversation())  # each visitor gets a copy
        with gr.Row():
            with gr.Column(scale=5):
                self.log = widgets.chat_log(
                    examples=[{"text": label} for label, *_ in EXAMPLES],
                    editable="user",
                    height="min(58vh, 620px)",
                    elem_id="log",
                )
                self.box = widgets.message_box("Chat message")
                self.meter = gr.HTML(elem_id="meter")
                with gr.Accordion("The exact prompt", open=False):
                    self.prompt = gr.HTML(views.text("Send a message to see its tokens.", "note"), elem_id="prompt")
            with gr.Column(scale=2, min_width=340):
                task = widgets.task_picker(services, "chat")
                self.choice = Choice(services, next(iter(services.models)))
                self.controls = Controls(services, [self.choice], task, self.box)
                with gr.Row():
                    clear = gr.Button("Clear", min_width=80)
                    export = gr.Button("Export", min_width=80)

        inputs = {self.conversation, self.box, *self.controls.inputs}
        self.picked = [task, self.choice.template, self.choice.pattern]
        shown = [self.log, self.meter, self.prompt]
        outputs = [*shown, self.box]
        replying = [
            self.box.submit(self.send, inputs, outputs, api_name="chat", **QUIET),
            self.log.retry(self.retry, inputs, outputs, **PRIVATE),
            self.log.edit(self.edit, inputs, outputs, **PRIVATE),
            self.log.example_select(self.try_example, inputs, [*outputs, *self.picked], **PRIVATE),
        ]
        for event in replying:
            event.failure(self.recover, self.conversation, [self.log, self.box], **PRIVATE)
        self.box.stop(Conversation.stop, self.conversation, queue=False, **PRIVATE)
        gr.on([clear.click, self.log.clear], self.clear, self.conversation, shown, **PRIVATE)
        exported = gr.Textbox(visible=False)
        exporting = export.click(self.export, self.conversation, exported, **PRIVATE)
        exporting.success(None, exported, js="text => tercet.download('conversation.jsonl', text)")
        if services.feedback.saves_chat:
            self.log.like(self.rate, self.conversation, concurrency_limit=1, trigger_mode="multiple", **PRIVATE)

    @handler
    def send(self, values: Values) -> Iterator[Values]:
        yield from self._reply(values, values[self.box] or "", None, {self.box: while_replying(True, value="")})

    @handler
    def retry(self, values: Values, event: gr.RetryData) -> Iterator[Values]:
        turn = values[self.conversation].turn(event.index // 2)
        yield from self._reply(values, turn.message, event.index // 2, {})

    @handler
    def edit(self, values: Values, event: gr.EditData) -> Iterator[Values]:
        yield from self._reply(values, str(event.value), event.index // 2, {})

    @handler
    def try_example(self, values: Values, event: gr.SelectData) -> Iterator[Values]:
        _, message, *settings = EXAMPLES[event.index]
        picked = dict(zip(self.picked, settings, strict=True))
        yield from self._reply(values | picked, message, None, picked)

    def recover(self, conversation: Conversation) -> list[Any]:
        return [views.log(conversation.turns), while_replying(False)]

    def clear(self, conversation: Conversation) -> list[Any]:
        conversation.clear()
        return [[], "", ""]

    @handler
    def export(self, conversation: Conversation) -> str:
        if not conversation.turns:
            raise UserError("There is nothing to export yet.")
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in conversation.as_demonstrations())

    @handler
    def rate(self, conversation: Conversation, event: gr.LikeData) -> None:
        label = event.liked if isinstance(event.liked, bool) else None
        self.services.feedback.save_thumb(conversation.turn(event.index // 2), label)

    def _reply(self, values: Values, message: str, replaces: int | None, at_first: Values) -> Iterator[Values]:
        """`replaces` is the number of a turn that is done again; the turns after it go."""
        services, conversation, model = self.services, values[self.conversation], values[self.choice.model]
        strategy = self.controls.strategy(values, self.choice)
        turn = services.next_turn(conversation, message, strategy, model, replaces)
        services.feedback.save_prompt(turn)
        conversation.add(turn, replaces)
        at_first = {self.box: while_replying(True)} | at_first
        for _ in services.stream([turn], [model]):
            yield {self.log: views.log(conversation.turns)} | at_first
            at_first = {}
        is_shown = turn in conversation.turns  # not if the visitor has cleared the chat meanwhile
        details = {self.meter: views.context(turn), self.prompt: views.tokens(turn)} if is_shown else {}
        yield {self.log: views.log(conversation.turns), self.box: while_replying(False)} | details
