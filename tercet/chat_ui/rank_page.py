"""The Rank page: order a prompt's replies, or write a better one."""

from collections.abc import Iterator
from string import ascii_uppercase
from typing import Any

import gradio as gr

from tercet.chat_ui import views
from tercet.chat_ui.desk import ONE_REPLY, Desk
from tercet.chat_ui.services import FRAME_SECONDS, Services
from tercet.chat_ui.widgets import PRIVATE, QUIET, Values, handler
from tercet.messages import UserError
from tercet.prompting.conversation import check_length

RANK, WRITE = "Rank the replies", "Write a reply"
NONE_LEFT = "No prompts are left. Start the chat with more in --data."
KEYS = (
    "1 is best, and equal places tie. Type a place for each reply in turn; the arrow keys move between them. "
    "Enter saves, S skips and U undoes."
)


class RankPage:
    def __init__(self, services: Services, app: gr.Blocks, tab: gr.Tab, is_first: bool = False):
        self.services = services
        self.desk = gr.State(None)
        self.open_desks: dict[str, Desk] = {}  # by session, since Gradio's unload event is given no state
        count, labels = services.settings.samples_per_prompt, list(services.models)
        with gr.Column(elem_id="rank"):
            with gr.Row():
                self.mode = gr.Radio([RANK, WRITE], value=RANK, label="Mode")
                self.models = gr.CheckboxGroup(labels, value=labels[:1], label="Sample the next prompts from")
            self.prompt = gr.HTML(elem_id="rank-prompt")
            self.cards, self.texts, self.places, starts = [], [], [], []
            with gr.Row():
                for letter in ascii_uppercase[:count]:
                    with gr.Column(visible=False, min_width=250 + 40 * max(0, count - 4), elem_classes="card") as card:
                        self.texts.append(gr.HTML())
                        self.places.append(
                            gr.Radio(list(range(1, count + 1)), label=f"Place of {letter}", container=False)
                        )
                        starts.append(gr.Button(f"Start from {letter}", size="sm", visible=False))
                    self.cards.append(card)
            self.written = gr.Textbox("", label="Your reply", lines=4, visible=False)
            with gr.Row():
                save = gr.Button("Save", variant="primary", elem_id="rank-save", min_width=80)
                skip = gr.Button("Skip", elem_id="rank-skip", min_width=80)
                undo = gr.Button("Undo", elem_id="rank-undo", min_width=80)
            self.status = gr.HTML(elem_id="rank-status")
            keys = gr.HTML(views.text(KEYS, "note"))

        inputs = {self.desk, self.mode, self.models, self.written, *self.places}
        outputs = [self.desk, self.prompt, self.status, self.written, *self.cards, *self.texts, *self.places]
        opening = [tab.select, self.models.input, *([app.load] if is_first else [])]
        gr.on(opening, self.open, inputs, outputs, api_name="open_ranking", **QUIET)
        save.click(self.save, inputs, outputs, api_name="save_judgement", **QUIET)
        skip.click(self.skip, inputs, outputs, **PRIVATE)
        undo.click(self.undo, inputs, outputs, **PRIVATE)
        self.mode.change(self.switch, self.mode, [keys, *self.places, self.written, *starts], **PRIVATE)
        for index, button in enumerate(starts):
            button.click(lambda desk, at=index: self._text(desk, at), self.desk, self.written, **PRIVATE)
        app.unload(self.leave)

    @handler
    def open(self, values: Values, request: gr.Request) -> Iterator[Values]:
        desk = self.open_desks.setdefault(request.session_hash, values[self.desk] or Desk(self.services))
        yield {self.desk: desk}
        if not desk.shown:
            yield from self._advance(desk, values, "")

    def leave(self, request: gr.Request) -> None:
        if desk := self.open_desks.pop(request.session_hash, None):
            desk.leave()

    @handler
    def save(self, values: Values) -> Iterator[Values]:
        desk = self._desk(values)
        if values[self.mode] == RANK:
            desk.rank([values[place] for place in self.places])
        else:
            desk.write(check_length(values[self.written]))
        yield from self._advance(desk, values, "Saved.")

    @handler
    def skip(self, values: Values) -> Iterator[Values]:
        desk = self._desk(values)
        desk.skip()
        yield from self._advance(desk, values, "Skipped.")

    @handler
    def undo(self, values: Values) -> Values:
        desk = self._desk(values)
        desk.undo()
        return self._screen(desk, "Undone.")

    def switch(self, mode: str) -> list[Any]:
        parts = len(self.places) + 1
        return [gr.update(visible=mode == RANK)] * parts + [gr.update(visible=mode == WRITE)] * parts

    def _desk(self, values: Values) -> Desk:
        if not values[self.desk]:
            raise UserError("The server has restarted, so this was not saved. Reload the page.")
        return values[self.desk]

    def _text(self, desk: Desk | None, index: int) -> Any:
        return desk.shown.candidates[index].text if desk and desk.shown else gr.skip()

    def _advance(self, desk: Desk, values: Values, news: str) -> Iterator[Values]:
        yield self._screen(desk, news, "Sampling replies…")
        round_ = desk.next_round(values[self.models])
        while round_ and not round_.is_ready():
            self.services.worker.wait(round_.is_ready, FRAME_SECONDS)
            yield {self.desk: desk}  # Gradio can end a handler only where it yields
        if round_ and not desk.shown:
            desk.show(round_)
        yield self._screen(desk, news)

    def _screen(self, desk: Desk, news: str, instead: str = NONE_LEFT) -> Values:
        feedback, round_ = self.services.feedback, desk.shown
        counts = "{rankings} ranked, {demonstrations} written, {skipped} skipped".format(**feedback.counts)
        screen: Values = {
            self.prompt: views.conversation(round_.prompt.conversation()) if round_ else views.text(instead, "note"),
            self.status: views.text(f"{news} {counts}, in {feedback.folder}".strip()),
            self.written: "",
        }
        candidates = round_.candidates if round_ else []
        if len(candidates) == 1:
            screen[self.status] += views.text(ONE_REPLY)
        for index, (card, text, place) in enumerate(zip(self.cards, self.texts, self.places, strict=True)):
            screen |= {card: gr.update(visible=index < len(candidates)), place: None}
            if index < len(candidates):
                reply = candidates[index]
                note = " (cut off at the token limit)" if reply.is_cut else "" if reply.text else " (empty)"
                screen[text] = views.text(ascii_uppercase[index] + note, "note") + views.text(reply.text)
        return screen
