"""Parts that several pages have."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from html import escape
from typing import Any, get_args

import gradio as gr

from tercet.chat_ui.services import Services
from tercet.data.records import Unusable
from tercet.messages import UserError
from tercet.prompting.conversation import Strategy
from tercet.prompting.patterns import make_pattern
from tercet.settings import MOST_RIVALS, PatternName, TemplateSettings

Values = dict[Any, Any]  # by component: what Gradio gives a handler, and takes from it
QUIET: dict[str, Any] = {"show_progress": "hidden"}
PRIVATE: dict[str, Any] = QUIET | {"api_visibility": "private"}
TEMPLATES = ["zero-shot", "one-shot", "few-shot"]
PATTERNS = list(get_args(PatternName))
SELECTIONS = [("fixed", "fixed"), ("random", "random"), ("most similar", "similar")]
SIMILAR_NOTE = "Most similar downloads a small embedding model on first use."
MOST_SHOTS = 32
MOST_TOKENS = 1024


@contextmanager
def _shown_to_visitor() -> Iterator[None]:
    try:
        yield
    except (UserError, Unusable, UnicodeError) as error:
        raise gr.Error(escape(str(error)), print_exception=False) from None
    except OSError as error:
        raise gr.Error(escape(f"Nothing was saved: {error.strerror}.")) from error


def handler(function: Callable[..., Any]) -> Callable[..., Any]:
    """Shows the faults that a visitor can act on. Gradio hides the message of any other."""

    @wraps(function)
    def streaming(*arguments: Any) -> Iterator[Any]:
        with _shown_to_visitor():
            yield from function(*arguments)

    return streaming if inspect.isgeneratorfunction(function) else _shown_to_visitor()(function)


def chat_log(**options: Any) -> gr.Chatbot:
    plain: dict[str, Any] = {"render_markdown": False, "latex_delimiters": [], "group_consecutive_messages": False}
    return gr.Chatbot(show_label=False, buttons=[], **plain, **options)


def message_box(label: str) -> gr.Textbox:
    return gr.Textbox(placeholder="Message", label=label, show_label=False, submit_btn=True, max_lines=8)


def while_replying(is_replying: bool, **more: Any) -> Any:
    """The message box, with Stop in the place of Send."""
    return gr.update(submit_btn=not is_replying, stop_btn=is_replying, **more)


class PatternFields:
    """The words that some patterns need, each shown only while one of `pickers` has its pattern."""

    def __init__(self, pickers: list[Any]):
        defaults = TemplateSettings(task="chat")
        self.persona = gr.Textbox(defaults.persona, label="The model is", visible=False)
        self.context = gr.Textbox("", label="Context", placeholder="What it should know", visible=False)
        self.style = gr.Textbox(defaults.style, label="Rewrite in", visible=False)
        self.inputs = [self.persona, self.context, self.style]

        def show(*picked: str | list[str]) -> list[Any]:
            names = [name for one in picked for name in (one if isinstance(one, list) else [one])]
            return [gr.update(visible=name in names) for name in ("persona", "persona", "rewrite")]

        gr.on([picker.change for picker in pickers], show, pickers, self.inputs, **PRIVATE)

    def read(self, values: Values) -> dict[str, str]:
        return dict(zip(("persona", "context", "style"), (values[field] for field in self.inputs), strict=True))


class Choice:
    """A model, and how it is prompted."""

    def __init__(self, services: Services, model: str, template: str = TEMPLATES[0], compact: bool = False):
        self.model = gr.Dropdown(list(services.models), value=model, label="Model", filterable=False, min_width=100)
        picker, options = (gr.Dropdown, {"filterable": False}) if compact else (gr.Radio, {})
        self.template = picker(TEMPLATES, value=template, label="Template", min_width=130, **options)
        self.pattern = gr.Dropdown(PATTERNS, value="none", label="Pattern", filterable=False, min_width=100)
        start = services.settings.best_of
        counts = sorted({1, 2, 4, 8, MOST_RIVALS, start}) if services.reward else [1]
        self.best_of = gr.Dropdown(
            counts, value=start, label="Best of", filterable=False, min_width=80, visible=len(counts) > 1
        )
        self.inputs = {self.model, self.template, self.pattern, self.best_of}

    def name(self, values: Values) -> str:
        """The model, and whatever is not at its plainest."""
        parts = [values[self.model], values[self.template], values[self.pattern], f"best of {values[self.best_of]}"]
        return ", ".join(part for part in parts if part not in (TEMPLATES[0], "none", "best of 1"))


class Controls:
    """The settings that a page's choices have in common."""

    def __init__(self, services: Services, choices: list[Choice], task: gr.Dropdown, box: gr.Textbox):
        self.services, self.task, settings = services, task, services.settings
        task.change(self._hint, task, box, **PRIVATE)
        self.fields = PatternFields([choice.pattern for choice in choices])
        with gr.Accordion("System prompt, examples and sampling", open=False):
            self.system = gr.Textbox("", label="System prompt", lines=2)
            self.shots = gr.Slider(2, MOST_SHOTS, 5, step=1, precision=0, label="Examples in few-shot")
            self.examples = gr.Radio(SELECTIONS, value="fixed", label="Which examples", info=SIMILAR_NOTE)
            hottest, longest = max(1.5, settings.temperature), max(MOST_TOKENS, settings.max_new_tokens)
            self.temperature = gr.Slider(0, hottest, settings.temperature, step=0.05, label="Temperature")
            self.top_p = gr.Slider(0.05, 1, 1, step=0.05, label="Top-p")
            self.length = gr.Slider(1, longest, settings.max_new_tokens, step=1, precision=0, label="Longest reply")
        self.inputs = {task, self.system, self.shots, self.examples, self.temperature, self.top_p, self.length}
        self.inputs |= {*self.fields.inputs, *(part for choice in choices for part in choice.inputs)}

    def strategy(self, values: Values, choice: Choice) -> Strategy:
        return Strategy(
            self.services.tasks.get(values[self.task]),
            [0, 1, values[self.shots]][TEMPLATES.index(values[choice.template])],
            values[self.examples],
            make_pattern(values[choice.pattern], **self.fields.read(values)),
            values[self.system],
            values[self.length],
            values[self.temperature],
            values[self.top_p],
            self.services.settings.embedder,
            values[choice.best_of],
        )

    def _hint(self, task: str) -> Any:
        return gr.update(placeholder=self.services.tasks.get(task).instruction or "Message")


def task_picker(services: Services, value: str | None, label: str = "Task") -> gr.Dropdown:
    return gr.Dropdown(services.tasks.names(), value=value, label=label, filterable=False)
