"""One reply to a request, as it grows."""

from collections.abc import Sequence

from tercet.data.records import Message
from tercet.prompting.drafts import Draft
from tercet.prompting.templates import Pair


def exchanges(turns: list[Message]) -> tuple[str, list[Pair], str]:
    """The system prompt, the earlier exchanges, and the message to answer."""
    system = "\n\n".join(turn["content"] for turn in turns if turn["role"] == "system")
    history, asked = [], []
    for turn in turns:
        if turn["role"] == "user":
            asked.append(turn["content"])
        elif turn["role"] == "assistant":
            history.append(("\n\n".join(asked), turn["content"]))
            asked = []
    if not "".join(asked).strip():
        raise ValueError("the messages should end with one of the user's, which is not blank")
    return system, history, "\n\n".join(asked)


def _unfinished(text: str, marker: str) -> int:
    """How many of the text's last characters could be the start of the marker."""
    return next((size for size in range(len(marker) - 1, 0, -1) if text.endswith(marker[:size])), 0)


class Choice:
    def __init__(self, draft: Draft, stops: Sequence[str]):
        self.draft, self.request, self.stops = draft, draft.request, stops
        self.markers = [*stops, *draft.template.end_markers(draft.renderer)]
        self.sent = ""
        self.finish_reason: str | None = None
        if stops:
            self.request.until = lambda tokens: self._text(tokens)[1]

    def news(self) -> str:
        """The text since the last call. What may yet turn out to be a stop string, or half a character, waits."""
        is_done = self.request.done  # before the tokens, which another thread adds to
        text, has_ended = self._text(self.request.tokens)
        if is_done:
            self.finish_reason = "stop" if has_ended or self.request.stopped else "length"
        elif not has_ended:
            text = text.rstrip("\ufffd")
            text = text[: len(text) - max((_unfinished(text, marker) for marker in self.markers), default=0)]
        new = text.rstrip()[len(self.sent) :]
        self.sent += new
        return new

    def _text(self, tokens: list[int]) -> tuple[str, bool]:
        text, has_ended = self.draft.cut(tokens)
        ends = [end for stop in self.stops if (end := text.find(stop, len(text) - len(text.lstrip(" ")))) >= 0]
        return text[: min(ends, default=None)].lstrip(), has_ended or bool(ends)
