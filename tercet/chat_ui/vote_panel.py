"""Blind votes on the Side by side page: two columns' replies, in an order that says nothing of their source."""

from collections.abc import Iterator
from dataclasses import dataclass
from secrets import SystemRandom

import gradio as gr

from tercet.chat_ui import views, widgets
from tercet.chat_ui.services import Services
from tercet.chat_ui.widgets import PRIVATE, Choice, Controls, Values, handler
from tercet.evaluation.tables import with_interval
from tercet.evaluation.votes import tally
from tercet.messages import UserError
from tercet.prompting.conversation import Conversation, Turn

VERDICTS = {"A is better": [0, 1], "Tie": [0, 0], "B is better": [1, 0]}
NOTE = "The last two columns answer one message, unnamed and in random order. A vote saves it with both replies."


@dataclass
class Ballot:
    names: list[str]
    turns: list[Turn]


class VotePanel:
    def __init__(self, services: Services, choices: list[Choice], count: gr.Radio, controls: Controls):
        self.services, self.choices, self.count, self.controls = services, choices, count, controls
        self.ballots = gr.State([])  # the open one, if any; a vote pops it, so that a double click counts once
        with gr.Accordion("Blind vote", open=False, elem_id="vote") as section:
            gr.HTML(views.text(NOTE, "note"))
            self.box = widgets.message_box("Message for a blind vote")
            with gr.Row():
                self.cards = [gr.HTML(elem_classes="ballot") for _ in "AB"]
            with gr.Row():
                self.buttons = [gr.Button(verdict, interactive=False, min_width=80) for verdict in VERDICTS]
            self.standings = gr.HTML(elem_id="standings")
        shown = [*self.cards, *self.buttons]
        self.box.submit(self.ask, {self.ballots, self.box, count, *controls.inputs}, [self.box, *shown], **PRIVATE)
        for button in self.buttons:
            button.click(self.vote, [self.ballots, button], [self.standings, *shown], **PRIVATE)
        section.expand(self.show_standings, outputs=self.standings, **PRIVATE)

    @handler
    def ask(self, values: Values) -> Iterator[Values]:
        services, message = self.services, values[self.box] or ""
        choices = SystemRandom().sample(self.choices[: values[self.count]][-2:], 2)
        names, models = [choice.name(values) for choice in choices], [values[choice.model] for choice in choices]
        if names[0] == names[1]:
            raise UserError("The last two columns are set alike, so there is nothing to vote on.")
        seed = SystemRandom().getrandbits(32)  # the same random examples for both
        turns = [
            services.next_turn(Conversation(seed=seed), message, self.controls.strategy(values, choice), model)
            for choice, model in zip(choices, models, strict=True)
        ]
        values[self.ballots].clear()
        yield self._shown([views.text("…", "note")] * 2, is_open=False) | {self.box: ""}
        for _ in services.stream(turns, models):  # not shown as they come: a model's pace would give it away
            yield {self.buttons[0]: gr.skip()}
        values[self.ballots][:] = [Ballot(names, turns)]
        asked = views.text(message, "note")
        yield self._shown([asked + views.reply(turn) for turn in turns], is_open=True)

    @handler
    def vote(self, ballots: list[Ballot], verdict: str) -> Values:
        if not ballots or verdict not in VERDICTS:
            raise UserError("No vote is open. Send a message first.")
        names, turns = (ballot := ballots.pop()).names, ballot.turns
        row = {"prompt": turns[0].asked, "responses": [turn.reply for turn in turns], "ranks": VERDICTS[verdict]}
        self.services.feedback.votes.append(row | {"models": names})
        revealed = [views.text(name, "note") + views.reply(turn) for name, turn in zip(names, turns, strict=True)]
        return self._shown(revealed, is_open=False) | {self.standings: self.show_standings()}

    @handler
    def show_standings(self) -> str:
        rates = ("win_rate", "length_controlled")
        rows = [
            [row["model"], row["against"], row["judged"], *(with_interval(row[r], row[f"{r}_interval"]) for r in rates)]
            for row in tally(self.services.feedback.votes.rows())
        ]
        heading = ["Model", "Against", "Votes", "Wins, with 95% interval", "At equal length"]
        return views.table([heading, *rows]) if rows else views.text("Nobody has voted yet.", "note")

    def _shown(self, bodies: list[str], is_open: bool) -> Values:
        cards = {card: f"<b>{letter}</b>{body}" for card, letter, body in zip(self.cards, "AB", bodies, strict=True)}
        return cards | {button: gr.update(interactive=is_open) for button in self.buttons}
