"""The Compare page: `tercet compare`, with its progress, plot and replies."""

import json
import time
from collections.abc import Iterator
from typing import Any

import gradio as gr

from tercet.chat_ui import views, widgets
from tercet.chat_ui.services import FRAME_SECONDS, Services
from tercet.chat_ui.widgets import PATTERNS, PRIVATE, QUIET, SELECTIONS, PatternFields, Values, handler
from tercet.messages import UserError, explain
from tercet.prompting import results
from tercet.prompting.comparing import Experiment
from tercet.settings import CompareSettings, build

SHOTS = [0, 1, 2, 3, 5, 8, 16]
MOST_ITEMS = 1000
MOST_REPLIES = 20_000


class ComparePage:
    def __init__(self, services: Services):
        self.services = services
        self.replies = gr.State([])  # for each strategy, a row per item
        labels = list(services.models)
        measures = [("the task's own", "own"), ("accuracy", "accuracy"), ("token F1", "f1")]
        with gr.Row():
            with gr.Column(scale=2, min_width=320):
                self.task = widgets.task_picker(services, "sentiment")
                self.models = gr.CheckboxGroup(labels, value=labels[:3], label="Models")
                self.shots = gr.CheckboxGroup(SHOTS, value=[0, 1, 5], label="Shots")
                with gr.Accordion("Patterns, examples and measure", open=False):
                    self.patterns = gr.CheckboxGroup(PATTERNS, value=["none"], label="Patterns")
                    self.fields = PatternFields([self.patterns])
                    self.examples = gr.CheckboxGroup(
                        SELECTIONS, value=["random"], label="Examples", info=widgets.SIMILAR_NOTE
                    )
                    measures += [("reward", "reward")] if services.reward else []
                    self.measure = gr.Radio(measures, value="own", label="Measure")
                    self.limit = gr.Slider(2, MOST_ITEMS, 100, step=1, precision=0, label="Items, at most")
                with gr.Row():
                    start = gr.Button("Run", variant="primary", min_width=80)
                    self.stop = gr.Button("Stop", min_width=80, interactive=False)
            with gr.Column(scale=5):
                about = "Every strategy answers the same items. The result says which differences are more than chance."
                self.status = gr.HTML(views.text(about, "note"), elem_id="comparison")
                with gr.Column(visible=False) as self.details:
                    self.plot = gr.Plot(show_label=False, format="png", elem_id="plot")
                    self.strategy = gr.Dropdown([], label="Replies of", filterable=False)
                    self.items = gr.HTML(elem_id="replies")
                    download = gr.Button("Download the table as JSONL")
                self.rows = gr.Textbox(visible=False)

        inputs = {self.task, self.models, self.shots, self.patterns, self.examples, self.measure, self.limit}
        outputs = [self.status, self.details, self.plot, self.strategy, self.items, self.rows, self.replies, self.stop]
        running = start.click(
            self.run, {*inputs, *self.fields.inputs}, outputs, api_name="compare", concurrency_limit=2, **QUIET
        )
        running.failure(self.give_up, outputs=[self.status, self.details, self.stop], **PRIVATE)
        self.stop.click(self.give_up, outputs=[self.status, self.details, self.stop], cancels=[running], **PRIVATE)
        self.strategy.input(self.show_replies, [self.replies, self.strategy], self.items, **PRIVATE)
        download.click(None, self.rows, js="text => tercet.download('comparison.jsonl', text)")

    @handler
    def run(self, values: Values) -> Iterator[Values]:
        services, worker = self.services, self.services.worker
        settings, task = self._settings(values), services.tasks.get(values[self.task])
        asked = len(task.items[: settings.limit])
        for picked in (settings.model, settings.shots, settings.patterns, settings.examples):
            asked *= len(picked)
        if asked > MOST_REPLIES:
            raise UserError(f"That is {asked:,} replies, and the page runs {MOST_REPLIES:,}; use `tercet compare`.")
        yield {
            self.status: views.meter(0, 1, "Building the prompts"),
            self.details: gr.update(visible=False),
            self.stop: gr.update(interactive=True),
        }
        renderers = {label: services.renderers[label] for label in settings.model}
        experiment = worker.call(Experiment, task, renderers, settings, services.reward)
        done, shown_at = 0, 0.0
        try:
            for finished in worker.iterate(experiment.run(lambda label: services.sampler(label).policy)):
                done += finished
                if time.monotonic() > shown_at + FRAME_SECONDS:
                    shown_at = time.monotonic()
                    yield {
                        self.status: views.meter(done, experiment.total, f"{done:,} of {experiment.total:,} replies")
                    }
        except RuntimeError as error:
            raise UserError(f"The model failed: {explain(error)}") from error
        rows = experiment.rows()
        replies = [self._cells(experiment, index) for index in range(len(rows))]
        best = [row["verdict"] for row in rows].index("best")
        yield {
            self.status: views.text(results.verdict(rows), "verdict") + views.table(results.table(rows), "figures"),
            self.details: gr.update(visible=True),
            self.plot: results.plot(rows),
            self.strategy: gr.update(choices=[(name, at) for at, name in enumerate(results.names(rows))], value=best),
            self.items: self.show_replies(replies, best),
            self.rows: "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
            self.replies: replies,
            self.stop: gr.update(interactive=False),
        }

    def give_up(self) -> list[Any]:
        return [
            views.text("The comparison did not finish.", "note"),
            gr.update(visible=False),
            gr.update(interactive=False),
        ]

    def show_replies(self, replies: list[list[list[str]]], index: int) -> str:
        return views.table(replies[index]) if replies else ""

    def _settings(self, values: Values) -> CompareSettings:
        picked = {"model": self.models, "shots": self.shots, "patterns": self.patterns, "examples": self.examples}
        chosen: dict[str, Any] = {name: values[part] for name, part in picked.items()}
        if not all(chosen.values()):
            raise UserError("Tick at least one model, shot count, pattern and kind of example.")
        measure = None if values[self.measure] == "own" else values[self.measure]
        more = {"task": values[self.task], "measure": measure, "limit": values[self.limit]}
        return build(
            CompareSettings, chosen | more | self.fields.read(values) | {"embedder": self.services.settings.embedder}
        )

    def _cells(self, experiment: Experiment, index: int) -> list[list[str]]:
        measure = experiment.measure
        rows = [
            [row["input"], row["response"], " | ".join(row["outputs"]), f"{row[measure]:.2f}"]
            for row in experiment.replies(index)
        ]
        return [["input", "reply", "accepted", results.MEASURE_NAMES[measure]], *rows]
