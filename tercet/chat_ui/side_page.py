"""The Side by side page: one message to two or three columns, each with its own model and strategy."""

from collections.abc import Iterator
from typing import Any

import gradio as gr

from tercet.chat_ui import views, widgets
from tercet.chat_ui.services import Services
from tercet.chat_ui.vote_panel import VotePanel
from tercet.chat_ui.widgets import PRIVATE, QUIET, TEMPLATES, Choice, Controls, Values, handler, while_replying
from tercet.prompting.conversation import Conversation

MOST_COLUMNS = 3


class SidePage:
    def __init__(self, services: Services):
        self.services = services
        self.conversations = gr.State([Conversation() for _ in range(MOST_COLUMNS)])
        models = list(services.models)[:MOST_COLUMNS][::-1]  # a run's are then base, SFT and PPO
        by_shots = [(models[-1], template) for template in TEMPLATES]
        by_model = [(model, TEMPLATES[0]) for model in models]
        first = by_model if len(models) > 1 else by_shots

        with gr.Row(equal_height=True):
            task = widgets.task_picker(services, "chat")
            self.count = gr.Radio([2, 3], value=len(first), label="Columns")
            with gr.Column(min_width=200):
                across_models = gr.Button("Model against model", size="sm", visible=len(models) > 1)
                across_shots = gr.Button("Zero, one and few shots", size="sm")
        self.choices, self.logs, self.meters, columns = [], [], [], []
        with gr.Row():
            for index, (model, template) in enumerate([*first, by_shots[-1]][:MOST_COLUMNS]):
                with gr.Column(visible=index < len(first), min_width=300, elem_classes="side") as column:
                    with gr.Row():
                        self.choices.append(Choice(services, model, template, compact=True))
                    self.logs.append(widgets.chat_log(height="min(44vh, 460px)"))
                    self.meters.append(gr.HTML())
                columns.append(column)
        self.box = widgets.message_box("Message to every column")
        self.controls = Controls(services, self.choices, task, self.box)
        clear = gr.Button("Clear all")
        VotePanel(services, self.choices, self.count, self.controls)

        inputs = {self.conversations, self.box, self.count, *self.controls.inputs}
        shown = [*self.logs, *self.meters]
        sending = self.box.submit(self.send, inputs, [*shown, self.box], api_name="side_by_side", **QUIET)
        sending.failure(lambda: while_replying(False), outputs=self.box, **PRIVATE)
        self.box.stop(self.stop, self.conversations, queue=False, **PRIVATE)
        gr.on([clear.click, *(log.clear for log in self.logs)], self.clear, self.conversations, shown, **PRIVATE)
        self.count.change(self.show_columns, self.count, columns, **PRIVATE)
        pickers = [part for choice in self.choices for part in (choice.model, choice.template)]
        for button, preset in ((across_models, by_model), (across_shots, by_shots)):
            settings = [len(preset), *(value for pair in preset for value in pair)]
            targets = [self.count, *pickers][: len(settings)]
            # Replies from the earlier set-up would be sent as this one's history.
            button.click(lambda settings=settings: settings, outputs=targets, **PRIVATE)
            button.click(self.clear, self.conversations, shown, **PRIVATE)

    @handler
    def send(self, values: Values) -> Iterator[Values]:
        services, message = self.services, values[self.box] or ""
        columns = list(zip(values[self.conversations], self.choices[: values[self.count]], strict=False))
        models = [values[choice.model] for _, choice in columns]
        turns = []  # all are checked before any is added
        for (conversation, choice), model in zip(columns, models, strict=True):
            conversation.seed = columns[0][0].seed  # the same random examples in every column
            strategy = self.controls.strategy(values, choice)
            turns.append(services.next_turn(conversation, message, strategy, model))
        services.feedback.save_prompt(turns[0])
        for (conversation, _), turn in zip(columns, turns, strict=True):
            conversation.add(turn)

        def logs() -> Values:
            return {log: views.log(one.turns) for log, one in zip(self.logs, values[self.conversations], strict=True)}

        at_first = {self.box: while_replying(True, value="")}
        for _ in services.stream(turns, models):
            yield logs() | at_first
            at_first = {}
        meters = dict(zip(self.meters, map(views.context, turns), strict=False))
        yield logs() | meters | {self.box: while_replying(False)}

    def stop(self, conversations: list[Conversation]) -> None:
        for conversation in conversations:
            conversation.stop()

    def clear(self, conversations: list[Conversation]) -> list[Any]:
        for conversation in conversations:
            conversation.clear()
        return [[]] * MOST_COLUMNS + [""] * MOST_COLUMNS

    def show_columns(self, count: int) -> list[Any]:
        return [gr.update(visible=index < count) for index in range(MOST_COLUMNS)]
